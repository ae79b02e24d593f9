"""Standardised rows, laid out in blocks, with the column facts that defaults follow."""

from typing import NamedTuple

import numpy as np

from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Units
from jaxgmm.model.table import LARGEST_VALUE, Table
from jaxgmm.numerics.arrays import ceil_div, namespace
from jaxgmm.shapes import Array, Float

_RESOLUTION_ROWS = 4096


class Columns(NamedTuple):
    """Facts about each column. All but `units` are in standard units."""

    units: Units
    variance: Float[Array, " D"]
    resolution: Float[Array, " D"]
    """The step between neighbouring values: the rounding unit, if the column was rounded."""
    tie_rate: Float[Array, " D"]
    """The chance that two rows hold the same value."""


class Data(NamedTuple):
    """Rows as `[1, x]`, on the fastest axis. Padding rows are all zero, so they add nothing."""

    rows: Float[Array, "blocks 1+D B"]
    weights: Float[Array, "blocks B"] | None
    total_weight: Float[Array, ""]

    @property
    def rows_per_weight(self) -> Array:
        """Roughly, how many distinct rows a unit of weight stands for."""
        return 1 if self.weights is None else self.weights.size / self.total_weight


NO_DATA = Data(None, None, None)


def describe_columns(structure: Structure, table: Table) -> Columns:
    x, weights = table.values, table.weights
    xp = namespace(x, weights)
    # NumPy adds contiguous values pairwise: faster and more accurate than down a column.
    by_column = xp.array(x.T, order="C") if xp is np else x.T
    origin = by_column[:, 0] + 0  # keeps a constant column's variance at exactly zero
    by_column -= origin[:, None]
    shift = xp.average(by_column, axis=1, weights=weights)
    by_column -= shift[:, None]
    by_column *= by_column
    variance = xp.average(by_column, axis=1, weights=weights)
    variance = xp.where(variance > LARGEST_VALUE**-2, variance, 0)
    shared = xp.broadcast_to(structure.average_columns(variance), variance.shape)
    units = Units(origin + shift, xp.where(shared > 0, xp.sqrt(shared), 1))
    step, tie_rate = _resolution(x[:: ceil_div(len(x), _RESOLUTION_ROWS)])
    return Columns(units, variance / units.scale**2, step / units.scale, tie_rate)


def _resolution(x: Float[Array, "N D"]) -> tuple[Float[Array, " D"], Float[Array, " D"]]:
    xp = namespace(x)
    ordered = xp.sort(x, axis=0)
    gaps = xp.diff(ordered, axis=0, prepend=ordered[:1])
    distinct = gaps > 4 * xp.finfo(x.dtype).eps * abs(ordered)
    n_gaps = distinct.sum(0)
    # The first percentile, as the smallest gap in continuous data is an accident.
    ranked = xp.sort(xp.where(distinct, gaps, xp.inf), axis=0)
    step = xp.take_along_axis(ranked, n_gaps[None] // 100, axis=0)[0]
    position = xp.arange(len(x))[:, None]
    earlier_ties = position - xp.maximum.accumulate(xp.where(distinct, position, 0), axis=0)
    return xp.where(n_gaps > 0, step, 0), 2 * earlier_ties.mean(0) / len(x)


def to_blocks(values: Float[Array, " N"], block_size: int) -> Float[Array, "blocks B"]:
    padding = -len(values) % block_size
    return namespace(values).pad(values, (0, padding)).reshape(-1, block_size)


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


def make_data(table: Table, units: Units, block_size: int) -> Data:
    weights = None if table.weights is None else to_blocks(table.weights, block_size)
    return Data(block_rows(table.values, units, block_size), weights, table.total_weight)
