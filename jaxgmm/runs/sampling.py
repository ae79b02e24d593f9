"""A whole sampling run: from the rows to the kept draws, and onwards from there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from jaxgmm.model.parameters import Parameters
from jaxgmm.model.target import Marginal
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import repeat
from jaxgmm.runs import budget, tuning
from jaxgmm.runs.budget import Costs
from jaxgmm.runs.methods import prior_function
from jaxgmm.runs.trace import Trace, no_draws
from jaxgmm.runtime.driver import MOST_STEPS, Checkpoint, Driver, Outcome, Schedule
from jaxgmm.runtime.hosts import agreed
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import Batch, Stage, Work, advance, run_alone
from jaxgmm.search.chains import start_chains
from jaxgmm.search.climbs import Starts
from jaxgmm.search.finder import Search
from jaxgmm.search.policy import Policy

DEFAULT_SCHEDULE = Schedule(500, 1000)
_ADVICE = "Lower n_chains or n_draws; thin keeps fewer draws of a long run."
_PILOT = Schedule(10, 90)
"""The first steps of a warm-up, which show how slowly plain sweeps mix."""
_SLOW = 8
"""An autocorrelation time from which HMC can pay."""
_KEPT_SHARE = 0.8
"""When a run is lengthened, the rest of its draws so far join the warm-up."""
_FAR = 4
"""A run that must be this many times longer looks for better moves."""
_REPAID = 4
"""How many times its own work a round must be, for tuning to come before it."""


class Request(NamedTuple):
    key: random.Key
    plan: Policy
    n_chains: int
    schedule: Schedule
    init: Parameters | None = None


Report = Callable[[Callable[[], Trace]], None]
"""Called often with a way to get the run so far."""


def require_room(run: Run, schedule: Schedule, n_chains: int) -> None:
    schedule.require_possible(n_chains, run.algorithm.empty_record(run.model), _ADVICE)


@dataclass(frozen=True)
class Sampling:
    """What comes next depends only on the trace, so a run can go on from any that it reports."""

    run: Run
    request: Request
    shortfall: Callable[[Trace], float] | None = None
    """For an automatic run: roughly how many times longer it must be; 0 if it should end."""
    report: Report | None = None

    @cached_property
    def stage(self) -> Stage:
        return self.run.stage(self.request.n_chains)

    def work(self, trace: Trace | None = None) -> Work[Trace]:
        if trace is None:
            trace = yield from self._start()
        if trace.warm_at is None:
            trace = yield from self._choose_moves(self._reported(trace))
        while True:
            trace = yield from self.fill(self._reported(trace), self.request.schedule.n_kept)
            if (longer := (yield from self._lengthen(self._reported(trace)))) is None:
                return trace
            trace = longer

    def fill(self, trace: Trace, n_draws: int) -> Work[Trace]:
        """Finish the warm-up, and go on until there are so many draws."""
        n_warmup = max((trace.warm_at or 0) - int(trace.checkpoint.step), 0)
        schedule, report = Schedule(n_warmup, n_draws - trace.n_draws, trace.thin), self.report

        def watch(outcome: Callable[[], Outcome]) -> None:
            assert report is not None
            report(lambda: trace.extended(outcome()))

        outcome = yield from advance(
            replace(self.stage, moves=trace.moves),
            trace.checkpoint,
            schedule,
            report and watch,
            self._work_of(trace, schedule.n_steps) > budget.WORTH_COMPILING / 8,
        )
        return trace.extended(outcome)

    def _start(self) -> Work[Trace]:
        run, request = self.run, self.request
        search_key, chain_key = random.subkeys(agreed(request.key, run.devices), 2)
        agreement = modes = None
        if request.init is None:
            can_jump = run.algorithm.traits.can_jump and run.model.components.is_conjugate
            can_jump &= not run.model.n_groups_of_rows  # whose common weights suit one mode only
            starts, agreement, modes = yield from start_chains(
                Search(run, search_key, request.plan),
                request.n_chains,
                can_jump and request.schedule.n_warmup > 0,
            )
        else:
            starts = Starts(repeat(request.init, request.n_chains), None)
        chains: tuple = random.subkeys(chain_key, request.n_chains), starts.parameters, starts.hyper
        if coordinates := prior_function(run):
            from jaxgmm.runs.hmc import start_inside

            parameters, positions = start_inside(
                run, coordinates, starts.parameters, request.init is None
            )
            chains = chains[0], parameters, starts.hyper, positions
        checkpoint = Checkpoint.at(0, (yield Batch(self.stage, _start, chains)))
        draws = no_draws(run.algorithm.empty_record(run.model), request.n_chains)
        return Trace(draws, checkpoint, request.schedule.thin, agreement, modes, request.init)

    def _choose_moves(self, trace: Trace) -> Work[Trace]:
        """It does not depend on how many draws follow, so a resumed run equals a longer one."""
        n_warmup, costs = self.request.schedule.n_warmup, self._costs
        affordable = self._work_of(trace, DEFAULT_SCHEDULE.n_steps)
        is_worth_a_look = costs.rows > budget.LARGE_PASS and n_warmup >= _PILOT.n_steps
        if is_worth_a_look and (most_modes := self._most_modes(affordable)):
            stage = replace(self.stage, moves=trace.moves)
            checkpoint, pilot = yield from advance(stage, trace.checkpoint, _PILOT)
            trace = trace._replace(checkpoint=checkpoint)
            if agreed(tuning.slowness(pilot.parameters), self.run.devices) > _SLOW:
                trace = _with_marginal(trace, (yield from self._tune(trace, most_modes)))
        work = self._work_of(trace, self.request.schedule.n_steps)
        return trace._replace(warm_at=n_warmup, work=work)

    def _lengthen(self, trace: Trace) -> Work[Trace | None]:
        """The start of an automatic run's next round, if it needs one and can afford it."""
        if self.shortfall is None or not (
            shortfall := float(agreed(self.shortfall(trace), self.run.devices))
        ):
            return None
        first = self._work_of(trace, self.request.schedule.n_steps)
        limit = self.request.plan.effort * max(budget.LIMIT, budget.LEAST_LIMIT * first)
        length, steps_left = trace.n_draws * trace.thin, MOST_STEPS - int(trace.checkpoint.step)
        each = self._work_of(trace, length)
        affordable = min((limit - trace.work) / each, steps_left / length - 1) + _KEPT_SHARE
        if (growth := budget.choose_growth(shortfall, affordable)) < 2:
            return None
        work = (growth - _KEPT_SHARE) * each
        needed = shortfall * each
        # Other moves begin the draws afresh, which needs room for a round as long as the last.
        if shortfall > _FAR and needed > budget.WORTH_COMPILING and affordable > _FAR:
            trace, changed = yield from self._reconsider(trace, needed, work / _REPAID)
            if changed is not None:
                return self._restarted(changed, max(work / _FAR, 1.5 * each))
        kept = trace.thinned(growth, int(_KEPT_SHARE * trace.n_draws / growth))
        return kept._replace(work=trace.work + work)

    def _reconsider(
        self, trace: Trace, needed: float, spare: float
    ) -> Work[tuple[Trace, Trace | None]]:
        """The trace, charged for any tuning; and the same with other moves, if they may be better.

        Accepted moves need not help, so plain sweeps and tuned ones compete by the work that each
        last seemed to need. A short round understates that, which gives the loser another chance.
        """
        is_behind = trace.rival_needs is None or needed > trace.rival_needs
        if trace.marginal is not None and trace.rival_needs is not None and is_behind:
            return trace, _with_marginal(trace, None)._replace(rival_needs=needed)
        most_modes = self._most_modes(spare)
        if not most_modes or (trace.marginal is None and not is_behind):
            return trace, None
        marginal = yield from self._tune(trace, most_modes)
        n_modes = 1 if marginal is None else int((marginal.shares > 0).sum())
        trace = trace._replace(work=trace.work + tuning.work_of(self._costs, n_modes))
        if marginal is None:
            return trace, None
        rival_needs = needed if trace.marginal is None else trace.rival_needs
        return trace, _with_marginal(trace, marginal)._replace(rival_needs=rival_needs)

    def _restarted(self, trace: Trace, work: float) -> Trace:
        """With new moves, all draws so far were warm-up. They may need a far shorter round."""
        thin = max(round(work / self._work_of(trace, trace.n_draws)), 1)
        n_warmup = trace.n_draws * thin // 10
        return trace.thinned(1, 0)._replace(
            thin=thin,
            warm_at=int(trace.checkpoint.step) + n_warmup,
            work=trace.work + self._work_of(trace, n_warmup + trace.n_draws * thin),
        )

    def _tune(self, trace: Trace, most_modes: int) -> Work[Marginal | None]:
        key = random.subkeys(agreed(self.request.key, self.run.devices), 2)[0]
        return tuning.tune(
            Search(self.run, key, self.request.plan),
            replace(self.stage, moves=trace.moves),
            trace.checkpoint,
            trace.draws.parameters if trace.n_draws else None,
            self._costs,
            most_modes,
        )

    def _most_modes(self, work: float) -> int:
        """How many can be approximated with so much work."""
        if not self.run.algorithm.traits.can_sum_labels or self.run.n_dead:
            return 0
        return min(int(work / self._costs.approximation), tuning.MOST_MODES)

    def _work_of(self, trace: Trace, n_steps: int) -> float:
        return n_steps * self.request.n_chains * self._costs.step(trace.marginal)

    def _reported(self, trace: Trace) -> Trace:
        if self.report is not None:
            self.report(lambda: trace)
        return trace

    @cached_property
    def _costs(self) -> Costs:
        return Costs.of(self.run)


