"""Rows with known errors of measurement: extreme deconvolution (Bovy, Hogg and Roweis, 2011).

Under a component of covariance V, a row with error covariance S has the covariance T = V + S. With
r its offset from the mean, sweeping the matrix [[0, r'], [r, T]] on its observed columns leaves
-r' u, u = P r and -P, where P is the inverse of T. The true offset has the mean V u and the
covariance V - V P V. That matrix is held like a row's features, and each step takes all rows and
components of a block at once.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.data.blocks import Block
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import entry, gather, matmul, small_sum
from jaxgmm.numerics.special import plain_log
from jaxgmm.rows.contraction import accumulate
from jaxgmm.rows.features import features_of
from jaxgmm.rows.missing.conditional import Noise, Sums
from jaxgmm.rows.products import triangle_pairs, triangle_positions
from jaxgmm.shapes import Array, Float


def marginalise(
    structure: Structure, parameters: Parameters, origin: Float[Array, "K D"], block: Block
) -> tuple[Float[Array, "K B"], "TrueValues"]:
    """Weighted log densities of the observed cells. `origin` holds the means."""
    dtype, (count, n_columns) = block.rows.dtype, origin.shape
    errors, whitener = block.extras["errors"].astype(dtype), parameters.whitener
    is_seen = jnp.broadcast_to(block.present[-n_columns:] > 0, block.rows[1:].shape)
    offsets = jnp.where(is_seen[:, None], block.rows[1:, None] - origin.T[..., None], 0)
    form = structure.beside_errors(errors.ndim == 3)
    roots = structure.root(whitener)
    if not structure.is_dense:
        roots = form.from_diagonal(jnp.broadcast_to(roots, origin.shape))
    covariances = matmul(roots, roots.mT) if form.is_dense else roots**2
    roots, covariances = (jnp.broadcast_to(a, (count, *a.shape[1:])) for a in (roots, covariances))
    invert = _swept if form.is_dense else _divided
    logs, pulls, negated = invert(covariances.astype(dtype), errors, offsets, is_seen)
    true = TrueValues(structure, form, block, origin, roots, covariances, errors, pulls, negated)
    return stored(logs + parameters.log_weights.astype(dtype)[:, None]), true


def _swept(
    covariances: Float[Array, "K D D"], errors: Array, offsets: Array, is_seen: Array
) -> tuple[Float[Array, "K B"], Float[Array, "D K B"], Float[Array, "entries K B"]]:
    size = len(offsets) + 1
    left, right = triangle_pairs(size)
    i, j, entries = left[size:] - 1, right[size:] - 1, np.arange(size, dtype=np.int32)
    noise = errors[i, j] if errors.ndim == 3 else jnp.where((i == j)[:, None], errors[j] ** 2, 0)
    totals = covariances[:, i, j].T[..., None] + noise[:, None]

    def sweep(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, logs = carry
        column = gather(matrix, jnp.asarray(triangle_positions(size))[k], 0)
        pivot, seen = entry(column, k, -3), entry(is_seen, k - 1, -2)[None]
        column = jnp.where((entries == k)[:, None, None], -1, column)
        column *= jnp.where(seen, lax.rsqrt(pivot), 0)[None]
        matrix = jnp.where(((left == k) | (right == k))[:, None, None], 0, matrix)
        return (
            matrix - gather(column, left, 0) * gather(column, right, 0),
            logs + jnp.where(seen, plain_log(2 * math.pi * pivot), 0),
        )

    zeros = jnp.zeros_like(offsets[0])
    start = jnp.concatenate([zeros[None], offsets, totals]), zeros
    matrix, logs = lax.fori_loop(np.int32(1), np.int32(size), sweep, start)
    return (matrix[0] - logs) / 2, matrix[1:size], matrix[size:]


def _divided(
    variances: Float[Array, "K D"], errors: Array, offsets: Array, is_seen: Array
) -> tuple[Float[Array, "K B"], Float[Array, "D K B"], Float[Array, "D K B"]]:
    """The same where T is diagonal."""
    totals, seen = variances.T[..., None] + errors[:, None] ** 2, is_seen[:, None]
    precisions = jnp.where(seen, 1 / totals, 0)
    terms = jnp.where(seen, plain_log(2 * math.pi * totals), 0) + precisions * offsets**2
    return -small_sum(terms, 0) / 2, precisions * offsets, -precisions


class TrueValues(NamedTuple):
    """Given a block's measurements, under each component. Missing cells are among them."""

    structure: Structure
    form: Structure
    """Of the matrices: dense if the covariances or the errors are."""
    block: Block
    origin: Float[Array, "K D"]
    roots: Float[Array, "K ..."]
    covariances: Float[Array, "K ..."]
    errors: Float[Array, "D ..."]
    pulls: Float[Array, "D K B"]
    """u."""
    negated: Float[Array, "entries K B"]
    """-P, as the features that are products of two columns."""

    @property
    def log_volumes(self) -> Float[Array, "K 1"]:
        """Only heavy tails would need them."""
        return jnp.zeros_like(self.origin[:, :1])

    def fill(self, shares: Float[Array, "K B"], noise: Noise | None) -> Float[Array, "E B"]:
        """What the components leave of a row belongs to a background, which is flat."""
        rows, rest = self.block.rows, 1 - shares.sum(0, keepdims=True)
        if noise is None:
            offsets, errors = self._times(self.covariances, shares[None] * self.pulls), 0.0
        else:
            offsets, errors = self._drawn_offsets(shares, noise)
        values = matmul(self.origin.T, shares) + offsets
        return jnp.vstack(
            [rows[:1], values + rest * (rows[1:] + jnp.where(self.block.observed, errors, 0))]
        )

    def expected_sums(self, shares: Float[Array, "K B"], masses: Float[Array, "K B"]) -> Sums:
        (size, _), pulls, dtype = self.block.rows.shape, self.pulls, self.covariances.dtype
        i, j = (index[size:] - 1 for index in features_of(self.form).pairs(size - 1))
        seconds = gather(pulls, i, 0) * gather(pulls, j, 0) + self.negated
        shares = (shares * self.block.rows[:1])[None]
        sums = jnp.vstack([stored(a).sum(2) for a in (shares, shares * pulls, shares * seconds)]).T
        first, second = features_of(self.form).moments(sums.astype(dtype))
        form, covariances, counts = self.form, self.covariances, sums[:, 0].astype(dtype)
        if form.is_dense:
            second = matmul(covariances, matmul(second, covariances))
            second += covariances * form.expand(counts)
            i, j = (index[size:] - 1 for index in features_of(self.structure).pairs(size - 1))
            second = second[:, i, j]
        else:
            second = covariances * (covariances * second + counts[:, None])
        return Sums(jnp.hstack([counts[:, None], form.whiten(covariances, first), second]))

    def drawn_sums(
        self, shares: Float[Array, "K B"], masses: Float[Array, "K B"], noise: Noise
    ) -> Sums:
        """Each row is taken about its own component's mean, so all can share its features."""
        real = self.block.rows[:1]
        offsets, _ = self._drawn_offsets(stored(shares * real), noise)
        block = Block(jnp.vstack([real, offsets]), self.block.number)
        return Sums(accumulate(self.structure, None, block, masses))

    def _drawn_offsets(self, shares: Float[Array, "K B"], noise: Noise) -> tuple[Array, Array]:
        """Draw a true value and an error as if nothing had been measured, and move the first as
        far as the measurement differs from their sum (Matheron's rule). Also gives that error."""
        size = len(self.pulls)
        first, second = jnp.split(stored(noise(np.arange(2 * size, dtype=np.int32)[:, None])), 2)
        offsets = self._times(self.roots, shares[None] * first[:, None])
        errors = _correlated(self.errors, second) if self.errors.ndim == 3 else self.errors * second
        pulls, negated = (small_sum(shares[None] * a, 1, 64) for a in (self.pulls, self.negated))
        negated, measured = stored((negated, offsets + errors))
        if self.form.is_dense:
            negated = gather(negated, triangle_positions(size), 0)
            pulls += small_sum(negated * measured[None], 1, 64)
        else:
            pulls += negated * measured
        moves = shares[None] * stored(pulls)[:, None]
        return offsets + self._times(self.covariances, moves), errors

    def _times(self, matrices: Array, vectors: Float[Array, "D K B"]) -> Float[Array, "D B"]:
        """Summed over the components."""
        matrices = matrices.astype(vectors.dtype)
        if not self.form.is_dense:
            return small_sum(matrices.T[..., None] * vectors, 1, 64)
        flat = matrices.transpose(1, 2, 0).reshape(len(vectors), -1)
        return matmul(flat, vectors.reshape(flat.shape[1], -1))


def _correlated(
    covariances: Float[Array, "D D B"], normals: Float[Array, "D B"]
) -> Float[Array, "D B"]:
    """Draws, by Cholesky factors that pass over the pivots that only rounding keeps from zero."""

    def add_column(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, values = carry
        pivot, least = rest[j, j], 16 * np.finfo(rest.dtype).eps * covariances[j, j]
        column = rest[j] * jnp.where(pivot > least, lax.rsqrt(pivot), 0)[None]
        return rest - column[None] * column[:, None], values + column * normals[j][None]

    return lax.fori_loop(0, len(normals), add_column, (covariances, jnp.zeros_like(normals)))[1]
