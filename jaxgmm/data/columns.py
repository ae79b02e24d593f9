"""Facts about each column: its units, and what the defaults follow."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.data.errors import ErrorSizes, standard_errors
from jaxgmm.data.resolution import survey
from jaxgmm.data.table import LARGEST_VALUE, Table
from jaxgmm.data.uneven import UnevenSteps, find_uneven_steps
from jaxgmm.data.units import Units
from jaxgmm.numerics.arrays import ceil_div, is_traced, namespace, pieces, take
from jaxgmm.shapes import Array, Float, NDArray, PyTree

STRAY_DEVIATIONS = 50
"""A value this many median deviations from the median, such as a sentinel, sets no default."""
_SURVEYED_ROWS, _SURVEYED_CELLS = 4096, 2**20

Gather = Callable[[PyTree], PyTree]
"""Stacks what each host holds."""


class Columns(NamedTuple):
    """All but `units` are in standard units. `units` and `variance` leave stray values out."""

    units: Units
    mean: Float[Array, " D"]
    variance: Float[Array, " D"]
    least: Float[Array, " D"]
    extent: Float[Array, " D"]
    """From the least value to the greatest."""
    width: Float[Array, " D"]
    """Roughly a cluster's standard deviation."""
    resolution: Float[Array, " D"]
    """The step to which values are taken to be rounded; small but positive if they are not."""
    tie_rate: Float[Array, " D"]
    """The chance that two rows hold the same value."""
    errors: ErrorSizes | None = None
    uneven: UnevenSteps | None = None

    @property
    def intervals(self) -> Float[Array, " D"]:
        """What a value stands for: the resolution, unless the whole table would then span under two
        steps, and so show nothing at all."""
        xp = namespace(self)
        n_steps = xp.sqrt(xp.square(xp.minimum(self.extent / self.resolution, 2)).sum())
        return self.resolution * xp.where(n_steps > 0, xp.minimum(n_steps / 2, 1), 1)

    def with_shared_scale(self) -> "Columns":
        xp, (centre, scale) = namespace(self), self.units
        shared = xp.sqrt((self.variance * scale**2).mean())
        ratio = scale / xp.where(shared > 0, shared, 1)
        lengths = ("mean", "least", "extent", "width", "resolution")
        return self._replace(
            units=Units(centre, scale / ratio),
            variance=self.variance * ratio**2,
            errors=jax.tree.map(lambda sizes: sizes * ratio, self.errors),
            **{name: getattr(self, name) * ratio for name in lengths},
        )


class _Moments(NamedTuple):
    """Of one host's values, in the user's units, as offsets from the median."""

    weight: Float[Array, " D"]
    total: Float[Array, " D"]
    least: Float[Array, " D"]
    greatest: Float[Array, " D"]
    usual_weight: Float[Array, " D"]
    usual_total: Float[Array, " D"]
    usual_squares: Float[Array, " D"]


def on_one_host(tree: PyTree) -> PyTree:
    return take(tree, None)


