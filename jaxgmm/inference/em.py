"""Expectation-maximisation, for maximum likelihood or MAP."""

import enum
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jaxgmm.inference.kernel import Info, Kernel
from jaxgmm.model import conjugate, hyper_modes, rows
from jaxgmm.model.allocation import Expected
from jaxgmm.model.columns import Columns
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import LADDERS, SINGLE, TOLERANCE, Arithmetic, rounding_error
from jaxgmm.model.prior import Hyper, Prior
from jaxgmm.model.problem import Problem
from jaxgmm.model.reading import in_column_order
from jaxgmm.model.statistics import Statistics, complete_log_likelihood
from jaxgmm.model.table import Table
from jaxgmm.model.validation import as_floats
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select, stored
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


class Update(NamedTuple):
    """What one step proposes, and how it scores the state that it began from."""

    parameters: Parameters
    hyper: Hyper | None
    log_likelihood: Float[Array, ""]
    objective: Float[Array, ""]
    gain: Float[Array, ""]
    entropy: Float[Array, ""] | None = None


@dataclass(frozen=True)
class EM(Kernel):
    """EM: maximum likelihood, or MAP when given a `prior`. `step` ignores its key.

    A run whose covariance collapses stops there, with ``state.status == Status.SINGULAR``.
    """

    reg_covar: Any = field(default=None, kw_only=True, hash=False)

    small_run_ladder = LADDERS["float64"]

    @property
    def has_own_scale(self) -> bool:
        return self.reg_covar is not None or super().has_own_scale

    def without_values(self) -> Self:
        return replace(self, prior=None, fixed=None, reg_covar=None)

    def for_columns(self, names: tuple[str, ...] | None) -> Self:
        ridge = in_column_order(self.reg_covar, names, "reg_covar")
        return replace(super().for_columns(names), reg_covar=ridge)

    def make_problem(self, table: Table, columns: Columns | None = None) -> Problem:
        problem = super().make_problem(table, columns)
        if problem.fixed.log_weights is not None and problem.fixed.log_weights.min() < -700:
            raise ValueError(
                "A fixed weight of 0 leaves its component undetermined; use fewer components."
            )
        if self.reg_covar is None:
            return problem
        ridge, scale = as_floats(self.reg_covar, "reg_covar"), problem.columns.units.scale
        if self.prior is not None:
            raise ValueError("reg_covar is for maximum likelihood; a prior's scale does its job.")
        if ridge.shape not in ((), scale.shape) or ridge.min() <= 0:
            raise ValueError("reg_covar must be 0, a positive number, or one for each column.")
        return problem._replace(ridge=self.structure.average_columns(ridge / scale**2))

    def complete_prior(self) -> Prior | None:
        if self.prior and (
            self.prior.concentration is None or np.min(self.prior.concentration) < 1
        ):
            raise ValueError(
                "With a concentration that can be below 1 the posterior has no mode, as it grows "
                "without bound when a weight nears 0. Use one of at least 1, or gm.sample."
            )
        return self.prior

    def first_state(self, key: random.Key, parameters: Parameters, problem: Problem) -> EMState:
        zero = np.zeros((), parameters.means.dtype)
        initial = problem.prior and problem.prior.initial
        counters = np.int32(0), np.int32(Status.RUNNING), np.int32(0), np.int32(2**31 - 1)
        scores = zero - np.inf, zero - np.inf, np.full(self.n_components, zero)
        return EMState(parameters, initial, *scores, *counters, zero)

    def advance(
        self, key: random.Key, state: EMState, problem: Problem, arithmetic: Arithmetic
    ) -> tuple[EMState, Info]:
        structure, old = self.structure, state.parameters
        totals = rows.pass_over_rows(structure, arithmetic, old, problem, Expected())
        statistics = totals.statistics
        new, new_hyper, log_likelihood, objective, gain, entropy = self.update(
            totals, state, problem
        )
        error = rounding_error(structure, arithmetic, problem, new, statistics)
        trusted = error <= TOLERANCE
        # With nearly singular covariances, rounding alone keeps the gain above a fine tolerance.
        noise = error * (
            error / 100 + jnp.finfo(error.dtype).eps / np.finfo(arithmetic.available_dtype).eps
        )
        outcomes = {
            Status.OUT_OF_STEPS: state.n_iter >= state.max_iter,
            Status.SINGULAR: self._collapsed(new, statistics, trusted, problem)
            & (trusted | (arithmetic != SINGLE)),
            Status.IMPRECISE: ~trusted & arithmetic.centred,
            Status.CONVERGED: (state.tol > 0)
            & (state.n_iter >= state.min_iter)
            & (abs(gain) < jnp.maximum(state.tol, noise) * problem.data.total_weight),
        }
        status = jnp.float32(Status.RUNNING)
        for outcome, happened in reversed(outcomes.items()):
            status = jnp.where(happened, np.float32(outcome), status)
        status = stored(status).astype(jnp.int32)
        scored = state._replace(
            log_likelihood=log_likelihood,
            objective=objective,
            counts=statistics.counts,
            status=status,
            entropy=entropy,
        )
        scored = select(self.finished(state), state, scored)  # cheaper arithmetic may follow
        moved = scored._replace(parameters=new, hyper=new_hyper, n_iter=state.n_iter + 1)
        relied_on = (status <= Status.CONVERGED) & ~self.finished(state)
        info = Info(old, log_likelihood, statistics.counts, jnp.where(relied_on, error, 0))
        return select(scored.status == Status.RUNNING, moved, scored), info

    def update(self, totals: rows.Totals, state: EMState, problem: Problem) -> Update:
        structure, statistics, old = self.structure, totals.statistics, state.parameters
        new, new_hyper = self._maximise(statistics, state, problem)
        new = self._keep_dead(old, new)
        penalty = self._log_prior(old, state.hyper, problem)
        # The rise in EM's own lower bound. It is quadratic in the step, so rounding that would
        # swamp a difference of log-likelihoods leaves it intact.
        gain = self._log_prior(new, new_hyper, problem) - penalty
        gain += complete_log_likelihood(structure, new, statistics)
        gain -= complete_log_likelihood(structure, old, statistics)
        return Update(new, new_hyper, totals.log_likelihood, totals.log_normaliser + penalty, gain)

    def record(self, state: EMState, info: Info) -> Float[Array, ""]:
        return state.objective

    def empty_record(self, problem: Problem) -> Float[Array, ""]:
        return np.zeros(())

    def finished(self, state: EMState) -> Bool[Array, ""]:
        return state.status != Status.RUNNING

    def _maximise(
        self, statistics: Statistics, state: EMState, problem: Problem
    ) -> tuple[Parameters, Hyper | None]:
        structure, prior, fixed = self.structure, problem.prior, problem.fixed
        if prior is not None and state.hyper is not None:
            # The prior first: its initial scale, which follows the total variance, could be vast.
            old, shares = state.parameters, self._even_counts(state.parameters, problem)
            learned = hyper_modes.climb(structure, prior, state.hyper, old, old.alive, shares)
            conditional = conjugate.update(structure, prior, learned, fixed, statistics)
            return conjugate.mode(structure, conditional, fixed, shares is not None), learned
        counts, means, scatter = statistics
        counts = jnp.maximum(counts, 1e-30)
        if fixed.means is not None:
            scatter += structure.outer(counts[:, None] * (means - fixed.means), means - fixed.means)
        sizes = structure.expand(structure.pool_counts(counts, means.shape[1]))
        # Far too small to move a sound variance, this keeps a collapsed one measurable.
        ridge = 1e-4 * self._least_variance(problem) if problem.ridge is None else problem.ridge
        whitener = structure.whitener(
            structure.pool(scatter) / sizes + structure.from_diagonal(ridge)
        )
        log_weights = jnp.log(counts / counts.sum())
        return Parameters(log_weights, means, whitener).replace_fixed(fixed), None

    def _keep_dead(self, old: Parameters, new: Parameters) -> Parameters:
        in_use = self.structure.expand(self.structure.pool_components(old.alive) > 0)
        masks = Parameters(old.alive, old.alive[:, None], in_use)
        return Parameters(*map(jnp.where, masks, new, old))

    def _log_prior(self, parameters: Parameters, learned: Hyper | None, problem: Problem) -> Array:
        if problem.prior is None or learned is None:
            return 0.0
        counts = self._even_counts(parameters, problem)
        return hyper_modes.log_prior(
            self.structure, problem.prior, learned, problem.fixed, parameters, counts
        )

    def _even_counts(self, parameters: Parameters, problem: Problem) -> Float[Array, " K"] | None:
        """The counts by which a learned scale is judged. Fixed ones keep the objective fixed."""
        if problem.prior is None or problem.prior.scale_rate is None:
            return None
        return parameters.alive * problem.data.total_weight / parameters.alive.sum()

    def _least_variance(self, problem: Problem) -> Float[Array, " D"]:
        """A hundredth of the rounding variance: anything thinner fits only the rounding."""
        columns = problem.columns
        variance = jnp.where(columns.variance > 0, columns.variance, jnp.inf)
        least = jnp.minimum(columns.resolution**2 / 1200, variance / 1000)
        return self.structure.average_columns(least)

    def _collapsed(
        self,
        parameters: Parameters,
        statistics: Statistics,
        trusted: Array,
        problem: Problem,
    ) -> Bool[Array, ""]:
        if problem.prior is not None:
            return jnp.array(False)
        structure, n_columns = self.structure, parameters.means.shape[1]
        counts = jnp.where(parameters.alive, statistics.counts, problem.data.total_weight)
        vanished = (counts < 1e-12 * problem.data.total_weight).any()
        if problem.fixed.whitener is not None or problem.ridge is not None:
            return vanished
        # With too few rows for a covariance, finer arithmetic could not help.
        rows_held = structure.pool_components(counts) * problem.data.rows_per_weight
        starved = (rows_held < structure.width(n_columns) + 0.5).any()
        is_below = structure.precision_diagonal(parameters.whitener) * self._least_variance(problem)
        is_thin = ((is_below > 1) & parameters.alive[:, None]).any()
        return vanished | jnp.where(trusted, is_thin, starved)
