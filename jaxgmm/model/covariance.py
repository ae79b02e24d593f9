"""The four covariance structures, behind one set of methods.

A structure is a form (dense or diagonal matrices) and a pooling (none, over components, or over
columns). A "matrix" below is `[..., D, D]` in the dense form and `[..., D]` in the diagonal one.
Pooled axes are kept with length 1, so broadcasting does the rest. A covariance is held as its
whitener: the lower-triangular W with W Sigma W' = I.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxgmm.model import products
from jaxgmm.model.products import Products
from jaxgmm.numerics import linalg
from jaxgmm.numerics.arrays import namespace
from jaxgmm.numerics.special import log
from jaxgmm.shapes import Array, Float, NDArray

_NARROW = 8


@dataclass(frozen=True)
class Structure(ABC):
    name: ClassVar[str]

    @abstractmethod
    def width(self, n_columns: int) -> int:
        """Side of one inverse-Wishart block."""

    @abstractmethod
    def n_features(self, n_columns: int) -> int: ...

    @abstractmethod
    def n_parameters(self, n_components: int, n_columns: int) -> int:
        """Free parameters in the covariances."""

    @abstractmethod
    def pairs(self, n_columns: int) -> tuple[NDArray, NDArray]:
        """For each feature, the two entries of `[1, x]` whose product it is."""

    @abstractmethod
    def moments_times(self, sums: Float[Array, "K F"], slopes: Float[Array, "K 1+D"]) -> Array:
        """Summed products of `[1, x]` with a regression that this structure allows."""

    @abstractmethod
    def stretch(self, whitener: Array, diagonal: Float[Array, "G D"], below: Array) -> Array:
        """Multiply by the triangle that has this diagonal, and the entries of `below` under it."""

    @abstractmethod
    def products(self, n_components: int, n_columns: int) -> Products:
        """The quickest way to multiply by a block's features, as measured on a CPU."""

    @abstractmethod
    def coefficients(self, means: Float[Array, "K D"], whitener: Array) -> Float[Array, "K F"]:
        """Squared Mahalanobis distances, as linear functions of the features."""

    @abstractmethod
    def moments(self, sums: Float[Array, "K F"]) -> tuple[Float[Array, "K D"], Array]:
        """First and second moments, from summed features."""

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
    def unwhiten(self, whitener: Array, noise: Float[Array, "K D"]) -> Float[Array, "K D"]: ...

    @abstractmethod
    def precision(self, whitener: Array) -> Array: ...

    @abstractmethod
    def precision_diagonal(self, whitener: Array) -> Float[Array, "... D"]: ...

    @abstractmethod
    def bartlett_dofs(self, dof: Float[Array, " G"], n_columns: int) -> Float[Array, "G D"]:
        """Degrees of freedom of the chi variables in an inverse-Wishart draw."""

    @abstractmethod
    def from_dense(self, dense: Float[Array, "... D D"]) -> Array: ...

    @abstractmethod
    def root(self, whitener: Array) -> Array:
        """The inverse of a whitener: the covariance's Cholesky factor."""

    @abstractmethod
    def split(self, whitener: NDArray, columns: list[int], count: int) -> tuple["Structure", tuple]:
        """For these columns: the whitener of the first `count`, the rest's slopes on their whitened
        values (None if zero), and the rest's conditional whitener; with the structure of those."""

    @abstractmethod
    def dense_covariance(self, whitener: Array, n_columns: int) -> Float[Array, "... D D"]: ...

    @abstractmethod
    def covariance(self, whitener: NDArray) -> NDArray: ...

    @abstractmethod
    def least_ratio(self, whitener: NDArray, other: NDArray) -> Float[NDArray, "..."]:
        """The smallest ratio, over all directions, of the first variance to the other."""

    def n_variances(self, n_columns: int) -> int:
        """Diagonal entries of one covariance that can differ."""
        return n_columns // self.multiplicity(n_columns)

    def pool_components(self, values: Float[Array, "K ..."]) -> Float[Array, "G ..."]:
        """Add up what belongs to components that share a covariance."""
        return values

    def apportion(self, scatter: Float[Array, "K ..."], counts: Float[Array, " K"]) -> Array:
        """Share by count among components whose scatter is known only as a sum."""
        return scatter

    def pool_columns(self, values: Float[Array, "... D"]) -> Array:
        """Add up what belongs to columns that share a variance."""
        return values

    def multiplicity(self, n_columns: int) -> int:
        """How many observations of a variance one row gives."""
        return 1

    def pool(self, scatter: Array) -> Array:
        return self.pool_components(self.pool_columns(scatter))

    def pool_counts(self, counts: Float[Array, " K"], n_columns: int) -> Float[Array, " G"]:
        return self.pool_components(counts) * self.multiplicity(n_columns)

    def average_columns(self, values: Float[Array, "... D"]) -> Array:
        return self.pool_columns(values) / self.multiplicity(values.shape[-1])

    def log_determinant(self, whitener: Array, n_columns: int) -> Float[Array, "..."]:
        """Log determinant of each D x D whitener."""
        return linalg.small_sum(log(self.diagonal(whitener))) * self.multiplicity(n_columns)


