"""Find the optima that hold the most posterior mass, at a cost that hardly grows with N."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgmm.data.coreset import coreset_size, draw_coreset
from jaxgmm.kernels.em import EMState
from jaxgmm.kernels.variational import Variational
from jaxgmm.model.hyper import with_dof
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, repeat, stack, take
from jaxgmm.rows.arithmetic import Needs
from jaxgmm.runtime.hosts import agreed, is_local
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import Stage, Work
from jaxgmm.search import climbs, policy
from jaxgmm.search.climbs import Limits, Starts, scores_of
from jaxgmm.search.lineages import Lineage, going_on
from jaxgmm.search.moves import Moves, Sites, is_empty
from jaxgmm.search.policy import LONG, MARGIN, SHORT, Policy, Stopping, same_score
from jaxgmm.search.widening import with_wide_intervals
from jaxgmm.shapes import Bool, Float, Int, NDArray


class Found(NamedTuple):
    states: EMState
    """The distinct optima, best first."""
    votes: Int[NDArray, " optima"]
    """How many seeds reached each, unaided by moves."""
    seeds: Parameters
    seed_ends: EMState
    """Where each seed's own climb ended."""
    shortfalls: Float[NDArray, " lineages"]
    """How far below the best bound each independent search ended, in terms of all rows."""


