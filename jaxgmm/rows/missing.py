"""Missing cells, in blocks whose rows all lack the same columns.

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

from jaxgmm.data.patterns import Pattern
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import select
from jaxgmm.numerics.linalg import matmul
from jaxgmm.rows.features import features_of
from jaxgmm.shapes import Array, Float, PyTree


class Regressions(NamedTuple):
    pattern: Pattern
    slopes: Float[Array, "M K E"]
    sds: Float[Array, "M K"]

    @property
    def log_volumes(self) -> Float[Array, " K"]:
        """By how much integrating the missing columns out raises each Gaussian's peak."""
        count = self.pattern.count.astype(self.sds.dtype)
        return jnp.log(self.sds).sum(0) + count * math.log(2 * math.pi) / 2


def marginalise(
    structure: Structure, coefficients: Float[Array, "K F"], pattern: Pattern, n_columns: int
) -> tuple[Float[Array, "K F"], Regressions]:
    """Coefficients of the log density of the observed columns alone."""
    left, right = features_of(structure).pairs(n_columns)
    positions = np.full((n_columns + 1,) * 2, len(left), np.int32)
    positions[left, right] = positions[right, left] = np.arange(len(left))
    halves = np.where(left == right, 0.5, 1).astype(coefficients.dtype)

    def eliminate(t: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        coefficients, slopes, sds = carry
        j = pattern.columns[t]
        form = coefficients.at[:, jnp.asarray(positions)[j]].get(mode="fill", fill_value=0)
        variance = -0.5 / form[:, j]
        cross = jnp.where(np.arange(n_columns + 1, dtype=np.int32)[None] == j, 0, form)
        coefficients += halves[None] * variance[:, None] * cross[:, left] * cross[:, right]
        coefficients += jnp.where(right[None] == 0, jnp.log(2 * math.pi * variance)[:, None] / 2, 0)
        coefficients = jnp.where(((left == j) | (right == j))[None], 0, coefficients)
        return (
            coefficients,
            slopes.at[t].set(cross * variance[:, None]),
            sds.at[t].set(variance**0.5),
        )

    slopes = jnp.zeros((len(pattern.columns), len(coefficients), n_columns + 1), coefficients.dtype)
    start = coefficients, slopes, jnp.ones_like(slopes[..., 0])
    coefficients, slopes, sds = _for_each_missing(pattern, eliminate, start)
    return coefficients, Regressions(pattern, slopes, sds)


def expected_sums(
    structure: Structure,
    regressions: Regressions,
    sums: Float[Array, "K F"],
    counts: Float[Array, " K"],
) -> Float[Array, "K F"]:
    """Complete summed features by their expectation, conditional variance included."""

    def complete(j: Array, slopes: Array, sds: Array, sums: Array) -> Array:
        cross = features_of(structure).moments_times(sums, slopes)
        square = (cross * slopes).sum(1) + counts * sds**2
        cross = jnp.where(
            np.arange(cross.shape[1], dtype=np.int32)[None] == j, square[:, None], cross
        )
        return _with_moments_of(structure, sums, j, cross)

    return _in_reverse(regressions, complete, sums)


def fill_rows(
    regressions: Regressions,
    origin: Float[Array, "K D"] | None,
    rows: Float[Array, "E B"],
    shares: Float[Array, "K B"],
    noise: Callable[[Array], Float[Array, " B"]],
) -> Float[Array, "E B"]:
    """Fill each cell from its row's one component; `noise(j)` gives normals for column j."""

    def fill(j: Array, slopes: Array, sds: Array, rows: Array) -> Array:
        values = matmul(slopes.astype(rows.dtype), rows)
        values += sds.astype(rows.dtype)[:, None] * noise(j)[None]
        if origin is not None:
            shifts = origin[:, j - 1] - (slopes[:, 1:] * origin.astype(slopes.dtype)).sum(1).astype(
                origin.dtype
            )
            values += shifts.astype(rows.dtype)[:, None]
        return rows.at[j].set((shares * values).sum(0))

    return _in_reverse(regressions, fill, rows)


def filled_sums(
    structure: Structure,
    regressions: Regressions,
    origin: Float[Array, "K D"] | None,
    filled: Float[Array, "E B"],
    shares: Float[Array, "K B"],
    sums: Float[Array, "K F"],
) -> Float[Array, "K F"]:
    """Complete summed features from filled rows. Only those of missing columns differ by chain."""

    def complete(j: Array, slopes: Array, sds: Array, sums: Array) -> Array:
        if origin is None:
            cross = matmul(shares * filled[j][None], filled.T)
        else:
            cross = matmul(shares * (filled[j][None] - origin[:, j - 1, None]), filled.T)
            cross -= cross[:, :1] * jnp.pad(origin, ((0, 0), (1, 0)))
        return _with_moments_of(structure, sums, j, cross)

    return _in_reverse(regressions, complete, sums)


def _in_reverse(regressions: Regressions, body: Callable[..., Array], value: Array) -> Array:
    pattern, slopes, sds = regressions

    def step(back: Array, value: Array) -> Array:
        t = pattern.count - 1 - back
        return body(pattern.columns[t], slopes[t], sds[t], value)

    return _for_each_missing(pattern, step, value)


def _for_each_missing(pattern: Pattern, body: Callable[..., PyTree], value: PyTree) -> PyTree:
    if not hardware.traced().is_accelerator:
        return lax.fori_loop(0, pattern.count, body, value)

    def step(value: PyTree, t: Array) -> tuple[PyTree, None]:
        return select(t < pattern.count, body(t, value), value), None

    return lax.scan(step, value, np.arange(len(pattern.columns), dtype=np.int32))[0]


def _with_moments_of(
    structure: Structure, sums: Array, j: Array, cross: Float[Array, "K E"]
) -> Array:
    left, right = features_of(structure).pairs(cross.shape[1] - 1)
    cross = cross.astype(sums.dtype)
    return jnp.where(
        left[None] == j, cross[:, right], jnp.where(right[None] == j, cross[:, left], sums)
    )
