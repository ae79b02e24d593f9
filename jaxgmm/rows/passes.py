"""The one pass over the rows: score, allocate, accumulate.

The sufficient statistics are sums of the features by which rows are scored, so a second matrix
product accumulates a block for every component of every chain.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.data.blocks import Block
from jaxgmm.model.family import Census, Gaussians, OwnRows
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.statistics import Statistics, complete_log_likelihood
from jaxgmm.model.structures import Structure
from jaxgmm.model.target import Target
from jaxgmm.numerics import hardware, random
from jaxgmm.numerics.arrays import ceil_div, lift
from jaxgmm.numerics.linalg import IN_BOUNDS, matmul
from jaxgmm.numerics.row_kernel import sum_over_rows
from jaxgmm.rows import shared_form, skipping
from jaxgmm.rows.allocation import Allocation, Drawn, Expected, Given, allocate, own_values
from jaxgmm.rows.arithmetic import CENTRED, Arithmetic
from jaxgmm.rows.contraction import accumulate
from jaxgmm.rows.features import features_of
from jaxgmm.rows.intervals import Intervals
from jaxgmm.rows.missing.conditional import Sums
from jaxgmm.rows.missing.diagonal import sums_of_cells
from jaxgmm.rows.products import is_fused, most_blocks
from jaxgmm.rows.routes import Route, choose_route, has_own_origins
from jaxgmm.rows.scores import Scored, Scorer, make_scorer, score
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray, PyTree


class Totals(NamedTuple):
    """Both logs are in the user's units."""

    statistics: Statistics
    """With each cell's rounding variance added to its square."""
    log_likelihood: Float[Array, ""]
    """The plain one."""
    log_normaliser: Float[Array, ""]
    """Of the memberships: the log-likelihood with values taken as intervals, where they are."""
    family_sums: dict[str, Array]
    surplus: Float[Array, ""]
    """See `Visit`. With errors, it also holds what the true values' uncertainty adds."""


class _ByGroup(NamedTuple):
    """Counts for each run of a block. Adding them up by group is left to the pass's total, so
    that no block has work for every group."""

    numbers: Int[Array, "... runs"]
    counts: Float[Array, "... runs K"]

    @classmethod
    def of(cls, block: Block, shares: Float[Array, "K B"]) -> "_ByGroup":
        numbers = block.extras["groups"]
        runs = (shares * block.rows[:1]).reshape(len(shares), len(numbers), -1)
        return cls(numbers, runs.sum(2).T)


def _each_sum(function: Callable[..., Array], *trees: PyTree) -> PyTree:
    return jax.tree.map(function, *trees, is_leaf=lambda a: isinstance(a, _ByGroup))


