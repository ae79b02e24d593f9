"""The algebra of covariances that are dense or diagonal.

A "matrix" is `[..., D, D]` in the dense form and `[..., D]` in the diagonal one. A covariance is
held as its whitener: the lower-triangular W with W Sigma W' = I.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxgmm.numerics import linalg
from jaxgmm.numerics.arrays import lift, namespace
from jaxgmm.shapes import Array, Float, NDArray


class Matrices(ABC):
    is_dense: ClassVar[bool]

    @abstractmethod
    def width(self, n_columns: int) -> int:
        """Side of one inverse-Wishart block."""

    @abstractmethod
    def n_features(self, n_columns: int) -> int: ...

    @abstractmethod
    def stretch(self, whitener: Array, diagonal: Float[Array, "G D"], below: Array) -> Array:
        """Multiply by the triangle that has this diagonal, and the entries of `below` under it."""

    @abstractmethod
    def triangle(self, whitener: Array, stretched: Array) -> Array:
        """The one by which `stretch` takes the first to the second."""

    @abstractmethod
    def outer(self, a: Float[Array, "... D"], b: Float[Array, "... D"]) -> Array: ...

    @abstractmethod
    def expand(self, scalars: Float[Array, "..."]) -> Array:
        """Add the axes that let one number multiply each matrix."""

    @abstractmethod
    def diagonal(self, matrix: Array) -> Float[Array, "... D"]: ...

    @abstractmethod
    def from_diagonal(self, diagonal: Float[Array, "... D"]) -> Array: ...

    @abstractmethod
    def whitener(self, covariance: Array) -> Array: ...

    @abstractmethod
    def whiten(self, whitener: Array, offsets: Float[Array, "K D"]) -> Float[Array, "K D"]: ...

    @abstractmethod
    def whiten_each(self, whitener: NDArray, offsets: Float[NDArray, "K D M"]) -> NDArray:
        """Many offsets for each component, on the host."""

    @abstractmethod
    def unwhiten(self, whitener: Array, noise: Float[Array, "K D"]) -> Float[Array, "K D"]: ...

    @abstractmethod
    def precision(self, whitener: Array) -> Array: ...

    @abstractmethod
    def precision_diagonal(self, whitener: Array) -> Float[Array, "... D"]: ...

    @abstractmethod
    def from_dense(self, dense: Float[Array, "... D D"]) -> Array: ...

    @abstractmethod
    def root(self, whitener: Array) -> Array:
        """The inverse of a whitener: the covariance's Cholesky factor."""

    @abstractmethod
    def split(self, whitener: NDArray, columns: list[int], count: int) -> tuple:
        """For these columns: the whitener of the first `count`, the rest's slopes on their whitened
        values (None if zero), and the rest's conditional whitener."""

    @abstractmethod
    def dense_covariance(self, whitener: Array, n_columns: int) -> Float[Array, "... D D"]: ...

    @abstractmethod
    def covariance(self, whitener: Array) -> Array: ...

    @abstractmethod
    def least_ratio(self, whitener: NDArray, other: NDArray) -> Float[NDArray, "..."]:
        """The smallest ratio, over all directions, of the first variance to the other."""


