"""Score a block of rows under one mixture.

A Gaussian log density is linear in a row's features, so under `vmap` one matrix product scores a
block for every component of every chain. The mixture's family does the rest.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgmm.data.blocks import Block
from jaxgmm.model.family import Family, Gaussians
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.statistics import log_peaks
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import gather, matmul
from jaxgmm.rows import errors, shared_form, skipping
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.rows.contraction import evaluate, offsets
from jaxgmm.rows.features import features_of
from jaxgmm.rows.missing import Conditional, marginalise
from jaxgmm.rows.products import is_fused
from jaxgmm.rows.routes import Route
from jaxgmm.shapes import Array, Float


class Scores(NamedTuple):
    odds: Float[Array, "K B"]
    """Membership probabilities times `total`."""
    total: Float[Array, " B"]
    peak: Float[Array, " B"]

    @property
    def log_density(self) -> Float[Array, " B"]:
        return stored(self.peak + jnp.log(self.total).astype(self.peak.dtype))

    @property
    def probabilities(self) -> Float[Array, "K B"]:
        return self.odds * (1 / self.total)[None]


def each_source(function: Callable[..., Array], *arrays: Array) -> Float[Array, "K B"]:
    """An elementwise function. One source at a time, an accelerator need not store its result."""
    count = len(arrays[0])
    if count > hardware.traced().fused_components:
        return function(*arrays)
    return jnp.stack([function(*(a[k % len(a)] for a in arrays)) for k in range(count)])


def normalise(log_joint: Float[Array, "K B"], dtype: np.dtype | None = None) -> Scores:
    room = hardware.traced()
    is_unrolled = not room.is_accelerator or len(log_joint) <= room.fused_components
    peak = stored(reduce(jnp.maximum, log_joint)) if is_unrolled else log_joint.max(0)
    odds = each_source(lambda a, b: jnp.exp(jnp.asarray(a - b, dtype)), log_joint, peak[None])
    # Added in the order of `draw_labels`, so that rounding leaves no gap at the top of the CDF.
    return Scores(odds, reduce(jnp.add, odds), peak)


class Scorer(NamedTuple):
    """Parameters as linear functions of the features of ``x - origin``."""

    coefficients: Float[Array, "K F"]
    """Of as many of the first features as the route needs."""
    origin: Float[Array, "K D"] | None
    rounded: Float[Array, "K F"]
    """The coefficients in the type of the pass."""
    peaks: Float[Array, " K"]
    parameters: Parameters
    whitener: Float[Array, "G D D"] | None = None
    """If complete rows are to be whitened."""

    @property
    def family(self) -> Family:
        return self.parameters.family


class Scored(NamedTuple):
    """A block under one mixture. The K components are followed by the family's backgrounds."""

    block: Block
    scorer: Scorer
    gaussians: Gaussians
    scores: Scores
    missing: Conditional | None
    linear: Float[Array, "K B"]
    """The part of the Gaussians' logs that the coefficients give."""

    def plain_log_joint(self, logs: Float[Array, "K B"]) -> Float[Array, "sources B"]:
        """With these in place of the Gaussians' logs, and with values taken as exact."""
        return _log_joint(self.scorer, self.gaussians._replace(logs=logs, widest=0.0), self.block)


def make_scorer(
    structure: Structure,
    arithmetic: Arithmetic,
    parameters: Parameters,
    penalty: Array = 0,
    route: Route = Route.FEATURES,
) -> Scorer:
    """`penalty` lowers each component's Gaussian logs alike for all rows, at no cost to a row."""
    means, origin, peaks = parameters.means, None, log_peaks(structure, parameters)
    if arithmetic.centred or is_fused(structure, *means.shape):  # where it costs little more
        origin = means.astype(arithmetic.available_dtype)
        means = means - origin.astype(means.dtype)
    if route is Route.FEATURES:
        coefficients = -0.5 * features_of(structure).coefficients(means, parameters.whitener)
    elif route is Route.LINEAR:
        coefficients = -0.5 * shared_form.coefficients(parameters)
    else:
        coefficients = jnp.zeros_like(means[:, :1])
    is_constant = np.arange(coefficients.shape[1])[None] == 0
    coefficients += jnp.where(is_constant, (peaks - penalty)[:, None], 0)
    rounded = coefficients.astype(arithmetic.available_dtype)
    whitener = parameters.whitener if arithmetic.whitens and structure.is_dense else None
    return Scorer(coefficients, origin, rounded, peaks, parameters, whitener)