class _Pass:
    """One mixture, ready to score the blocks."""

    def __init__(
        self,
        target: Target,
        arithmetic: Arithmetic,
        parameters: Parameters,
        is_linear: bool = False,
    ) -> None:
        self.structure, self.data = target.model.structure, target.data
        self.odds_dtype = arithmetic.odds_dtype
        self.model, self.has_errors = target.model, target.model.components.errors is not None
        self.fuses = is_fused(self.structure, *parameters.means.shape) and not self.has_errors
        self.route = choose_route(target, arithmetic, is_linear)
        if self.route is Route.SKIPPING:
            parameters = skipping.representable(parameters, arithmetic.available_dtype)
        arithmetic = arithmetic._replace(centred=has_own_origins(target, arithmetic))
        self.intervals = intervals = Intervals.of(arithmetic, parameters, target.model)
        penalty = intervals.penalty if intervals else 0
        self.scorer = make_scorer(self.structure, arithmetic, parameters, penalty, self.route)

    def score(self, block: Block) -> tuple[Scored, Float[Array, "K _"] | None]:
        """Also the penalty that was not the usual one."""
        penalty, widest = None, 0.0
        if self.intervals is not None:
            penalty, widest = self.intervals.unusual_penalty(block), self.intervals.widest
        options = self.odds_dtype, penalty, widest, self.route
        return score(self.structure, self.scorer, block, *options), penalty

    def accumulate(self, block: Block, masses: Float[Array, "K B"]) -> Float[Array, "K F"]:
        origin = self.scorer.origin
        if self.route is Route.SKIPPING and origin is not None:
            return skipping.accumulate(origin, block, masses)
        if self.route is Route.LINEAR:
            return shared_form.accumulate(block, masses)
        return accumulate(self.structure, origin, block, masses)

    def suits_kernel(self, way: Allocation) -> bool:
        """Whether a row takes a fixed, short series of steps, and the sums fit in registers."""
        blocks, rounded = self.data.blocks, self.scorer.rounded
        is_plain = isinstance(way, Expected) or (isinstance(way, Drawn) and blocks.weights is None)
        fits = rounded.size * rounded.dtype.itemsize // 4 <= hardware.traced().kernel_sums
        is_plain &= blocks.pattern is None and "groups" not in blocks.extras
        is_plain &= self.intervals is None or self.intervals.rounding.uneven is None
        return self.fuses and is_plain and fits

    def total(
        self, visit: Callable[[Block], PyTree], stores_scores: bool = True, in_kernel: bool = False
    ) -> PyTree:
        """Blocks are added in the parameters' wider type, so long sums lose nothing."""
        blocks, dtype = self.data.blocks, self.scorer.coefficients.dtype
        visit = jax.jit(visit, inline=True)  # traced once, for its shapes and for the loop
        standard = partial(Block.standard, units=self.data.columns.units)
        one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), blocks)
        one = one if blocks.length is None else jax.eval_shape(standard, one)
        by_group = self.model.n_groups_of_rows, self.model.n_components
        totals = _each_sum(
            lambda a: jnp.zeros(by_group if isinstance(a, _ByGroup) else a.shape, dtype),
            visit.eval_shape(one),
        )

        def added(sums: PyTree, total: Array) -> Array:
            if isinstance(sums, _ByGroup):
                return total.at[sums.numbers].add(sums.counts.astype(dtype), **IN_BOUNDS)
            return total + sums.astype(dtype)

        def add(sums_of: Callable, totals: PyTree, part: PyTree) -> tuple[PyTree, None]:
            return _each_sum(added, sums_of(part), totals), None

        if self.data.span is not None:
            return self.data.fold_span(lambda totals, block: add(visit, totals, block)[0], totals)
        for section in self.data.in_sections():
            parts, sums_of = (
                self._in_batches(section, visit, stores_scores, in_kernel)
                if hardware.traced().is_accelerator
                else (section, lambda block: visit(standard(block)))
            )
            totals, _ = lax.scan(partial(add, sums_of), totals, parts)
        return totals if self.data.spread is None else lax.psum(totals, self.data.spread.axis)

    def _in_batches(
        self, blocks: Block, visit: Callable[[Block], PyTree], stores_scores: bool, in_kernel: bool
    ) -> tuple[NDArray, Callable]:
        """As many blocks at once as fit: where each batch begins, and a way to sum it."""
        count, scorer = len(blocks.rows), self.scorer
        n_stored = len(scorer.peaks) if stores_scores else 1
        n_stored += scorer.coefficients.shape[1] * (scorer.origin is not None and not self.fuses)
        n_stored += 3 * len(scorer.peaks) * self.model.error_entries
        most = most_blocks(hardware.traced(), self.structure, len(scorer.peaks), blocks, n_stored)
        if in_kernel:  # which stores only each thread's sums
            most = max(8 * hardware.traced().scores // blocks.rows.shape[-1], 1)
        size = ceil_div(count, ceil_div(count, most))

        def batch_sums(first: Int[Array, ""]) -> PyTree:
            start = jnp.minimum(first, count - size)  # so the last batch may repeat some blocks
            is_new = start + np.arange(size, dtype=np.int32) >= first
            batch = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), blocks)
            batch = self.data._replace(blocks=batch).standard_blocks
            if in_kernel:
                return _row_by_row(visit, batch, is_new, scorer)
            # Converted once, and not again for each chain and component.
            rows = lax.optimization_barrier(batch.rows.astype(scorer.rounded.dtype))

            def over_blocks(sums: PyTree) -> PyTree:
                if isinstance(sums, _ByGroup):
                    return sums._replace(counts=jnp.where(is_new[:, None, None], sums.counts, 0))
                return sums.astype(scorer.coefficients.dtype).sum(0, where=lift(is_new, sums).T)

            return _each_sum(over_blocks, jax.vmap(visit)(batch._replace(rows=rows)))

        return np.arange(0, count, size, dtype=np.int32), batch_sums


