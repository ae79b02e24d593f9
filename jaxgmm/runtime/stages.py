"""Run the same work on one table, or on many side by side.

Work on a table is a generator. It yields a `Batch` of runs, and is sent their results. Like
batches of different tables then share one compiled program, in which each run has its own target.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgmm.data.blocks import Data
from jaxgmm.data.columns import Columns
from jaxgmm.data.layout import Layout, make_data, pad_blocks
from jaxgmm.data.table import Table
from jaxgmm.kernels.algorithm import Algorithm
from jaxgmm.model.model import Model
from jaxgmm.model.target import Moves, Target
from jaxgmm.numerics.arrays import ceil_div, concatenate, stack, take
from jaxgmm.runtime.driver import Checkpoint, Driver, Outcome, Schedule, Watch
from jaxgmm.runtime.placement import Placement, choose_placement
from jaxgmm.runtime.refinement import Arithmetics
from jaxgmm.shapes import PyTree

_SHORTEST_CLASS = 512
_STACKED_CPU_GROUP = 32


@dataclass(frozen=True, eq=False)
class Stage:
    """An algorithm on some rows. Stages that `replace` derives from it share their layout."""

    algorithm: Algorithm
    model: Model
    columns: Columns
    rows: Table
    width: int
    """The usual number of runs in a batch. Any number runs in the same compiled program."""
    arithmetics: Arithmetics
    devices: tuple[jax.Device, ...] | None
    moves: Moves = Moves()  # noqa: RUF009
    most_runs: int = 0
    """In the larger batches, if they exceed `width`."""
    layouts: dict[Hashable, Data] = field(default_factory=dict)

    @cached_property
    def driver(self) -> Driver:
        placement = choose_placement(
            self.algorithm.traits,
            self.model,
            self.rows.values.shape,
            self.width,
            self.devices,
            self.most_runs,
            self.rows.is_complete,
        )
        structure = self.model.structure
        needs = structure.is_dense and self.rows.has_missing, structure.has_one_form
        layout = placement.devices, placement.axis, placement.block_size, placement.length, needs
        if layout not in self.layouts:
            self.layouts[layout] = placement.load(self.columns, self.rows, *needs)
        model, moves = placement.put((self.model, self.moves))
        target = Target(model, self.layouts[layout], moves)
        return Driver(self.algorithm, target, placement, self.arithmetics)

    @cached_property
    def form(self) -> Hashable:
        """Equal for stages that can be stacked. A much longer table gets a stack of its own."""
        rows = self.rows
        length = np.ceil(np.log2(max(len(rows.values) / _SHORTEST_CLASS, 1)) / 2)
        parts = jax.tree.structure((self.model, self.moves, rows.extras))
        shapes = (
            length,
            rows.values.shape[1],
            rows.has_missing,
            parts,
            *map(np.shape, jax.tree.leaves(self.moves)),
        )
        return self.algorithm, self.arithmetics, shapes

    def padded(self, block_size: int) -> Target:
        if block_size not in self.layouts:
            form = self.model.structure
            layout = Layout(
                block_size, form.is_dense, is_part=True, wants_moments=form.has_one_form
            )
            self.layouts[block_size] = make_data(self.rows, self.columns, layout)
        return Target(self.model, self.layouts[block_size], self.moves)


class Batch(NamedTuple):
    """Asks for ``function(driver, runs, *options)``. Its leaves, like those of `runs`, must lead
    with an axis of runs."""

    stage: Stage
    function: Callable[..., PyTree]
    runs: PyTree
    options: tuple = ()
    is_long: bool = False
    """Whether it is worth a program of its own size, when few other tables still run."""


type Work[Result] = Generator[Batch, Any, Result]


def advance(
    stage: Stage,
    checkpoint: Checkpoint,
    schedule: Schedule,
    watch: Watch | None = None,
    is_long: bool = False,
) -> Work[Outcome]:
    options = int(checkpoint.step), schedule, watch
    chains, records = yield Batch(stage, _advance, checkpoint.chains, options, is_long)
    return Outcome(Checkpoint.at(checkpoint.step + schedule.n_steps, chains), records)


def _advance(driver: Driver, chains: tuple, step: int, *options: Any) -> tuple:
    checkpoint, records = driver.run(Checkpoint.at(step, chains), *options)
    return checkpoint.chains, records


def run_alone[Result](work: Work[Result]) -> Result:
    answer = None
    try:
        while True:
            stage, function, runs, options, _ = work.send(answer)
            answer = function(stage.driver, runs, *options)
    except StopIteration as end:
        return end.value


def run_together[Result](works: Sequence[Work[Result]]) -> list[Result]:
    results: dict[int, Result] = {}
    answers: dict[int, PyTree] = dict.fromkeys(range(len(works)))
    stacker = _Stacker(len(works))
    while answers:
        alike: dict[Hashable, dict[int, Batch]] = defaultdict(dict)
        for position, answer in answers.items():
            try:
                batch = works[position].send(answer)
                alike[batch.stage.form, batch.function, batch.options][position] = batch
            except StopIteration as end:
                results[position] = end.value
        answers = {}
        for batches in alike.values():
            answers.update(zip(batches, stacker.run(list(batches.values())), strict=True))
    return [results[position] for position in range(len(works))]


class _Stacker:
    """Remembers the shapes of each stack, so that a later, smaller one compiles nothing."""

    def __init__(self, n_tables: int) -> None:
        self.n_tables = n_tables
        self.lengths: dict[Hashable, int] = defaultdict(int)
        self.n_blocks: dict[Hashable, int] = defaultdict(int)

    def run(self, batches: list[Batch]) -> list[PyTree]:
        counts = [len(jax.tree.leaves(batch.runs)[0]) for batch in batches]
        stage, function, _, options, is_long = batches[0]
        is_few = is_long and sum(counts) < 2 * _STACKED_CPU_GROUP
        width = stage.width * (1 if is_few else self.n_tables)
        driver = self._driver([batch.stage for batch in batches], counts, width)
        joined = function(driver, concatenate([batch.runs for batch in batches]), *options)
        ends = np.cumsum(counts)
        return [take(joined, slice(end - n, end)) for n, end in zip(counts, ends, strict=True)]

    def _driver(self, stages: list[Stage], counts: list[int], width: int) -> Driver:
        first, form = stages[0], stages[0].form
        longest = max(self.lengths[form], *(len(stage.rows.values) for stage in stages))
        targets = [s.padded(8 * ceil_div(longest, 8 * ceil_div(longest, 1024))) for s in stages]
        n_blocks = max(self.n_blocks[form], *(len(p.data.blocks.rows) for p in targets))
        self.lengths[form], self.n_blocks[form] = longest, n_blocks
        targets = [
            p._replace(data=p.data._replace(blocks=pad_blocks(p.data.blocks, n_blocks)))
            for p in targets
        ]
        shape = longest, first.rows.values.shape[1]
        placement = choose_placement(
            first.algorithm.traits, first.model, shape, width, is_complete=first.rows.is_complete
        )
        placement = _for_own_rows(placement, first.model, targets[0].data)
        owners = np.repeat(np.arange(len(stages)), counts)
        return Driver(first.algorithm, stack(targets), placement, first.arithmetics, owners)


def _for_own_rows(placement: Placement, model: Model, data: Data) -> Placement:
    """In a stack, each run has its own rows and features, so it takes more room than usual."""
    kind = placement.hardware
    if not kind.is_accelerator:
        return replace(placement, group_size=min(placement.group_size, _STACKED_CPU_GROUP))
    features = model.structure.n_features(model.n_columns) * data.blocks.rows.shape[-1]
    size = min(placement.group_size, kind.features // (2 * features + data.blocks.rows.size) + 1)
    own = kind._replace(features=kind.features // size)
    return replace(placement, hardware=own, group_size=size, spare_size=0)
