"""EM from many starts, and the distinct optima that it finds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxgmm.inference.driver import Driver
from jaxgmm.inference.em import EM, EMState, Status
from jaxgmm.inference.em_runs import Found, advance_em, draw_seeds, run_em, start_em
from jaxgmm.inference.placement import agreed
from jaxgmm.inference.search import Search
from jaxgmm.inference.seeding import N_STYLES, SEEDINGS
from jaxgmm.inference.task import Task
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import LADDERS
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, stack, take
from jaxgmm.shapes import Array, Float, Int, NDArray

MOST_RESTARTS = 128
_FINALISTS, _SURVIVORS = 4, 2
_HEAT_NANOSECONDS, _SHORTEST_HEAT = 5e7, 20
_SAME_GAIN = 1e-5
"""For each row, between runs that have reached one optimum."""


class Optimum(NamedTuple):
    state: EMState
    history: Float[NDArray, " steps"]
    n_restarts: int


def list_optima(
    states: EMState,
    histories: Float[Array, "C steps"],
    total_weight: float,
    votes: Int[NDArray, " C"] | None = None,
) -> list[Optimum]:
    """The distinct sound optima among some runs, best first."""
    leaders, votes = Found.of(states).distinct(_SAME_GAIN * total_weight, votes)
    return [
        Optimum(take(states, i), histories[i][: states.n_iter[i] + 1].copy(), int(count))
        for i, count in zip(leaders, votes, strict=True)
    ]


def _merged(optima: list[Optimum], total_weight: float) -> list[Optimum]:
    states, histories, votes = zip(*optima, strict=True)
    return list_optima(stack(states), histories, total_weight, np.array(votes))


@dataclass(frozen=True)
class Restarts:
    task: Task
    max_iter: int
    tol: float
    progress: bool | None
    width: int | None = None
    """Runs in a batch on all rows, where that too should always be the same."""

    def from_start(self, start: Parameters) -> list[Optimum]:
        return self._climb(self._driver(self.width or 1), take(start, None))

    def from_seeds(
        self, key: random.Key, n_init: int | None, cycle: tuple[int, ...] = SEEDINGS["varied"]
    ) -> list[Optimum]:
        """With `n_init` unset, the best restarts are also improved by splits and merges."""
        pool_key, seed_key, improve_key = random.subkeys(key, 3)
        search = self.task.search(pool_key)
        affordable = int(np.clip(search.affordable, N_STYLES, MOST_RESTARTS)) // N_STYLES * N_STYLES
        is_easy = self.task.kernel.n_components == 1
        styles = np.resize(cycle, n_init or (1 if is_easy else affordable))
        improves = n_init is None and self.tol > 0
        if search.is_whole:
            driver = self._driver(len(styles))
            optima = self._climb(driver, draw_seeds(driver, seed_key, styles, self.task.n_alive))
            if improves and optima:
                return self._improve(search, driver, optima, improve_key)
            return optima
        found = search.from_seeds(seed_key, styles)
        if self.tol == 0:  # a set number of steps, from every start
            return self._climb(self._driver(len(styles)), search.to_target(found.parameters))
        votes = np.ones(len(styles), int)
        if improves:
            met, _ = search.improve(found, improve_key)
            found, votes = concatenate([found, met]), np.r_[votes, np.zeros(len(met.scores), int)]
        return self._finish(search, found, votes)

    def is_propped_up(self, optimum: Optimum) -> bool:
        """Whether only a ridge kept this run from collapsing. Such runs score highest."""
        em, problem = self.task.kernel, self.task.problem
        assert isinstance(em, EM)
        return problem.ridge is not None and bool(em.is_thin(optimum.state.parameters, problem))

    def _improve(
        self, search: Search, driver: Driver, optima: list[Optimum], key: random.Key
    ) -> list[Optimum]:
        states, votes = stack([o.state for o in optima]), [o.n_restarts for o in optima]
        if search.agree(np.repeat(states.objective, votes)):
            return optima
        # Scored afresh, as the search's own prior puts its scores on another scale.
        found = search.climb(take(states.parameters, slice(driver.placement.group_size)))
        met, _ = search.improve(found, key, force=True)
        leaders, _ = met.distinct(search.resolution, most=_FINALISTS)
        if not len(leaders):
            return optima
        more = self._climb(driver, take(met.parameters, leaders), np.zeros(len(leaders), int))
        return _merged(optima + more, self.task.total_weight)

    def _finish(self, search: Search, found: Found, votes: Int[NDArray, " C"]) -> list[Optimum]:
        """Continue the best distinct results on all rows; if those all collapse, the next best."""
        leaders, votes = found.distinct(search.resolution, votes)
        is_close = found.scores[leaders] >= found.scores.max() - search.margin
        n_close = int(np.clip(is_close.sum(), 1, _FINALISTS))
        driver = self._driver(self.width or min(n_close, _SURVIVORS))
        for first in range(0, min(len(leaders), 4 * _FINALISTS), n_close):
            batch = slice(first, first + n_close)
            starts = search.to_target(take(found.parameters, leaders[batch]))
            if optima := self._race(driver, starts, votes[batch]):
                return optima
        return []

    def _race(self, driver: Driver, starts: Parameters, votes: Int[NDArray, " C"]) -> list[Optimum]:
        """Where steps are costly, only the leaders of a first heat run to the end."""
        n_steps = max(int(_HEAT_NANOSECONDS / self.task.step_cost), _SHORTEST_HEAT)
        if len(votes) <= _SURVIVORS or n_steps > self.max_iter:
            return self._climb(driver, starts, votes)
        checkpoint = start_em(driver, starts, self.max_iter, self.tol)
        checkpoint, heat, _ = advance_em(driver, checkpoint, n_steps, self.progress)
        states, weight = agreed(checkpoint.states, self.task.devices), self.task.total_weight
        leaders, votes = Found.of(states).distinct(_SAME_GAIN * weight, votes)
        is_running = states.status[leaders] == Status.RUNNING
        waits = is_running & (is_running.cumsum() > _SURVIVORS)
        optima: list[Optimum] = []
        for goes in filter(np.any, (~waits, waits)):
            runs, n_left = leaders[goes], self.max_iter + 1 - n_steps
            end, rest, _ = advance_em(driver, checkpoint.of_chains(runs), n_left, self.progress)
            optima += list_optima(end.states, np.hstack([heat[runs], rest]), weight, votes[goes])
            # A run that is about to collapse tends to lead, and must not keep a sound one out.
            all_sound = np.isfinite(Found.of(end.states).scores).all()
            if all_sound and not any(map(self.is_propped_up, optima)):
                break
        return _merged(optima, weight) if optima else []

    def _driver(self, n_runs: int) -> Driver:
        # Among many restarts some collapse, which float32 cannot tell from its own rounding; nor
        # can it resolve a very fine tolerance.
        exacting = self.tol > 0 and (self.task.is_small(n_runs, 2**17) or self.tol < 1e-9)
        return self.task.driver(n_runs, LADDERS["float64"] if exacting else None)

    def _climb(
        self, driver: Driver, starts: Parameters, votes: Int[NDArray, " C"] | None = None
    ) -> list[Optimum]:
        outcome = run_em(driver, starts, self.max_iter, self.tol, self.progress)
        return list_optima(
            outcome.checkpoint.states, outcome.records, self.task.total_weight, votes
        )


def explain_failure(task: Task) -> str:
    """Why no run ended at a sound optimum."""
    x, units, em = task.overview.values, task.problem.columns.units, task.kernel
    standard = np.nan_to_num(units.standardise(x[:: len(x) // 100_000 + 1]))
    n_distinct = len(np.unique(standard, axis=0))
    strengths = np.linalg.svd(standard - standard.mean(0), compute_uv=False)
    if n_distinct <= task.n_alive:
        cause = f"x has only {n_distinct} distinct rows for {task.n_alive} components"
    elif em.structure.width(x.shape[1]) > 1 and strengths[-1] < 1e-5 * strengths[0]:
        cause = "some columns of x are copies or linear combinations of others, or nearly so"
    else:
        cause = "a component collapsed onto repeated values, an outlier, or too few rows"
    remedies = ["fewer components or columns"]
    remedies.append(
        "a prior with a larger scale" if em.prior else "prior=gm.Prior() for a MAP estimate"
    )
    if task.dtype == "float32":
        remedies.append("the default dtype, as float32 may be too coarse")
    return f"Every EM run ended in a singular covariance: {cause}. Try {', or '.join(remedies)}."