def _row_by_row(
    visit: Callable[[Block], PyTree], batch: Block, is_new: Bool[Array, " blocks"], scorer: Scorer
) -> PyTree:
    """Each row is a block of its own, and is numbered by its position."""

    def joined(values: Array) -> Array:
        values = jnp.moveaxis(jnp.where(lift(is_new, values).T, values, 0), 0, -2)
        return values.reshape(*values.shape[:-2], 1, -1)

    rows, extras = jax.tree.map(joined, (batch.rows.astype(scorer.rounded.dtype), batch.extras))
    numbers = jax.vmap(lambda block: block.positions)(batch).ravel()
    return sum_over_rows(visit, Block(rows, numbers, extras), scorer.coefficients.dtype)


def pass_over_rows(
    target: Target, arithmetic: Arithmetic, parameters: Parameters, way: Allocation
) -> Totals:
    counts_every_row = parameters.family.is_conjugate and not isinstance(way, Given)
    one_pass = _Pass(target, arithmetic, parameters, is_linear=counts_every_row)
    is_linear, moments = one_pass.route is Route.LINEAR, target.data.moments
    structure, scorer, intervals = one_pass.structure, one_pass.scorer, one_pass.intervals
    dtype, in_kernel = scorer.coefficients.dtype, one_pass.suits_kernel(way)
    packs = one_pass.fuses and isinstance(way, Drawn) and target.data.blocks.weights is None
    packs &= not in_kernel

    def visit(block: Block) -> tuple:
        scored, penalty = one_pass.score(block)
        plain = intervals.plain_scores(scored, penalty) if intervals else scored.scores
        allocation, densities = way, plain.log_density
        if packs and isinstance(way, Drawn):
            allocation, densities = way.stored_with(scored, densities)
        rows, (allocated, own) = scored.block.rows, allocate(allocation, scored)
        if scored.missing is None:
            sums = Sums(one_pass.accumulate(scored.block, allocated.masses))
        else:
            sums = allocation.complete(scored, scored.missing, allocated)
        sums, counts = jax.tree.map(lambda a: a.astype(dtype), sums), None
        if allocated.multipliers is not None:
            counts = (allocated.shares * rows[:1]).sum(1).astype(dtype)
        weights = rows[0] if block.weights is None else block.weights.astype(rows.dtype)
        if is_linear:  # whose large sums then cancel
            weights = weights.astype(dtype)
        both = densities, scored.scores.log_density
        logs = [(each.astype(weights.dtype) * weights).sum() for each in both]
        unusual = intervals and intervals.unusual_sums(block, allocated.masses, sums.features[:, 0])
        by_group = parameters.groups and _ByGroup.of(scored.block, allocated.shares)
        surplus = own.surplus
        if one_pass.has_errors:
            surplus += (allocated.shares * rows[:1] * scored.gaussians.logs).sum().astype(dtype)
        return sums, counts, by_group, logs, unusual, own.sums, surplus

    stores_scores = not (packs and parameters.family.is_conjugate)
    totals = one_pass.total(visit, stores_scores, in_kernel)
    (sums, left_out), counts, by_group, logs, unusual, family_sums, surplus = totals
    if left_out is not None:
        sums += sums_of_cells(scorer.coefficients, left_out[1], *way.errors_of_cells(left_out[0]))
    shift = -target.data.log_volume
    if target.data.blocks.is_complete:
        # Rounding a coefficient shifts every row the same way; take that back out.
        lost = scorer.coefficients - scorer.rounded.astype(sums.dtype)
        shift += (lost * sums[:, : lost.shape[1]]).sum()
    if is_linear:
        shift += shared_form.quadratic_total(structure, parameters, moments)
        statistics = shared_form.statistics(structure, sums, moments)
    else:
        statistics = _statistics(structure, sums, counts, scorer.origin)
    if intervals is not None:
        added = statistics.masses[:, None] * intervals.rounding.variance[None]
        added = structure.from_diagonal(added if unusual is None else added + unusual)
        statistics = statistics._replace(scatter=statistics.scatter + added)
    if one_pass.has_errors:
        surplus -= complete_log_likelihood(structure, parameters._replace(groups=None), statistics)
    if by_group is not None:
        statistics = statistics._replace(group_counts=by_group.T)
    return Totals(statistics, logs[0] + shift, logs[1] + shift, family_sums, surplus)


