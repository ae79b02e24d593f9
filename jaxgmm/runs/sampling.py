"""A whole sampling run: from the rows to the kept draws, and onwards from there."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgmm.kernels.gibbs import Draw
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.target import Modes
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, repeat
from jaxgmm.runs.methods import prior_function
from jaxgmm.runtime.driver import Checkpoint, Driver, Schedule
from jaxgmm.runtime.hosts import agreed
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import Batch, Stage, Work, run_alone
from jaxgmm.search.chains import Agreement, start_chains
from jaxgmm.search.climbs import Starts
from jaxgmm.search.finder import Search
from jaxgmm.search.policy import Policy

_ADVICE = "Lower n_chains or n_draws; thin keeps fewer draws of a long run."


class Trace(NamedTuple):
    draws: Draw
    """Leaves are `[chain, draw, ...]`."""
    checkpoint: Checkpoint
    thin: int
    agreement: Agreement | None = None
    modes: Modes | None = None
    init: Parameters | None = None
    """The user's start, whose order the components keep."""


class Request(NamedTuple):
    key: random.Key
    plan: Policy
    n_chains: int
    schedule: Schedule
    progress: bool | None
    init: Parameters | None = None


def require_room(run: Run, schedule: Schedule, n_chains: int) -> None:
    schedule.require_possible(n_chains, run.algorithm.empty_record(run.model), _ADVICE)


def sample_alone(run: Run, request: Request, may_stop_early: bool) -> Trace:
    """With `may_stop_early`, Ctrl-C gives the finished draws."""
    require_room(run, request.schedule, request.n_chains)
    stage = run.stage(request.n_chains)
    with stage.driver.compiling():  # without jumps, which would double the time
        return run_alone(sampling_work(run, request, stage, may_stop_early))


def sampling_work(
    run: Run, request: Request, stage: Stage, may_stop_early: bool = False
) -> Work[Trace]:
    search_key, chain_key = random.subkeys(agreed(request.key, run.devices), 2)
    agreement = modes = None
    if request.init is None:
        can_jump = run.algorithm.traits.can_jump and run.model.components.family.is_conjugate
        search = Search(run, search_key, request.plan)
        starts, agreement, modes = yield from start_chains(search, request.n_chains, can_jump)
    else:
        starts = Starts(repeat(request.init, request.n_chains), None)
    chains: tuple = random.subkeys(chain_key, request.n_chains), *starts
    if coordinates := prior_function(run):
        from jaxgmm.runs.hmc import start_inside

        parameters, positions = start_inside(
            run, coordinates, starts.parameters, request.init is None
        )
        chains = chains[0], parameters, starts.hyper, positions
    options = request.schedule, request.progress, may_stop_early
    stage = stage if modes is None else replace(stage, modes=modes)
    draws, checkpoint = yield Batch(stage, _sample, chains, options)
    checkpoint = checkpoint._replace(step=checkpoint.step[0])
    return Trace(draws, checkpoint, request.schedule.thin, agreement, modes, request.init)


def resume_sampling(run: Run, trace: Trace, n_draws: int, progress: bool | None) -> Trace:
    if (coordinates := prior_function(run)) and coordinates.function is None:
        raise ValueError("A file holds no code. To resume, use gm.load(path, prior=the_function).")
    if run.devices is None and run.n_rows != len(run.rows.values):
        raise ValueError(
            "This file holds only one host's rows, so the run cannot be resumed from it."
        )
    n_chains, n_kept = trace.draws.log_likelihood.shape
    # Old and new draws are held twice while they are joined.
    require_room(
        run, Schedule(int(trace.checkpoint.step), n_kept + n_draws, trace.thin), 2 * n_chains
    )
    driver = replace(run.stage(n_chains), modes=trace.modes).driver
    outcome = driver.run(trace.checkpoint, Schedule(0, n_draws, trace.thin), progress)
    return trace._replace(
        draws=concatenate([trace.draws, outcome.records], axis=1), checkpoint=outcome.checkpoint
    )


def _sample(
    driver: Driver, chains: tuple, schedule: Schedule, progress: bool | None, may_stop_early: bool
) -> tuple[Draw, Checkpoint]:
    outcome = driver.run(driver.start(*chains), schedule, progress)
    checkpoint, draws, _ = outcome if may_stop_early else outcome.whole()
    return draws, checkpoint._replace(step=np.full(len(checkpoint.keys), checkpoint.step))