class Search:
    def __init__(self, run: Run, key: random.Key, plan: Policy) -> None:
        self.run, self.plan = run, plan
        self.model = model = run.conjugate_model()
        self.structure, algorithm = model.structure, Variational()
        sample_key, self.key = random.subkeys(key, 2)
        size = coreset_size(model.n_components, self.structure.width(model.n_columns))
        rows = draw_coreset(run.overview, size, run.columns.units, sample_key)
        self.is_whole, n_rows = rows is run.rows, len(rows.values)
        self.wave = plan.wave(model, n_rows)
        ranking = with_wide_intervals(model, run.columns, rows)
        devices = run.devices and tuple(filter(is_local, run.devices))
        sampled = replace(
            run,
            algorithm=algorithm,
            model=ranking,
            rows=rows,
            n_rows=n_rows,
            dtype=None,
            devices=devices,
        )
        n_proposals = self.wave.n_lineages * self.wave.n_proposals
        self.sample = self.whole = replace(sampled.stage(self.wave.n_seeds), most_runs=n_proposals)
        self.final = LONG
        if not self.is_whole:
            if not self.is_sparse:
                self.sample = replace(self.sample, model=_evenly_weighted(ranking))
            self.whole = replace(run, algorithm=algorithm, model=ranking).stage(
                policy.N_SURVIVORS, Needs()
            )
            self.final = plan.on_all_rows(model, run.n_rows)
        self.exact = self.whole if ranking is model else replace(self.whole, model=model)

    @property
    def is_sparse(self) -> bool:
        """Whether the prior expects some components to be empty, and any of them may be."""
        weights = self.model.weights
        if self.model.exchangeable is not None or weights.fixed is not None:
            return False
        is_low = np.max(self.model.first_hyper.concentration) < policy.SPARSE_CONCENTRATION
        return weights.rate is not None or bool(is_low)

    def find(self, start: Parameters | None = None) -> Work[Found]:
        """From seeds; or from one start, in which only empty components are placed anew."""
        guesses, seeds, met, ends = [], [], [], np.empty(0)
        for key in map(self._wave_key, itertools.count()):
            rng = np.random.default_rng(key)
            starts = yield from self._seeds(key, start)
            guesses.append(starts.parameters)
            seeds.append((yield from self._climb(self.sample, starts, SHORT)))
            scores = self.scores(seeds[-1])
            shares = np.array_split(np.arange(len(scores)), min(self.wave.n_lineages, len(scores)))
            best = [share[scores[share].argmax()] for share in shares]
            lineages = [Lineage(take(seeds[-1], i), scores[i]) for i in best]
            met += yield from self._improve(self.sample, lineages, SHORT, rng, start is None)
            ends = np.r_[ends, [lineage.score for lineage in lineages]]
            _require_a_survivor(ends)
            close = same_score(self.run.total_weight) if self.is_whole else MARGIN
            n_agreeing = int((ends > ends.max() - close).sum())
            if start is not None or self.plan.is_enough(self.wave, len(seeds), n_agreeing):
                break
        own = concatenate(seeds)
        votes = np.r_[np.ones(len(own.n_iter), int), *(np.zeros_like(m.n_iter) for m in met)]
        states, votes = self.leaders(concatenate([own, *met]), votes, 2 * self.wave.n_optima)
        if not self.is_whole:  # only a whole table's poorer optima are listed
            states, votes = take((states, votes), self.is_within(states, self._margin(self.sample)))
        states = yield from self._climb(self.sample, Starts.of(states), LONG)
        states, votes = self.leaders(states, votes, self.wave.n_optima)
        shortfalls = (ends.max() - ends) * self.run.total_weight / self._weight(self.sample)
        found = Found(states, votes, concatenate(guesses), own, shortfalls)
        return found if self.is_whole else (yield from self._rank_on_all_rows(found, rng))

    def settle(self, states: EMState) -> Work[EMState]:
        """Those optima that hold mass, best first, on all rows and with no interval widened."""
        if not self.is_whole:
            states = yield from self.climb_on(self.whole, Starts.of(states))
        states = yield from self.narrowed(take(states, self.is_within(states, MARGIN)))
        states, _ = self.leaders(states, states.n_iter, policy.MOST_OPTIMA)
        return take(states, self.is_within(states, MARGIN))

    def narrowed(self, states: EMState) -> Work[EMState]:
        """The same optima in the same order, under the model's own intervals."""
        if self.exact is self.whole:
            return states
        return (yield from self.climb_on(self.exact, Starts.of(states)))

    def climb_on(self, stage: Stage, starts: Starts, max_iter: int | None = None) -> Work[EMState]:
        """On all rows: `whole` has the bound that ranks optima, and `exact` the model's own."""
        stopping = self.final._replace(max_iter=max_iter or self.final.max_iter)
        return (yield from self._climb(stage, starts, stopping))

    def scores(self, states: EMState) -> Float[NDArray, " C"]:
        """The bound, and the policy's preference; but a stated scale or a sparse prior is taken at
        its word."""
        assert self.model.prior is not None and states.entropy is not None
        bounds = scores_of(states)
        if self.is_sparse or self.model.prior.rounding is None:
            return bounds
        counts = np.fmax(states.counts[..., : self.run.n_alive], 1e-300)
        entropy = np.where(np.isfinite(bounds), states.entropy, 0)
        return bounds + policy.preference(
            counts, entropy, self.structure.width(self.run.model.n_columns)
        )

    def is_within(self, states: EMState, margin: float) -> Bool[NDArray, " C"]:
        scores = self.scores(states)
        return scores > scores.max() - margin

    def leaders(self, states: EMState, votes: NDArray, most: int) -> tuple[EMState, NDArray]:
        scores = self.scores(states)
        _require_a_survivor(scores)
        chosen, votes = climbs.distinct(states.parameters, states.counts, scores, votes, most)
        return take(states, chosen), votes

    def _wave_key(self, number: int) -> random.Key:
        return random.subkeys(self.key, number + 1)[number]

    def _seeds(self, key: random.Key, start: Parameters | None) -> Work[Starts]:
        hyper, count = self.model.first_hyper, self.wave.n_seeds
        if start is not None:
            return repeat(Starts(start, hyper), 1)
        styles = np.resize(self.plan.styles, count)
        keys = random.subkeys(key, count)
        parameters = yield from climbs.draw_seeds(self.sample, keys, styles, self.run.n_alive)
        return Starts(parameters, self._varied(hyper, count))

    def _varied(self, hyper: Hyper | None, count: int) -> Hyper:
        """Copies, half of them with the most dof. Covariances that begin alike let rows change
        sides in wide tables; those that begin free let one component be far tighter."""
        assert self.model.prior is not None and hyper is not None
        if (most := self.model.prior.most_spare_dof) is None:
            return repeat(hyper, count)
        alike = with_dof(hyper, self.structure.width(self.run.model.n_columns) + 1 + most)
        return take(stack([hyper, alike]), (np.arange(count) // 4 + np.arange(count)) % 2)

    def _improve(
        self,
        stage: Stage,
        lineages: list[Lineage],
        stopping: Stopping,
        rng: np.random.Generator,
        may_rearrange: bool,
    ) -> Work[list[EMState]]:
        """Try moves while they help. Returns the good optima that were met on the way."""
        met: list[EMState] = []
        components = self.model.components
        if (
            components.fixed.means is not None
            or self.run.n_alive + components.family.n_backgrounds == 1
        ):
            return met
        sites, close = Sites.of(self.sample.rows, self.run.columns, rng), self._close(stage)
        count = self.wave.n_proposals if stage is self.sample else policy.MOST_FINALISTS
        for _ in range(self.wave.n_rounds):
            active, batches = [], []
            for lineage in going_on(lineages, close, self.wave.patience):
                state = lineage.state
                moves = Moves(self.structure, state, sites, rng)
                if proposals := moves.propose(
                    count - 1, lineage.stride, self.is_sparse, may_rearrange
                ):
                    # The optimum itself goes on too, or further steps alone would look like a gain.
                    proposals = self.model.with_even_groups(proposals, state.parameters.groups)
                    parameters = concatenate([take(state.parameters, None), proposals])
                    parameters = self.model.held_in_each(parameters)
                    batches.append(Starts(parameters, self._varied(state.hyper, count)))
                    active.append(lineage)
            if not active:
                break
            tried = yield from self._climb(stage, concatenate(batches), stopping)
            scores = self.scores(tried)
            for position, lineage in enumerate(active):
                own = slice(position * count, (position + 1) * count)
                lineage.choose(take(tried, own), scores[own], close)
            best = max(lineage.score for lineage in lineages)
            met.append(take(tried, scores > best - self._margin(stage)))
        return met

    def _rank_on_all_rows(self, found: Found, rng: np.random.Generator) -> Work[Found]:
        """A sample can misorder close optima, and miss what only all rows tell apart."""
        states, votes = take((found.states, found.votes), slice(policy.MOST_FINALISTS))
        count, may_change_count = len(votes), self.is_sparse or is_empty(states).any()
        if count <= policy.N_SURVIVORS and not may_change_count:  # the caller goes on with all
            return found._replace(states=states, votes=votes)
        states = yield from self.climb_on(self.whole, Starts.of(states))
        states, votes = self.leaders(states, votes, count)
        scores = self.scores(states)
        shortfalls = np.r_[found.shortfalls, scores[0] - scores[1:]]
        lineage = Lineage(take(states, 0), scores[0])
        met = yield from self._improve(self.whole, [lineage], self.final, rng, False)
        votes = np.r_[votes, *(np.zeros_like(m.n_iter) for m in met)]
        states, votes = self.leaders(concatenate([states, *met]), votes, policy.MOST_FINALISTS)
        is_close = self.is_within(states, MARGIN + policy.sample_noise(self.run.n_rows))
        states, votes = take((states, votes), is_close)
        return found._replace(states=states, votes=votes, shortfalls=shortfalls)

    def _climb(self, stage: Stage, starts: Starts, stopping: Stopping) -> Work[EMState]:
        tol = stopping.tol(self._weight(stage))
        states = yield from climbs.climb(stage, starts, Limits(stopping.max_iter, tol))
        return agreed(states, self.run.devices)

    def _weight(self, stage: Stage) -> float:
        return stage.rows.total_weight if stage is self.sample else self.run.total_weight

    def _close(self, stage: Stage) -> float:
        """A difference of scores that is not worth more work."""
        if stage is not self.sample:
            return 1.0
        weight = self._weight(stage)
        return policy.least_gain(weight) if self.is_whole else policy.sample_noise(weight) / 10

    def _margin(self, stage: Stage) -> float:
        is_rough = stage is self.sample and not self.is_whole
        return MARGIN + is_rough * policy.sample_noise(self._weight(stage))


def _require_a_survivor(scores: Float[NDArray, " C"]) -> None:
    if not np.isfinite(scores.max()):
        raise FloatingPointError(
            "Every start ended in a covariance that is too nearly singular for float64. "
            "Check x for wild values, or give a prior with a larger scale."
        )


def _evenly_weighted(model: Model) -> Model:
    """All rows may well support a component that a sample of them would leave empty."""
    first = model.first_hyper
    raised = np.maximum(first.concentration, policy.SAMPLE_CONCENTRATION * first.alive)
    return model._replace(weights=replace(model.weights, concentration=raised))