def draw_all_labels(target: Target, parameters: Parameters, key: random.Key) -> Int[Array, " rows"]:
    one_pass = _Pass(target, CENTRED, parameters)
    blocks = target.data.standard_blocks
    labels = lax.map(lambda block: Drawn(key).labels(one_pass.score(block)[0]), blocks)
    return labels.ravel().round().astype(jnp.int32)


def census(
    target: Target, arithmetic: Arithmetic, parameters: Parameters, key: random.Key
) -> Census:
    def total(function: Callable[[OwnRows], Array]) -> Array:
        one_pass = _Pass(target, arithmetic, parameters)

        def visit(block: Block) -> Array:
            scored, _ = one_pass.score(block)
            real = scored.block.rows[:1]
            shares = Drawn(key).shares(scored)[: len(scored.linear)].astype(real.dtype) * real
            return function(_OwnRows(scored.gaussians, shares, block.weights is not None))

        return one_pass.total(visit)

    sizes = jnp.exp(parameters.log_weights) * target.data.total_weight
    return Census(target.model.n_columns, sizes, total)


class _OwnRows(NamedTuple):
    gaussians: Gaussians
    shares: Float[Array, "K B"]
    are_split: bool
    """Whether a row's repeats can lie in several components."""

    @property
    def counts(self) -> Float[Array, "K sizes"]:
        return self.gaussians.total_by_size(self.shares)

    def total(
        self, function: Callable[[Array, Array, Array], Array], values: Float[Array, "K M"]
    ) -> Float[Array, "K M"]:
        shares, distances = self.shares, self.gaussians.distances
        narrow = values.astype(shares.dtype)
        sizes = self.gaussians.n_observed[None].astype(shares.dtype)
        if self.are_split:
            totals = (
                function(narrow[..., None], distances[:, None], sizes[None]) * shares[:, None]
            ).sum(2)
        else:
            own = function(matmul(narrow.T, shares), own_values(shares, distances), sizes)
            totals = matmul(shares, own.T)
        return totals.astype(values.dtype)


def _statistics(
    structure: Structure,
    sums: Float[Array, "K F"],
    counts: Float[Array, " K"] | None,
    origin: Float[Array, "K D"] | None,
) -> Statistics:
    """From summed features of ``x - origin``."""
    masses = sums[:, 0]
    counts = masses if counts is None else counts
    first, second = features_of(structure).moments(sums)
    offsets = first / jnp.where(masses > 0, masses, 1)[:, None]
    means = offsets if origin is None else origin.astype(sums.dtype) + offsets
    scatter = structure.apportion(second - structure.outer(first, offsets), counts)
    return Statistics(counts, masses, jnp.where(masses[:, None] > 0, means, 0), scatter)
