"""Collapsed Gibbs sampling: each label given all the others, with the parameters integrated out."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.inference.collapsed_sweep import Clusters, Constants, scan_rows
from jaxgmm.inference.jumps import maybe_jump
from jaxgmm.inference.kernel import Info
from jaxgmm.inference.sampler import Sampler, prior_of
from jaxgmm.inference.swaps import maybe_swap
from jaxgmm.model import conjugate, hyper_modes, rows
from jaxgmm.model.allocation import Given
from jaxgmm.model.columns import Columns
from jaxgmm.model.hyper import draw_concentration
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import CENTRED, TOLERANCE, Arithmetic, rounding_error
from jaxgmm.model.prior import Hyper
from jaxgmm.model.problem import Problem
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.student import Blocks
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.numerics.lanes import any_in_batch, lanewise
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.shapes import Array, Float, Int


class CollapsedState(NamedTuple):
    parameters: Parameters
    """A draw given the labels. Only the learned part of the prior depends on it."""
    hyper: Hyper
    labels: Int[Array, " rows"]
    """One for each row, then meaningless padding."""
    counts: Float[Array, " K"]
    n_sweeps: Int[Array, ""]


class Swept(NamedTuple):
    labels: Int[Array, " rows"]
    statistics: Statistics
    log_likelihood: Float[Array, ""]
    error: Float[Array, ""]
    log_predictive: Float[Array, ""]
    """Of the new rows, each given those before it, without the weights' normaliser."""


