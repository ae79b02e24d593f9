"""Evaluate something for every member of an ensemble and every row, in float64 and bounded memory.

On a CPU, compiled shapes depend on the rows only through whether cells are missing, whether one
pattern of those comes in long runs, and whether they are very few. So batches of any length reuse
the same programs. An accelerator takes far more rows at once, so there lengths go by powers of two.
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
from jaxgmm.data.blocks import Block, block_rows, incomplete_blocks, pad_blocks
from jaxgmm.data.table import Table
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import ceil_div, ceil_power_of_two, take
from jaxgmm.numerics.hardware import Hardware
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.rows.products import most_blocks
from jaxgmm.runtime.programs import Program
from jaxgmm.runtime.sizes import Tile, choose_tile
from jaxgmm.runtime.threads import in_threads, worker_count
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray, PyTree

_PIECE_ROWS = 2**13
_PIECE_VALUES = 2**17
_FEW_ROWS = 32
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
    query: Query, ensemble: Ensemble, x: Float[NDArray, "N D"], members: PyTree = None
) -> Iterator[Answer]:
    """`members` has the ensemble's leading axes, and by default is its parameters."""
    table, device = Table(x), ensemble.device_for(len(x))
    kind = hardware.of_device(device)
    n_workers = worker_count(kind)
    tile, n_blocks = _layout(kind, ensemble, table)
    static, brief = (query, ensemble.structure, ensemble.arithmetic), _is_few(ensemble, table)
    run = Program(_evaluate, static, device, kind, n_workers > 1, brief)
    members = ensemble.parameters if members is None else members

    def work(task: tuple) -> Answer:
        (rows, slots, blocks, n_used), first = task
        group = np.arange(first, first + tile.group_size)
        real = group < ensemble.size
        values = run(
            ensemble.gather(members, np.where(real, group, first)), real, blocks, np.int32(n_used)
        )
        values = np.moveaxis(jax.device_get(values)[:n_used], -1, 1)
        return Answer(group[real], rows, values.reshape(-1, *values.shape[2:])[slots])

    tasks = (
        (piece, first)
        for piece in _pieces(table, ensemble, tile.block_size, n_blocks)
        for first in range(0, ensemble.size, tile.group_size)
    )
    while batch := list(islice(tasks, 8 * n_workers)):
        yield from in_threads(work, batch, n_workers)


def _layout(kind: Hardware, ensemble: Ensemble, table: Table) -> tuple[Tile, int]:
    """Also the number of blocks in one call."""
    structure, count, n_columns = ensemble.structure, ensemble.n_components, ensemble.n_columns
    # Each piece costs a call, which for one small mixture would be most of the work.
    width = 1 + n_columns + ensemble.size * count / 4
    n_rows = _FEW_ROWS if _is_few(ensemble, table) else max(int(_PIECE_VALUES / width), _PIECE_ROWS)
    n_runs = 0
    if table.has_missing:
        n_runs = 1 + (table.missing[1:] != table.missing[:-1]).any(1).sum()
        n_rows = RUN_ROWS if len(table.values) >= n_runs * RUN_ROWS else _FEW_ROWS
    if not kind.is_accelerator:
        tile = choose_tile(kind, structure, count, (n_rows, n_columns), ensemble.size)
        if table.has_missing:
            return tile, min(64, _PIECE_ROWS // tile.block_size)
        return tile, ceil_div(n_rows, tile.block_size)
    # Values are float64, and may all return to the host.
    kind = kind._replace(scores=kind.scores // 16, features=kind.features // 16)
    size = min(n_rows, RUN_ROWS, max(ceil_power_of_two(len(table.values)), _FEW_ROWS))
    group_size = choose_tile(kind, structure, count, (size, n_columns), ensemble.size).group_size
    n_missing = n_columns * table.has_missing
    shape, room = (count, n_columns, size), kind.for_one_of(group_size)
    most = most_blocks(room, structure, shape, n_missing, count + n_columns)
    needed = ceil_div(len(table.values), size) + n_runs
    return Tile(group_size, size), min(ceil_power_of_two(needed), most)


def _is_few(ensemble: Ensemble, table: Table) -> bool:
    return not table.has_missing and len(table.values) <= _FEW_ROWS and ensemble.size > 64


def _pieces(table: Table, ensemble: Ensemble, block_size: int, n_blocks: int) -> Iterator[tuple]:
    """Which rows, where they lie in the blocks, `n_blocks` blocks, and how many are in use."""
    if table.has_missing:
        blocks, numbers = incomplete_blocks(table, ensemble.units, [block_size])
        for first in range(0, len(numbers), n_blocks):
            part = slice(first, first + n_blocks)
            rows = numbers[part].ravel()
            piece = pad_blocks(take(blocks, part), n_blocks, first)
            yield rows[rows >= 0], rows >= 0, piece, len(numbers[part])
        return
    for start in range(0, len(table.values), n_blocks * block_size):
        part = slice(start, start + n_blocks * block_size)
        rows = block_rows(table.values[part], ensemble.units, block_size)
        yield (
            part,
            slice(len(table.values[part])),
            pad_blocks(Block(rows, None), n_blocks, start // block_size),
            len(rows),
        )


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
