"""HMC-within-Gibbs: an exact draw of the labels, then NumPyro moves the parameters."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer import HMC, NUTS

from jaxgmm.inference.coordinates import ConjugateCoordinates, Coordinates, Place
from jaxgmm.inference.kernel import Info, MapChains
from jaxgmm.inference.numpyro_prior import FunctionCoordinates, nearest_positions, read_function
from jaxgmm.inference.sampler import Draw, Sampler, Transition, prior_of
from jaxgmm.inference.swaps import random_swap
from jaxgmm.model import rows
from jaxgmm.model.allocation import Drawn
from jaxgmm.model.columns import Columns
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import SHORT_LADDER, Arithmetic, rounding_error
from jaxgmm.model.prior import Hyper
from jaxgmm.model.problem import Problem, find_kinds
from jaxgmm.model.statistics import Statistics, complete_log_likelihood
from jaxgmm.model.table import Table
from jaxgmm.model.validation import as_count, as_number
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.shapes import Array, Int, NDArray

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
class HMCGibbs(Sampler):
    """NUTS, or with `step_size` plain HMC that takes exactly `n_leapfrog` steps of that size."""

    n_warmup: int
    function: FunctionCoordinates | None = None
    step_size: float | None = None
    n_leapfrog: int | None = None
    target_accept: float = 0.8

    method = "hmc"
    state_type = HMCState
    shares_first_state = False
    can_jump = False
    # Leapfrog steps are float64 anyway, and a second compilation would cost more than the pass.
    large_run_ladder = SHORT_LADDER

    @classmethod
    def create(
        cls, n_components: int, table: Table, n_warmup: int, moves: dict[str, Any], **options: Any
    ) -> Self:
        prior, options = options.pop("prior"), options | moves | {"n_warmup": n_warmup}
        if ("step_size" in options) != ("n_leapfrog" in options):
            raise ValueError(
                "Fixed-step HMC needs both step_size and n_leapfrog; NUTS needs neither."
            )
        if "step_size" in options:
            if "target_accept" in options:
                raise ValueError(
                    "target_accept tunes NUTS, so it cannot go with a fixed step_size."
                )
            options["n_leapfrog"] = as_count(options["n_leapfrog"], "n_leapfrog")
            options["step_size"] = as_number(options["step_size"], "step_size", 0, np.inf)
        if "target_accept" in options:
            options["target_accept"] = as_number(options["target_accept"], "target_accept", 0, 1)
        if not callable(prior):
            return cls(n_components, prior=prior, **options)
        if options["covariance_type"] != "full":
            raise ValueError(
                "A prior function sets the covariances' form itself; leave covariance_type unset."
            )
        function = read_function(prior, n_components, table.values.shape[1])
        return cls(n_components, function=function, **options)

    @classmethod
    def restore(
        cls, settings: dict[str, Any], had_function: bool, function: Any, n_columns: int
    ) -> Self:
        if not had_function:
            return cls(**settings)
        if function is None:
            return cls(
                **settings,
                function=FunctionCoordinates(None, settings["n_components"], n_columns, ()),
            )
        return cls(
            **settings, function=read_function(function, settings["n_components"], n_columns)
        )

    @property
    def prior_is_function(self) -> bool:
        return self.function is not None

    def require_resumable(self) -> None:
        if self.function is not None and self.function.function is None:
            raise ValueError(
                "A file holds no code. To resume, use gm.load(path, prior=the_function)."
            )

    @property
    def coordinates(self) -> Coordinates:
        return self.function or ConjugateCoordinates(self.structure)

    @property
    def has_own_scale(self) -> bool:
        return self.function is not None or super().has_own_scale

    @property
    def can_share_cores(self) -> bool:
        return self.function is None  # the user's distributions may call LAPACK; see linalg

    def make_problem(self, table: Table, columns: Columns | None = None) -> Problem:
        if len(self.fixed or {}) == 3:
            raise ValueError(
                'Every parameter is fixed, so HMC has nothing to move; use method="blocked".'
            )
        if self.prior and self.prior.concentration is None:
            raise ValueError('HMC cannot learn the concentration; method="blocked" can.')
        problem = super().make_problem(table, columns)
        if self.function is None:
            return problem
        # The function is the whole prior, and values are taken as exact.
        problem = problem._replace(prior=prior_of(problem)._replace(rounding=None))
        if self.function.exchangeable:
            return problem
        return problem._replace(
            kinds=find_kinds(table, self.n_components, np.arange(self.n_components))
        )

    def search_problem(self, problem: Problem, table: Table) -> Problem:
        if self.function is None:
            return problem
        default = replace(self, function=None).make_problem(table, problem.columns)
        return problem._replace(prior=default.prior)

    def arrange_starts(self, starts: Parameters, table: Table) -> Parameters:
        if (
            self.function is None
            or self.function.per_component
            or self.fixed
            or table.labels is not None
        ):
            return starts
        # No swap move can reorder these. The usual reason is a prior that orders the means.
        order = starts.means[..., 0].argsort(1)
        return take(starts, (np.arange(len(order))[:, None], order))

    def first_states(
        self, keys: NDArray, parameters: Parameters, problem: Problem, run: MapChains
    ) -> HMCState:
        if self.function is None:
            return super().first_states(keys, parameters, problem, run)
        rowless = problem._replace(data=problem.data.without_rows())
        positions = nearest_positions(self.function, parameters, rowless)
        return run(_begin_group, self.without_values(), (keys, parameters, positions))

    def first_state(
        self,
        key: random.Key,
        parameters: Parameters,
        problem: Problem,
        position: list | None = None,
    ) -> HMCState:
        position = position or self.coordinates.origin(parameters, problem)
        hyper, order = prior_of(problem).initial, jnp.arange(self.n_components, dtype=jnp.int32)
        start, _ = self.coordinates.evaluate(position, Place(parameters, order, hyper), problem)
        flat, _ = ravel_pytree(position)
        fresh = self._numpyro_kernel(jnp.sum).init(key, self.n_warmup, flat, (), {})
        adaptation = jax.tree.leaves(fresh.adapt_state)
        return HMCState(
            start, hyper, position, parameters, order, fresh.i, adaptation, _NO_TRANSITION
        )

    def advance(
        self, key: random.Key, state: HMCState, problem: Problem, arithmetic: Arithmetic
    ) -> tuple[HMCState, Info]:
        old, prior = state.parameters, prior_of(problem)
        statistics, log_likelihood, _ = rows.pass_over_rows(
            self.structure, arithmetic, old, problem, Drawn(key)
        )
        counts, hyper = statistics.counts, state.hyper
        if self.function is None:
            every = jnp.ones_like(counts)  # HMC does not redraw empty components from the prior
            hyper = self.draw_dof(key, prior, hyper, old, every)
            hyper = self.draw_hyper(
                self.draw_noise(key, prior, hyper, old, every), prior, hyper, old, every
            )
        place = Place(state.anchor, state.order, hyper)
        if problem.kinds is not None and (self.function is None or self.function.per_component):
            place, statistics = self._swap(key, state.position, place, problem, statistics)

        flat, unflatten = ravel_pytree(state.position)
        kernel = self._numpyro_kernel(
            lambda z: self._potential(unflatten(z), place, problem, statistics)
        )
        # The labels have changed the potential, so start afresh, but keep what was adapted.
        fresh = kernel.init(random.derive(key, random.Stream.LIBRARY), self.n_warmup, flat, (), {})
        adapted = jax.tree.unflatten(jax.tree.structure(fresh.adapt_state), state.adaptation)
        moved = kernel.sample(fresh._replace(i=state.n_steps, adapt_state=adapted), (), {})

        position = unflatten(moved.z)
        new, _ = self.coordinates.evaluate(position, place, problem)
        transition = Transition(
            moved.diverging, moved.accept_prob, jnp.asarray(moved.num_steps, jnp.int32)
        )
        adaptation = jax.tree.leaves(moved.adapt_state)
        state = HMCState(
            new, place.hyper, position, state.anchor, place.order, moved.i, adaptation, transition
        )
        students = self.students(problem, place.hyper, statistics)
        error = rounding_error(self.structure, arithmetic, problem, new, statistics)
        return state, Info(old, log_likelihood, counts, error, students)

    def record(self, state: HMCState, info: Info) -> Draw:
        return super().record(state, info)._replace(transition=state.transition)

    def empty_record(self, problem: Problem) -> Draw:
        return super().empty_record(problem)._replace(transition=_NO_TRANSITION)

    def step_cost(self, n_rows: int, n_columns: int) -> float:
        return 2 * super().step_cost(n_rows, n_columns) + 50 * super().step_cost(0, n_columns)

    def _potential(
        self, position: list, place: Place, problem: Problem, statistics: Statistics
    ) -> Array:
        parameters, log_prior = self.coordinates.evaluate(position, place, problem)
        return -log_prior - complete_log_likelihood(self.structure, parameters, statistics)

    def _swap(
        self,
        key: random.Key,
        position: list,
        place: Place,
        problem: Problem,
        statistics: Statistics,
    ) -> tuple[Place, Statistics]:
        """Exchange two components' parameters along with their rows."""

        def permuted(swap: Array) -> tuple[Place, Statistics]:
            moved = place._replace(order=place.order[swap], hyper=place.hyper.reordered(swap))
            return moved, take(statistics, swap)

        def potential(swap: Array) -> Array:
            new_place, new_statistics = permuted(swap)
            return self._potential(position, new_place, problem, new_statistics)

        swaps, threshold = random_swap(key, problem.kinds)
        current, proposed = jax.vmap(potential)(swaps)
        return permuted(jnp.where(threshold < current - proposed, swaps[1], swaps[0]))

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


def _begin_group(
    kernel: HMCGibbs, chains: tuple[Array, Parameters, list], problem: Problem
) -> HMCState:
    keys, parameters, positions = chains
    return jax.vmap(kernel.first_state, (0, 0, None, 0))(keys, parameters, problem, positions)
