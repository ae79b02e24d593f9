"""A whole fit: the search's best optimum, finished by EM if that keeps it sound."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxgmm.inference.batches import Stage, Work
from jaxgmm.inference.driver import Schedule
from jaxgmm.inference.em import EMState, Status
from jaxgmm.inference.placement import agreed
from jaxgmm.inference.task import Task
from jaxgmm.inference.variational import estimate
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import LADDERS, Ladder
from jaxgmm.model.prior import Hyper, Prior
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, take
from jaxgmm.search import climbs, policy
from jaxgmm.search.climbs import Limits, Polished, Starts, scores_of
from jaxgmm.search.finder import Found, Search
from jaxgmm.search.moves import is_empty
from jaxgmm.search.policy import Policy
from jaxgmm.search.soundness import is_regular
from jaxgmm.shapes import Bool, Float, NDArray


class Optimum(NamedTuple):
    parameters: Parameters
    is_empty: Bool[NDArray, " K"]
    log_likelihood: float
    history: Float[NDArray, " steps"]
    converged: bool
    n_restarts: int
    regularised: bool


class Fitted(NamedTuple):
    optima: list[Optimum]
    """The one to return, then the sound alternatives by their objective."""
    search_error: float = 0.0
    """How much higher a log-likelihood another search might well find."""
    bound: float = np.nan
    """On the first optimum's log posterior mass, up to a constant; only if it was asked for."""