class DenseMatrices(Matrices):
    is_dense = True

    def width(self, n_columns: int) -> int:
        return n_columns

    def n_features(self, n_columns: int) -> int:
        return (n_columns + 1) * (n_columns + 2) // 2

    def stretch(self, whitener: Array, diagonal: Array, below: Array) -> Array:
        is_below = np.tri(diagonal.shape[-1], k=-1, dtype=bool)
        return linalg.small_matmul(
            jnp.where(is_below[None], below, self.from_diagonal(diagonal)), whitener
        )

    def triangle(self, whitener: Array, stretched: Array) -> Array:
        return linalg.small_matmul(stretched, self.root(whitener))

    def outer(self, a: Array, b: Array) -> Array:
        return a[..., :, None] * b[..., None, :]

    def expand(self, scalars: Array) -> Array:
        return scalars[..., None, None]

    def diagonal(self, matrix: Array) -> Array:
        if namespace(matrix) is np:
            return np.diagonal(matrix, axis1=-2, axis2=-1)
        return linalg.diagonal(matrix)

    def from_diagonal(self, diagonal: Array) -> Array:
        columns = diagonal[..., None]
        return columns * lift(np.eye(diagonal.shape[-1], dtype=diagonal.dtype), columns)

    def whitener(self, covariance: Array) -> Array:
        if namespace(covariance) is np:
            return _invert_lower(np.linalg.cholesky(covariance))
        return linalg.inverse_cholesky(covariance)

    def whiten(self, whitener: Array, offsets: Array) -> Array:
        return linalg.matvec(whitener, offsets)

    def whiten_each(self, whitener: NDArray, offsets: NDArray) -> NDArray:
        return whitener @ offsets

    def unwhiten(self, whitener: Array, noise: Array) -> Array:
        return linalg.solve_lower(whitener, noise)

    def precision(self, whitener: Array) -> Array:
        return linalg.small_matmul(jnp.swapaxes(whitener, -1, -2), whitener)

    def precision_diagonal(self, whitener: Array) -> Array:
        return linalg.small_sum(whitener * whitener, -2)

    def from_dense(self, dense: Array) -> Array:
        return dense

    def root(self, whitener: Array) -> Array:
        return _invert_lower(whitener)

    def split(self, whitener: NDArray, columns: list[int], count: int) -> tuple:
        # By QR, as forming the covariance would ruin an ill-conditioned one.
        upper: Array = np.linalg.qr(self.root(whitener)[..., columns, :].swapaxes(-1, -2), mode="r")
        root = upper.swapaxes(-1, -2) * np.sign(self.diagonal(upper))[..., None, :]
        return (
            self.root(root[..., :count, :count]),
            root[..., count:, :count],
            self.root(root[..., count:, count:]),
        )

    def dense_covariance(self, whitener: Array, n_columns: int) -> Array:
        root = self.root(whitener)
        if namespace(root) is np:
            return root @ np.swapaxes(root, -1, -2)
        return linalg.matmul(root, jnp.swapaxes(root, -1, -2))

    def covariance(self, whitener: Array) -> Array:
        return self.dense_covariance(whitener, whitener.shape[-1])

    def least_ratio(self, whitener: NDArray, other: NDArray) -> NDArray:
        return np.linalg.matrix_norm(whitener @ self.root(other), ord=2) ** -2


class DiagonalMatrices(Matrices):
    is_dense = False

    def width(self, n_columns: int) -> int:
        return 1

    def n_features(self, n_columns: int) -> int:
        return 1 + 2 * n_columns

    def stretch(self, whitener: Array, diagonal: Array, below: Array) -> Array:
        return diagonal * whitener

    def triangle(self, whitener: Array, stretched: Array) -> Array:
        return stretched / whitener

    def outer(self, a: Array, b: Array) -> Array:
        return a * b

    def expand(self, scalars: Array) -> Array:
        return scalars[..., None]

    def diagonal(self, matrix: Array) -> Array:
        return matrix

    def from_diagonal(self, diagonal: Array) -> Array:
        return diagonal

    def whitener(self, covariance: Array) -> Array:
        return 1 / namespace(covariance).sqrt(covariance)

    def whiten(self, whitener: Array, offsets: Array) -> Array:
        return lift(whitener, offsets) * offsets

    def whiten_each(self, whitener: NDArray, offsets: NDArray) -> NDArray:
        return whitener[..., None] * offsets

    def unwhiten(self, whitener: Array, noise: Array) -> Array:
        return noise / whitener

    def precision(self, whitener: Array) -> Array:
        return whitener**2

    def precision_diagonal(self, whitener: Array) -> Array:
        return whitener**2

    def from_dense(self, dense: Array) -> Array:
        return DenseMatrices().diagonal(dense)

    def root(self, whitener: Array) -> Array:
        return 1 / whitener

    def split(self, whitener: NDArray, columns: list[int], count: int) -> tuple:
        chosen = whitener[..., np.mod(columns, whitener.shape[-1])]
        return chosen[..., :count], None, chosen[..., count:]

    def dense_covariance(self, whitener: Array, n_columns: int) -> Array:
        variances = whitener[..., None] ** -2
        return variances * lift(np.eye(n_columns, dtype=whitener.dtype), variances)

    def covariance(self, whitener: Array) -> Array:
        return whitener**-2

    def least_ratio(self, whitener: NDArray, other: NDArray) -> NDArray:
        return np.square(other / whitener).min(-1)


def _invert_lower(lower: Array) -> Array:
    if namespace(lower) is jnp:
        return linalg.invert_lower(lower)
    # Inverting the transpose needs no pivoting, which would spoil a badly scaled triangle.
    return np.swapaxes(np.linalg.inv(np.swapaxes(lower, -1, -2)), -1, -2)
