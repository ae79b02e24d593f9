"""The one driver of many chains or restarts: warm-up, thinning, precision and progress."""

import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.kernels.algorithm import Algorithm
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.target import Target
from jaxgmm.numerics.arrays import concatenate, repeat, take
from jaxgmm.numerics.hardware import tracing_for
from jaxgmm.numerics.memory import require_memory
from jaxgmm.rows.arithmetic import TOLERANCE
from jaxgmm.rows.rounding_bound import rounding_error
from jaxgmm.runtime.hosts import spans_hosts
from jaxgmm.runtime.loop import loop_outputs, run_steps
from jaxgmm.runtime.pace import Pace
from jaxgmm.runtime.placement import CHAINS, Placement
from jaxgmm.runtime.programs import Program, own_settings
from jaxgmm.runtime.progress import task
from jaxgmm.runtime.records import Records, record_bytes
from jaxgmm.runtime.refinement import Arithmetics
from jaxgmm.runtime.sizes import runs_briefly, step_cost, step_latency
from jaxgmm.runtime.threads import in_threads
from jaxgmm.shapes import Array, Int, NDArray, PyTree

MOST_STEPS = 2**31 - 1


class Checkpoint(NamedTuple):
    """All that is needed to continue. Step t of a chain draws from ``offset_key(its key, t)``."""

    states: PyTree
    keys: Int[NDArray, "C 2"]
    levels: Int[NDArray, " C"]
    """Each chain's position among the `Arithmetics`."""
    step: Int[Array, ""]

    @classmethod
    def at(cls, step: int, chains: tuple) -> "Checkpoint":
        return cls._make((*chains, np.int64(step)))

    @property
    def chains(self) -> tuple:
        """The parts that have an axis of chains."""
        return self.states, self.keys, self.levels


class Schedule(NamedTuple):
    """After `n_warmup` steps, keep the last of every `thin`, `n_kept` times."""

    n_warmup: int
    n_kept: int
    thin: int = 1

    @property
    def n_steps(self) -> int:
        return self.n_warmup + self.n_kept * self.thin

    def require_possible(self, n_chains: int, record: PyTree, advice: str) -> None:
        # Searching for starts briefly holds the equivalent of some tens of records.
        n_bytes = n_chains * (self.n_kept + 30) * record_bytes(record)
        require_memory(n_bytes, f"Keeping {self.n_kept:,} steps of {n_chains:,} runs", advice)
        if self.n_steps > MOST_STEPS:
            raise ValueError(f"A run can take at most {MOST_STEPS:,} steps, not {self.n_steps:,}.")


class Outcome(NamedTuple):
    checkpoint: Checkpoint
    records: PyTree
    """Leaves are `[chain, kept step, ...]`."""


Watch = Callable[[Callable[[], Outcome]], None]
"""Called after each round with a way to get the run so far, from which it could go on."""


