"""A whole fit: the search's best optimum, finished by EM if that keeps it sound."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxgmm.kernels.em import EMState, Status
from jaxgmm.kernels.variational import estimate
from jaxgmm.model.groups import with_expected_weights
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, repeat, take
from jaxgmm.rows.arithmetic import Needs
from jaxgmm.runtime.driver import Schedule
from jaxgmm.runtime.hosts import agreed
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import Stage, Work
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
    run: Run
    key: random.Key
    plan: Policy
    max_iter: int
    tol: float
    needs_bound: bool = False
    searches: dict[Hashable, Found] | None = None
    """Fittings of one table can share it, as a search serves every model that its own contains."""
    hint: Parameters | None = None
    """An optimum of the likelihood. Given one, the likeliest of all that hold mass is returned."""

    def __post_init__(self) -> None:
        run = self.run
        self.require_possible(1)
        n_rows = max(run.n_rows, run.total_weight)
        if run.model.prior is not None:
            run.require_enough_weight("a prior")
        elif n_rows < run.n_alive:
            raise ValueError(f"x has {n_rows:,.0f} rows, too few for {run.n_alive} components.")

    def require_possible(self, n_tables: int) -> None:
        n_runs = n_tables * (self.plan.n_init or policy.MOST_OPTIMA)
        record = self.run.algorithm.empty_record(self.run.model)
        Schedule(0, self.max_iter + 1).require_possible(n_runs, record, "Lower n_init or max_iter.")

    def work(self, start: Parameters | None = None) -> Work[Fitted]:
        run = self.run
        if run.model.prior is None and self._has_odd_weights():
            return (yield from self._with_unit_weights(start))
        if start is not None:
            own = Starts(take(start, None), None)
            polished = yield from self._polish(run.stage(1, self._needs), own)
            if self._is_sound(polished)[0]:
                return Fitted(self._listed(polished, [1], [0]))
        model, searches = (run.model.structure, run.n_alive, run.n_dead), self.searches
        if searches is None or start is not None:
            searches = {}
        search = Search(run, agreed(self.key, run.devices), self.plan)
        if model not in searches:
            searches[model] = yield from search.find(start)
        return (yield from self._finish(search, searches[model]))

    def work_like(self, optimum: Optimum) -> Work[Optimum]:
        """From an optimum of other rows, by the estimator that gave that one."""
        if not optimum.regularised:
            return (yield from self.work(optimum.parameters)).optima[0]
        search = Search(self.run, self.key, self.plan)
        starts = repeat(Starts(optimum.parameters, search.model.first_hyper), 1)
        stage = replace(self.run.stage(1, self._needs), layouts=search.whole.layouts)
        return (yield from self._regularised(search, stage, starts, 0))

    def _finish(self, search: Search, found: Found) -> Work[Fitted]:
        run = self.run
        width = search.wave.n_optima if search.is_whole else policy.N_SURVIVORS
        ranked, votes = take((found.states, found.votes), slice(width))
        states = yield from search.narrowed(ranked)
        starts, plain = self._estimates(search, states), take(found.seeds, slice(0))
        if self.tol == 0 and self.plan.n_init:  # a set number of steps from each of so many starts
            width = self.plan.n_init
            starts = take(
                concatenate([starts, self._estimates(search, found.seed_ends)]), slice(width)
            )
        elif self.tol > 0 and run.model.prior is None:
            n_plain = 0 if self.needs_bound else search.wave.n_plain
            if self._is_constrained and search.is_whole and self.hint is None:  # any basin may do
                n_plain = search.wave.n_seeds
            plain = take(found.seeds, slice(n_plain))
            if self.hint is not None:
                plain = concatenate([take(self.hint, None), plain])
            width += n_plain  # the hint may take a call of its own
        references = [*starts.parameters.whitener, *[None] * len(plain.means)]
        starts = starts._replace(parameters=concatenate([starts.parameters, plain]))
        stage = replace(run.stage(width, self._needs), layouts=search.whole.layouts)
        # A searched start can already pass for converged, though it is no result of EM.
        polished = yield from self._polish(
            stage, starts, policy.LEAST_STEPS if search.is_whole else 1
        )
        sound = self._sound_optima(polished, votes, references, take(states.hyper, 0))
        rivals = [index for index in sound if index < len(votes)] if 0 in sound else []
        if self._is_constrained or self.hint is not None:
            best = yield from self._judge_each(search, ranked, polished, list(sound))
            top = take(ranked, slice(1))
            if self.needs_bound and not search.is_whole:  # it may be that of a sample
                top = yield from search.climb_on(search.whole, Starts.of(top))
            bound = top.objective[0]
        else:
            best, bound = yield from self._judge(search, ranked, states, polished.states, rivals)
        listed = sorted(sound, key=lambda index: (index != best, -polished.states.objective[index]))
        optima = self._listed(polished, [sound[index] for index in listed], listed)
        if best is None:
            top, state = take((ranked, states), slice(1))
            if not search.is_whole:
                top = state = yield from search.climb_on(search.whole, Starts.of(top))
            bound = top.objective[0]
            optima.insert(
                0, (yield from self._regularised(search, stage, Starts.of(state), votes[0]))
            )
        return Fitted(optima, float(np.quantile(found.shortfalls, 0.5, method="higher")), bound)

    def _sound_optima(
        self, polished: Polished, votes: NDArray, references: list[NDArray | None], hyper: Hyper
    ) -> dict[int, int]:
        """Votes, by run. Runs to one optimum are judged once, by the one from the best basin."""
        ends, count, model = polished.states, len(references), self.run.model
        is_searched = np.array([reference is not None for reference in references])
        is_sound = self._is_sound(polished) & (is_searched | (ends.status == Status.CONVERGED))
        scores = np.where(is_sound, ends.objective, -np.inf)
        votes = np.r_[votes, np.zeros(count, int)][:count]
        runs, votes = climbs.distinct(
            ends.parameters, ends.counts, scores, votes, count, -np.arange(count, dtype=float)
        )
        return {
            index: total
            for index, total in zip(runs, votes, strict=True)
            if model.prior is not None
            or is_regular(model, take(polished, index), references[index], hyper)
        }

    def _judge(
        self, search: Search, ranked: EMState, states: EMState, polished: EMState, rivals: list[int]
    ) -> Work[tuple[int | None, float]]:
        """The run to return, if the best basin has a sound optimum; and that basin's bound."""
        # The prior would count against a family's own values at their limits, in any basin.
        parameters = take(polished.parameters, rivals)._replace(
            family=take(states.parameters.family, rivals)
        )
        ends = Starts(parameters, take(states.hyper, rivals))
        best = 0 if rivals else None
        if search.is_whole:
            model = self.run.model
            if rivals and self.tol > 0 and model.prior is None and model.components.ridge is None:
                there = yield from self._bound_at(search, search.exact, take(ends, [0]), 1)
                best = 0 if there.objective[0] > states.objective[0] - policy.SAME_BASIN else None
            return best, ranked.objective[0]
        if len(rivals) < (1 if self.needs_bound else 2):
            return best, np.nan
        # The ranking on all rows was cut short, so judge the runs again where they ended.
        judged = yield from self._bound_at(search, search.whole, ends, 3)
        highest = search.scores(judged).argmax()
        return rivals[highest], judged.objective[highest]

    def _judge_each(
        self, search: Search, ranked: EMState, polished: Polished, sound: list[int]
    ) -> Work[int | None]:
        """For optima outside the search's basins, where a constraint or a hint leads EM.

        The best basin itself competes too, unless a constraint alone has moved EM from it.
        """
        ends = take(polished.states.parameters, sound)
        if not (self._is_constrained and 0 in sound) and not is_empty(ranked)[0].any():
            ends = concatenate([ends, take(ranked.parameters, [0])])
        if len(ends.means) < 2:
            return sound[0] if sound else None
        first = take(ranked, np.zeros(len(ends.means), int))
        starts = Starts(ends._replace(family=first.parameters.family), first.hyper)
        scores = search.scores((yield from self._bound_at(search, search.whole, starts, 3)))
        # Any optimum near that basin climbs back into it, so a tie says nothing.
        scores[len(sound) :] += -policy.SAME_BASIN if 0 in sound else 1
        if self.hint is not None:
            holds_mass = scores[: len(sound)] >= scores.max() - policy.MARGIN
            scores = np.r_[np.where(holds_mass, polished.states.objective[sound], -np.inf), -1e300]
        return [*sound, None][scores.argmax()]

    def _bound_at(self, search: Search, stage: Stage, ends: Starts, n_steps: int) -> Work[EMState]:
        """Near these optima. Beside errors a sound one can be singular, where the bound is far
        below its mass; so there the climb begins wider, and goes to the top."""
        components = self.run.model.components
        if components.errors is None:
            return search.climb_on(stage, ends, n_steps)
        whitener = components.widened(ends.parameters.whitener, components.errors.typical / 3)
        wider = self.run.model.held_in_each(ends.parameters._replace(whitener=whitener))
        return search.climb_on(stage, ends._replace(parameters=wider))

    def _regularised(
        self, search: Search, stage: Stage, start: Starts, votes: int
    ) -> Work[Optimum]:
        max_iter = self.max_iter if self.tol > 0 else None
        settled = yield from search.climb_on(search.exact, start, max_iter)
        scored = yield from climbs.polish(stage, self._estimates(search, settled), Limits(0, 0))
        (optimum,) = self._listed(scored, [votes], [0])
        converged = self.tol > 0 and settled.status[0] == Status.CONVERGED
        return optimum._replace(
            is_empty=is_empty(settled)[0], converged=converged, regularised=True
        )

    def _has_odd_weights(self) -> bool:
        """Whether the weights' total means nothing: they are too light, or no counts. BIC, which
        goes with the bound, takes even those as counts."""
        run, weights = self.run, self.run.rows.weights
        if weights is None or run.total_weight <= run.n_rows or self.needs_bound:
            return run.total_weight < run.n_rows
        return bool(agreed((weights % 1).any(), run.devices))

    def _with_unit_weights(self, start: Parameters | None) -> Work[Fitted]:
        """Maximum likelihood ignores the weights' total, but the search would not."""
        run, unit = self.run, self.run.total_weight / self.run.n_rows
        assert run.rows.weights is not None
        rows = run.rows.with_extras(sample_weight=run.rows.weights / unit)
        overview = rows if run.overview is run.rows else run.overview
        scaled = replace(run, rows=rows, overview=overview, total_weight=run.n_rows)
        fitted = yield from replace(self, run=scaled).work(start)
        optima = [
            o._replace(log_likelihood=unit * o.log_likelihood, history=unit * o.history)
            for o in fitted.optima
        ]
        return fitted._replace(optima=optima, search_error=unit * fitted.search_error)

    def _estimates(self, search: Search, states: EMState) -> Starts:
        model, structure = self.run.model, search.structure
        parameters = estimate(search.model, states)
        if model.components.ridge is not None and model.components.fixed.whitener is None:
            wider = structure.covariance(parameters.whitener) + structure.from_diagonal(
                model.components.ridge
            )
            parameters = parameters._replace(whitener=structure.whitener(wider))
        return Starts(parameters, model.prior and states.hyper)

    def _polish(self, stage: Stage, starts: Starts, min_iter: int = 0) -> Work[Polished]:
        limits = Limits(self.max_iter, self.tol, min(min_iter, self.max_iter - 1))
        polished = yield from climbs.polish(stage, starts, limits)
        polished = agreed(polished, self.run.devices)
        if self.run.dtype == "float32" and polished.states.status[0] == Status.IMPRECISE:
            raise ValueError("A component is too thin for float32. Leave dtype unset.")
        return polished

    @property
    def _is_constrained(self) -> bool:
        return self.run.model.components.constraint is not None

    @property
    def _needs(self) -> Needs | None:
        # Some runs collapse, which float32 cannot tell from its own rounding; nor can it resolve
        # a very fine tolerance.
        return Needs(float64_size=np.inf if self.tol < 1e-9 else 2**17) if self.tol > 0 else None

    def _is_sound(self, polished: Polished) -> Bool[NDArray, " C"]:
        """Whether a run has neither collapsed nor, in converging, left a component empty."""
        states = polished.states
        is_sound = np.isfinite(scores_of(states))
        if self.run.model.prior is None and self.tol > 0:
            is_sound &= ~is_empty(states).any(1)
        return is_sound

    def _listed(self, polished: Polished, votes: list[int], runs: list[int]) -> list[Optimum]:
        states = polished.states
        return [
            Optimum(
                with_expected_weights(*take((states.parameters, states.group_counts), index)),
                is_empty(states)[index],
                float(states.log_likelihood[index]),
                polished.histories[index, : states.n_iter[index] + 1].copy(),
                states.status[index] == Status.CONVERGED,
                int(count),
                False,
            )
            for index, count in zip(runs, votes, strict=True)
        ]
