"""A whole sampling run: from the rows to the kept draws, and onwards from there."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.inference.batches import Batch, Stage, Work, run_alone
from jaxgmm.inference.driver import Checkpoint, Driver, Schedule
from jaxgmm.inference.placement import agreed
from jaxgmm.inference.sampler import Draw, Sampler
from jaxgmm.inference.task import Task
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.problem import Modes
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, repeat
from jaxgmm.search.chains import Ancestry, start_chains
from jaxgmm.search.climbs import Starts
from jaxgmm.search.finder import Search
from jaxgmm.search.policy import Policy
from jaxgmm.shapes import NDArray

_ADVICE = "Lower n_chains or n_draws; thin keeps fewer draws of a long run."


class Trace(NamedTuple):
    draws: Draw
    """Leaves are `[chain, draw, ...]`."""
    checkpoint: Checkpoint
    ancestry: Ancestry | None = None
    modes: Modes | None = None
    init: Parameters | None = None
    """The user's start, whose order the components keep."""


class Request(NamedTuple):
    key: random.Key
    plan: Policy
    n_warmup: int
    n_draws: int
    progress: bool | None
    init: Parameters | None = None


@dataclass(frozen=True)
class Job:
    task: Task
    table: Table
    """The rows as the user gave them."""
    n_chains: int
    thin: int

    @classmethod
    def create(
        cls,
        kernel: Sampler,
        table: Table,
        n_chains: int,
        thin: int,
        dtype: str | None = None,
        devices: tuple[jax.Device, ...] | None = None,
    ) -> "Job":
        table = table.copy()  # later changes to the caller's array must not reach a resumed run
        task = Task.create(kernel.keeping_students(), table, dtype, devices)
        return cls(task, table, n_chains, thin)

    @property
    def kernel(self) -> Sampler:
        assert isinstance(self.task.kernel, Sampler)
        return self.task.kernel

    def require_possible(self, n_warmup: int, n_draws: int, n_copies: int = 1) -> None:
        record = self.task.kernel.empty_record(self.task.problem)
        Schedule(n_warmup, n_draws, self.thin).require_possible(
            n_copies * self.n_chains, record, _ADVICE
        )

    def run(self, request: Request, may_stop_early: bool) -> Trace:
        """With `may_stop_early`, Ctrl-C gives the finished draws."""
        self.require_possible(request.n_warmup, request.n_draws)
        stage = self.task.stage(self.n_chains)
        with stage.driver.compiling():  # without jumps, which would double the time
            return run_alone(self.work(request, stage, may_stop_early))

    def work(self, request: Request, stage: Stage, may_stop_early: bool = False) -> Work[Trace]:
        task, kernel = self.task, self.kernel
        search_key, chain_key = random.subkeys(agreed(request.key, task.devices), 2)
        ancestry = modes = None
        if request.init is None:
            problem = kernel.search_problem(task.problem, task.overview)
            search = Search(task, problem, search_key, request.plan)
            starts, ancestry, modes = yield from start_chains(
                search, self.n_chains, kernel.can_jump
            )
            starts = starts._replace(
                parameters=kernel.arrange_starts(starts.parameters, task.overview)
            )
        else:
            starts = Starts(repeat(request.init, self.n_chains), None)
        runs = random.subkeys(chain_key, self.n_chains), starts
        schedule = Schedule(request.n_warmup, request.n_draws, self.thin)
        options = schedule, request.progress, may_stop_early
        draws, checkpoint = yield Batch(_with_modes(stage, modes), _sample, runs, options)
        checkpoint = checkpoint._replace(step=checkpoint.step[0])
        return Trace(draws, checkpoint, ancestry, modes, request.init)

    def resume(self, trace: Trace, n_draws: int, progress: bool | None) -> Trace:
        self.kernel.require_resumable()
        if self.task.devices is None and self.task.n_rows != len(self.task.rows.values):
            raise ValueError(
                "This file holds only one host's rows, so the run cannot be resumed from it."
            )
        # Old and new draws are held twice while they are joined.
        self.require_possible(
            int(trace.checkpoint.step), trace.draws.log_likelihood.shape[1] + n_draws, 2
        )
        driver = _with_modes(self.task.stage(self.n_chains), trace.modes).driver
        outcome = driver.run(trace.checkpoint, Schedule(0, n_draws, self.thin), progress)
        return trace._replace(
            draws=concatenate([trace.draws, outcome.records], axis=1), checkpoint=outcome.checkpoint
        )


def _sample(
    driver: Driver,
    runs: tuple[NDArray, Starts],
    schedule: Schedule,
    progress: bool | None,
    may_stop_early: bool,
) -> tuple[Draw, Checkpoint]:
    keys, starts = runs
    outcome = driver.run(driver.start(keys, *starts), schedule, progress)
    checkpoint, draws, _ = outcome if may_stop_early else outcome.whole()
    return draws, checkpoint._replace(step=np.full(len(keys), checkpoint.step))


def _with_modes(stage: Stage, modes: Modes | None) -> Stage:
    return stage if modes is None else replace(stage, problem=stage.problem._replace(modes=modes))