def sample_alone(sampling: Sampling, trace: Trace | None = None) -> Trace:
    require_room(sampling.run, sampling.request.schedule, sampling.request.n_chains)
    with sampling.stage.driver.compiling():  # without jumps, which would double the time
        return run_alone(sampling.work(trace))


def resume_sampling(run: Run, trace: Trace, n_draws: int, report: Report) -> Trace:
    _require_resumable(run, trace, n_draws)
    keys, schedule = trace.checkpoint.keys, Schedule(0, n_draws, trace.thin)
    sampling = Sampling(run, Request(keys[0], Policy(), len(keys), schedule), None, report)
    return run_alone(sampling.fill(trace, trace.n_draws + n_draws))


def _require_resumable(run: Run, trace: Trace, n_draws: int) -> None:
    if (coordinates := prior_function(run)) and coordinates.function is None:
        raise ValueError("A file holds no code. To resume, use gm.load(path, prior=the_function).")
    if run.devices is None and run.n_rows != len(run.rows.values):
        raise ValueError(
            "This file holds only one host's rows, so the run cannot be resumed from it."
        )
    # Old and new draws are held twice while they are joined.
    schedule = Schedule(int(trace.checkpoint.step), trace.n_draws + n_draws, trace.thin)
    require_room(run, schedule, 2 * len(trace.checkpoint.keys))


def _with_marginal(trace: Trace, marginal: Marginal | None) -> Trace:
    checkpoint = tuning.with_tally(trace.checkpoint, marginal)
    return trace._replace(checkpoint=checkpoint, marginal=marginal)


def _start(driver: Driver, chains: tuple) -> tuple:
    return driver.start(*chains).chains
