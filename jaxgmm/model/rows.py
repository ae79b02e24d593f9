"""The one pass over the rows: score, allocate, accumulate.

A Gaussian log density is linear in a row's features, and the sufficient statistics are sums of
those features. Under `vmap`, one matrix product therefore scores a block of rows for every
component of every chain, and a second one accumulates it.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import Arithmetic
from jaxgmm.model.problem import Problem
from jaxgmm.model.statistics import Statistics, from_sums, log_peaks
from jaxgmm.numerics import random
from jaxgmm.numerics.linalg import matmul
from jaxgmm.shapes import Array, Float, Int


class Scorer(NamedTuple):
    """Parameters as linear functions of the features of ``x - origin``."""

    coefficients: Float[Array, "K F"]
    origin: Float[Array, "K D"] | None


class Scores(NamedTuple):
    odds: Float[Array, "K B"]
    """Membership probabilities times `total`."""
    total: Float[Array, " B"]
    peak: Float[Array, " B"]

    @property
    def log_density(self) -> Float[Array, " B"]:
        return self.peak + jnp.log(self.total)


Allocate = Callable[[Scores, Int[Array, " B"]], Float[Array, "K B"]]
"""Shares each row of a block, given with its row number, among the components."""


def make_scorer(structure: Structure, parameters: Parameters, arithmetic: Arithmetic) -> Scorer:
    means, origin = parameters.means, None
    if arithmetic.centred:
        origin = means.astype(arithmetic.available_dtype)
        means = means - origin
    coefficients = -0.5 * structure.coefficients(means, parameters.whitener)
    constant = jnp.arange(coefficients.shape[1]) == 0
    return Scorer(
        coefficients + jnp.where(constant, log_peaks(structure, parameters)[:, None], 0), origin
    )


def log_joint(
    structure: Structure, scorer: Scorer, rows: Float[Array, "1+D B"]
) -> Float[Array, "K B"]:
    """Log of weight times density, for each component and row."""
    coefficients = scorer.coefficients.astype(rows.dtype)
    return _contract(structure, scorer.origin, rows, coefficients, matmul)


def normalise(log_joint: Float[Array, "K B"]) -> Scores:
    peak = log_joint.max(0)
    odds = jnp.exp(log_joint - peak)
    total = _sum_in_order(odds)
    return Scores(odds, total, peak)


def expected_shares(scores: Scores, row_numbers: Array) -> Float[Array, "K B"]:
    """EM's allocation."""
    return scores.odds * (1 / scores.total)


def drawn_shares(key: random.Key) -> Allocate:
    """Gibbs's allocation: one label for each row."""

    def allocate(scores: Scores, row_numbers: Array) -> Array:
        uniforms = random.uniform_at(key, random.Stream.LABELS, row_numbers)
        labels = draw_labels(scores, uniforms)
        components = jnp.arange(len(scores.odds), dtype=labels.dtype)
        return (abs(labels - components[:, None]) < 0.5).astype(labels.dtype)

    return allocate


def draw_labels(scores: Scores, uniforms: Float[Array, " B"]) -> Float[Array, " B"]:
    """Invert the unnormalised CDF. Labels are floats, which keeps the comparisons vectorised."""
    threshold = uniforms * scores.total
    labels = running = jnp.zeros_like(threshold)
    for odds in scores.odds[:-1]:
        running = running + odds
        labels = labels + (running <= threshold)
    # This divides by 1. XLA never repeats a division, so it stores the labels; otherwise it would
    # draw them afresh for each component of a one-hot matrix, at three times the pass's cost.
    return labels / jnp.minimum(scores.total, 1)


def pass_over_rows(
    structure: Structure,
    arithmetic: Arithmetic,
    parameters: Parameters,
    problem: Problem,
    allocate: Allocate,
) -> tuple[Statistics, Float[Array, ""]]:
    """The statistics of the allocated rows, and the log-likelihood in the user's units."""
    data, dtype = problem.data, arithmetic.available_dtype
    exact = make_scorer(structure, parameters, arithmetic)
    scorer = exact._replace(coefficients=exact.coefficients.astype(dtype))
    n_blocks, _, block_size = data.rows.shape

    def visit(totals: tuple[Array, Array], block: tuple[Array, ...]) -> tuple[tuple, None]:
        rows, weights, number = block
        rows = rows.astype(dtype)
        scores = normalise(log_joint(structure, scorer, rows))
        shares = allocate(scores, number * block_size + lax.iota(jnp.uint32, block_size))
        if weights is None:
            weights = rows[0]
        else:
            weights = weights.astype(dtype)
            shares = shares * weights
        sums = _contract(structure, scorer.origin, rows, shares, lambda a, b: matmul(a, b.T))
        # Blocks are added in the parameters' wider type, so long sums lose nothing.
        return (totals[0] + sums, totals[1] + matmul(scores.log_density, weights)), None

    zero = jnp.zeros_like(exact.coefficients)
    blocks = (data.rows, data.weights, jnp.arange(n_blocks, dtype=jnp.uint32))
    (sums, log_likelihood), _ = lax.scan(visit, (zero, zero[0, 0]), blocks)
    # Rounding a coefficient shifts every row the same way; take that back out.
    log_likelihood += ((exact.coefficients - scorer.coefficients) * sums).sum()
    statistics = from_sums(structure, sums, 0 if scorer.origin is None else scorer.origin)
    return statistics, log_likelihood - data.total_weight * problem.columns.units.log_volume


def _sum_in_order(odds: Float[Array, "K B"]) -> Float[Array, " B"]:
    # In the order of `draw_labels`, so that rounding never leaves a gap at the top of the CDF.
    return reduce(jnp.add, odds)


def _contract(
    structure: Structure,
    origin: Float[Array, "K D"] | None,
    rows: Float[Array, "1+D B"],
    factors: Float[Array, "K _"],
    product: Callable[[Array, Array], Array],
) -> Float[Array, "K _"]:
    """Multiply each component's factor with the features that this component sees."""
    if origin is None:
        return product(factors, structure.features(rows))

    def centred(component: tuple[Array, Array]) -> Array:
        factor, mean = component
        return product(factor, structure.features(rows - jnp.pad(mean, (1, 0))[:, None] * rows[0]))

    return lax.map(centred, (factors, origin))
