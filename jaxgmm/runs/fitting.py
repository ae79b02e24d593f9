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
from jaxgmm.search.moves import has_twins, is_empty
from jaxgmm.search.policy import Policy
from jaxgmm.shapes import Bool, Float, NDArray

_OF_REGULARISED, _OF_FIRST = 1 / 20, 1 / 2
"""A variance has collapsed if, in some direction, it is under both of these shares."""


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
        if task.problem.prior is None and task.total_weight < task.n_rows:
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
        width = search.wave.n_optima if search.is_whole else policy.N_SURVIVORS
        states, votes = take((found.states, found.votes), slice(width))
        n_optima, starts = len(votes), self._estimates(states)
        if self.tol == 0 and self.plan.n_init:  # a set number of steps from each of so many starts
            width = self.plan.n_init
            starts = take(concatenate([starts, self._estimates(found.seed_ends)]), slice(width))
            n_optima = min(n_optima, width)
        n_searched = len(starts.parameters.means)
        if self.tol > 0 and self.task.problem.prior is None and not self.needs_bound:
            width += search.wave.n_plain
            plain = Starts(take(found.seeds, slice(search.wave.n_plain)), None)
            starts = concatenate([starts, plain])
        stage = replace(self.task.stage(width, self._ladder(width)), layouts=search.whole.layouts)
        # A searched start can already pass for converged, though it is no result of EM.
        polished = yield from self._polish(stage, starts, 8 if search.is_whole else 1)
        is_sound = self._is_sound(polished)
        ends, votes = (
            polished.states,
            np.r_[votes[:n_optima], np.zeros(len(is_sound) - n_optima, int)],
        )
        # Runs to one optimum are judged once, by the one from the best basin.
        scores, ranks = np.where(is_sound, ends.objective, -np.inf), -np.arange(len(votes))
        runs, votes = climbs.distinct(
            ends.parameters, ends.counts, scores, votes, len(votes), ranks
        )
        hyper = take(states.hyper, 0)
        sound = {
            run: count
            for run, count in zip(runs, votes, strict=True)
            if self._is_regular(
                take(polished, run),
                starts.parameters.whitener[run] if run < n_searched else None,
                hyper,
            )
        }
        rivals = [run for run in sound if run < n_optima] if 0 in sound else []
        best, bound = yield from self._judge(search, states, ends, rivals)
        listed = sorted(sound, key=lambda run: (run != best, -scores[run]))
        optima = self._listed(polished, [sound[run] for run in listed], listed)
        if best is None:
            optima.insert(0, (yield from self._regularised(search, stage, states, found.votes[0])))
        error = float(np.quantile(found.shortfalls, 0.5, method="higher"))
        return Fitted(optima, error, bound)

    def _judge(
        self, search: Search, states: EMState, polished: EMState, rivals: list[int]
    ) -> Work[tuple[int | None, float]]:
        """The run to return, if the best basin has a sound optimum; and that basin's bound."""
        ends = Starts(take(polished.parameters, rivals), take(states.hyper, rivals))
        best = 0 if rivals else None
        if search.is_whole:
            if rivals and self.task.problem.prior is None and self.tol > 0:
                there = yield from search.on_all_rows(take(ends, [0]), 1)
                best = 0 if there.objective[0] > states.objective[0] - policy.SAME_BASIN else None
            return best, states.objective[0]
        if len(rivals) < 2 and not self.needs_bound:
            return best, np.nan
        if not rivals:
            return None, (yield from search.on_all_rows(take(Starts.of(states), [0]))).objective[0]
        # The ranking on all rows was cut short, so judge the runs again where they ended.
        judged = yield from search.on_all_rows(ends, 3)
        highest = search.scores(judged).argmax()
        return rivals[highest], judged.objective[highest]

    def _regularised(
        self, search: Search, stage: Stage, states: EMState, votes: int
    ) -> Work[Optimum]:
        settled = yield from search.settle(take(states, slice(1)))
        scored = yield from climbs.polish(stage, self._estimates(settled), Limits(0, 0), False)
        (optimum,) = self._listed(scored, [votes], [0])
        return optimum._replace(
            is_empty=settled.counts[0] < 0.5, converged=self.tol > 0, regularised=True
        )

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

    def _estimates(self, states: EMState) -> Starts:
        problem = self.task.problem
        parameters = estimate(self.task.kernel.structure, states, problem.fixed)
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

    def _is_regular(self, run: Polished, regularised: NDArray | None, hyper: Hyper) -> bool:
        """The further tests of a searched optimum. A run without a `regularised` whitener of its
        own is held against its covariances shrunk towards the prior."""
        task, (states, _, first) = self.task, run
        structure, problem, parameters = task.kernel.structure, task.problem, states.parameters
        if problem.prior is not None:
            return True
        if self.tol > 0 and problem.kinds is None and has_twins(structure, parameters):
            return False  # EM stalls between two equal components
        if problem.fixed.whitener is not None:
            return True
        sharing = structure.pool_components(np.where(parameters.alive, states.counts, np.inf))
        if problem.ridge is None and sharing.min() <= structure.width(task.n_columns) + 0.5:
            return False
        if regularised is None:
            sizes = structure.pool_counts(states.counts, task.n_columns)
            scales = hyper.scale + structure.expand(sizes) * structure.covariance(
                parameters.whitener
            )
            regularised = structure.whitener(scales / structure.expand(hyper.dof + sizes))
        is_kept = structure.least_ratio(parameters.whitener, regularised) > _OF_REGULARISED
        is_kept |= structure.least_ratio(parameters.whitener, first.whitener) > _OF_FIRST
        return bool(is_kept.all())

    def _listed(self, polished: Polished, votes: list[int], runs: list[int]) -> list[Optimum]:
        states = polished.states
        return [
            Optimum(
                take(states.parameters, run),
                states.counts[run] < 0.5,
                float(states.log_likelihood[run]),
                polished.histories[run, : states.n_iter[run] + 1].copy(),
                states.status[run] == Status.CONVERGED,
                int(count),
                False,
            )
            for run, count in zip(runs, votes, strict=True)
        ]