@dataclass(frozen=True)
class Driver:
    algorithm: Algorithm
    target: Target
    placement: Placement
    arithmetics: Arithmetics
    owners: Int[NDArray, " C"] | None = None
    """For a stacked target, which stays on the host: the position of each chain's own."""

    def start(
        self,
        keys: Int[NDArray, "C 2"],
        parameters: Parameters,
        hyper: Hyper | None = None,
        *more: PyTree,
    ) -> Checkpoint:
        """Begin each chain at its own parameters, in arithmetic that can score them."""
        levels = np.zeros(len(keys), int)
        with own_settings(), tracing_for(self.placement.hardware):  # to judge it as it will run
            for arithmetic in self.arithmetics.options[:-1] if self.owners is None else ():
                levels += rounding_error(self._outline, arithmetic, parameters) > TOLERANCE
        states = self._first_states(keys, parameters, more)
        states = states if hyper is None else states._replace(hyper=hyper)
        return Checkpoint(states, keys, levels, np.int64(0))

    def _first_states(self, keys: NDArray, parameters: Parameters, more: tuple = ()) -> PyTree:
        if not self.algorithm.shares_first_state(self.model) or self.owners is not None:
            return self.map(_first_state, (keys, parameters, more), self.algorithm)
        shared = self.algorithm.init(keys[0], take(parameters, 0), self._outline)
        return repeat(shared, len(keys))._replace(parameters=parameters)

    def map(self, function: Callable[..., PyTree], per_chain: PyTree, *static: Hashable) -> PyTree:
        """Call ``function(*static, one chain's, target)`` for every chain, group by group."""
        n_chains = len(jax.tree.leaves(per_chain)[0])
        placement = self.placement.widened(n_chains)
        compiled = placement.program(
            _for_each_chain, function, static, self._target_axis, brief=self.is_brief
        )

        def work(chains: NDArray) -> PyTree:
            return jax.device_get(
                compiled(placement.put_chains(take(per_chain, chains)), self.target_of(chains))
            )

        results = in_threads(work, placement.groups(n_chains), placement.n_workers)
        return take(concatenate(results), slice(n_chains))

    @cached_property
    def model(self) -> Model:
        """Any one chain's, for its shapes."""
        return self.target.model if self.owners is None else take(self.target.model, 0)

    def of_chains(self, chains: Int[NDArray, " C"]) -> "Driver":
        """For a checkpoint of only these."""
        if self.owners is None or len(chains) == len(self.owners):
            return self
        return replace(self, owners=self.owners[chains])

    def target_of(self, chains: NDArray) -> Target:
        if self.owners is None:
            return self.target
        if not self.placement.hardware.is_accelerator:
            return take(self.target, self.owners[chains])
        return self.placement.program(take)(self._stack_on_device, self.owners[chains])

    @cached_property
    def _stack_on_device(self) -> Target:
        return self.placement.put(self.target)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Compile the loop in the background, which is the larger part of a small run."""
        with ThreadPoolExecutor(1) as background:
            background.submit(self._compile)
            yield

    def _compile(self) -> None:
        if self.algorithm.shares_first_state(self.model) and self.placement.axis is None:
            keys = np.zeros((self.placement.group_size, 2), np.uint32)
            states = self._first_states(keys, repeat(self.target.model.blank(), len(keys)))
            self.loop(0).compile((states, keys), self.target, np.zeros(4, np.int32), np.float64(0))

    def loop(self, level: int) -> Program:
        axis = CHAINS if self.placement.axis == CHAINS else None
        static = (
            self.algorithm,
            self.arithmetics.options[level],
            self.capacity,
            axis,
            self._target_axis,
        )
        return self.placement.program(run_steps, *static, outputs=loop_outputs, brief=self.is_brief)

    @cached_property
    def is_brief(self) -> bool:
        return runs_briefly(
            self.algorithm.traits,
            self.target.model,
            self.target.data.shape[0],
            self.placement.group_size,
        )

    @property
    def _target_axis(self) -> int | None:
        return None if self.owners is None else 0

    @cached_property
    def capacity(self) -> int:
        """Records that one call can bring back, which bounds what a device holds of a long run."""
        each = max(record_bytes(self.algorithm.empty_record(self.model)), 1)
        most = self.placement.hardware.record_bytes
        return min(most // (each * self.placement.group_size) + 1, 1024)

    @cached_property
    def _outline(self) -> Target:
        """The target on the host, with only the shapes of its rows."""
        data = self.target.data
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), data.blocks)
        outline = jax.device_get(self.target._replace(data=data.without_rows()))
        return outline._replace(data=outline.data._replace(blocks=shapes))

    def run(
        self,
        checkpoint: Checkpoint,
        schedule: Schedule,
        watch: Watch | None = None,
    ) -> Outcome:
        """Advance every chain, until the schedule ends or all have finished."""
        n_chains, step = len(checkpoint.keys), int(checkpoint.step)
        states = self.algorithm.for_rows(checkpoint.states, self.target.data.shape[0])
        checkpoint, first_kept = checkpoint._replace(states=states), step + schedule.n_warmup
        end = first_kept + schedule.n_kept * schedule.thin
        groups = [
            _Group.of(checkpoint, chains, self.placement)
            for chains in self.placement.groups(n_chains)
        ]
        pace, record = self._pace(len(groups)), self.algorithm.empty_record(self.model)
        records = Records(record, schedule.n_kept, n_chains, self.placement)
        advance = _Advance(self, records, first_kept, schedule.thin)

        def outcome(groups: list[_Group], step: int) -> Outcome:
            states = take(concatenate(jax.device_get([g.states for g in groups])), slice(n_chains))
            levels = np.repeat([g.level for g in groups], self.placement.group_size)[:n_chains]
            kept = records.first(max(step - first_kept, 0) // schedule.thin)
            return Outcome(Checkpoint(states, checkpoint.keys, levels, np.int64(step)), kept)

        # A climb seldom takes all the steps that it may.
        name, total = (
            ("Fitting", None) if self.algorithm.traits.method == "em" else ("Sampling", end - step)
        )
        with task(name, total) as count:
            while step < end and not all(group.finished for group in groups):
                stop, began = min(step + pace.n_steps, end), time.monotonic()
                beyond_kept = max(stop - first_kept, 0) % schedule.thin
                if beyond_kept < stop - step:  # stop on a kept step, from which a run can resume
                    stop, beyond_kept = stop - beyond_kept, 0
                work = partial(advance.group, step, stop)
                groups = in_threads(work, groups, self.placement.n_workers)
                pace = pace.after(stop - step, time.monotonic() - began)
                count(stop - step)
                step = stop
                if watch is not None and not beyond_kept:
                    watch(partial(outcome, groups, step))
        return outcome(groups, step)

    def _pace(self, n_groups: int) -> Pace:
        traits, n_rows = self.algorithm.traits, self.target.data.shape[0]
        placement, latency = self.placement, 2e4
        nanoseconds = step_cost(traits, self.target.model, n_rows) * n_groups * placement.group_size
        nanoseconds /= placement.n_workers * len(placement.devices)
        if placement.devices[0].platform != "cpu":
            nanoseconds, latency = nanoseconds / 500, step_latency(traits, n_rows)
        # Hosts must make the same calls, so they cannot go by their clocks.
        is_timed = not spans_hosts(placement.devices)
        return Pace.guessed(nanoseconds + latency, n_groups / placement.n_workers, is_timed)


class _Group(NamedTuple):
    """Its states stay on the devices between calls."""

    chains: Int[NDArray, " group"]
    states: PyTree
    keys: Int[Array, "group 2"]
    level: int
    finished: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, chains: NDArray, placement: Placement) -> "_Group":
        states, keys, levels = take(checkpoint.chains, chains)
        states, keys = placement.put_chains((states, keys))
        return cls(chains, states, keys, levels.max())


class _Advance(NamedTuple):
    """One call of `Driver.run`."""

    driver: Driver
    records: Records
    first_kept: int
    thin: int

    def group(self, step: int, stop: int, group: _Group) -> _Group:
        driver, thin = self.driver, self.thin
        chains, states, keys, level, finished = group
        target = driver.target_of(chains)
        while step < stop and not finished:
            slot = max(step - self.first_kept, 0) // thin
            origin = self.first_kept + slot * thin
            span = np.array(
                [step, min(stop, origin + driver.capacity * thin), origin, thin], np.int32
            )
            ease_below = np.float64(driver.arithmetics.easing_error(level))
            states, buffer, *flags = driver.loop(level)((states, keys), target, span, ease_below)
            step, imprecise, overprecise, finished = map(np.ndarray.item, jax.device_get(flags))
            self.records.collect(buffer, slot, max(step - origin, 0) // thin, chains)
            del buffer  # or the device would hold it beside the next
            level = driver.arithmetics.finer(level) if imprecise else level - overprecise
        return _Group(chains, states, keys, level, finished)


def _for_each_chain(
    function: Callable, static: tuple, target_axis: int | None, per_chain: PyTree, target: Target
) -> PyTree:
    return jax.vmap(partial(function, *static), (0, target_axis))(per_chain, target)


def _first_state(algorithm: Algorithm, chain: tuple, target: Target) -> PyTree:
    key, parameters, more = chain
    return algorithm.init(key, parameters, target, *more)
