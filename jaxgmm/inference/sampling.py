"""A whole sampling run: from the rows to the kept draws, and onwards from there."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.inference.driver import Checkpoint, Driver, Schedule
from jaxgmm.inference.em import EMState
from jaxgmm.inference.em_runs import map_problem, run_em
from jaxgmm.inference.momentum import MomentumEM
from jaxgmm.inference.placement import agreed
from jaxgmm.inference.pruning import Polisher
from jaxgmm.inference.sampler import Draw, Sampler
from jaxgmm.inference.search import LONG_RUN, Search
from jaxgmm.inference.starts import Ancestry, Starts, find_starts
from jaxgmm.inference.task import Task
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.problem import Modes
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, repeat

_ADVICE = "Lower n_chains or n_draws; thin keeps fewer draws of a long run."


class Trace(NamedTuple):
    draws: Draw
    """Leaves are `[chain, draw, ...]`."""
    checkpoint: Checkpoint
    ancestry: Ancestry | None = None
    modes: Modes | None = None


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
        task = Task.create(kernel, table, dtype, devices)
        kernel = kernel.sized_for(n_chains, task.n_rows, table.values.shape[1])
        return cls(replace(task, kernel=kernel), table, n_chains, thin)

    @property
    def kernel(self) -> Sampler:
        assert isinstance(self.task.kernel, Sampler)
        return self.task.kernel

    def require_possible(self, n_warmup: int, n_draws: int, n_copies: int = 1) -> None:
        record = self.task.kernel.empty_record(self.task.problem)
        Schedule(n_warmup, n_draws, self.thin).require_possible(
            n_copies * self.n_chains, record, _ADVICE
        )

    def run(
        self,
        key: random.Key,
        start: Parameters | None,
        n_warmup: int,
        n_draws: int,
        progress: bool | None,
    ) -> Trace:
        self.require_possible(n_warmup, n_draws)
        start_key, chain_key = random.subkeys(agreed(key, self.task.devices), 2)
        driver = self.task.driver(self.n_chains)
        if start is None:
            with driver.compiling():  # without jumps, which would double the time
                starts = self._find_starts(start_key)
        else:
            starts = Starts(repeat(start, self.n_chains))
        driver = _with_modes(driver, starts.modes)
        checkpoint = driver.start(random.subkeys(chain_key, self.n_chains), starts.parameters)
        outcome = driver.run(checkpoint, Schedule(n_warmup, n_draws, self.thin), progress)
        return Trace(outcome.records, outcome.checkpoint, starts.ancestry, starts.modes)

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
        driver = _with_modes(self.task.driver(self.n_chains), trace.modes)
        outcome = driver.run(trace.checkpoint, Schedule(0, n_draws, self.thin), progress)
        return trace._replace(
            draws=concatenate([trace.draws, outcome.records], axis=1), checkpoint=outcome.checkpoint
        )

    def _find_starts(self, key: random.Key) -> Starts:
        task, (pool_key, search_key) = self.task, random.subkeys(key, 2)
        search = task.search(pool_key)
        starts = find_starts(
            search, task.problem, search_key, self.n_chains, self._polisher(search)
        )
        parameters = self.kernel.arrange_starts(starts.parameters, task.overview)
        return Starts(parameters, starts.ancestry, starts.modes if self.kernel.can_jump else None)

    def _polisher(self, search: Search) -> Polisher:
        task = self.task
        em = MomentumEM(task.kernel.n_components, covariance_type=task.kernel.covariance_type)
        on_all_rows = replace(task, kernel=em, problem=map_problem(task.problem), dtype=None)
        driver = cache(partial(on_all_rows.driver, 2))  # most runs never need it
        n_steps = int(np.clip(1e9 / on_all_rows.step_cost, 12, 50))

        def run(starts: Parameters) -> EMState:
            if search.is_whole:
                return search.states(starts, LONG_RUN)
            outcome = run_em(driver(), starts, n_steps, 0.02 / task.total_weight)
            return agreed(outcome.checkpoint.states, task.devices)

        return Polisher(run, em.structure, task.total_weight)


def _with_modes(driver: Driver, modes: Modes | None) -> Driver:
    return replace(driver, problem=driver.problem._replace(modes=driver.placement.put(modes)))
