"""Facts about each column: its units, and what the defaults follow."""

from typing import NamedTuple

import numpy as np

from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Units
from jaxgmm.model.table import LARGEST_VALUE, Table
from jaxgmm.numerics.arrays import ceil_div, namespace
from jaxgmm.shapes import Array, Float

_RESOLUTION_ROWS = 4096


class Columns(NamedTuple):
    """All but `units` are in standard units."""

    units: Units
    variance: Float[Array, " D"]
    resolution: Float[Array, " D"]
    """The step between neighbouring values: the rounding unit, if the column was rounded."""
    tie_rate: Float[Array, " D"]
    """The chance that two rows hold the same value."""


class Moments(NamedTuple):
    """Of the observed values, in the user's units."""

    weight: Float[Array, " D"]
    mean: Float[Array, " D"]
    variance: Float[Array, " D"]


def column_moments(table: Table) -> Moments:
    x, weights = table.values, table.weights
    xp = namespace(x, weights)
    # NumPy adds contiguous values pairwise: faster and more accurate than down a column.
    by_column = xp.array(x.T, order="C") if xp is np else x.T
    origin = xp.nanmax(by_column, axis=1) if table.has_gaps else by_column[:, 0] + 0
    by_column -= origin[:, None]  # keeps a constant column's variance at exactly zero
    if table.has_gaps:
        weights = ~table.missing.T * (1 if weights is None else weights)
        by_column[table.missing.T] = 0
    weight = (len(x) if weights is None else weights.sum(-1)) + 0 * origin

    def average(values: Array) -> Array:
        return (values if weights is None else values * weights).sum(1) / weight

    shift = average(by_column)
    by_column -= shift[:, None]
    by_column *= by_column
    return Moments(weight, origin + shift, average(by_column))


def describe_columns(structure: Structure, table: Table, moments: Moments | None = None) -> Columns:
    x, (_, mean, variance) = table.values, moments or column_moments(table)
    xp = namespace(x, variance)
    variance = xp.where(variance > LARGEST_VALUE**-2, variance, 0)
    shared = structure.average_columns(variance) + 0 * variance
    units = Units(mean, xp.where(shared > 0, xp.sqrt(shared), 1))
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
    step = ranked[n_gaps // 100, np.arange(x.shape[1])]
    position = xp.arange(len(x))[:, None]
    run_starts = xp.where(distinct | xp.isnan(ordered), position, 0)
    earlier_ties = position - xp.maximum.accumulate(run_starts, axis=0)
    return xp.where(n_gaps > 0, step, 0), 2 * earlier_ties.mean(0) / len(x)
