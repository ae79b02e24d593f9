"""The one driver of many chains or restarts: warm-up, thinning, precision and progress."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxgmm.inference.kernel import Kernel
from jaxgmm.inference.loop import loop_outputs, run_steps
from jaxgmm.inference.placement import CHAINS, Placement
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import TOLERANCE, Ladder, next_rung, rounding_error, step_down_error
from jaxgmm.model.prior import Hyper
from jaxgmm.model.problem import Problem
from jaxgmm.numerics.arrays import concatenate, repeat, take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.numerics.programs import Program, in_threads
from jaxgmm.shapes import Array, Int, NDArray, PyTree

_ROUND_SECONDS = 0.25  # between progress updates, and chances to stop on Ctrl-C
_CPU_BUFFER_BYTES, _BUFFER_BYTES = 2**22, 2**28


class Checkpoint(NamedTuple):
    """All that is needed to continue. Step t of a chain draws from ``offset_key(its key, t)``."""

    states: PyTree
    keys: Int[NDArray, "C 2"]
    rungs: Int[NDArray, " C"]
    """Each chain's position on the ladder of arithmetics."""
    step: Int[Array, ""]


class Schedule(NamedTuple):
    """After `n_warmup` steps, keep the last of every `thin`, `n_kept` times."""

    n_warmup: int
    n_kept: int
    thin: int = 1

    def require_possible(self, n_chains: int, record: PyTree, advice: str) -> None:
        n_steps = self.n_warmup + self.n_kept * self.thin
        # Searching for starts briefly holds the equivalent of some tens of records.
        n_bytes = n_chains * (self.n_kept + 30) * record_bytes(record)
        require_memory(n_bytes, f"Keeping {self.n_kept:,} steps of {n_chains:,} runs", advice)
        if n_steps >= 2**31:
            raise ValueError(f"A run can take at most {2**31 - 1:,} steps, not {n_steps:,}.")


class Outcome(NamedTuple):
    checkpoint: Checkpoint
    records: PyTree
    """Leaves are `[chain, kept step, ...]`."""
    interrupted: bool

    def whole(self) -> "Outcome":
        """For callers that have no use for a part of a run."""
        if self.interrupted:
            raise KeyboardInterrupt
        return self


