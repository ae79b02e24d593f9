"""EM with Nesterov's momentum, which needs about a tenth of the steps when clusters overlap."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.kernels.algorithm import Info, Traits
from jaxgmm.kernels.em import EMState, EMStep, Momentum, Status
from jaxgmm.model.constraint import Constraint
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.structures import Structure
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select, stored
from jaxgmm.rows.arithmetic import TOLERANCE, Arithmetic
from jaxgmm.shapes import Array, Float

_LARGEST_CHANGE = 0.3
"""Of a weight or a precision's root, relative to its value. Below 1, they stay positive."""


@dataclass(frozen=True)
class MomentumEM(EMStep):
    """Each step starts a little beyond the last one's result, unless that lowers the objective.

    A run can end only at a result of EM itself, so it has the same fixed points and guards.
    """

    @property
    def traits(self) -> Traits:
        return super().traits._replace(brief_rows=2**16)  # the search holds these to about a second

    def init(
        self,
        key: random.Key,
        parameters: Parameters,
        target: Target,
        constraint: Constraint | None = None,
    ) -> EMState:
        at_rest = Momentum(target.model.blank(), np.int32(0), np.False_)
        return super().init(key, parameters, target, constraint)._replace(momentum=at_rest)

    def step(
        self, key: random.Key, state: EMState, target: Target, arithmetic: Arithmetic
    ) -> tuple[EMState, Info]:
        assert state.momentum is not None
        anchor, streak, is_ahead = state.momentum
        stepped, info = super().step(key, state, target, arithmetic)
        rounding = float(np.finfo(arithmetic.odds_dtype).eps) * target.data.total_weight
        has_risen = stepped.objective >= state.objective - rounding
        is_running = stepped.status == Status.RUNNING.value

        is_last = stepped.n_iter >= state.max_iter
        pull = jnp.where(is_running & ~is_last, 1 - 3 / (streak + 3).astype(state.tol.dtype), 0)
        ahead = self._extrapolate(
            target.model.structure, anchor, stepped.parameters, pull, stepped.counts
        )
        onward = stepped._replace(
            parameters=select(pull > 0, self.settled(ahead, target.model), stepped.parameters),
            momentum=Momentum(stepped.parameters, streak + 1, pull > 0),
        )
        # Go back after an overshoot, and also after a stop, which plain steps must confirm.
        afresh = state._replace(
            parameters=anchor,
            n_iter=state.n_iter + 1,
            momentum=Momentum(anchor, np.int32(0), np.False_),
        )
        is_undone = stored(is_ahead & ~(has_risen & is_running))
        # An undone step is no reason for finer arithmetic, nor for coarser.
        error = jnp.where(is_undone, TOLERANCE, info.rounding_error)
        return select(is_undone, afresh, onward), info._replace(rounding_error=error)

    def settled(self, ahead: Parameters, model: Model) -> Parameters:
        """Extrapolated values, made valid parameters again."""
        return model.held(ahead._replace(log_weights=jax.nn.log_softmax(ahead.log_weights)))

    def _extrapolate(
        self,
        structure: Structure,
        old: Parameters,
        new: Parameters,
        pull: Float[Array, ""],
        counts: Float[Array, " K"],
    ) -> Parameters:
        """A family's own parameters have limits, so they stay where its step put them."""
        change = jax.tree.map(jnp.subtract, new, old)
        # A group's weight for a component that it lacks can fall by any amount.
        limited = jax.tree.map(lambda a: a.clip(-_LARGEST_CHANGE, _LARGEST_CHANGE), change.groups)
        change = change._replace(groups=limited)
        roots = structure.diagonal(change.whitener) / structure.diagonal(new.whitener)
        shifts = jnp.where(counts > 1e-6 * counts.sum(), change.log_weights, 0)
        largest = jnp.maximum(abs(roots).max(), abs(shifts).max())
        pull = jnp.minimum(pull, _LARGEST_CHANGE / largest)
        ahead = jax.tree.map(lambda value, step: value + pull * step, new, change)
        return ahead._replace(family=new.family)
