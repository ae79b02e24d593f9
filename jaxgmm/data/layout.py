"""Lay a table out in blocks."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.data.blocks import Block, Data
from jaxgmm.data.columns import Columns
from jaxgmm.data.errors import rescaled, where_observed
from jaxgmm.data.groups import in_runs
from jaxgmm.data.patterns import Arrangement, arrange, halvings, row_by_row
from jaxgmm.data.table import Table
from jaxgmm.data.units import Units
from jaxgmm.numerics.arrays import ceil_div, namespace, pieces, take
from jaxgmm.numerics.memory import aligned_empty
from jaxgmm.shapes import Array, Bool, Float, NDArray, PyTree


class Layout(NamedTuple):
    block_size: int
    is_dense: bool = False
    """Whether the covariances are, which matters for missing cells."""
    length: int = 0
    """To so many rows a table is padded, unless it goes by pattern."""
    is_part: bool = False
    """Whether it shares a program with other rows, so that only its length may set a shape."""
    is_raw: bool = False
    """See `Block.length`."""
    wants_moments: bool = False
    """See `Data.moments`. Only complete rows on the host get them."""


def make_data(table: Table, columns: Columns, layout: Layout) -> Data:
    xp, total, units = namespace(table.values, columns), table.total_weight, columns.units
    observed, arrangement = np.full(table.values.shape[1], total), None
    if table.has_missing:
        missing, (size, is_dense, length, *_) = table.missing, layout
        is_dense &= "errors" not in table.extras  # whose algebra takes missing cells as they come
        if layout.is_part:
            arrangement = row_by_row(missing, is_dense, size, length, len(observed))
        else:
            arrangement = arrange(missing, is_dense, halvings(size), size, length)
        for part in pieces(missing.shape):
            observed -= table.take(part).row_weights @ missing[part]
    elif "groups" in table.extras and not layout.is_part:
        arrangement = in_runs(table.extras["groups"], layout.block_size)
    blocks = make_blocks(table, units, layout, arrangement)
    log_volume = (observed * xp.log(units.scale)).sum()
    data = Data(blocks, columns, total, len(table.values) / total, observed, log_volume)
    has_moments = layout.wants_moments and table.is_complete and xp is np
    return data._replace(moments=_moments(table, units)) if has_moments else data


def _moments(table: Table, units: Units) -> Float[NDArray, "D D"]:
    total = np.zeros((table.values.shape[1],) * 2)
    for part in map(table.take, pieces(table.values.shape)):
        rows = units.standardise(part.values) * np.sqrt(part.row_weights)[:, None]
        total += rows.T @ rows
    return total


def make_blocks(
    table: Table, units: Units, layout: Layout, arrangement: Arrangement | None = None
) -> Block:
    """In pieces, so that the temporaries stay in cache and the table is copied only once."""
    n_rows, n_columns = table.values.shape
    count, size = ceil_div(max(n_rows, layout.length), layout.block_size), layout.block_size
    if arrangement is not None:
        count, size = arrangement.numbers.shape
    run_length = arrangement.run_length if arrangement else 1

    def some_blocks(part: slice) -> Block:
        first, stop, _ = part.indices(count)
        if arrangement is None:
            rows: slice | NDArray = slice(first * size, stop * size)
            is_real = np.arange(first * size, stop * size).reshape(-1, size) < n_rows
        else:
            is_real = arrangement.numbers[part] >= 0
            rows = arrangement.numbers[part][is_real]
        x, extras = take((table.values, table.extras), rows)
        if "errors" in extras:
            extras["errors"] = where_observed(extras["errors"], ~np.isnan(x))
        x, extras = jax.tree.map(lambda values: _laid_out(values, is_real), (x, extras))
        if "errors" in extras:
            dtype = extras["errors"].dtype if layout.is_raw else np.float64
            extras["errors"] = rescaled(extras["errors"], 1 / units.scale).astype(dtype)
        if "groups" in extras:
            extras["groups"] = extras["groups"][:, ::run_length]
        xp, pattern = namespace(x, units), None
        if arrangement is not None and table.has_missing:
            pattern = arrangement.pattern(np.isnan(x))
        numbers = np.arange(first, stop, dtype=np.uint32)
        if layout.is_raw:
            runs = is_real.reshape(len(x), -1, size if run_length == 1 else run_length)
            return Block(x, numbers, extras, pattern, runs.sum(2, dtype=np.int32))
        holds = is_real[:, None] if pattern is None else is_real[:, None] & ~pattern.is_missing
        x = xp.where(holds, (x - units.centre[None, :, None]) / units.scale[None, :, None], 0)
        return Block(
            xp.concatenate([is_real[:, None].astype(x.dtype), x], 1), numbers, extras, pattern
        )

    if namespace(table.values, units) is not np:
        return some_blocks(slice(count))
    return _joined(some_blocks, pieces((count, size * n_columns)), count)


def _laid_out(values: Array, is_real: Bool[NDArray, "blocks B"]) -> Array:
    xp, shape = namespace(values), values.shape[1:]
    if len(values) == is_real.size:
        padded = values
    elif is_real.ravel()[: len(values)].all():
        padded = xp.pad(values, [(0, is_real.size - len(values))] + [(0, 0)] * len(shape))
    else:
        padded = np.zeros((is_real.size, *shape), values.dtype)
        padded[is_real.ravel()] = values
    return xp.moveaxis(padded.reshape(*is_real.shape, *shape), 1, -1)


def _joined(make: Callable[[slice], PyTree], parts: list[slice], count: int) -> PyTree:
    whole = None
    for part in parts:
        piece = make(part)
        whole = whole or jax.tree.map(
            lambda a: aligned_empty((count, *a.shape[1:]), a.dtype), piece
        )
        for own, values in zip(*map(jax.tree.leaves, (whole, piece)), strict=True):
            own[part] = values
    return whole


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
