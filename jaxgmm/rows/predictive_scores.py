"""Rows under the Student-t mixtures that are left when the parameters are integrated out."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxgmm.data.blocks import Block
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.predictive import Predictive, WishartBlocks, degrees_of_freedom
from jaxgmm.model.statistics import log_peaks
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import ceil_div, stored
from jaxgmm.numerics.linalg import matmul
from jaxgmm.numerics.special import log_gamma, log_of_split, plain_log, split
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.rows.scores import Scorer, Scores, make_scorer, normalise, score
from jaxgmm.shapes import Array, Float

_COLUMNS_AT_ONCE = 16


class PredictiveScorer(NamedTuple):
    predictive: Predictive
    peaks: Float[Array, " K"]
    """Log of each weighted component's density at its centre, over all the columns."""
    distances: Scorer | None
    """Gives minus half the squared distances. None if each column is a block of its own."""


def make_predictive_scorer(
    structure: Structure, arithmetic: Arithmetic, predictive: Predictive
) -> PredictiveScorer:
    parameters = predictive.parameters
    log_weights, means, whitener = parameters.log_weights, parameters.means, parameters.whitener
    n_columns = means.shape[-1]
    blocks = WishartBlocks.of(structure, n_columns)
    peaks = (
        log_weights
        + blocks.log_normaliser(predictive.dof)
        + structure.log_determinant(whitener, n_columns)
        - n_columns / 2 * jnp.log1p(predictive.mean_variance)
    )
    if blocks.n_blocks > 1:
        return PredictiveScorer(predictive, peaks, None)
    # Gaussians whose peaks are 1. The mean's variance comes later, so that tied ones stay tied.
    level = Parameters(jnp.zeros_like(log_weights), means, whitener)
    level = level._replace(log_weights=-log_peaks(structure, level))
    return PredictiveScorer(predictive, peaks, make_scorer(structure, arithmetic, level))


def score_predictive(structure: Structure, scorer: PredictiveScorer, block: Block) -> Scores:
    """Each row's observed columns, under the exact marginal of each t."""
    way = _by_columns if scorer.distances is None else _by_distances
    # Normalising reads the values twice, and would take every logarithm twice.
    return normalise(stored(way(structure, scorer, block)))


def _by_distances(
    structure: Structure, scorer: PredictiveScorer, block: Block
) -> Float[Array, "K B"]:
    predictive, peaks, distances = scorer
    assert distances is not None
    dof, widening = degrees_of_freedom(structure, predictive), 1 + predictive.mean_variance
    dof, widening, peaks = dof[:, None], widening[:, None], peaks[:, None]
    scored, size = score(structure, distances, block), block.n_columns
    halves, gaussians = -scored.gaussians.logs, scored.gaussians
    if scored.missing is not None:
        # Integrating a column out raises the Gaussian's peak by its conditional sd.
        volumes, sizes = scored.missing.log_volumes, gaussians.sizes
        ends = log_gamma((dof + sizes) / 2) - log_gamma((dof + size) / 2)
        peaks += volumes + gaussians.for_rows(ends + (size - sizes) * jnp.log(widening / 2) / 2)
        halves += volumes
    logs = plain_log(1 + jnp.maximum(halves, 0) * (2 / widening))
    return peaks - (dof + gaussians.n_observed[None].astype(dof.dtype)) / 2 * logs


def _by_columns(
    structure: Structure, scorer: PredictiveScorer, block: Block
) -> Float[Array, "K B"]:
    """A product of t's in one column each, with one logarithm for many of them."""
    predictive, peaks, _ = scorer
    means, whitener = predictive.parameters.means, predictive.parameters.whitener
    x, n_columns = block.rows[1:], means.shape[1]
    whitener = whitener / jnp.sqrt(1 + predictive.mean_variance)[:, None]
    peaks, observed = peaks[:, None], block.observed.astype(x.dtype)
    if block.pattern is not None:
        each = jnp.log(whitener) + WishartBlocks(1, 1, 1).log_normaliser(predictive.dof)[:, None]
        peaks -= matmul(each, 1 - observed)
    n_steps = ceil_div(n_columns, _COLUMNS_AT_ONCE)
    size = ceil_div(n_columns, n_steps)

    def add_columns(total: Array, columns: tuple[Array, ...]) -> tuple[Array, None]:
        terms = [
            1 + (values[None] * factor[:, None] - shift[:, None] * seen[None]) ** 2
            for values, seen, shift, factor in zip(*columns, strict=True)
        ]
        fraction, exponent = 1.0, 0
        for first in range(0, size, 4):  # four overflow only past 1e38 sd, and count as that far
            fraction, more = split(fraction * math.prod(terms[first : first + 4]))
            exponent += more
        return total + log_of_split(fraction, exponent), None

    steps = tuple(
        jnp.pad(a, ((0, n_steps * size - n_columns), (0, 0))).reshape(n_steps, size, -1)
        for a in (x, observed, (means * whitener).T, whitener.T)
    )
    logs, _ = lax.scan(add_columns, jnp.zeros((len(means), x.shape[1])), steps, unroll=n_steps == 1)
    return peaks - (predictive.dof + 1)[:, None] / 2 * logs
