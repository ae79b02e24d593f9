"""Rows that each lack columns of their own, under dense covariances.

A row is scored with zeros in its missing cells, and corrected by a Cholesky factor of the
precision's block for those cells. So m missing cells cost about m cubed, whatever the width. Every
step works on all rows and components of a block at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.data.blocks import Block
from jaxgmm.data.patterns import Pattern
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import IN_BOUNDS, entry, gather, matmul, small_sum, with_entry
from jaxgmm.numerics.special import plain_log
from jaxgmm.rows.contraction import Origin, offsets
from jaxgmm.rows.missing.conditional import Noise, Sums, for_each_missing
from jaxgmm.rows.products import from_triangle, to_triangle
from jaxgmm.shapes import Array, Float, Int


def marginalise(
    structure: Structure, coefficients: Float[Array, "K F"], origin: Origin, block: Block
) -> tuple[Float[Array, "K B"], "Factors"]:
    pattern = block.pattern
    assert pattern is not None
    z, (size, length), dtype = offsets(block, origin), block.rows.shape, block.rows.dtype
    columns, slots = pattern.columns.astype(np.int32), _slots(pattern)
    # The log density is half of z' forms z.
    forms = from_triangle(coefficients.astype(dtype)) * (1 + np.eye(size, dtype=dtype))[None]
    gradients = matmul(forms, z[0] if origin is None else z)
    precisions = -forms[: structure.n_covariances(len(forms))].reshape(-1, size * size)

    def eliminate(t: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        upper, sds, pulls, volumes = carry
        row = gather(precisions, size * columns[t][None] + columns, 1)
        row -= _combined(entry(upper, t, -2), upper, 0, t)
        pivot, is_used = entry(row, t, -2), columns[t][None] > 0
        sd = jnp.where(is_used, lax.rsqrt(pivot), 0)
        row = jnp.where((slots > t) & (columns > 0)[None], row * sd[:, None], 0)
        return (
            with_entry(upper, t, -3, row),
            with_entry(sds, t, -2, sd),
            pulls - row * (entry(pulls, t, -2) * sd)[:, None],
            volumes - jnp.where(is_used, plain_log(pivot * (0.5 / math.pi)) / 2, 0),
        )

    sds = jnp.zeros((len(precisions), *columns.shape), dtype)
    upper = jnp.zeros((len(sds), len(columns), *columns.shape), dtype)
    pulls = gather(
        gradients.reshape(len(forms), -1),
        length * columns + np.arange(length, dtype=np.int32)[None],
        1,
    )
    upper, sds, pulls, volumes = for_each_missing(
        pattern, eliminate, (upper, sds, pulls, sds[:, 0])
    )
    whitened = pulls * sds
    logs = (_total(z * gradients) + _total(whitened**2)) / 2 + volumes
    return logs, Factors(structure, origin, block, pattern, upper, sds, whitened, volumes)


class Factors(NamedTuple):
    """With U' U the precision of a row's missing cells, their mean y solves U y = whitened."""

    structure: Structure
    origin: Origin
    block: Block
    pattern: Pattern
    upper: Float[Array, "G M M B"]
    """U, above its diagonal."""
    sds: Float[Array, "G M B"]
    """The inverse of that diagonal; 0 past a row's own count."""
    whitened: Float[Array, "K M B"]
    log_volumes: Float[Array, "G B"]

    def fill(self, shares: Float[Array, "K B"], noise: Noise | None) -> Float[Array, "E B"]:
        rows, origin = self.block.rows, self.origin
        if origin is not None:
            centres = matmul(jnp.pad(origin, ((0, 0), (1, 0))).T, shares)
            rows += jnp.where(self.block.present > 0, 0, centres)
        return self._solved(rows[None], lambda y: (shares * y).sum(0, keepdims=True), noise)[0]

    def expected_sums(self, shares: Float[Array, "K B"], masses: Float[Array, "K B"]) -> Sums:
        z = offsets(self.block, self.origin)
        z = self._solved(jnp.broadcast_to(z, (len(shares), *z.shape[1:])), lambda y: y, None)
        spread = self._summed_covariances(shares)
        return Sums(to_triangle(_products(z, masses) + spread + spread.mT))

    def drawn_sums(
        self, shares: Float[Array, "K B"], masses: Float[Array, "K B"], noise: Noise
    ) -> Sums:
        filled = Block(self.fill(shares * self.block.rows[:1], noise), self.block.number)
        return Sums(to_triangle(_products(offsets(filled, self.origin), masses)))

    def _solved(
        self, rows: Float[Array, "S E B"], combine: Callable[[Array], Array], noise: Noise | None
    ) -> Float[Array, "S E B"]:
        """Add each missing cell's values, combined over the components, to `rows`."""
        entries = np.arange(rows.shape[1], dtype=np.int32)[:, None]

        def substitute(t: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            rest, rows = carry
            y = entry(rest, t, -2) + (0 if noise is None else stored(noise(t))[None])
            y *= entry(self.sds, t, -2)
            is_own = entries == self.pattern.columns[t].astype(np.int32)[None]
            return (
                rest - entry(self.upper, t, -2) * y[:, None],
                rows + jnp.where(is_own[None], combine(y)[:, None], 0),
            )

        return for_each_missing(self.pattern, substitute, (self.whitened, rows), reverse=True)[1]

    def _summed_covariances(self, shares: Float[Array, "K B"]) -> Float[Array, "K E E"]:
        """One triangle, with half the diagonal. Takahashi's recurrence gives each row's."""
        pattern, size = self.pattern, len(self.block.rows)
        columns, slots = pattern.columns.astype(np.int32), _slots(pattern)

        def add_cell(t: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            covariances, sums = carry
            upper, sd = entry(self.upper, t, -3), entry(self.sds, t, -2)[:, None]
            row = -sd * _combined(upper, covariances, t + 1, pattern.count)
            variance = sd * (sd - _total(upper * row)[:, None])
            half = jnp.where(slots == t, variance / 2, row) * shares[:, None]
            row = jnp.where(slots == t, variance, row)
            return (
                with_entry(with_entry(covariances, t, -3, row), t, -2, row),
                sums.at[:, size * columns[t][None] + columns].add(half, **IN_BOUNDS),
            )

        start = jnp.zeros_like(self.upper), jnp.zeros((len(shares), size * size), shares.dtype)
        return for_each_missing(pattern, add_cell, start, reverse=True)[1].reshape(-1, size, size)


def _products(z: Float[Array, "#K E B"], masses: Float[Array, "K B"]) -> Float[Array, "K E E"]:
    return matmul(z * masses[:, None], z.mT if len(z) > 1 else z[0].T)


def _total(values: Float[Array, "K M B"]) -> Float[Array, "K B"]:
    """Up to 10 times as quick on a CPU as XLA's own sum along a middle axis."""
    return small_sum(values, 1, most_unrolled=64)


def _slots(pattern: Pattern) -> Int[Array, "1 M 1"]:
    return np.arange(len(pattern.columns), dtype=np.int32)[None, :, None]


def _combined(
    factors: Float[Array, "G M B"], rows: Float[Array, "G M M B"], start: Array, stop: Array
) -> Float[Array, "G M B"]:
    """The sum of the rows times their factors, all of which are 0 outside this range."""
    if hardware.traced().is_accelerator:
        return (factors[:, :, None] * rows).sum(1)

    def add(s: Array, total: Array) -> Array:
        return total + entry(factors, s, -2)[:, None] * entry(rows, s, -3)

    return lax.fori_loop(start, stop, add, jnp.zeros_like(factors))