@dataclass(frozen=True)
class CollapsedGibbs(Sampler):
    """Collapsed Gibbs. `info` holds the parameters that entered the step, with their scores."""

    method = "collapsed"
    state_type = CollapsedState
    shares_first_state = False
    can_share_rows = False

    def training_rows(self, table: Table) -> Table:
        table = table.informative()
        unsupported = {
            "fixed covariances": "covariances" in (self.fixed or {}),
            "sample_weight": table.weights is not None,
            "missing values": table.has_gaps,
        }
        for feature, present in unsupported.items():
            if present:
                raise ValueError(f'Collapsed Gibbs cannot take {feature}; method="blocked" can.')
        return table

    def make_problem(self, table: Table, columns: Columns | None = None) -> Problem:
        problem = super().make_problem(table, columns)
        if (rounding := prior_of(problem).rounding) and rounding.relative is not None:
            raise ValueError(
                "Collapsed Gibbs and the evidence cannot take values some 1e10 cluster widths from "
                'the rest; method="blocked" can. If they mark missing values, make them NaN.'
            )
        return problem

    def first_state(
        self, key: random.Key, parameters: Parameters, problem: Problem
    ) -> CollapsedState:
        labels = rows.draw_all_labels(
            self.structure, parameters, problem, random.derive(key, random.Stream.START)
        )
        members = labels == np.arange(self.n_components)[:, None]
        counts = (members * problem.data.blocks.rows[:, 0].ravel()).sum(1)
        # The initial scale follows the total variance, and could merge clusters in the first sweep.
        prior = prior_of(problem)
        hyper = hyper_modes.climb(
            self.structure, prior, prior.initial, parameters, parameters.alive, None
        )
        return CollapsedState(parameters, hyper, labels, counts, jnp.int32(0))

    def advance(
        self, key: random.Key, state: CollapsedState, problem: Problem, arithmetic: Arithmetic
    ) -> tuple[CollapsedState, Info]:
        structure = self.structure
        swept = self.sweep(key, state, problem, arithmetic)

        def draw_labels(key: random.Key, mode: Parameters) -> tuple[Statistics, Array]:
            labels = rows.draw_all_labels(structure, mode, problem, key)
            return rows.pass_over_rows(structure, CENTRED, mode, problem, Given(labels))[0], labels

        current = swept.statistics, swept.labels
        (statistics, labels), hyper = maybe_jump(
            structure, key, problem, state.hyper, state.n_sweeps, current, draw_labels
        )
        statistics, hyper, order = maybe_swap(structure, key, problem, hyper, statistics)
        students = self.students(problem, hyper, statistics)
        info = Info(state.parameters, swept.log_likelihood, state.counts, swept.error, students)
        labels = labels if order is None else order[labels]
        return self.with_labels(key, state._replace(hyper=hyper), problem, labels, statistics), info

    def with_labels(
        self,
        key: random.Key,
        state: CollapsedState,
        problem: Problem,
        labels: Array,
        statistics: Statistics,
    ) -> CollapsedState:
        """Draw the parameters given the labels, then the learned prior given those."""
        prior, counts = prior_of(problem), statistics.counts
        hyper = draw_concentration(key, prior, state.hyper, counts)
        noise = self.draw_noise(key, prior, hyper, state.parameters, counts)
        new = self.draw_parameters(noise, problem, hyper, statistics)
        hyper = self.draw_hyper(noise, prior, hyper, new, counts)
        hyper = self.draw_dof(key, prior, hyper, new, counts)
        return CollapsedState(new, hyper, labels, counts, state.n_sweeps + 1)

    def step_cost(self, n_rows: int, n_columns: int) -> float:
        return 10 * super().step_cost(n_rows, n_columns)

    def sweep(
        self,
        key: random.Key,
        state: CollapsedState,
        problem: Problem,
        arithmetic: Arithmetic,
        span: Int[Array, "2"] | None = None,
    ) -> Swept:
        """Redraw every label, or those before ``span[1]``, of which all from ``span[0]`` are new.

        Statistics are rebuilt from the rows before, after, and whenever a removal would cancel.
        """
        structure, prior = self.structure, prior_of(problem)
        first_new, stop = (len(state.labels),) * 2 if span is None else span
        bounds = None if span is None else (first_new, stop)
        blocks = Blocks.of(structure, problem.data.blocks.rows.shape[1] - 1)
        scan = lanewise(partial(scan_rows, blocks, arithmetic.odds_dtype))
        constants = self._constants(key, blocks, problem, state.hyper)

        def rebuild_and_scan(carry: tuple[Array, Array, Swept]) -> tuple[Array, Array, Swept]:
            _, row, swept = carry
            statistics, log_likelihood, _ = rows.pass_over_rows(
                structure, arithmetic, state.parameters, problem, Given(swept.labels)
            )
            conditional = conjugate.update(structure, prior, state.hyper, problem.fixed, statistics)
            typical = conjugate.expected(structure, conditional, problem.fixed)
            error = jnp.maximum(
                swept.error, rounding_error(structure, arithmetic, problem, typical, statistics)
            )

            def scan_on(rounding: Array | None) -> tuple[Array, Array, Array]:
                clusters = self._clusters(blocks, constants, statistics, conditional, rounding)
                arguments = row, swept.labels, clusters, constants, bounds
                return take(scan(*take(arguments, (..., None))), (..., 0))

            if constants.rounding is None or blocks.width == 1:
                next_row, labels, log_predictive = scan_on(None)
            else:  # unrounded values move a scale so little that the first order is exact enough
                rounding = constants.rounding.ravel()
                effect = small_sum(structure.precision_diagonal(typical.whitener) * rounding)
                next_row, labels, log_predictive = lax.cond(
                    any_in_batch(effect.max() > TOLERANCE / 10),
                    partial(scan_on, rounding),
                    partial(scan_on, None),
                )
            log_predictive += swept.log_predictive
            return (
                row < stop,
                next_row,
                Swept(labels, statistics, log_likelihood, error, log_predictive),
            )

        means = state.parameters.means
        blank = Statistics(state.counts, means, structure.outer(means, means))
        zero = jnp.zeros((), means.dtype)
        start = np.True_, np.int32(0), Swept(state.labels, blank, zero, zero, zero)
        return lax.while_loop(lambda carry: carry[0], rebuild_and_scan, start)[2]

    def _constants(
        self, key: random.Key, blocks: Blocks, problem: Problem, hyper: Hyper
    ) -> Constants:
        data, prior = problem.data, prior_of(problem)
        x = jnp.swapaxes(data.blocks.rows, 1, 2).reshape(-1, data.blocks.rows.shape[1])
        mean, variance = conjugate.prior_on_means(prior, hyper, problem.fixed)
        # Unless it is learned, all chains share one table of normalisers.
        dof = prior.initial.dof if prior.most_spare_dof is None else hyper.dof
        return Constants(
            rows=x,
            uniforms=random.uniform(key, (len(x),), random.Stream.LABELS),
            known=None if data.blocks.labels is None else data.blocks.labels.ravel(),
            concentration=hyper.concentration,
            fixed_log_weights=problem.fixed.log_weights,
            mean=mean.T,
            mean_variance=jnp.asarray(variance, x.dtype),
            dof=hyper.dof,
            log_normalisers=blocks.log_normaliser(dof + blocks.copies * jnp.arange(len(x) + 1)),
            rounding=prior.rounding
            and self.structure.pool_columns(prior.rounding.variance).reshape(blocks.n_blocks, -1),
        )

    def _clusters(
        self,
        blocks: Blocks,
        constants: Constants,
        statistics: Statistics,
        conditional: conjugate.Conditional,
        rounding: Float[Array, " D"] | None,
    ) -> Clusters:
        """The scan's starting values, with `rounding` added to each scale once more."""
        structure = self.structure

        def factor(scale: Array) -> tuple[Array, Float[Array, " G"]]:
            whitener = structure.whitener(scale)
            log_root = structure.log_determinant(whitener, len(constants.mean))
            return whitener, -2 / blocks.copies * log_root

        whitener, log_determinant = _, plain = factor(conditional.scale)
        if rounding is not None:
            whitener, log_determinant = factor(
                conditional.scale + structure.from_diagonal(rounding)
            )
        return Clusters(
            statistics.counts,
            statistics.counts * (statistics.means.T - constants.mean),
            jnp.moveaxis(blocks.split(structure.precision(whitener)), 0, -1),
            log_determinant,
            None if rounding is None else log_determinant - plain,
        )
