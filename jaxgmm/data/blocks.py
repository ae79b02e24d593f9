"""Standardised rows, laid out in blocks."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.data.columns import Columns
from jaxgmm.data.patterns import Pattern, group_by_pattern
from jaxgmm.data.table import Extras, Table
from jaxgmm.data.units import Units
from jaxgmm.numerics.arrays import ceil_div, namespace, take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray


class Block(NamedTuple):
    """Rows as `[1, x]`, on the fastest axis. Padding rows and missing cells are zero."""

    rows: Float[Array, "... E B"]
    number: Int[Array, "..."]
    extras: Extras = {}  # noqa: RUF012
    """Laid out like the rows, which are on their last axis."""
    pattern: Pattern | None = None

    @property
    def weights(self) -> Float[Array, "... B"] | None:
        return self.extras.get("sample_weight")

    @property
    def labels(self) -> Int[Array, "... B"] | None:
        return self.extras.get("labels")

    @property
    def observed(self) -> Bool[Array, " D"]:
        """Of one block."""
        every = np.ones(len(self.rows) - 1, bool)
        return every if self.pattern is None else ~self.pattern.is_missing

    def trimmed(self) -> "Block":
        """With room for no more missing columns than some block has, for loops of fixed length."""
        if self.pattern is None:
            return self
        columns = self.pattern.columns[..., : max(self.pattern.count.max(), 1)]
        return self._replace(pattern=self.pattern._replace(columns=columns))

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
    columns: Columns
    total_weight: Float[Array, ""]
    rows_per_weight: Float[Array, ""]
    observed_weight: Float[Array, " D"]
    log_volume: Float[Array, ""]
    """What to subtract from a standard log-likelihood."""
    spread: Spread | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """Rows, with their padding, and columns."""
        *_, n_blocks, width, block_size = self.blocks.rows.shape
        return n_blocks * block_size, width - 1

    def without_rows(self) -> "Data":
        return self._replace(blocks=Block(None, None))

    def with_shared_scale(self) -> "Data":
        xp, columns = namespace(self), self.columns.with_shared_scale()
        ratios = xp.pad(self.columns.units.scale / columns.units.scale, (1, 0), constant_values=1)
        return self._replace(
            blocks=self.blocks._replace(rows=self.blocks.rows * ratios[None, :, None]),
            columns=columns,
            log_volume=self.observed_weight @ xp.log(columns.units.scale),
        )


def make_data(
    table: Table, columns: Columns, block_size: int, length: int = 0, spread: bool = False
) -> Data:
    """Complete rows are padded to at least `length`."""
    xp, total, units = namespace(table.values, columns), table.total_weight, columns.units
    observed = np.full(table.values.shape[1], total)
    if table.has_missing:
        sizes = [ceil_div(block_size, 8 << shift) * 8 for shift in range(14)]
        if spread:  # every part must choose alike
            sizes = [128 if block_size > 512 and table.values.shape[1] <= 10 else 16]
        blocks, _ = incomplete_blocks(table, units, sizes)
        observed -= table.missing.sum(0) if table.weights is None else table.weights @ table.missing
    else:
        rows = block_rows(table.values, units, block_size, length)
        blocks = _numbered(rows, table.extras, slice(len(table.values)))
    log_volume = (observed * xp.log(units.scale)).sum()
    return Data(blocks, columns, total, len(table.values) / total, observed, log_volume)


def _numbered(rows: Array, extras: Extras, real: NDArray | slice) -> Block:
    """`extras` have an entry for each of the `real` places in the blocks."""

    def laid_out(values: NDArray) -> NDArray:
        padded = np.zeros((len(rows) * rows.shape[-1], *values.shape[1:]), values.dtype)
        padded[real] = values
        return np.moveaxis(padded.reshape(len(rows), -1, *values.shape[1:]), 1, -1)

    return Block(rows, np.arange(len(rows), dtype=np.uint32), jax.tree.map(laid_out, extras))


def incomplete_blocks(
    table: Table, units: Units, sizes: list[int]
) -> tuple[Block, Int[NDArray, "blocks B"]]:
    """Blocks that each have one pattern of missing values, and their row numbers (-1 pads)."""
    numbers, pattern = group_by_pattern(table.missing, sizes)
    require_memory(
        24 * numbers.size * (1 + table.values.shape[1]),
        "Rows with so many patterns of missing values",
        "Use fewer rows or columns.",
    )
    real = numbers >= 0
    rows = np.nan_to_num(
        block_rows(table.values[numbers.ravel()], units, numbers.shape[1]), copy=False
    )
    rows *= real[:, None]
    blocks = _numbered(rows, take(table.extras, numbers[real]), real.ravel())
    return blocks._replace(pattern=pattern), numbers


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
    x: Float[Array, "N D"], units: Units, block_size: int, length: int = 0
) -> Float[Array, "blocks E B"]:
    xp, n_blocks = namespace(x, units), ceil_div(max(len(x), length), block_size)
    if xp is np and n_blocks > (piece := ceil_div(2**18, block_size * x.shape[1])):
        # In pieces, so that the temporaries stay in cache and the table is copied only once.
        rows = np.zeros((n_blocks, 1 + x.shape[1], block_size))
        for start in range(0, ceil_div(len(x), block_size), piece):
            part = block_rows(
                x[start * block_size : (start + piece) * block_size], units, block_size
            )
            rows[start : start + len(part)] = part
        return rows
    standard = (x.T - units.centre[:, None]) / units.scale[:, None]
    rows = xp.concatenate([xp.ones_like(standard[:1]), standard])
    rows = xp.pad(rows, ((0, 0), (0, n_blocks * block_size - len(x))))
    return xp.swapaxes(rows.reshape(-1, n_blocks, block_size), 0, 1)