def score(
    structure: Structure,
    scorer: Scorer,
    block: Block,
    odds_dtype: np.dtype | None = None,
    penalty: Float[Array, "K _"] | None = None,
    widest: Array = 0.0,
    route: Route = Route.FEATURES,
) -> Scored:
    block = block._replace(rows=block.rows.astype(scorer.rounded.dtype))
    peaks = scorer.peaks[:, None]
    missing: Conditional | None = None

    def gaussians_of(linear: Float[Array, "K B"]) -> Gaussians:
        logs = linear if penalty is None else linear - penalty
        return Gaussians(logs, peaks, block.observed, widest)

    if route is Route.SKIPPING:
        linear = _skipping(scorer, block, gaussians_of)
    elif route is Route.LINEAR:
        linear = matmul(scorer.rounded, block.rows)
    elif "errors" in block.extras:
        linear, missing = errors.marginalise(structure, scorer.parameters, scorer.origin, block)
    elif block.pattern is None and scorer.whitener is not None:
        whitened = matmul(scorer.whitener, offsets(block, scorer.origin)[:, 1:])
        linear = peaks - (whitened**2).sum(1) / 2
    elif block.pattern is None:
        linear = evaluate(structure, scorer.origin, block, scorer.rounded)
    else:
        linear, missing = marginalise(structure, scorer.coefficients, scorer.origin, block)
        peaks += missing.log_volumes.astype(peaks.dtype)
    gaussians = gaussians_of(linear)
    scores = normalise(_log_joint(scorer, gaussians, block), odds_dtype)
    return Scored(block, scorer, gaussians, scores, missing, linear)


def _skipping(
    scorer: Scorer, block: Block, gaussians_of: Callable[[Array], Gaussians]
) -> Float[Array, "K B"]:
    def linear(distances: Float[Array, "K B"]) -> Float[Array, "K B"]:
        return scorer.rounded - distances / 2

    def actual(distances: Float[Array, "K B"]) -> Float[Array, "K B"]:
        return _log_joint(scorer, gaussians_of(linear(distances)), block)[: len(distances)]

    def highest(distances: Float[Array, "K B"]) -> Float[Array, "K B"]:
        """Without penalties, so that the plain likelihood is right too."""
        logs = scorer.peaks.astype(distances.dtype)[:, None] - distances / 2
        return _log_joint(scorer, gaussians_of(logs)._replace(logs=logs), block)[: len(logs)]

    return linear(skipping.distances(scorer.parameters, block, highest, actual))


def _log_joint(scorer: Scorer, gaussians: Gaussians, block: Block) -> Float[Array, "sources B"]:
    log_joint, groups = scorer.family.log_joint(gaussians), scorer.parameters.groups
    if groups is not None and (numbers := block.extras.get("groups")) is not None:
        ratios = jnp.where(
            numbers[None] < 0, 0, gather(groups.log_ratios, jnp.maximum(numbers, 0), 1)
        )
        ratios = jnp.pad(ratios, ((0, len(log_joint) - len(ratios)), (0, 0)))
        log_joint += jnp.repeat(ratios.astype(log_joint.dtype), block.run_length, 1)
    if block.labels is not None:
        labels, sources = block.labels[None], np.arange(len(log_joint), dtype=np.int32)[:, None]
        log_joint = jnp.where((labels < 0) | (labels == sources), log_joint, -jnp.inf)
    return log_joint
