"""Orders of the rows, from halving them again and again across their longest axis."""

from collections.abc import Iterator

import numpy as np

from jaxgmm.shapes import Float, Int, NDArray

_POWER_STEPS = 3


def stratified_order(x: Float[NDArray, "N D"], rng: np.random.Generator) -> Int[NDArray, " N"]:
    """A random one in which the first rows, however many, resemble the whole."""
    ranks = np.zeros(len(x), int)
    for level, (rows, is_second) in enumerate(_halvings(x, 1, rng)):
        ranks[rows] += is_second << level
    return ranks.argsort()


def neighbourhoods(x: Float[NDArray, "N D"], size: int) -> list[Int[NDArray, " n"]]:
    """Groups of at most so many rows that lie close together."""
    groups = np.zeros(len(x), int)
    for rows, is_second in _halvings(x, size, np.random.default_rng(0)):
        groups[rows] = 2 * groups[rows] + is_second
    return np.split(groups.argsort(kind="stable"), np.bincount(groups).cumsum()[:-1])


def _halvings(
    x: Float[NDArray, "N D"], size: int, rng: np.random.Generator
) -> Iterator[tuple[Int[NDArray, " N"], Int[NDArray, " N"]]]:
    """For each level, the rows cell by cell, and which half of its cell each one falls in."""
    rows, starts = np.arange(len(x)), np.zeros(1, int)
    while (sizes := np.diff(starts, append=len(x))).max() > size:
        cells = np.repeat(np.arange(len(starts)), sizes)
        offsets = x[rows] - (np.add.reduceat(x[rows], starts) / sizes[:, None])[cells]
        # The sign of each axis is random, and with it the half that comes first.
        along = rng.standard_normal(len(x))
        for _ in range(_POWER_STEPS):
            axes = np.add.reduceat(along[:, None] * offsets, starts)
            axes /= abs(axes).max(1, keepdims=True) + 1e-300
            along = np.einsum("nd,nd->n", offsets, axes[cells])
        rows = rows[np.lexsort([along, cells])]
        middles = starts + (sizes + rng.integers(2, size=len(sizes))) // 2
        yield rows, (np.arange(len(x)) >= middles[cells]).astype(int)
        starts = np.union1d(starts, middles[middles < len(x)])
