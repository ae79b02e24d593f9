"""EM with Nesterov's momentum, which needs about a tenth of the steps when clusters overlap."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.inference.em import EM, EMState, Momentum, Status
from jaxgmm.inference.kernel import Info
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import TOLERANCE, Arithmetic
from jaxgmm.model.problem import Problem
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select
from jaxgmm.shapes import Array, Float

_LARGEST_CHANGE = 0.3
"""Of a weight or a precision's root, relative to its value. Below 1, they stay positive."""


@dataclass(frozen=True)
class MomentumEM(EM):
    """Each step starts a little beyond the last one's result, unless that lowers the objective.

    A run can end only at a result of EM itself, so it has the same fixed points and guards.
    """

    def first_state(self, key: random.Key, parameters: Parameters, problem: Problem) -> EMState:
        at_rest = Momentum(self.empty_parameters(problem), np.int32(0), np.False_)
        return super().first_state(key, parameters, problem)._replace(momentum=at_rest)

    def advance(
        self, key: random.Key, state: EMState, problem: Problem, arithmetic: Arithmetic
    ) -> tuple[EMState, Info]:
        assert state.momentum is not None
        anchor, streak, is_ahead = state.momentum
        stepped, info = super().advance(key, state, problem, arithmetic)
        rounding = np.finfo(arithmetic.odds_dtype).eps * problem.data.total_weight
        has_risen = stepped.objective >= state.objective - rounding
        is_running = stepped.status == Status.RUNNING

        is_last = stepped.n_iter >= state.max_iter
        pull = jnp.where(is_running & ~is_last, streak / (streak + 3.0), 0)
        ahead = self._extrapolate(anchor, stepped.parameters, pull, stepped.counts)
        onward = stepped._replace(
            parameters=select(pull > 0, self.settled(ahead, problem), stepped.parameters),
            momentum=Momentum(stepped.parameters, streak + 1, pull > 0),
        )
        # Go back after an overshoot, and also after a stop, which plain steps must confirm.
        afresh = state._replace(
            parameters=anchor,
            n_iter=state.n_iter + 1,
            momentum=Momentum(anchor, np.int32(0), np.False_),
        )
        is_undone = is_ahead & ~(has_risen & is_running)
        # An undone step is no reason for finer arithmetic, nor for coarser.
        error = jnp.where(is_undone, TOLERANCE, info.rounding_error)
        return select(is_undone, afresh, onward), info._replace(rounding_error=error)

    def settled(self, ahead: Parameters, problem: Problem) -> Parameters:
        """Extrapolated values, made valid parameters again."""
        log_weights = jax.nn.log_softmax(ahead.log_weights)
        return ahead._replace(log_weights=log_weights).replace_fixed(problem.fixed)

    def runs_briefly(self, n_rows: int, n_columns: int, n_chains: int) -> bool:
        return n_rows <= 2**16  # on so few rows, the restarts are held to about a second

    def _extrapolate(
        self, old: Parameters, new: Parameters, pull: Float[Array, ""], counts: Float[Array, " K"]
    ) -> Parameters:
        change = jax.tree.map(jnp.subtract, new, old)
        roots = self.structure.diagonal(change.whitener) / self.structure.diagonal(new.whitener)
        shifts = jnp.where(counts > 1e-6 * counts.sum(), change.log_weights, 0)
        largest = jnp.maximum(abs(roots).max(), abs(shifts).max())
        pull = jnp.minimum(pull, _LARGEST_CHANGE / largest)
        return jax.tree.map(lambda value, step: value + pull * step, new, change)
