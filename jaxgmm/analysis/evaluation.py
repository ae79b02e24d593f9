"""Evaluate something for every member of an ensemble and every row, in float64 and bounded memory.

On a CPU, compiled shapes depend on the rows only through whether they are very few, and through how
their missing cells lie. So batches of any length reuse the same programs. An accelerator takes far
more rows at once, so there lengths go by powers of two.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.blocks import Block
from jaxgmm.data.layout import Layout, make_blocks, pad_blocks
from jaxgmm.data.patterns import Arrangement, arrange
from jaxgmm.data.table import Table
from jaxgmm.data.units import Units
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import ceil_div, ceil_power_of_two, take
from jaxgmm.numerics.hardware import Hardware
from jaxgmm.rows.arithmetic import CENTRED, Arithmetic
from jaxgmm.rows.products import most_blocks
from jaxgmm.runtime.programs import Program
from jaxgmm.runtime.progress import task
from jaxgmm.runtime.sizes import Tile, choose_tile
from jaxgmm.runtime.threads import in_threads, worker_count
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray, PyTree

_PIECE_ROWS = 2**13
_PIECE_VALUES = 2**17
_MOST_CELLS = 2**21
_FEW_ROWS = 32
_OWN_ROWS = 128
"""In a block whose rows each have a pattern of their own."""
RUN_ROWS = 512
"""Incomplete rows are taken this many at a time, if runs of one pattern are as long."""


class Query(NamedTuple):
    prepare: Callable[[Structure, Arithmetic, PyTree], PyTree]
    """The work on one member that does not depend on the rows."""
    measure: Callable[[Structure, PyTree, Block], PyTree]
    """Values for a prepared member and a block, each ending in an axis of rows."""
    reduce: Callable[[PyTree, Bool[Array, " S"]], Float[Array, "... B"]]
    """Combines the values of a group of members, of which only some are real."""


class Answer(NamedTuple):
    members: Int[NDArray, " S"]
    rows: slice | Int[NDArray, " n"]
    values: Float[NDArray, "n ..."]


def evaluate(
    query: Query, ensemble: Ensemble, table: Table, members: PyTree = None
) -> Iterator[Answer]:
    """`members` has the ensemble's leading axes, and by default is its parameters. The rows'
    errors and groups count, but not their weights or labels."""
    table, device = table.unlabelled(), ensemble.device_for(n_rows := len(table.values))
    ensemble = ensemble if "groups" in table.extras else ensemble.without_groups()
    arithmetic = CENTRED if "errors" in table.extras else ensemble.arithmetic
    kind = hardware.of_device(device)
    n_workers = worker_count(kind)
    tile, n_blocks, arrangement = _layout(kind, ensemble, table)
    static, brief = (query, ensemble.structure, arithmetic), _is_few(ensemble, table)
    run = Program(_evaluate, static, device, kind, n_workers > 1, brief)
    members = ensemble.parameters if members is None else members

    def work(job: tuple) -> Answer:
        (rows, slots, blocks, n_used), first = job
        group = np.arange(first, first + tile.group_size)
        real = group < ensemble.size
        values = run(
            ensemble.gather(members, np.where(real, group, first)), real, blocks, np.int32(n_used)
        )
        values = np.moveaxis(jax.device_get(values)[:n_used], -1, 1)
        return Answer(group[real], rows, values.reshape(-1, *values.shape[2:])[slots])

    jobs = (
        (piece, first)
        for piece in _pieces(table, ensemble.units, tile.block_size, n_blocks, arrangement)
        for first in range(0, ensemble.size, tile.group_size)
    )
    with task("Scoring", n_rows * ensemble.size) as count:
        while batch := list(islice(jobs, 8 * n_workers)):
            for answer in in_threads(work, batch, n_workers):
                yield answer
                count(len(answer.members) * len(answer.values))


def _layout(
    kind: Hardware, ensemble: Ensemble, table: Table
) -> tuple[Tile, int, Arrangement | None]:
    """Also the number of blocks in one call."""
    structure, count, n_columns = ensemble.structure, ensemble.n_components, ensemble.n_columns
    # Each piece costs a call, which for one small mixture would be most of the work.
    width = 1 + n_columns + ensemble.size * count / 4
    n_rows = _FEW_ROWS if _is_few(ensemble, table) else max(int(_PIECE_VALUES / width), _PIECE_ROWS)
    n_rows = max(min(n_rows, _MOST_CELLS // n_columns), _FEW_ROWS)
    size = min(n_rows, RUN_ROWS) if table.has_missing else n_rows
    if kind.is_accelerator:  # its values are float64, and may all return to the host
        kind = kind._replace(scores=kind.scores // 16, features=kind.features // 16)
        size = min(n_rows, RUN_ROWS, max(ceil_power_of_two(len(table.values)), _FEW_ROWS))
    arrangement, room, n_entries = None, kind, 0
    if (errors := table.extras.get("errors")) is not None:
        n_entries = structure.beside_errors(errors.ndim == 3).n_features(n_columns)
        room = kind.for_one_of(n_entries)
    if table.has_missing:
        is_dense = structure.is_dense and errors is None
        arrangement = arrange(table.missing, is_dense, [size, _FEW_ROWS], _OWN_ROWS)
        size = arrangement.numbers.shape[1]
        if not arrangement.is_shared:  # each member has factors of its own for each row
            room = room.for_one_of(1 + arrangement.room**2 // 3)
    tile = choose_tile(room, structure, count, (size, n_columns), ensemble.size)
    if not kind.is_accelerator and arrangement is None:
        return tile, ceil_div(n_rows, tile.block_size), None
    most = min(64, ceil_div(n_rows, size))
    if kind.is_accelerator:
        some = arrangement and arrangement._replace(numbers=arrangement.numbers[:1])
        first = table if some else table.take(slice(size))
        shapes = make_blocks(first, ensemble.units, Layout(size, length=size), some)
        n_stored = count * (1 + 3 * n_entries) + n_columns
        most = most_blocks(kind.for_one_of(tile.group_size), structure, count, shapes, n_stored)
        needed = len(arrangement.numbers) if arrangement else ceil_div(len(table.values), size)
        most = min(ceil_power_of_two(needed), most)
    return Tile(tile.group_size, size), most, arrangement


def _is_few(ensemble: Ensemble, table: Table) -> bool:
    return not table.has_missing and len(table.values) <= _FEW_ROWS and ensemble.size > 64


def _pieces(
    table: Table, units: Units, size: int, n_blocks: int, arrangement: Arrangement | None
) -> Iterator[tuple]:
    """Which rows, where they lie in the blocks, `n_blocks` blocks, and how many are in use."""
    count = len(arrangement.numbers) if arrangement else ceil_div(len(table.values), size)
    for first in range(0, count, n_blocks):
        if arrangement is None:
            rows = slice(first * size, (first + n_blocks) * size)
            blocks = make_blocks(table.take(rows), units, Layout(size))
            where: tuple = rows, slice(len(table.values[rows]))
        else:
            numbers = arrangement.numbers[first : first + n_blocks]
            blocks = make_blocks(table, units, Layout(size), arrangement._replace(numbers=numbers))
            where = numbers[numbers >= 0], numbers.ravel() >= 0
        yield *where, pad_blocks(blocks, n_blocks, first), len(blocks.rows)


def _evaluate(
    query: Query,
    structure: Structure,
    arithmetic: Arithmetic,
    members: PyTree,
    real: Bool[Array, " S"],
    blocks: Block,
    n_used: Int[Array, ""],
) -> Float[Array, "blocks ... B"]:
    prepared = jax.vmap(partial(query.prepare, structure, arithmetic))(members)

    @jax.jit  # traced once, for its shape and for the loop
    def visit(block: Block) -> Array:
        return query.reduce(
            jax.vmap(partial(query.measure, structure), (0, None))(prepared, block), real
        )

    if hardware.traced().is_accelerator:
        return jax.vmap(visit)(blocks)
    one = jax.eval_shape(visit, take(blocks, 0))
    result = jnp.empty((len(blocks.rows), *one.shape), one.dtype)
    return lax.fori_loop(
        0, n_used, lambda i, result: result.at[i].set(visit(take(blocks, i))), result
    )