class Full(Structure):
    name = "full"

    def width(self, n_columns: int) -> int:
        return n_columns

    def n_features(self, n_columns: int) -> int:
        return (n_columns + 1) * (n_columns + 2) // 2

    def n_parameters(self, n_components: int, n_columns: int) -> int:
        return n_components * n_columns * (n_columns + 1) // 2

    def pairs(self, n_columns: int) -> tuple[NDArray, NDArray]:
        return products.triangle_pairs(n_columns + 1)

    def moments_times(self, sums: Array, slopes: Array) -> Array:
        return linalg.matvec(products.from_triangle(sums), slopes)

    def stretch(self, whitener: Array, diagonal: Array, below: Array) -> Array:
        is_below = np.tri(diagonal.shape[-1], k=-1, dtype=bool)
        return linalg.small_matmul(
            jnp.where(is_below, below, self.from_diagonal(diagonal)), whitener
        )

    def products(self, n_components: int, n_columns: int) -> Products:
        widest = _NARROW if n_components == 1 else 16 * (n_components + 2)
        return products.ALL_PAIRS if n_columns <= widest else products.FORMS

    def coefficients(self, means: Array, whitener: Array) -> Array:
        n_components, n_columns = means.shape
        whitener = jnp.broadcast_to(whitener, (n_components, n_columns, n_columns))
        affine = jnp.concatenate([-self.whiten(whitener, means)[..., None], whitener], axis=-1)
        i, j = self.pairs(n_columns)
        form = products.to_triangle(self.precision(affine))
        return form * np.where(i == j, 1, 2).astype(form.dtype)

    def moments(self, sums: Array) -> tuple[Array, Array]:
        square = products.from_triangle(sums)
        return sums[:, 1 : square.shape[1]], square[:, 1:, 1:]

    def outer(self, a: Array, b: Array) -> Array:
        return a[..., :, None] * b[..., None, :]

    def expand(self, scalars: Array) -> Array:
        return scalars[..., None, None]

    def diagonal(self, matrix: Array) -> Array:
        if namespace(matrix) is np:
            return np.diagonal(matrix, axis1=-2, axis2=-1)
        return linalg.diagonal(matrix)

    def from_diagonal(self, diagonal: Array) -> Array:
        return diagonal[..., None] * np.eye(diagonal.shape[-1], dtype=diagonal.dtype)

    def whitener(self, covariance: Array) -> Array:
        if namespace(covariance) is np:
            return _invert_lower(np.linalg.cholesky(covariance))
        return linalg.inverse_cholesky(covariance)

    def whiten(self, whitener: Array, offsets: Array) -> Array:
        return linalg.matvec(whitener, offsets)

    def unwhiten(self, whitener: Array, noise: Array) -> Array:
        return linalg.solve_lower(whitener, noise)

    def precision(self, whitener: Array) -> Array:
        return linalg.small_matmul(jnp.swapaxes(whitener, -1, -2), whitener)

    def precision_diagonal(self, whitener: Array) -> Array:
        return linalg.small_sum(whitener * whitener, -2)

    def bartlett_dofs(self, dof: Array, n_columns: int) -> Array:
        # Counted from the last row, which keeps the drawn whitener lower triangular.
        return dof[:, None] - np.arange(n_columns, dtype=dof.dtype)[::-1]

    def from_dense(self, dense: Array) -> Array:
        return dense

    def root(self, whitener: Array) -> Array:
        return _invert_lower(whitener)

    def split(self, whitener: NDArray, columns: list[int], count: int) -> tuple[Structure, tuple]:
        # By QR, as forming the covariance would ruin an ill-conditioned one.
        upper: Array = np.linalg.qr(self.root(whitener)[..., columns, :].swapaxes(-1, -2), mode="r")
        root = upper.swapaxes(-1, -2) * np.sign(self.diagonal(upper))[..., None, :]
        return self, (
            self.root(root[..., :count, :count]),
            root[..., count:, :count],
            self.root(root[..., count:, count:]),
        )

    def dense_covariance(self, whitener: Array, n_columns: int) -> Array:
        root = self.root(whitener)
        if namespace(root) is np:
            return root @ np.swapaxes(root, -1, -2)
        return linalg.matmul(root, jnp.swapaxes(root, -1, -2))

    def covariance(self, whitener: NDArray) -> NDArray:
        return self.dense_covariance(whitener, whitener.shape[-1])

    def least_ratio(self, whitener: NDArray, other: NDArray) -> NDArray:
        return np.linalg.matrix_norm(whitener @ self.root(other), ord=2) ** -2


