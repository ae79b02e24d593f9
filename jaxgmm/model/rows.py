"""The one pass over the rows: score, allocate, accumulate.

A Gaussian log density is linear in a row's features, and the sufficient statistics are sums of
those features. Under `vmap`, one matrix product therefore scores a block of rows for every
component of every chain, and a second one accumulates it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.model import gaps
from jaxgmm.model.allocation import Allocation, Drawn, Scored, normalise
from jaxgmm.model.covariance import Structure
from jaxgmm.model.data import Block
from jaxgmm.model.intervals import Intervals
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import CENTRED, Arithmetic
from jaxgmm.model.problem import Problem
from jaxgmm.model.products import Products
from jaxgmm.model.statistics import Statistics, from_sums, log_peaks
from jaxgmm.numerics import random
from jaxgmm.numerics.linalg import matmul
from jaxgmm.shapes import Array, Float, Int


class Scorer(NamedTuple):
    """Parameters as linear functions of the features of ``x - origin``."""

    coefficients: Float[Array, "K F"]
    origin: Float[Array, "K D"] | None
    rounded: Float[Array, "K F"]
    """The coefficients in the type of the pass."""


def make_scorer(structure: Structure, arithmetic: Arithmetic, parameters: Parameters) -> Scorer:
    means, origin = parameters.means, None
    if arithmetic.centred:
        origin = means.astype(arithmetic.available_dtype)
        means = means - origin
    coefficients = -0.5 * structure.coefficients(means, parameters.whitener)
    constant = np.arange(coefficients.shape[1]) == 0
    coefficients += jnp.where(constant, log_peaks(structure, parameters)[:, None], 0)
    return Scorer(coefficients, origin, coefficients.astype(arithmetic.available_dtype))


def score(
    structure: Structure,
    scorer: Scorer,
    block: Block,
    odds_dtype: np.dtype | None = None,
    penalty: Float[Array, "K B"] | None = None,
) -> Scored:
    """`penalty` lowers the `scores`, but not the `log_joint`."""
    coefficients, regressions = scorer.rounded, None
    block = block._replace(rows=block.rows.astype(coefficients.dtype))
    if block.gaps is not None:
        n_columns = len(block.rows) - 1
        marginal, regressions = gaps.marginalise(
            structure, scorer.coefficients, block.gaps, n_columns
        )
        coefficients = marginal.astype(coefficients.dtype)
    log_joint = _contract(structure, scorer.origin, block.rows, coefficients, lambda p: p.evaluate)
    if block.labels is not None:
        components = np.arange(len(log_joint), dtype=np.int32)[:, None]
        log_joint = jnp.where(
            (block.labels < 0) | (block.labels == components), log_joint, -jnp.inf
        )
    scores = normalise(log_joint if penalty is None else log_joint - penalty, odds_dtype)
    return Scored(block, log_joint, scores, scorer.origin, regressions)


class Totals(NamedTuple):
    """Both logs are in the user's units."""

    statistics: Statistics
    """With each cell's rounding variance added to its square."""
    log_likelihood: Float[Array, ""]
    """The plain one."""
    log_normaliser: Float[Array, ""]
    """Of the memberships: the log-likelihood with values taken as intervals, where they are."""


def pass_over_rows(
    structure: Structure,
    arithmetic: Arithmetic,
    parameters: Parameters,
    problem: Problem,
    allocation: Allocation,
) -> Totals:
    data = problem.data
    scorer, intervals = _prepare(structure, arithmetic, parameters, problem)

    def visit(totals: tuple, block: Block) -> tuple[tuple, None]:
        penalty = intervals and intervals.unusual_penalty(block)
        scored = score(structure, scorer, block, arithmetic.odds_dtype, penalty)
        rows = scored.block.rows
        shares = allocation.shares(scored).astype(rows.dtype)
        sums = _contract(structure, scorer.origin, rows, shares, lambda p: p.accumulate)
        # Blocks are added in the parameters' wider type, so long sums lose nothing.
        sums = sums.astype(totals[0].dtype)
        if block.gaps is not None:
            sums = allocation.complete(structure, scored, shares, sums)
        weights = rows[0] if block.weights is None else block.weights.astype(rows.dtype)
        plain = intervals.plain_scores(scored, penalty) if intervals else scored.scores
        logs = (matmul(scores.log_density, weights) for scores in (plain, scored.scores))
        unusual = intervals and intervals.unusual_sums(block, shares, sums[:, 0])
        return jax.tree.map(jnp.add, totals, (sums, *logs, unusual)), None

    zero = jnp.zeros_like(scorer.coefficients)
    has_unusual = intervals is not None and intervals.vary(data.blocks)
    start = zero, zero[0, 0], zero[0, 0], jnp.zeros_like(parameters.means) if has_unusual else None
    totals, _ = lax.scan(visit, start, data.blocks)
    sums, *logs, unusual = totals if data.spread is None else lax.psum(totals, data.spread.axis)
    shift = -data.log_volume
    if data.blocks.gaps is None:
        # Rounding a coefficient shifts every row the same way; take that back out.
        shift += ((scorer.coefficients - scorer.rounded) * sums).sum()
    statistics = from_sums(structure, sums, 0 if scorer.origin is None else scorer.origin)
    if intervals is not None:
        added = statistics.counts[:, None] * intervals.rounding.variance
        added = structure.from_diagonal(added if unusual is None else added + unusual)
        statistics = statistics._replace(scatter=statistics.scatter + added)
    return Totals(statistics, *(value + shift for value in logs))


def draw_all_labels(
    structure: Structure, parameters: Parameters, problem: Problem, key: random.Key
) -> Int[Array, " rows"]:
    scorer, intervals = _prepare(structure, CENTRED, parameters, problem)

    def visit(block: Block) -> Array:
        penalty = intervals and intervals.unusual_penalty(block)
        return Drawn(key).labels(score(structure, scorer, block, None, penalty))

    return lax.map(visit, problem.data.blocks).ravel().round().astype(jnp.int32)


def _prepare(
    structure: Structure, arithmetic: Arithmetic, parameters: Parameters, problem: Problem
) -> tuple[Scorer, Intervals | None]:
    """The intervals' usual penalty goes into the weights, where it costs a row nothing."""
    if intervals := Intervals.of(structure, arithmetic, parameters, problem):
        parameters = parameters._replace(log_weights=parameters.log_weights - intervals.penalty)
    return make_scorer(structure, arithmetic, parameters), intervals


def _contract(
    structure: Structure,
    origin: Float[Array, "K D"] | None,
    rows: Float[Array, "1+D B"],
    factors: Float[Array, "K _"],
    choose: Callable[[Products], Callable[[Array, Array], Array]],
) -> Float[Array, "K _"]:
    """Multiply each component's factor with the features that this component sees."""
    product = choose(structure.products(len(factors) if origin is None else 1, len(rows) - 1))
    if origin is None:
        return product(factors, rows)

    def centred(component: tuple[Array, Array]) -> Array:
        factor, mean = component
        return product(factor[None], rows - jnp.pad(mean, (1, 0))[:, None] * rows[0])[0]

    return lax.map(centred, (factors, origin))
