"""Missing cells. Rows are sorted so that all rows of a block lack the same columns.

Missing columns are integrated out of the log density's quadratic form one at a time. Each step
leaves a regression of that column on those that remain; in reverse order, the regressions fill
the cells in. A block's cost grows only with its own number of missing columns.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.model.covariance import Structure
from jaxgmm.numerics.linalg import matmul
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

_BLOCK_OVERHEAD_ROWS = 128


class Gaps(NamedTuple):
    columns: Int[Array, "... M"]
    """Positions in `[1, x]`. Only the first `count` are missing."""
    count: Int[Array, "..."]


class Regressions(NamedTuple):
    gaps: Gaps
    slopes: Float[Array, "M K 1+D"]
    sds: Float[Array, "M K"]


def sort_by_pattern(missing: Bool[NDArray, "N D"]) -> tuple[Int[NDArray, " N"], NDArray]:
    """Row numbers with equal patterns together, and where among them each pattern begins."""
    packed = np.ascontiguousarray(np.packbits(missing, axis=1))
    order = np.lexsort(packed.T)
    return order, np.flatnonzero(np.r_[True, (packed[order[1:]] != packed[order[:-1]]).any(1)])


def group_by_pattern(
    missing: Bool[NDArray, "N D"], block_sizes: list[int]
) -> tuple[Int[NDArray, "blocks B"], Gaps]:
    """Row numbers (-1 pads) and gaps of each block, for the cheapest of the block sizes."""
    order, firsts = sort_by_pattern(missing)
    sizes = np.diff(firsts, append=len(order))
    size = min(block_sizes, key=lambda b: (-(-sizes // b)).sum() * (b + _BLOCK_OVERHEAD_ROWS))
    n_blocks = -(-sizes // size)
    slots = np.arange(len(order)) + np.repeat(size * (n_blocks.cumsum() - n_blocks) - firsts, sizes)
    numbers = np.full(n_blocks.sum() * size, -1)
    numbers[slots] = order
    patterns = np.repeat(missing[order[firsts]], n_blocks, axis=0)
    columns = 1 + np.argsort(~patterns, axis=1, kind="stable")
    return numbers.reshape(-1, size), Gaps(
        columns.astype(np.int32), patterns.sum(1, dtype=np.int32)
    )


def marginalise(
    structure: Structure, coefficients: Float[Array, "K F"], gaps: Gaps, n_columns: int
) -> tuple[Float[Array, "K F"], Regressions]:
    """Coefficients of the log density of the observed columns alone."""
    left, right = structure.pairs(n_columns)
    positions = np.full((n_columns + 1,) * 2, len(left), np.int32)
    positions[left, right] = positions[right, left] = np.arange(len(left))
    halves = np.where(left == right, 0.5, 1).astype(coefficients.dtype)

    def eliminate(t: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        coefficients, slopes, sds = carry
        j = gaps.columns[t]
        form = coefficients.at[:, jnp.asarray(positions)[j]].get(mode="fill", fill_value=0)
        variance = -0.5 / form[:, j]
        cross = jnp.where(np.arange(n_columns + 1) == j, 0, form)
        coefficients += halves * variance[:, None] * cross[:, left] * cross[:, right]
        coefficients += jnp.where(right == 0, jnp.log(2 * math.pi * variance)[:, None] / 2, 0)
        coefficients = jnp.where((left == j) | (right == j), 0, coefficients)
        return (
            coefficients,
            slopes.at[t].set(cross * variance[:, None]),
            sds.at[t].set(variance**0.5),
        )

    slopes = jnp.zeros((len(gaps.columns), len(coefficients), n_columns + 1), coefficients.dtype)
    start = coefficients, slopes, jnp.ones_like(slopes[..., 0])
    coefficients, slopes, sds = lax.fori_loop(0, gaps.count, eliminate, start)
    return coefficients, Regressions(gaps, slopes, sds)


def expected_sums(
    structure: Structure, regressions: Regressions, sums: Float[Array, "K F"]
) -> Float[Array, "K F"]:
    """Complete summed features by their expectation, conditional variance included."""

    def complete(j: Array, slopes: Array, sds: Array, sums: Array) -> Array:
        cross = structure.moments_times(sums, slopes)
        square = (cross * slopes).sum(1) + sums[:, 0] * sds**2
        cross = jnp.where(np.arange(cross.shape[1]) == j, square[:, None], cross)
        return _with_moments_of(structure, sums, j, cross)

    return _in_reverse(regressions, complete, sums)


def fill_rows(
    regressions: Regressions,
    origin: Float[Array, "K D"] | None,
    rows: Float[Array, "1+D B"],
    shares: Float[Array, "K B"],
    noise: Callable[[Array], Float[Array, " B"]],
) -> Float[Array, "1+D B"]:
    """Fill each cell from its row's one component; `noise(j)` gives normals for column j."""

    def fill(j: Array, slopes: Array, sds: Array, rows: Array) -> Array:
        values = matmul(slopes.astype(rows.dtype), rows)
        values += sds.astype(rows.dtype)[:, None] * noise(j)
        if origin is not None:
            shifts = origin[:, j - 1] - (slopes[:, 1:] * origin).sum(1)
            values += shifts.astype(rows.dtype)[:, None]
        return rows.at[j].set((shares * values).sum(0))

    return _in_reverse(regressions, fill, rows)


def filled_sums(
    structure: Structure,
    regressions: Regressions,
    origin: Float[Array, "K D"] | None,
    filled: Float[Array, "1+D B"],
    shares: Float[Array, "K B"],
    sums: Float[Array, "K F"],
) -> Float[Array, "K F"]:
    """Complete summed features from filled rows. Only those of missing columns differ by chain."""

    def complete(j: Array, slopes: Array, sds: Array, sums: Array) -> Array:
        if origin is None:
            cross = matmul(shares * filled[j], filled.T)
        else:
            cross = matmul(shares * (filled[j] - origin[:, j - 1, None]), filled.T)
            cross -= cross[:, :1] * jnp.pad(origin, ((0, 0), (1, 0)))
        return _with_moments_of(structure, sums, j, cross)

    return _in_reverse(regressions, complete, sums)


def _in_reverse(regressions: Regressions, body: Callable[..., Array], value: Array) -> Array:
    gaps, slopes, sds = regressions

    def step(back: Array, value: Array) -> Array:
        t = gaps.count - 1 - back
        return body(gaps.columns[t], slopes[t], sds[t], value)

    return lax.fori_loop(0, gaps.count, step, value)


def _with_moments_of(
    structure: Structure, sums: Array, j: Array, cross: Float[Array, "K 1+D"]
) -> Array:
    left, right = structure.pairs(cross.shape[1] - 1)
    return jnp.where(left == j, cross[:, right], jnp.where(right == j, cross[:, left], sums))
