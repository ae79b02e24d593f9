"""Collapsed Gibbs sampling: each label given all the others, with the parameters integrated out."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.kernels.algorithm import Info, Traits
from jaxgmm.kernels.collapsed_sweep import Clusters, Constants, scan_rows
from jaxgmm.kernels.gibbs import Sweep
from jaxgmm.kernels.jumps import maybe_jump
from jaxgmm.kernels.swaps import choose_swap
from jaxgmm.model import conjugate, hyper_modes
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.predictive import WishartBlocks
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.structures import Structure
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.numerics.batching import any_in_batch, batchwise
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.rows.allocation import Given
from jaxgmm.rows.arithmetic import CENTRED, TOLERANCE, Arithmetic, Needs
from jaxgmm.rows.passes import draw_all_labels, pass_over_rows
from jaxgmm.rows.rounding_bound import rounding_error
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


@dataclass(frozen=True, kw_only=True)
class CollapsedSweep(Sweep):
    """`info` holds the parameters that entered the step, with their scores."""

    state_type = CollapsedState

    @property
    def traits(self) -> Traits:
        return Traits(
            "collapsed",
            Needs(mixed_size=2**14),
            can_share_rows=False,
            can_jump=True,
            row_cost=10,
            update_cost=10,
            launches_a_row=30,
        )

    def shares_first_state(self, model: Model) -> bool:
        return False

    def init(self, key: random.Key, parameters: Parameters, target: Target) -> CollapsedState:
        model, prior = target.model, target.model.components.given_prior
        labels = draw_all_labels(target, parameters, random.derive(key, random.Stream.START))
        members = labels[None] == np.arange(model.n_components, dtype=np.int32)[:, None]
        counts = jnp.where(members, target.data.standard_blocks.rows[:, 0].reshape(1, -1), 0).sum(1)
        # The initial scale follows the total variance, and could merge clusters in the first sweep.
        hyper = hyper_modes.climb(
            model.structure, prior, model.first_hyper, parameters, parameters.alive, None
        )
        return CollapsedState(parameters, hyper, labels, counts, jnp.int32(0))

    def step(
        self, key: random.Key, state: CollapsedState, target: Target, arithmetic: Arithmetic
    ) -> tuple[CollapsedState, Info]:
        model, swept = target.model, self.sweep(key, state, target, arithmetic)

        def draw_labels(key: random.Key, mode: Parameters) -> tuple[Statistics, Array]:
            labels = draw_all_labels(target, mode, key)
            return pass_over_rows(target, CENTRED, mode, Given(labels)).statistics, labels

        current = swept.statistics, swept.labels
        (statistics, labels), hyper = maybe_jump(
            key, target, state.hyper, state.n_sweeps, current, draw_labels
        )
        if (order := choose_swap(key, model, hyper, statistics, state.parameters)) is not None:
            statistics, hyper, labels = (
                take(statistics, order),
                hyper.reordered(order),
                order[labels],
            )
        predictive = self.predictive(model, hyper, statistics)
        info = Info(state.parameters, swept.log_likelihood, state.counts, swept.error, predictive)
        return self.with_labels(key, state._replace(hyper=hyper), model, labels, statistics), info

    def for_rows(self, states: CollapsedState, n_rows: int) -> CollapsedState:
        labels = states.labels[:, :n_rows]
        return states._replace(labels=np.pad(labels, ((0, 0), (0, n_rows - labels.shape[1]))))

    def with_labels(
        self,
        key: random.Key,
        state: CollapsedState,
        model: Model,
        labels: Array,
        statistics: Statistics,
    ) -> CollapsedState:
        """Draw the parameters given the labels, then the learned prior given those."""
        old, counts = state.parameters, statistics.counts
        hyper = model.weights.learn(key, state.hyper, counts)
        variates = self.draw_variates(key, model, hyper, old, statistics)
        new = self.draw_parameters(variates, model, hyper, statistics, old)
        hyper = self.draw_hyper(variates, model, hyper, new, counts)
        hyper = self.draw_dof(key, model, hyper, new, counts)
        return CollapsedState(new, hyper, labels, counts, state.n_sweeps + 1)

    def sweep(
        self,
        key: random.Key,
        state: CollapsedState,
        target: Target,
        arithmetic: Arithmetic,
    ) -> Swept:
        """Redraw every label.

        Statistics are rebuilt from the rows before, after, and whenever a removal would cancel.
        """
        structure, components = target.model.structure, target.model.components
        stop = target.data.n_rows
        blocks = WishartBlocks.of(structure, target.model.n_columns)
        scan = batchwise(partial(scan_rows, blocks, arithmetic.odds_dtype))
        constants = self._constants(key, blocks, target, state.hyper)

        def rebuild_and_scan(carry: tuple[Array, Array, Swept]) -> tuple[Array, Array, Swept]:
            _, row, swept = carry
            statistics, log_likelihood, *_ = pass_over_rows(
                target, arithmetic, state.parameters, Given(swept.labels)
            )
            conditional = conjugate.update(components, state.hyper, statistics)
            typical = conjugate.expected(components, conditional, state.parameters)
            error = jnp.maximum(
                swept.error,
                rounding_error(target, arithmetic, typical, statistics, state.parameters),
            )

            def scan_on(rounding: Array | None) -> tuple[Array, Array]:
                clusters = self._clusters(
                    structure, blocks, constants, statistics, conditional, rounding
                )
                arguments = row, swept.labels, clusters, constants, stop
                return take(scan(*take(arguments, (..., None))), (..., 0))

            if constants.rounding is None or blocks.width == 1:
                next_row, labels = scan_on(None)
            else:  # unrounded values move a scale so little that the first order is exact enough
                rounding = constants.rounding.ravel()
                effect = small_sum(structure.precision_diagonal(typical.whitener) * rounding[None])
                next_row, labels = lax.cond(
                    any_in_batch(effect.max() > TOLERANCE / 10),
                    partial(scan_on, rounding),
                    partial(scan_on, None),
                )
            return row < stop, next_row, Swept(labels, statistics, log_likelihood, error)

        means = state.parameters.means
        blank = Statistics(state.counts, state.counts, means, structure.outer(means, means))
        zero = jnp.zeros((), means.dtype)
        start = np.True_, np.int32(0), Swept(state.labels, blank, zero, zero)
        return lax.while_loop(lambda carry: carry[0], rebuild_and_scan, start)[2]

    def _constants(
        self, key: random.Key, blocks: WishartBlocks, target: Target, hyper: Hyper
    ) -> Constants:
        data, prior = target.data, target.model.components.given_prior
        x = jnp.swapaxes(data.standard_blocks.rows, 1, 2).reshape(data.shape[0], -1)
        mean, variance = conjugate.prior_on_means(target.model.components, hyper)
        # Unless it is learned, all chains share one table of normalisers.
        dof = prior.initial.dof if prior.most_spare_dof is None else hyper.dof
        return Constants(
            rows=x,
            uniforms=random.uniform(key, (len(x),), random.Stream.LABELS),
            known=None if data.blocks.labels is None else data.blocks.labels.ravel(),
            concentration=hyper.concentration,
            fixed_log_weights=target.model.weights.fixed,
            mean=mean.T,
            mean_variance=jnp.atleast_1d(jnp.asarray(variance, x.dtype)),
            dof=hyper.dof,
            log_normalisers=blocks.log_normaliser(
                dof + blocks.copies * jnp.arange(len(x) + 1, dtype=x.dtype)
            ),
            rounding=prior.rounding
            and target.model.structure.pool_columns(prior.rounding.variance).reshape(
                blocks.n_blocks, -1
            ),
        )

    def _clusters(
        self,
        structure: Structure,
        blocks: WishartBlocks,
        constants: Constants,
        statistics: Statistics,
        conditional: conjugate.Conditional,
        rounding: Float[Array, " D"] | None,
    ) -> Clusters:
        """The scan's starting values, with `rounding` added to each scale once more."""

        def factor(scale: Array) -> tuple[Array, Float[Array, " G"]]:
            whitener = structure.whitener(scale)
            log_root = structure.log_determinant(whitener, len(constants.mean))
            return whitener, -2 / blocks.copies * log_root

        whitener, log_determinant = _, plain = factor(conditional.scale)
        if rounding is not None:
            whitener, log_determinant = factor(
                conditional.scale + structure.from_diagonal(rounding[None])
            )
        return Clusters(
            statistics.counts,
            statistics.counts[None] * (statistics.means.T - constants.mean),
            jnp.moveaxis(blocks.split(structure.precision(whitener)), 0, -1),
            log_determinant,
            None if rounding is None else log_determinant - plain,
        )
