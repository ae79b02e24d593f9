"""HMC-within-Gibbs: an exact draw of the labels, then NumPyro moves the parameters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer import HMC, NUTS

from jaxgmm.kernels.algorithm import Info, Traits
from jaxgmm.kernels.gibbs import Draw, Sweep, Transition
from jaxgmm.kernels.hmc.coordinates import ConjugateCoordinates, Coordinates, Frame
from jaxgmm.kernels.hmc.functions import FunctionCoordinates
from jaxgmm.kernels.swaps import random_swap
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics, complete_log_likelihood
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take, usual_promotion
from jaxgmm.rows.allocation import Drawn
from jaxgmm.rows.arithmetic import Arithmetic, Needs
from jaxgmm.rows.passes import pass_over_rows
from jaxgmm.rows.rounding_bound import rounding_error
from jaxgmm.shapes import Array, Int

_NO_TRANSITION = Transition(np.False_, np.float64(0), np.int32(0))


class HMCState(NamedTuple):
    parameters: Parameters
    hyper: Hyper
    position: list[Array]
    anchor: Parameters
    order: Int[Array, " K"]
    n_steps: Int[Array, ""]
    adaptation: list[Array]
    """The leaves of NumPyro's adaptation state."""
    transition: Transition


@dataclass(frozen=True, kw_only=True)
class HMCSweep(Sweep):
    """NUTS, or with `step_size` plain HMC that takes exactly `n_leapfrog` steps of that size."""

    n_warmup: int
    function: FunctionCoordinates | None = None
    step_size: float | None = None
    n_leapfrog: int | None = None
    target_accept: float = 0.8

    state_type = HMCState

    @property
    def coordinates(self) -> Coordinates:
        return self.function or ConjugateCoordinates()

    @property
    def traits(self) -> Traits:
        return Traits(
            "hmc",
            # Leapfrog steps are float64 anyway, so float32 is not worth a second compilation.
            Needs(mixed_size=np.inf),
            can_share_cores=self.function is None,  # its distributions may call LAPACK; see linalg
            row_cost=2,
            update_cost=52,
            launches=1000,
        )

    def shares_first_state(self, model: Model) -> bool:
        return False

    def init(
        self,
        key: random.Key,
        parameters: Parameters,
        target: Target,
        position: list | None = None,
    ) -> HMCState:
        position = position or self.coordinates.origin(parameters, target)
        hyper, order = (
            target.model.first_hyper,
            jnp.arange(target.model.n_components, dtype=jnp.int32),
        )
        start, _ = self.coordinates.evaluate(position, Frame(parameters, order, hyper), target)
        flat, _ = ravel_pytree(position)
        with usual_promotion():
            fresh = self._numpyro_kernel(jnp.sum).init(key, self.n_warmup, flat, (), {})
        adaptation = jax.tree.leaves(fresh.adapt_state)
        return HMCState(
            start, hyper, position, parameters, order, fresh.i, adaptation, _NO_TRANSITION
        )

    def step(
        self, key: random.Key, state: HMCState, target: Target, arithmetic: Arithmetic
    ) -> tuple[HMCState, Info]:
        model, old = target.model, state.parameters
        statistics, log_likelihood, *_ = pass_over_rows(target, arithmetic, old, Drawn(key))
        counts, hyper = statistics.counts, state.hyper
        if self.function is None:
            every = jnp.ones_like(counts)  # HMC does not redraw empty components from the prior
            hyper = self.draw_dof(key, model, hyper, old, every)
            variates = self.draw_variates(key, model, hyper, old, statistics._replace(counts=every))
            hyper = self.draw_hyper(variates, model, hyper, old, every)
        frame = Frame(state.anchor, state.order, hyper)
        if target.model.exchangeable is not None and (
            self.function is None or self.function.per_component
        ):
            frame, statistics = self._swap(key, state.position, frame, target, statistics)

        flat, unflatten = ravel_pytree(state.position)
        kernel = self._numpyro_kernel(
            lambda z: self._potential(unflatten(z), frame, target, statistics)
        )
        # The labels have changed the potential, so start afresh, but keep what was adapted.
        with usual_promotion():
            fresh = kernel.init(
                random.derive(key, random.Stream.LIBRARY), self.n_warmup, flat, (), {}
            )
            adapted = jax.tree.unflatten(jax.tree.structure(fresh.adapt_state), state.adaptation)
            moved = kernel.sample(fresh._replace(i=state.n_steps, adapt_state=adapted), (), {})

        position = unflatten(moved.z)
        new, _ = self.coordinates.evaluate(position, frame, target)
        transition = Transition(
            moved.diverging, moved.accept_prob, jnp.asarray(moved.num_steps, jnp.int32)
        )
        adaptation = jax.tree.leaves(moved.adapt_state)
        state = HMCState(
            new, frame.hyper, position, state.anchor, frame.order, moved.i, adaptation, transition
        )
        predictive = self.predictive(model, frame.hyper, statistics)
        error = rounding_error(target, arithmetic, new, statistics, old)
        return state, Info(old, log_likelihood, counts, error, predictive)

    def record(self, state: HMCState, info: Info) -> Draw:
        return super().record(state, info)._replace(transition=state.transition)

    def empty_record(self, model: Model) -> Draw:
        return super().empty_record(model)._replace(transition=_NO_TRANSITION)

    def _potential(
        self, position: list, frame: Frame, target: Target, statistics: Statistics
    ) -> Array:
        parameters, log_prior = self.coordinates.evaluate(position, frame, target)
        return -log_prior - complete_log_likelihood(target.model.structure, parameters, statistics)

    def _swap(
        self,
        key: random.Key,
        position: list,
        frame: Frame,
        target: Target,
        statistics: Statistics,
    ) -> tuple[Frame, Statistics]:
        """Exchange two components' parameters along with their rows."""

        def permuted(swap: Array) -> tuple[Frame, Statistics]:
            moved = frame._replace(order=frame.order[swap], hyper=frame.hyper.reordered(swap))
            return moved, take(statistics, swap)

        def potential(swap: Array) -> Array:
            new_frame, new_statistics = permuted(swap)
            return self._potential(position, new_frame, target, new_statistics)

        swaps, threshold = random_swap(key, target.model.exchangeable)
        current, proposed = jax.vmap(potential)(swaps)
        return permuted(
            jnp.where(threshold.astype(current.dtype) < current - proposed, swaps[1], swaps[0])
        )

    def _numpyro_kernel(self, potential: Any) -> HMC:
        if self.step_size is None:
            return NUTS(potential_fn=potential, target_accept_prob=self.target_accept)
        # Unless all three of these are off, NumPyro changes the step, and does not report it.
        return HMC(
            potential_fn=potential,
            step_size=self.step_size,
            num_steps=self.n_leapfrog,
            trajectory_length=None,
            adapt_step_size=False,
            adapt_mass_matrix=False,
        )
