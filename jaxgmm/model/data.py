"""Standardised rows, laid out in blocks."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.model.gaps import Gaps, group_by_pattern
from jaxgmm.model.parameters import Units
from jaxgmm.model.table import Table
from jaxgmm.numerics.arrays import ceil_div, namespace
from jaxgmm.numerics.memory import require_memory
from jaxgmm.shapes import Array, Float, Int, NDArray


class Block(NamedTuple):
    """Rows as `[1, x]`, on the fastest axis. Padding rows and missing cells are zero."""

    rows: Float[Array, "... 1+D B"]
    number: Int[Array, "..."]
    weights: Float[Array, "... B"] | None = None
    labels: Int[Array, "... B"] | None = None
    gaps: Gaps | None = None

    @property
    def positions(self) -> Int[Array, " B"]:
        """A different number for every row of the table, by which its random draws are found."""
        size = self.rows.shape[-1]
        return self.number * size + lax.iota(jnp.uint32, size)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Spread:
    """Says that the blocks are divided among the devices along a mesh axis."""

    axis: str


class Data(NamedTuple):
    blocks: Block
    total_weight: Float[Array, ""]
    rows_per_weight: Float[Array, ""]
    log_volume: Float[Array, ""]
    """What to subtract from a standard log-likelihood."""
    spread: Spread | None = None

    def without_rows(self) -> "Data":
        return self._replace(blocks=NO_DATA.blocks)


NO_DATA = Data(Block(None, None), None, None, None)


def make_data(table: Table, units: Units, block_size: int, spread: bool = False) -> Data:
    xp, total = namespace(table.values, units), table.total_weight
    observed = total
    if table.has_gaps:
        sizes = [ceil_div(block_size, 8 << shift) * 8 for shift in range(14)]
        if spread:  # every part must choose alike
            sizes = [128 if block_size > 512 and table.values.shape[1] <= 10 else 16]
        blocks, _ = gappy_blocks(table, units, sizes)
        observed = total - (
            table.missing.sum(0) if table.weights is None else table.weights @ table.missing
        )
    else:
        rows = block_rows(table.values, units, block_size)
        padding = 0, -len(table.values) % block_size
        extras = table.weights, table.labels
        extras = jax.tree.map(lambda a: xp.pad(a, padding).reshape(-1, block_size), extras)
        blocks = Block(rows, np.arange(len(rows), dtype=np.uint32), *extras)
    return Data(blocks, total, len(table.values) / total, (observed * xp.log(units.scale)).sum())


def gappy_blocks(
    table: Table, units: Units, sizes: list[int]
) -> tuple[Block, Int[NDArray, "blocks B"]]:
    """Blocks that each have one pattern of gaps, and their row numbers (-1 pads)."""
    numbers, gaps = group_by_pattern(table.missing, sizes)
    require_memory(
        24 * numbers.size * (1 + table.values.shape[1]),
        "Rows with so many patterns of gaps",
        "Use fewer rows or columns.",
    )
    real = numbers >= 0
    rows = np.nan_to_num(
        block_rows(table.values[numbers.ravel()], units, numbers.shape[1]), copy=False
    )
    rows *= real[:, None]
    weights, labels = jax.tree.map(lambda a: a[numbers] * real, (table.weights, table.labels))
    return Block(rows, np.arange(len(rows), dtype=np.uint32), weights, labels, gaps), numbers


def pad_blocks(blocks: Block, count: int, first_number: int = 0) -> Block:
    """Append empty blocks up to `count`."""

    def padded(a: NDArray) -> NDArray:
        return (
            a
            if len(a) == count
            else np.concatenate([a, np.zeros((count - len(a), *a.shape[1:]), a.dtype)])
        )

    numbers = np.arange(first_number, first_number + count, dtype=np.uint32)
    return jax.tree.map(padded, blocks)._replace(number=numbers)


def block_rows(
    x: Float[Array, "N D"], units: Units, block_size: int
) -> Float[Array, "blocks 1+D B"]:
    xp = namespace(x, units)
    n_blocks = ceil_div(len(x), block_size)
    if xp is np and n_blocks > (piece := ceil_div(2**18, block_size * x.shape[1])):
        # In pieces, so that the temporaries stay in cache and the table is copied only once.
        rows = np.empty((n_blocks, 1 + x.shape[1], block_size))
        for start in range(0, n_blocks, piece):
            part = x[start * block_size : (start + piece) * block_size]
            rows[start : start + piece] = block_rows(part, units, block_size)
        return rows
    standard = (x.T - units.centre[:, None]) / units.scale[:, None]
    rows = xp.concatenate([xp.ones_like(standard[:1]), standard])
    rows = xp.pad(rows, ((0, 0), (0, -len(x) % block_size)))
    return xp.swapaxes(rows.reshape(-1, n_blocks, block_size), 0, 1)
