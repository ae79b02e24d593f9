"""Blocks whose rows all lack the same columns, so that the algebra is done once for them all.

Missing columns are integrated out of the log density's quadratic form one at a time. Each step
leaves a regression of that column on those that remain; in reverse order, the regressions fill
the cells in. A block's cost grows only with its own number of missing columns.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgmm.data.blocks import Block
from jaxgmm.data.patterns import Pattern
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import select, stored
from jaxgmm.numerics.linalg import matmul
from jaxgmm.rows.contraction import Origin, accumulate, evaluate
from jaxgmm.rows.features import features_of
from jaxgmm.rows.missing.conditional import Noise, Sums, for_each_missing
from jaxgmm.shapes import Array, Float, PyTree


def marginalise(
    structure: Structure, coefficients: Float[Array, "K F"], origin: Origin, block: Block
) -> tuple[Float[Array, "K B"], "Regressions"]:
    pattern = block.pattern
    assert pattern is not None
    size, (left, right) = len(block.rows), features_of(structure).pairs(block.n_columns)
    halves = np.where(left == right, 0.5, 1).astype(coefficients.dtype)

    def eliminate(t: Array, j: Array, carry: tuple[Array, Array, Array]) -> tuple:
        coefficients, slopes, sds = carry
        positions = features_of(structure).with_entry(j, block.n_columns)
        form = coefficients.at[:, positions].get(mode="fill", fill_value=0)
        variance = -0.5 / form[:, j]
        cross = jnp.where(np.arange(size, dtype=np.int32)[None] == j, 0, form)
        coefficients += halves[None] * variance[:, None] * cross[:, left] * cross[:, right]
        coefficients += jnp.where(right[None] == 0, jnp.log(2 * math.pi * variance)[:, None] / 2, 0)
        coefficients = jnp.where(((left == j) | (right == j))[None], 0, coefficients)
        return (
            coefficients,
            slopes.at[t].set(cross * variance[:, None]),
            sds.at[t].set(variance**0.5),
        )

    slopes = jnp.zeros((len(pattern.columns), len(coefficients), size), coefficients.dtype)
    start = coefficients, slopes, jnp.ones_like(slopes[..., 0])
    coefficients, slopes, sds = _for_each_column(pattern, eliminate, start)
    whole = block._replace(pattern=None)  # the missing columns' features are ignored or replaced
    logs = evaluate(structure, origin, whole, coefficients.astype(block.rows.dtype))
    return logs, Regressions(structure, origin, whole, pattern, slopes, sds)


class Regressions(NamedTuple):
    structure: Structure
    origin: Origin
    block: Block
    pattern: Pattern
    slopes: Float[Array, "M K E"]
    sds: Float[Array, "M K"]

    @property
    def log_volumes(self) -> Float[Array, "K 1"]:
        count = self.pattern.count.astype(self.sds.dtype)
        return jnp.log(self.sds).sum(0)[:, None] + count * math.log(2 * math.pi) / 2

    def fill(self, shares: Float[Array, "K B"], noise: Noise | None) -> Float[Array, "E B"]:
        origin, rows = self.origin, self.block.rows

        def predict(t: Array, j: Array, slopes: Array, rows: Array) -> Float[Array, "K B"]:
            values = matmul(slopes.astype(rows.dtype), rows)
            if origin is None:
                return values
            along = (slopes[:, 1:] * origin.astype(slopes.dtype)).sum(1).astype(origin.dtype)
            return values + (origin[:, j - 1] - along).astype(rows.dtype)[:, None]

        def draw(t: Array, j: Array, filled: Array) -> Array:
            assert noise is not None
            values = predict(t, j, self.slopes[t], filled)
            values += self.sds[t].astype(rows.dtype)[:, None] * stored(noise(j))[None]
            return filled.at[j].set((shares * values).sum(0))

        def expect(t: Array, j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """With each regression rewritten in terms of the observed columns alone."""
            slopes, filled = carry
            values = predict(t, j, slopes[t], rows)
            through = slopes[:, :, j, None]
            is_own = (np.arange(len(rows), dtype=np.int32) == j)[None, None]
            slopes = jnp.where(is_own, 0, slopes + through * slopes[t][None])
            return slopes, filled.at[j].set((shares * values).sum(0))

        if noise is not None:
            return _for_each_column(self.pattern, draw, rows, reverse=True)
        return _for_each_column(self.pattern, expect, (self.slopes, rows), reverse=True)[1]

    def expected_sums(self, shares: Float[Array, "K B"], masses: Float[Array, "K B"]) -> Sums:
        counts = (shares * self.block.rows[:1]).sum(1).astype(self.sds.dtype)

        def moments(t: Array, j: Array, sums: Array) -> Float[Array, "K E"]:
            cross = features_of(self.structure).moments_times(sums, self.slopes[t])
            square = (cross * self.slopes[t]).sum(1) + counts * self.sds[t] ** 2
            is_own = np.arange(cross.shape[1], dtype=np.int32)[None] == j
            return jnp.where(is_own, square[:, None], cross)

        return self._completed(masses, moments)

    def drawn_sums(
        self, shares: Float[Array, "K B"], masses: Float[Array, "K B"], noise: Noise
    ) -> Sums:
        """Only the features of missing columns differ by chain."""
        filled, origin = self.fill(shares * self.block.rows[:1], noise), self.origin

        def moments(t: Array, j: Array, sums: Array) -> Float[Array, "K E"]:
            if origin is None:
                return matmul(masses * filled[j][None], filled.T)
            cross = matmul(masses * (filled[j][None] - origin[:, j - 1, None]), filled.T)
            return cross - cross[:, :1] * jnp.pad(origin, ((0, 0), (1, 0)))

        return self._completed(masses, moments)

    def _completed(self, masses: Array, moments: Callable[..., Float[Array, "K E"]]) -> Sums:
        left, right = features_of(self.structure).pairs(self.block.n_columns)

        def complete(t: Array, j: Array, sums: Array) -> Array:
            cross = moments(t, j, sums).astype(sums.dtype)
            others = jnp.where(right[None] == j, cross[:, left], sums)
            return jnp.where(left[None] == j, cross[:, right], others)

        sums = accumulate(self.structure, self.origin, self.block, masses).astype(self.sds.dtype)
        return Sums(_for_each_column(self.pattern, complete, sums, reverse=True))


def _for_each_column(
    pattern: Pattern, body: Callable[..., PyTree], value: PyTree, reverse: bool = False
) -> PyTree:
    def step(t: Array, value: PyTree) -> PyTree:
        j = pattern.columns[t, 0].astype(np.int32)
        new = body(t, j, value)
        return select(j > 0, new, value) if hardware.traced().is_accelerator else new

    return for_each_missing(pattern, step, value, reverse)
