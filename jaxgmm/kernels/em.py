"""Expectation-maximisation, for maximum likelihood or MAP."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgmm.kernels.algorithm import Algorithm, Info, Traits
from jaxgmm.model import conjugate, groups, hyper_modes
from jaxgmm.model.constraint import Constraint, Free
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics, complete_log_likelihood
from jaxgmm.model.structures import Structure
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select, stored
from jaxgmm.rows.allocation import Expected
from jaxgmm.rows.arithmetic import SINGLE, TOLERANCE, Arithmetic, Needs
from jaxgmm.rows.passes import Totals, pass_over_rows
from jaxgmm.rows.rounding_bound import rounding_error
from jaxgmm.shapes import Array, Bool, Float, Int


class Status(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    OUT_OF_STEPS = 2
    SINGULAR = 3
    IMPRECISE = 4


class Momentum(NamedTuple):
    anchor: Parameters
    """The last step's own result."""
    streak: Int[Array, ""]
    """Steps since the last overshoot."""
    is_ahead: Bool[Array, ""]
    """Whether the state's parameters lie beyond the anchor."""


class EMState(NamedTuple):
    """Once `status` leaves RUNNING nothing changes, and the scores belong to `parameters`."""

    parameters: Parameters
    hyper: Hyper | None
    log_likelihood: Float[Array, ""]
    objective: Float[Array, ""]
    """The log-likelihood plus, with a prior, its log density up to a constant.

    Under a prior that takes values as intervals, so does this log-likelihood."""
    counts: Float[Array, " K"]
    n_iter: Int[Array, ""]
    status: Int[Array, ""]
    min_iter: Int[Array, ""]
    max_iter: Int[Array, ""]
    tol: Float[Array, ""]
    momentum: Momentum | None = None
    entropy: Float[Array, ""] | None = None
    """Of the memberships; only the variational kernel keeps it."""
    constraint: Constraint | None = None
    group_counts: Float[Array, "K groups"] | None = None
    """With groups, their weights are integrated out of both scores; see `groups.climb`."""


class Update(NamedTuple):
    """What one step proposes, and how it scores the state that it began from."""

    parameters: Parameters
    hyper: Hyper | None
    log_likelihood: Float[Array, ""]
    objective: Float[Array, ""]
    gain: Float[Array, ""]
    entropy: Float[Array, ""] | None = None
    constraint: Constraint | None = None


