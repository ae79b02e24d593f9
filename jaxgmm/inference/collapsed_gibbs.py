"""Collapsed Gibbs sampling: each label given all the others, with the parameters integrated out."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.inference.collapsed_sweep import Clusters, Constants, scan_rows
from jaxgmm.inference.kernel import Info
from jaxgmm.inference.sampler import Sampler, prior_of
from jaxgmm.inference.swaps import propose_swap
from jaxgmm.model import conjugate, rows
from jaxgmm.model.allocation import Given
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import Arithmetic, rounding_error
from jaxgmm.model.prior import Hyper
from jaxgmm.model.problem import Problem
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.student import Blocks
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.numerics.lanes import lanewise
from jaxgmm.shapes import Array, Float, Int


class CollapsedState(NamedTuple):
    parameters: Parameters
    """A draw given the labels. Only the learned part of the prior depends on it."""
    hyper: Hyper
    labels: Int[Array, " rows"]
    """One for each row, then meaningless padding."""
    counts: Float[Array, " K"]


@dataclass(frozen=True)
class CollapsedGibbs(Sampler):
    """Collapsed Gibbs. `info` holds the parameters that entered the step, with their scores."""

    shares_first_state = False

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

    def sized_for(self, n_chains: int, table: Table) -> Self:
        return replace(self, keep_students=True)

    def first_state(
        self, key: random.Key, parameters: Parameters, problem: Problem
    ) -> CollapsedState:
        labels = rows.draw_all_labels(
            self.structure, parameters, problem, random.derive(key, random.Stream.START)
        )
        members = labels == np.arange(self.n_components)[:, None]
        counts = (members * problem.data.blocks.rows[:, 0].ravel()).sum(1)
        return CollapsedState(parameters, prior_of(problem).initial, labels, counts)

    def advance(
        self, key: random.Key, state: CollapsedState, problem: Problem, arithmetic: Arithmetic
    ) -> tuple[CollapsedState, Info]:
        structure, prior = self.structure, prior_of(problem)
        labels, statistics, log_likelihood, error = self._sweep(key, state, problem, arithmetic)
        if problem.swappable is not None:
            statistics, order = propose_swap(structure, key, problem, state.hyper, statistics)
            labels = order[labels]
        noise = self.draw_noise(key, prior, state.parameters, statistics.counts)
        new = self.draw_parameters(noise, problem, state.hyper, statistics)
        hyper = self.draw_hyper(noise, prior, state.hyper, new, statistics.counts)
        students = self.students(problem, state.hyper, statistics) if self.keep_students else None
        info = Info(state.parameters, log_likelihood, state.counts, error, students)
        return CollapsedState(new, hyper, labels, statistics.counts), info

    def step_cost(self, n_rows: int, n_columns: int) -> float:
        return 20 * super().step_cost(n_rows, n_columns)

    def _sweep(
        self, key: random.Key, state: CollapsedState, problem: Problem, arithmetic: Arithmetic
    ) -> tuple[Array, Statistics, Array, Array]:
        """Redraw every label. Statistics are rebuilt from the rows before, after, and whenever
        removing a row would cancel."""
        structure, n_rows = self.structure, len(state.labels)
        blocks = Blocks.of(structure, problem.data.blocks.rows.shape[1] - 1)
        scan = lanewise(partial(scan_rows, blocks, arithmetic.available_dtype))
        constants = self._constants(key, blocks, problem, state.hyper)

        def rebuild_and_scan(carry: tuple) -> tuple:
            _, row, labels, _, _, error = carry
            statistics, log_likelihood = rows.pass_over_rows(
                structure, arithmetic, state.parameters, problem, Given(labels)
            )
            clusters, typical = self._clusters(blocks, problem, state.hyper, statistics)
            error = jnp.maximum(
                error, rounding_error(structure, arithmetic, problem, typical, statistics)
            )
            lanes = jax.tree.map(lambda a: a[..., None], (row, labels, clusters, constants))
            next_row, labels = scan(*lanes)
            return row < n_rows, next_row[0], labels[:, 0], statistics, log_likelihood, error

        means = state.parameters.means
        blank, zero = (
            Statistics(state.counts, means, structure.outer(means, means)),
            0 * means[0, 0],
        )
        start = np.True_, np.int32(0), state.labels, blank, zero, zero
        return lax.while_loop(lambda carry: carry[0], rebuild_and_scan, start)[2:]

    def _constants(
        self, key: random.Key, blocks: Blocks, problem: Problem, hyper: Hyper
    ) -> Constants:
        data, prior = problem.data, prior_of(problem)
        x = jnp.swapaxes(data.blocks.rows, 1, 2).reshape(-1, data.blocks.rows.shape[1])
        mean, variance = conjugate.prior_on_means(prior, hyper, problem.fixed)
        return Constants(
            rows=x,
            uniforms=random.uniform(key, (len(x),), random.Stream.LABELS),
            known=None if data.blocks.labels is None else data.blocks.labels.ravel(),
            concentration=prior.concentration,
            fixed_log_weights=problem.fixed.log_weights,
            mean=mean.T,
            mean_variance=jnp.asarray(variance, x.dtype),
            dof=prior.dof,
            log_normalisers=blocks.log_normaliser(
                prior.dof + blocks.copies * jnp.arange(len(x) + 1)
            ),
        )

    def _clusters(
        self, blocks: Blocks, problem: Problem, hyper: Hyper, statistics: Statistics
    ) -> tuple[Clusters, Parameters]:
        """The scan's starting values, and typical parameters by which to judge their rounding."""
        structure = self.structure
        students = self.students(problem, hyper, statistics)
        whitener = students.parameters.whitener
        mean, _ = conjugate.prior_on_means(prior_of(problem), hyper, problem.fixed)
        clusters = Clusters(
            statistics.counts,
            statistics.counts * (statistics.means - mean).T,
            jnp.moveaxis(blocks.split(structure.precision(whitener)), 0, -1),
            -2 / blocks.copies * structure.log_determinant(whitener, mean.shape[1]),
        )
        typical = whitener * structure.expand(jnp.sqrt(students.dof))
        return clusters, students.parameters._replace(whitener=typical)