@dataclass(frozen=True)
class Fitting:
    task: Task
    key: random.Key
    plan: Policy
    max_iter: int
    tol: float
    progress: bool | None
    needs_bound: bool = False

    def __post_init__(self) -> None:
        task = self.task
        self.require_possible(1)
        n_rows = max(task.n_rows, task.total_weight)
        if task.problem.prior is not None:
            task.require_enough_weight("a prior")
        elif n_rows < task.n_alive:
            raise ValueError(f"x has {n_rows:,.0f} rows, too few for {task.n_alive} components.")

    def require_possible(self, n_tables: int) -> None:
        n_runs = n_tables * (self.plan.n_init or policy.MOST_OPTIMA)
        record = self.task.kernel.empty_record(self.task.problem)
        Schedule(0, self.max_iter + 1).require_possible(n_runs, record, "Lower n_init or max_iter.")

    def run(self, start: Parameters | None = None) -> Work[Fitted]:
        task = self.task
        if task.problem.prior is None and self._has_odd_weights():
            return (yield from self._with_unit_weights(start))
        if start is not None:
            own = Starts(take(start, None), None)
            polished = yield from self._polish(task.stage(1, self._ladder(1)), own)
            if self._is_sound(polished)[0]:
                return Fitted(self._listed(polished, [1], [0]))
        prior = task.kernel.complete_prior() or Prior()
        key = agreed(self.key, task.devices)
        search = Search(task, task.problem_under(prior, task.n_alive), key, self.plan)
        return (yield from self._finish(search, (yield from search.run(start))))

    def _finish(self, search: Search, found: Found) -> Work[Fitted]:
        task = self.task
        width = search.wave.n_optima if search.is_whole else policy.N_SURVIVORS
        ranked, votes = take((found.states, found.votes), slice(width))
        states = yield from search.narrowed(ranked)
        starts, plain = self._estimates(search, states), take(found.seeds, slice(0))
        if self.tol == 0 and self.plan.n_init:  # a set number of steps from each of so many starts
            width = self.plan.n_init
            starts = take(
                concatenate([starts, self._estimates(search, found.seed_ends)]), slice(width)
            )
        elif self.tol > 0 and task.problem.prior is None and not self.needs_bound:
            width, plain = (
                width + search.wave.n_plain,
                take(found.seeds, slice(search.wave.n_plain)),
            )
        references = [*starts.parameters.whitener, *[None] * len(plain.means)]
        starts = starts._replace(parameters=concatenate([starts.parameters, plain]))
        stage = replace(task.stage(width, self._ladder(width)), layouts=search.whole.layouts)
        # A searched start can already pass for converged, though it is no result of EM.
        polished = yield from self._polish(
            stage, starts, policy.LEAST_STEPS if search.is_whole else 1
        )
        sound = self._sound_optima(polished, votes, references, take(states.hyper, 0))
        rivals = [run for run in sound if run < len(votes)] if 0 in sound else []
        best, bound = yield from self._judge(search, ranked, states, polished.states, rivals)
        listed = sorted(sound, key=lambda run: (run != best, -polished.states.objective[run]))
        optima = self._listed(polished, [sound[run] for run in listed], listed)
        if best is None:
            top, state = take((ranked, states), slice(1))
            if not search.is_whole:
                top = state = yield from search.climb_on(search.whole, Starts.of(top))
            bound = top.objective[0]
            optima.insert(0, (yield from self._regularised(search, stage, state, votes[0])))
        return Fitted(optima, float(np.quantile(found.shortfalls, 0.5, method="higher")), bound)

    def _sound_optima(
        self, polished: Polished, votes: NDArray, references: list[NDArray | None], hyper: Hyper
    ) -> dict[int, int]:
        """Votes, by run. Runs to one optimum are judged once, by the one from the best basin."""
        ends, count, problem = polished.states, len(references), self.task.problem
        is_searched = np.array([reference is not None for reference in references])
        is_sound = self._is_sound(polished) & (is_searched | (ends.status == Status.CONVERGED))
        scores = np.where(is_sound, ends.objective, -np.inf)
        votes = np.r_[votes, np.zeros(count, int)][:count]
        runs, votes = climbs.distinct(
            ends.parameters, ends.counts, scores, votes, count, -np.arange(count)
        )
        return {
            run: total
            for run, total in zip(runs, votes, strict=True)
            if problem.prior is not None
            or is_regular(
                self.task.kernel.structure, problem, take(polished, run), references[run], hyper
            )
        }

    def _judge(
        self, search: Search, ranked: EMState, states: EMState, polished: EMState, rivals: list[int]
    ) -> Work[tuple[int | None, float]]:
        """The run to return, if the best basin has a sound optimum; and that basin's bound."""
        ends = Starts(take(polished.parameters, rivals), take(states.hyper, rivals))
        best = 0 if rivals else None
        if search.is_whole:
            problem = self.task.problem
            if rivals and self.tol > 0 and problem.prior is None and problem.ridge is None:
                there = yield from search.climb_on(search.exact, take(ends, [0]), 1)
                best = 0 if there.objective[0] > states.objective[0] - policy.SAME_BASIN else None
            return best, ranked.objective[0]
        if len(rivals) < (1 if self.needs_bound else 2):
            return best, np.nan
        # The ranking on all rows was cut short, so judge the runs again where they ended.
        judged = yield from search.climb_on(search.whole, ends, 3)
        highest = search.scores(judged).argmax()
        return rivals[highest], judged.objective[highest]

    def _regularised(
        self, search: Search, stage: Stage, state: EMState, votes: int
    ) -> Work[Optimum]:
        max_iter = self.max_iter if self.tol > 0 else None
        settled = yield from search.climb_on(search.exact, Starts.of(state), max_iter)
        scored = yield from climbs.polish(
            stage, self._estimates(search, settled), Limits(0, 0), False
        )
        (optimum,) = self._listed(scored, [votes], [0])
        converged = self.tol > 0 and settled.status[0] == Status.CONVERGED
        return optimum._replace(
            is_empty=is_empty(settled)[0], converged=converged, regularised=True
        )

    def _has_odd_weights(self) -> bool:
        """Whether the weights' total means nothing: they are too light, or no counts. BIC, which
        goes with the bound, takes even those as counts."""
        task, weights = self.task, self.task.rows.weights
        if weights is None or task.total_weight <= task.n_rows or self.needs_bound:
            return task.total_weight < task.n_rows
        return bool(agreed((weights % 1).any(), task.devices))

    def _with_unit_weights(self, start: Parameters | None) -> Work[Fitted]:
        """Maximum likelihood ignores the weights' total, but the search would not."""
        task, unit = self.task, self.task.total_weight / self.task.n_rows
        assert task.rows.weights is not None
        rows = replace(task.rows, weights=task.rows.weights / unit)
        overview = rows if task.overview is task.rows else task.overview
        scaled = replace(task, rows=rows, overview=overview, total_weight=task.n_rows)
        fitted = yield from replace(self, task=scaled).run(start)
        optima = [
            o._replace(log_likelihood=unit * o.log_likelihood, history=unit * o.history)
            for o in fitted.optima
        ]
        return fitted._replace(optima=optima, search_error=unit * fitted.search_error)

    def _estimates(self, search: Search, states: EMState) -> Starts:
        problem = self.task.problem
        parameters = estimate(structure := self.task.kernel.structure, states, search.problem)
        if problem.ridge is not None and problem.fixed.whitener is None:
            wider = structure.covariance(parameters.whitener) + structure.from_diagonal(
                problem.ridge
            )
            parameters = parameters._replace(whitener=structure.whitener(wider))
        return Starts(parameters, problem.prior and states.hyper)

    def _polish(self, stage: Stage, starts: Starts, min_iter: int = 0) -> Work[Polished]:
        limits = Limits(self.max_iter, self.tol, min(min_iter, self.max_iter - 1))
        polished = yield from climbs.polish(stage, starts, limits, self.progress)
        polished = agreed(polished, self.task.devices)
        if self.task.dtype == "float32" and polished.states.status[0] == Status.IMPRECISE:
            raise ValueError("A component is too thin for float32. Leave dtype unset.")
        return polished

    def _ladder(self, n_runs: int) -> Ladder | None:
        # Some runs collapse, which float32 cannot tell from its own rounding; nor can it resolve
        # a very fine tolerance.
        exacting = self.tol > 0 and (self.task.is_small(n_runs, 2**17) or self.tol < 1e-9)
        return LADDERS["float64"] if exacting else None

    def _is_sound(self, polished: Polished) -> Bool[NDArray, " C"]:
        """Whether a run has neither collapsed nor, in converging, left a component empty."""
        states = polished.states
        is_sound = np.isfinite(scores_of(states))
        if self.task.problem.prior is None and self.tol > 0:
            is_sound &= ~is_empty(states).any(1)
        return is_sound

    def _listed(self, polished: Polished, votes: list[int], runs: list[int]) -> list[Optimum]:
        states = polished.states
        return [
            Optimum(
                take(states.parameters, run),
                is_empty(states)[run],
                float(states.log_likelihood[run]),
                polished.histories[run, : states.n_iter[run] + 1].copy(),
                states.status[run] == Status.CONVERGED,
                int(count),
                False,
            )
            for run, count in zip(runs, votes, strict=True)
        ]