class Tied(Full):
    name = "tied"

    def n_parameters(self, n_components: int, n_columns: int) -> int:
        return super().n_parameters(1, n_columns)

    def pool_components(self, values: Array) -> Array:
        return values.sum(0, keepdims=True)

    def products(self, n_components: int, n_columns: int) -> Products:
        return products.ALL_PAIRS if n_columns <= _NARROW else products.SHARED_FORM

    def apportion(self, scatter: Array, counts: Array) -> Array:
        return self.pool(scatter) * self.expand(counts / jnp.maximum(counts.sum(), 1e-30))


class Diagonal(Structure):
    name = "diag"

    def width(self, n_columns: int) -> int:
        return 1

    def n_features(self, n_columns: int) -> int:
        return 1 + 2 * n_columns

    def n_parameters(self, n_components: int, n_columns: int) -> int:
        return n_components * self.n_variances(n_columns)

    def pairs(self, n_columns: int) -> tuple[NDArray, NDArray]:
        entries = np.arange(n_columns + 1, dtype=np.int32)
        return np.r_[0 * entries, entries[1:]], np.r_[entries, entries[1:]]

    def moments_times(self, sums: Array, slopes: Array) -> Array:
        return sums[:, : slopes.shape[1]] * slopes[:, :1]  # only the intercept can be non-zero

    def stretch(self, whitener: Array, diagonal: Array, below: Array) -> Array:
        return diagonal * whitener

    def products(self, n_components: int, n_columns: int) -> Products:
        return products.SQUARES if n_columns <= 4 * n_components else products.SQUARES_APART

    def coefficients(self, means: Array, whitener: Array) -> Array:
        precision = jnp.broadcast_to(whitener**2, means.shape)
        constant = linalg.small_sum(precision * means**2)
        return jnp.concatenate([constant[:, None], -2 * precision * means, precision], axis=1)

    def moments(self, sums: Array) -> tuple[Array, Array]:
        first, second = jnp.split(sums[:, 1:], 2, axis=1)
        return first, second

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
        return whitener * offsets

    def unwhiten(self, whitener: Array, noise: Array) -> Array:
        return noise / whitener

    def precision(self, whitener: Array) -> Array:
        return whitener**2

    def precision_diagonal(self, whitener: Array) -> Array:
        return whitener**2

    def bartlett_dofs(self, dof: Array, n_columns: int) -> Array:
        return jnp.broadcast_to(dof[:, None], (len(dof), self.n_variances(n_columns)))

    def from_dense(self, dense: Array) -> Array:
        return self.average_columns(Full().diagonal(dense))

    def root(self, whitener: Array) -> Array:
        return 1 / whitener

    def split(self, whitener: NDArray, columns: list[int], count: int) -> tuple[Structure, tuple]:
        chosen = whitener[..., np.mod(columns, whitener.shape[-1])]
        return Diagonal(), (chosen[..., :count], None, chosen[..., count:])

    def dense_covariance(self, whitener: Array, n_columns: int) -> Array:
        return whitener[..., None] ** -2 * np.eye(n_columns, dtype=whitener.dtype)

    def covariance(self, whitener: NDArray) -> NDArray:
        return whitener**-2

    def least_ratio(self, whitener: NDArray, other: NDArray) -> NDArray:
        return np.square(other / whitener).min(-1)


class Spherical(Diagonal):
    name = "spherical"

    def pool_columns(self, values: Array) -> Array:
        return values.sum(-1, keepdims=True)

    def multiplicity(self, n_columns: int) -> int:
        return n_columns


STRUCTURES: dict[str, Structure] = {s.name: s for s in (Full(), Tied(), Diagonal(), Spherical())}


def _invert_lower(lower: Array) -> Array:
    if namespace(lower) is jnp:
        identity = np.eye(lower.shape[-1], dtype=lower.dtype)
        return jnp.swapaxes(linalg.solve_lower(lower[..., None, :, :], identity), -1, -2)
    # Inverting the transpose needs no pivoting, which would spoil a badly scaled triangle.
    return np.swapaxes(np.linalg.inv(np.swapaxes(lower, -1, -2)), -1, -2)
