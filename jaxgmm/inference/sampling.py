"""A whole sampling run: from the rows to the kept draws, and onwards from there."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxgmm.inference import starts
from jaxgmm.inference.driver import Checkpoint, Driver, Schedule
from jaxgmm.inference.placement import place
from jaxgmm.inference.sampler import Draw, Sampler
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import ladder_for
from jaxgmm.model.problem import Problem
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, take

_ADVICE = "Lower n_chains or n_draws; thin keeps fewer draws of a long run."


class Trace(NamedTuple):
    draws: Draw
    """Leaves are `[chain, draw, ...]`."""
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Job:
    kernel: Sampler
    problem: Problem
    """Everything but the rows."""
    table: Table
    """The rows as the user gave them."""
    rows: Table
    """The rows that the kernel sees."""
    n_chains: int
    thin: int
    dtype: str | None

    @classmethod
    def create(
        cls, kernel: Sampler, table: Table, n_chains: int, thin: int, dtype: str | None
    ) -> "Job":
        # A copy, so that changing the caller's array later cannot change a resumed run.
        table = table.take(np.arange(len(table.values)))
        rows = kernel.training_rows(table)
        kernel = kernel.sized_for(n_chains, rows)
        return cls(kernel, kernel.make_problem(rows), table, rows, n_chains, thin, dtype)

    def resume(self, trace: Trace, n_draws: int, progress: bool | None) -> Trace:
        n_held, checkpoint = trace.draws.log_likelihood.shape[1], trace.checkpoint
        # Old and new draws are held twice while they are joined.
        record = self.kernel.empty_record(self.problem)
        Schedule(0, 2 * (n_held + n_draws), self.thin).require_possible(
            self.n_chains, record, _ADVICE
        )
        outcome = self._driver().run(checkpoint, Schedule(0, n_draws, self.thin), progress)
        return Trace(concatenate([trace.draws, outcome.records], axis=1), outcome.checkpoint)

    def run(
        self,
        key: random.Key,
        start: Parameters | None,
        n_warmup: int,
        n_draws: int,
        progress: bool | None,
    ) -> Trace:
        schedule = Schedule(n_warmup, n_draws, self.thin)
        schedule.require_possible(self.n_chains, self.kernel.empty_record(self.problem), _ADVICE)
        pool_key, start_key, chain_key = random.subkeys(key, 3)
        keys = random.subkeys(chain_key, self.n_chains)
        driver = self._driver()
        if start is None:
            with ThreadPoolExecutor(1) as background:
                # Compiling is the larger part of a small run, and need not wait for the starts.
                if self.kernel.shares_first_state:
                    background.submit(driver.compile)
                pool = starts.make_pool(
                    self.kernel, self.rows, self.problem.columns.units, pool_key
                )
                parameters = starts.chain_starts(
                    self.kernel, self.problem, pool, start_key, self.n_chains
                )
        else:
            parameters = take(take(start, None), np.zeros(self.n_chains, int))
        outcome = driver.run(driver.start(keys, parameters), schedule, progress)
        return Trace(outcome.records, outcome.checkpoint)

    def _driver(self) -> Driver:
        kernel, shape = self.kernel, self.rows.values.shape
        placement = place(
            kernel.structure, kernel.n_components, shape, self.n_chains, kernel.can_share_cores
        )
        ladder = ladder_for(self.dtype or kernel.default_dtype, self.n_chains * shape[0])
        return Driver(kernel, placement.load(self.problem, self.rows), placement, ladder)