@dataclass(frozen=True)
class EMStep(Algorithm):
    """EM: maximum likelihood, or MAP under a prior. `step` ignores its key.

    A run whose covariance collapses stops there, with ``state.status == Status.SINGULAR``.
    """

    @property
    def traits(self) -> Traits:
        return Traits("em", Needs(float64_size=2**14))

    def init(
        self,
        key: random.Key,
        parameters: Parameters,
        target: Target,
        constraint: Constraint | None = None,
    ) -> EMState:
        """It begins at the nearest covariances that meet the model's constraint, or this one."""
        model, zero = target.model, np.zeros((), parameters.means.dtype)
        initial = model.prior and model.first_hyper
        counters = np.int32(0), np.int32(Status.RUNNING), np.int32(0), np.int32(2**31 - 1)
        scores = zero - np.inf, zero - np.inf, np.full(model.n_components, zero)
        if constraint := constraint or model.components.constraint:
            covariances = model.structure.covariance(parameters.whitener)
            free = _free(target, parameters, covariances, jnp.exp(parameters.log_weights))
            constraint, whitener = constraint.project(model.structure, free)
            parameters = parameters._replace(whitener=whitener)
        state = EMState(parameters, initial, *scores, *counters, zero, constraint=constraint)
        own = parameters.groups
        return state._replace(group_counts=own and np.full(own.log_ratios.shape, zero))

    def step(
        self, key: random.Key, state: EMState, target: Target, arithmetic: Arithmetic
    ) -> tuple[EMState, Info]:
        old = state.parameters
        totals = pass_over_rows(target, arithmetic, old, Expected())
        statistics = totals.statistics
        new, new_hyper, log_likelihood, objective, gain, entropy, constraint = self.update(
            totals, state, target
        )
        error = rounding_error(target, arithmetic, new, statistics, old)
        trusted = error <= TOLERANCE
        # With nearly singular covariances, rounding alone keeps the gain above a fine tolerance.
        noise = error * (
            error / 100
            + float(jnp.finfo(error.dtype).eps / np.finfo(arithmetic.available_dtype).eps)
        )
        outcomes = {
            Status.OUT_OF_STEPS: state.n_iter >= state.max_iter,
            Status.SINGULAR: self._collapsed(new, statistics, trusted, target)
            & (trusted | (arithmetic != SINGLE)),
            Status.IMPRECISE: ~trusted & arithmetic.centred,
            Status.CONVERGED: (state.tol > 0)
            & (state.n_iter >= state.min_iter)
            & (abs(gain) < jnp.maximum(state.tol, noise) * target.data.total_weight),
        }
        status = jnp.int32(Status.RUNNING)
        for outcome, happened in reversed(outcomes.items()):
            status = jnp.where(happened, np.int32(outcome), status)
        status = stored(status)
        scored = state._replace(
            log_likelihood=log_likelihood,
            objective=objective,
            counts=statistics.counts,
            group_counts=statistics.group_counts,
            status=status,
            entropy=entropy,
        )
        scored = select(self.finished(state), state, scored)  # cheaper arithmetic may follow
        moved = scored._replace(
            parameters=new, hyper=new_hyper, constraint=constraint, n_iter=state.n_iter + 1
        )
        relied_on = (status <= Status.CONVERGED.value) & ~self.finished(state)
        info = Info(old, log_likelihood, statistics.counts, jnp.where(relied_on, error, 0))
        return select(scored.status == Status.RUNNING.value, moved, scored), info

    def update(self, totals: Totals, state: EMState, target: Target) -> Update:
        model, statistics, old = target.model, totals.statistics, state.parameters
        new, new_hyper, constraint = self._maximise(statistics, state, target)
        new = self._keep_dead(model.structure, old, new)
        penalty = self._log_prior(old, state.hyper, target)
        # The rise in EM's own lower bound. It is quadratic in the step, so rounding that would
        # swamp a difference of log-likelihoods leaves it intact.
        gain = self._log_prior(new, new_hyper, target) - penalty
        gain += complete_log_likelihood(model.structure, new, statistics)
        gain -= complete_log_likelihood(model.structure, old, statistics)
        family, own_gain = model.components.maximise_family(
            old, totals.family_sums, statistics.counts
        )
        of_groups, group_gain = groups.score_and_gain(old, new, statistics.group_counts)
        return Update(
            new._replace(family=family),
            new_hyper,
            totals.log_likelihood + of_groups,
            totals.log_normaliser + penalty + of_groups,
            gain + own_gain + group_gain,
            constraint=constraint,
        )

    def record(self, state: EMState, info: Info) -> Float[Array, ""]:
        return state.objective

    def empty_record(self, model: Model) -> Float[Array, ""]:
        return np.zeros(())

    def finished(self, state: EMState) -> Bool[Array, ""]:
        return state.status != Status.RUNNING.value

    def _maximise(
        self, statistics: Statistics, state: EMState, target: Target
    ) -> tuple[Parameters, Hyper | None, Constraint | None]:
        model, old, hyper = target.model, state.parameters, state.hyper
        structure, components = model.structure, model.components
        common = model.weights.common_counts(statistics, old.groups)
        logs = model.weights.maximise(hyper and hyper.concentration, common)
        own = old.groups and groups.climb(old.groups, logs, logs, statistics.group_counts)
        new = old._replace(log_weights=logs, groups=own)
        if model.prior is not None and hyper is not None:
            # The prior first: its initial scale, which follows the total variance, could be vast.
            shares = self._even_counts(old, target)
            learned = hyper_modes.climb(structure, model.prior, hyper, old, old.alive, shares)
            conditional = conjugate.update(components, learned, statistics)
            return conjugate.mode(components, conditional, new, shares is not None), learned, None
        counts, masses, means, scatter, _ = statistics
        if components.fixed.means is not None:
            offsets = means - components.fixed.means
            scatter += structure.outer(masses[:, None] * offsets, offsets)
        sizes = structure.expand(structure.pool_counts(jnp.maximum(counts, 1e-30), model.n_columns))
        # Far too small to move a sound variance, this keeps a collapsed one measurable.
        ridge = (
            1e-4 * self._least_variance(target) if components.ridge is None else components.ridge
        )
        covariances = structure.pool(scatter) / sizes + structure.from_diagonal(ridge[None])
        if (constraint := state.constraint) is None:
            whitener = structure.whitener(covariances)
        else:
            free = _free(target, old, covariances, counts)
            constraint, whitener = constraint.improve(structure, free, old.whitener)
        return components.held(new._replace(means=means, whitener=whitener)), None, constraint

    def _keep_dead(self, structure: Structure, old: Parameters, new: Parameters) -> Parameters:
        in_use = structure.expand(structure.any_sharing(old.alive))
        return new._replace(
            log_weights=jnp.where(old.alive, new.log_weights, old.log_weights),
            means=jnp.where(old.alive[:, None], new.means, old.means),
            whitener=jnp.where(in_use, new.whitener, old.whitener),
        )

    def _log_prior(self, parameters: Parameters, learned: Hyper | None, target: Target) -> Array:
        if target.model.prior is None or learned is None:
            return 0.0
        counts = self._even_counts(parameters, target)
        return hyper_modes.log_prior(target.model, learned, parameters, counts)

    def _even_counts(self, parameters: Parameters, target: Target) -> Float[Array, " K"] | None:
        """The counts by which a learned scale is judged. Fixed ones keep the objective fixed."""
        if target.model.prior is None or target.model.prior.scale_rate is None:
            return None
        alive = parameters.alive.astype(parameters.means.dtype)
        return alive * target.data.total_weight / alive.sum()

    def _least_variance(self, target: Target) -> Float[Array, " D"]:
        """A hundredth of the rounding variance: anything thinner fits only the rounding."""
        columns = target.data.columns
        variance = jnp.where(columns.variance > 0, columns.variance, jnp.inf)
        least = jnp.minimum(columns.resolution**2 / 1200, variance / 1000)
        return target.model.structure.average_columns(least)

    def _collapsed(
        self,
        parameters: Parameters,
        statistics: Statistics,
        trusted: Array,
        target: Target,
    ) -> Bool[Array, ""]:
        if target.model.prior is not None:
            return jnp.array(False)
        structure, n_columns = target.model.structure, parameters.means.shape[1]
        counts = jnp.where(parameters.alive, statistics.counts, target.data.total_weight)
        vanished = (counts < 1e-12 * target.data.total_weight).any()
        if (
            target.model.components.fixed.whitener is not None
            or target.model.components.ridge is not None
        ):
            return vanished
        # With too few rows for a covariance, finer arithmetic could not help.
        rows_held = structure.pool_components(counts) * target.data.rows_per_weight
        starved = (rows_held < structure.width(n_columns) + 0.5).any()
        whitener, components = parameters.whitener, target.model.components
        if components.errors is not None:
            whitener = components.widened(whitener, components.errors.least)
        is_below = structure.precision_diagonal(whitener) * self._least_variance(target)[None]
        is_thin = ((is_below > 1) & parameters.alive[:, None]).any()
        return vanished | jnp.where(trusted, is_thin, starved)


def _free(target: Target, like: Parameters, covariances: Array, counts: Array) -> Free:
    scales = target.data.columns.units.scale
    return Free.of(target.model.structure, covariances, counts, like.alive, scales)