def surveyed_rows(table: Table) -> Table:
    n_rows, n_columns = table.values.shape
    most = np.clip(_SURVEYED_CELLS // n_columns, 256, _SURVEYED_ROWS)
    return table.take(slice(None, None, ceil_div(n_rows, int(most))))


def describe_columns(
    table: Table, shared_scale: bool, overview: Table | None = None, gather: Gather = on_one_host
) -> Columns:
    """With `shared_scale` all columns get one unit, so that a sphere stays a sphere.

    Across hosts, `table` is this host's rows, and `overview` a sample that all share.
    """
    some = surveyed_rows(overview or table)
    xp, found = namespace(table.values), survey(some.values.astype(float), some.weights)
    reach = xp.where(found.deviation > 0, STRAY_DEVIATIONS * found.deviation, xp.inf)
    moments = gather(_in_pieces(table, found.median, reach))
    weight, total, _, _, usual_weight, usual_total, usual_squares = (a.sum(0) for a in moments)
    shift, extent = usual_total / usual_weight, moments.greatest.max(0) - moments.least.min(0)
    if xp is np and len(faint := np.flatnonzero((extent > 0) & (extent < 1 / LARGEST_VALUE))):
        raise ValueError(f"In x, {table.column(faint[0])} varies by under 1e-100; rescale it.")
    variance = xp.where(extent > 0, xp.maximum(usual_squares / usual_weight - shift**2, 0), 0)
    shared = xp.full_like(variance, variance.mean()) if shared_scale else variance
    scale = xp.where(shared > 0, xp.sqrt(shared), 1)
    # The sample can miss a column's few unusual values. A constant one gets a nominal step.
    size = xp.where(found.median == 0, 1, abs(found.median))
    nominal = 12**0.5 * 1e-3 * xp.minimum(size, xp.maximum(1e-6 * size, 1))
    step = xp.where(found.resolution > 0, found.resolution, xp.where(extent > 0, extent, nominal))
    step = xp.where((extent == 0) & (shared > 0), 1e-4 * scale, step)
    return Columns(
        Units(found.median + shift, scale),
        (total / weight - shift) / scale,
        variance / scale**2,
        (moments.least.min(0) - shift) / scale,
        extent / scale,
        found.width / scale,
        step / scale,
        found.tie_rate,
        _error_sizes(table, some, scale, gather) if "errors" in table.extras else None,
        table.transform and find_uneven_steps(table.transform, some, found),
    )


def _error_sizes(table: Table, some: Table, scale: NDArray, gather: Gather) -> ErrorSizes:
    errors = table.extras["errors"]
    each = (standard_errors(table.take(part)) for part in pieces(errors.shape))
    ends = np.fmin.reduce([np.fmin.reduce([sds, -sds], 1) for sds in each])
    least, negated = np.fmin.reduce(gather(ends))
    typical = np.nanmedian(np.vstack([standard_errors(some), least]), 0)
    return ErrorSizes(least / scale, typical / scale, -negated / scale, errors.ndim == 3)


def _in_pieces(table: Table, median: Float[Array, " D"], reach: Float[Array, " D"]) -> _Moments:
    if is_traced(table.values):
        return _moments(table, median, reach)

    def joined(a: _Moments, b: _Moments) -> _Moments:
        ends = {"least": np.fmin(a.least, b.least), "greatest": np.fmax(a.greatest, b.greatest)}
        return _Moments._make(map(np.add, a, b))._replace(**ends)

    parts = map(table.take, pieces(table.values.shape))
    return reduce(joined, (_moments(part, median, reach) for part in parts))


def _moments(table: Table, median: Float[Array, " D"], reach: Float[Array, " D"]) -> _Moments:
    x, weights = table.values, table.weights
    xp = namespace(x, weights)
    # NumPy adds contiguous values pairwise: faster and more accurate than down a column.
    offsets = xp.array(x.T, np.float64, order="C") if xp is np else x.T
    offsets -= median[:, None]
    if xp is np:  # in silence, where a piece has no value in some column
        least, greatest = np.fmin.reduce(offsets, 1), np.fmax.reduce(offsets, 1)
    else:
        least, greatest = offsets.min(1), offsets.max(1)
    if table.has_missing:
        weights = ~table.missing.T * (1 if weights is None else weights)
        offsets[table.missing.T] = 0

    def totals(weights: Array | None) -> tuple[Array, Array]:
        if weights is None:
            return len(x) + 0 * median, offsets.sum(1)
        return weights.sum(-1) + 0 * median, (offsets * weights).sum(1)

    whole = usual = totals(weights)
    if xp is not np or (xp.maximum(-least, greatest) > reach).any():
        weights = xp.where(abs(offsets) <= reach[:, None], 1.0 if weights is None else weights, 0.0)
        usual = totals(weights)
    offsets *= offsets
    return _Moments(*whole, least, greatest, *usual, totals(weights)[1])
