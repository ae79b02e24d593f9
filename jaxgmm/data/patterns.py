"""Incomplete rows in blocks: all of one pattern where patterns are few, or else each its own."""

from typing import NamedTuple

import numpy as np

from jaxgmm.numerics.arrays import ceil_div
from jaxgmm.shapes import Array, Bool, Int, NDArray

_LEAST_ROOM = 8
_FEW_ROWS = 256
_FACTOR_VALUES = 2**14
"""In one block's factors of its missing columns, for each component."""


class Pattern(NamedTuple):
    """Of a block. The axis of rows has one entry if they all lack the same columns."""

    columns: Int[Array, "... M #B"]
    """The missing ones' positions in `[1, x]`, then zeros. Diagonal covariances may have none."""
    count: Int[Array, "..."]
    """The most that one row lacks."""
    is_missing: Bool[Array, "... D #B"]

    @property
    def is_shared(self) -> bool:
        return self.is_missing.shape[-1] == 1


class Arrangement(NamedTuple):
    numbers: Int[NDArray, "blocks B"]
    """Of the rows; -1 pads."""
    is_shared: bool
    room: int
    """For a row's missing columns."""
    cost: float
    """Of a pass, in complete rows."""
    run_length: int = 1
    """So many rows at a time are of one group, and their padding comes last."""

    def pattern(self, missing: Bool[NDArray, "blocks D B"]) -> Pattern:
        """Of some of the blocks."""
        missing = missing[..., :1].copy() if self.is_shared else missing
        counts = missing.sum(1, keepdims=True)
        columns: NDArray = np.zeros((len(missing), self.room, missing.shape[-1]), np.int16)
        if self.room:
            columns = 1 + np.argsort(~missing, axis=1, kind="stable")[:, : self.room]
            columns *= np.arange(self.room)[:, None] < counts
        dtype = np.min_scalar_type(missing.shape[1])
        return Pattern(columns.astype(dtype), counts.max((1, 2)).astype(np.int32), missing)


def sort_by_pattern(missing: Bool[NDArray, "N D"]) -> tuple[Int[NDArray, " N"], NDArray]:
    """Row numbers with equal patterns together, from the fullest; and where each one begins."""
    packed = np.ascontiguousarray(np.packbits(missing, axis=1))
    order = np.lexsort([*packed.T, np.bitwise_count(packed).sum(1, dtype=np.uint16)])
    return order, np.flatnonzero(np.r_[True, (packed[order[1:]] != packed[order[:-1]]).any(1)])


def arrange(
    missing: Bool[NDArray, "N D"], is_dense: bool, sizes: list[int], own_size: int, length: int = 0
) -> Arrangement:
    """The cheapest way: by pattern in blocks of one of the `sizes`, or else row by row, as all
    short tables go so that they share compiled programs."""
    apart = row_by_row(missing, is_dense, own_size, length)
    if len(missing) <= _FEW_ROWS:
        return apart
    return _by_pattern(missing, is_dense, sizes, apart.cost) or apart


def halvings(block_size: int) -> list[int]:
    return [ceil_div(block_size, 8 << shift) * 8 for shift in range(10)]


def row_by_row(
    missing: Bool[NDArray, "N D"],
    is_dense: bool,
    block_size: int,
    length: int = 0,
    room: int = 0,
) -> Arrangement:
    """For dense covariances, rows that lack equally many columns go together."""
    n_rows, n_columns = missing.shape
    order, cost = np.arange(n_rows, dtype=_index_type(n_rows)), 2.0 * n_rows
    if is_dense:
        counts = missing.sum(1, dtype=np.min_scalar_type(n_columns))
        room = room or _room(counts.max(), n_columns)
        order[:] = np.argsort(counts, kind="stable")
        block_size = min(block_size, max(_FACTOR_VALUES // room**2 // 16, 1) * 16)
        each = np.arange(n_columns + 1)
        algebra = np.bincount(counts, minlength=len(each)) @ (each * (room * (2 + each / 6) + 10))
        cost = 8 * n_rows + algebra / _row_nanoseconds(n_columns, is_dense)
    numbers = np.full(ceil_div(max(n_rows, length), block_size) * block_size, -1, order.dtype)
    numbers[:n_rows] = order
    return Arrangement(numbers.reshape(-1, block_size), False, room if is_dense else 0, cost)


def _by_pattern(
    missing: Bool[NDArray, "N D"], is_dense: bool, block_sizes: list[int], limit: float
) -> Arrangement | None:
    """With the cheapest of the block sizes, unless even that costs more than `limit`."""
    n_columns, (order, firsts) = missing.shape[1], sort_by_pattern(missing)
    sizes, counts = np.diff(firsts, append=len(order)), missing[order[firsts]].sum(1)
    algebra = 500 + 10 * _n_features(n_columns, is_dense)
    overheads = 32 + counts * algebra / _row_nanoseconds(n_columns, is_dense)
    cost, size = min((ceil_div(sizes, size) @ (size + overheads), size) for size in block_sizes)
    if cost > limit:
        return None
    n_blocks = ceil_div(sizes, size)
    numbers = np.full(n_blocks.sum() * size, -1, _index_type(len(order)))
    spare = np.c_[sizes, n_blocks * size - sizes].ravel()
    numbers[np.repeat(np.tile([True, False], len(sizes)), spare)] = order
    return Arrangement(numbers.reshape(-1, size), True, _room(counts.max(), n_columns), cost)


def _room(count: int, n_columns: int) -> int:
    """Rounded up, so that like tables share compiled programs."""
    return min(max(4 * ceil_div(int(count), 4), _LEAST_ROOM), n_columns)


def _index_type(n_rows: int) -> np.dtype:
    return np.promote_types(np.min_scalar_type(-n_rows), np.int32)


def _n_features(n_columns: int, is_dense: bool) -> float:
    return n_columns * ((n_columns + 3) / 2 if is_dense else 2)


def _row_nanoseconds(n_columns: int, is_dense: bool) -> float:
    """For a complete row and one component."""
    return 2 + _n_features(n_columns, is_dense) / 12