@dataclass(frozen=True)
class Driver:
    kernel: Kernel
    problem: Problem
    placement: Placement
    ladder: Ladder
    owners: Int[NDArray, " C"] | None = None
    """For a stacked problem, which stays on the host: the position of each chain's own."""

    def start(
        self, keys: Int[NDArray, "C 2"], parameters: Parameters, hyper: Hyper | None = None
    ) -> Checkpoint:
        """Begin each chain at its own parameters, in arithmetic that can score them."""
        rungs = np.zeros(len(keys), int)
        with jax.enable_x64(True):  # as when it runs, or float64 would be judged as float32
            for arithmetic in self.ladder[:-1] if self.owners is None else ():
                rungs += (
                    rounding_error(self.kernel.structure, arithmetic, self._outline, parameters)
                    > TOLERANCE
                )
        states = self.kernel.first_states(keys, parameters, self._outline, self.map)
        states = states if hyper is None else states._replace(hyper=hyper)
        return Checkpoint(states, keys, rungs, np.int64(0))

    def map(self, function: Callable[..., PyTree], static: Hashable, per_chain: PyTree) -> PyTree:
        """Call ``function(static, per_chain, problem)`` group by group, and join the results."""
        n_chains, placement = len(jax.tree.leaves(per_chain)[0]), self.placement
        compiled = placement.program(function, static, brief=self.is_brief)

        def work(chains: NDArray) -> PyTree:
            return jax.device_get(
                compiled(placement.put_chains(take(per_chain, chains)), self.problem_of(chains))
            )

        results = in_threads(work, placement.groups(n_chains), placement.n_workers)
        return take(concatenate(results), slice(n_chains))

    def problem_of(self, chains: NDArray) -> Problem:
        return self.problem if self.owners is None else take(self.problem, self.owners[chains])

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Compile the loop in the background, which is the larger part of a small run."""
        with ThreadPoolExecutor(1) as background:
            background.submit(self._compile)
            yield

    def _compile(self) -> None:
        if self.kernel.shares_first_state and self.placement.axis is None:
            keys = np.zeros((self.placement.group_size, 2), np.uint32)
            blank = repeat(self.kernel.empty_parameters(self.problem), len(keys))
            states = self.kernel.first_states(keys, blank, self._outline, self.map)
            self.loop(0).compile((states, keys), self.problem, np.zeros(4, np.int32), np.float64(0))

    def loop(self, rung: int) -> Program:
        axis = CHAINS if self.placement.axis == CHAINS else None
        static = self.kernel.without_values(), self.ladder[rung], self.capacity, axis
        return self.placement.program(run_steps, *static, outputs=loop_outputs, brief=self.is_brief)

    @cached_property
    def is_brief(self) -> bool:
        return self.kernel.runs_briefly(*self._shape, self.placement.group_size)

    @property
    def _shape(self) -> tuple[int, int]:
        """Rows, with their padding, and columns."""
        *_, n_blocks, width, block_size = self.problem.data.blocks.rows.shape
        return n_blocks * block_size, width - 1

    @cached_property
    def capacity(self) -> int:
        """Records that one call can bring back, which bounds what a device holds of a long run."""
        group_bytes = self.placement.group_size * record_bytes(
            self.kernel.empty_record(self.problem)
        )
        return min(
            (_CPU_BUFFER_BYTES if self.placement.on_cpu else _BUFFER_BYTES) // group_bytes + 1, 1024
        )

    @cached_property
    def _outline(self) -> Problem:
        """The problem on the host, with only the shapes of its rows."""
        data = self.problem.data
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), data.blocks)
        outline = jax.device_get(self.problem._replace(data=data.without_rows()))
        return outline._replace(data=outline.data._replace(blocks=shapes))

    def run(
        self, checkpoint: Checkpoint, schedule: Schedule, progress: bool | None = False
    ) -> Outcome:
        """Advance every chain, until the schedule ends, all have finished, or Ctrl-C."""
        n_chains, step = len(checkpoint.keys), int(checkpoint.step)
        first_kept = step + schedule.n_warmup
        end = first_kept + schedule.n_kept * schedule.thin
        members = self.placement.groups(n_chains)
        groups = [
            _Group(chains, take(checkpoint.states, chains), checkpoint.rungs[chains].max(), False)
            for chains in members
        ]
        pace = self._pace(len(groups))
        run = _Run(self, checkpoint.keys, first_kept, schedule)
        interrupted = False
        bar = tqdm(
            total=end - step,
            unit="step",
            leave=False,
            disable=None if progress is None else not progress,
            delay=2 if progress is None else 0,
        )
        try:
            while step < end and not all(group.finished for group in groups):
                stop = min(step + pace, end)
                if stop > first_kept:  # stop on a kept step, from which a run can resume
                    stop += (first_kept - stop) % schedule.thin
                work = partial(run.advance, step, stop)
                groups, step = in_threads(work, groups, self.placement.n_workers), stop
                bar.update(step - int(checkpoint.step) - bar.n)
        except KeyboardInterrupt:
            if step <= first_kept:  # nothing to keep
                raise
            interrupted = True
        finally:
            bar.close()
        states = take(concatenate([g.states for g in groups]), slice(n_chains))
        rungs = np.repeat([group.rung for group in groups], self.placement.group_size)[:n_chains]
        n_kept = max(step - first_kept, 0) // schedule.thin
        records = jax.tree.map(lambda leaf: leaf[:n_kept].swapaxes(0, 1), run.records)
        return Outcome(
            Checkpoint(states, checkpoint.keys, rungs, np.int64(step)), records, interrupted
        )

    def _pace(self, n_groups: int) -> int:
        """Steps in a round. Results do not depend on it, so a rough cost will do."""
        nanoseconds = self.kernel.step_cost(*self._shape)
        nanoseconds *= n_groups * self.placement.group_size / self.placement.n_workers
        nanoseconds /= len(self.placement.devices) * (1 if self.placement.on_cpu else 200)
        return int(_ROUND_SECONDS * 1e9 / (nanoseconds + 2e4)) + 1


class _Group(NamedTuple):
    chains: Int[NDArray, " group"]
    states: PyTree
    rung: int
    finished: bool


class _Run:
    """One call of `Driver.run`: the compiled loop, and the host arrays that it fills."""

    def __init__(self, driver: Driver, keys: NDArray, first_kept: int, schedule: Schedule) -> None:
        self.driver, self.keys, self.first_kept, self.thin = driver, keys, first_kept, schedule.thin
        self.records = jax.tree.map(
            lambda leaf: np.empty((schedule.n_kept, len(keys), *leaf.shape), leaf.dtype),
            driver.kernel.empty_record(driver.problem),
        )

    def advance(self, step: int, stop: int, group: _Group) -> _Group:
        driver, thin = self.driver, self.thin
        chains, states, rung, finished = group
        problem = driver.problem_of(chains)
        real = slice(chains[0], chains[-1] + 1)
        while step < stop and not finished:
            slot = max(step - self.first_kept, 0) // thin
            origin = self.first_kept + slot * thin
            span = np.array(
                [step, min(stop, origin + driver.capacity * thin), origin, thin], np.int32
            )
            ease_below = np.float64(step_down_error(driver.ladder, rung))
            inputs = driver.placement.put_chains((states, self.keys[chains]))
            result = jax.device_get(driver.loop(rung)(inputs, problem, span, ease_below))
            states, step, finished = result.states, int(result.step), bool(result.finished)
            count = max(step - origin, 0) // thin
            for host, buffer in zip(
                *map(jax.tree.leaves, (self.records, result.buffer)), strict=True
            ):
                host[slot : slot + count, real] = buffer[:count, : real.stop - real.start]
            rung -= int(result.overprecise)
            if result.imprecise:
                rung = next_rung(driver.ladder, rung)
        return _Group(chains, states, rung, finished)


def record_bytes(record: PyTree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(record))
