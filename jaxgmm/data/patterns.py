"""Rows sorted so that all rows of a block lack the same columns."""

from typing import NamedTuple

import numpy as np

from jaxgmm.shapes import Array, Bool, Int, NDArray

_BLOCK_OVERHEAD_ROWS = 128


class Pattern(NamedTuple):
    columns: Int[Array, "... M"]
    """Positions in `[1, x]`. Only the first `count` are missing."""
    count: Int[Array, "..."]
    is_missing: Bool[Array, "... D"]


def sort_by_pattern(missing: Bool[NDArray, "N D"]) -> tuple[Int[NDArray, " N"], NDArray]:
    """Row numbers with equal patterns together, and where among them each pattern begins."""
    packed = np.ascontiguousarray(np.packbits(missing, axis=1))
    order = np.lexsort(packed.T)
    return order, np.flatnonzero(np.r_[True, (packed[order[1:]] != packed[order[:-1]]).any(1)])


def group_by_pattern(
    missing: Bool[NDArray, "N D"], block_sizes: list[int]
) -> tuple[Int[NDArray, "blocks B"], Pattern]:
    """Row numbers (-1 pads) and the pattern of each block, for the cheapest of the block sizes."""
    order, firsts = sort_by_pattern(missing)
    sizes = np.diff(firsts, append=len(order))
    size = min(block_sizes, key=lambda b: (-(-sizes // b)).sum() * (b + _BLOCK_OVERHEAD_ROWS))
    n_blocks = -(-sizes // size)
    slots = np.arange(len(order)) + np.repeat(size * (n_blocks.cumsum() - n_blocks) - firsts, sizes)
    numbers = np.full(n_blocks.sum() * size, -1)
    numbers[slots] = order
    patterns = np.repeat(missing[order[firsts]], n_blocks, axis=0)
    columns = 1 + np.argsort(~patterns, axis=1, kind="stable")
    return numbers.reshape(-1, size), Pattern(
        columns.astype(np.int32), patterns.sum(1, dtype=np.int32), patterns
    )
