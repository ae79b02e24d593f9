"""A row's features: the monomials of `[1, x]` in which a Gaussian log density is linear.

They are 1, then x, then the products of two columns that the form of the covariances needs.
"""

from abc import ABC, abstractmethod

import jax.numpy as jnp
import numpy as np

from jaxgmm.model.matrices import DenseMatrices
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import linalg
from jaxgmm.rows import products
from jaxgmm.shapes import Array, Float, Int, NDArray


class Features(ABC):
    @abstractmethod
    def pairs(self, n_columns: int) -> tuple[NDArray, NDArray]:
        """For each feature, the two entries of `[1, x]` whose product it is."""

    @abstractmethod
    def with_entry(self, j: Array, n_columns: int) -> Int[Array, " E"]:
        """The feature that each entry forms with entry j > 0, or one past the last if none."""

    @abstractmethod
    def moments_times(self, sums: Float[Array, "K F"], slopes: Float[Array, "K E"]) -> Array:
        """Summed products of `[1, x]` with a regression that this structure allows."""

    @abstractmethod
    def coefficients(self, means: Float[Array, "K D"], whitener: Array) -> Float[Array, "K F"]:
        """Squared Mahalanobis distances, as linear functions of the features."""

    @abstractmethod
    def moments(self, sums: Float[Array, "K F"]) -> tuple[Float[Array, "K D"], Array]:
        """First and second moments, from summed features."""


def whitening_maps(
    means: Float[Array, "K D"], whitener: Float[Array, "K D D"]
) -> Float[Array, "K D E"]:
    """From `[1, x]` to each component's whitened offsets."""
    return jnp.concatenate([-linalg.matvec(whitener, means)[..., None], whitener], axis=-1)


class _Dense(Features, DenseMatrices):
    def pairs(self, n_columns: int) -> tuple[NDArray, NDArray]:
        return products.triangle_pairs(n_columns + 1)

    def with_entry(self, j: Array, n_columns: int) -> Array:
        return jnp.asarray(products.triangle_positions(n_columns + 1))[j]

    def moments_times(self, sums: Array, slopes: Array) -> Array:
        return linalg.matvec(products.from_triangle(sums), slopes)

    def coefficients(self, means: Array, whitener: Array) -> Array:
        n_components, n_columns = means.shape
        whitener = jnp.broadcast_to(whitener, (n_components, n_columns, n_columns))
        i, j = self.pairs(n_columns)
        form = products.to_triangle(self.precision(whitening_maps(means, whitener)))
        return form * np.where(i == j, 1, 2)[None].astype(form.dtype)

    def moments(self, sums: Array) -> tuple[Array, Array]:
        square = products.from_triangle(sums)
        return sums[:, 1 : square.shape[1]], square[:, 1:, 1:]


class _Diagonal(Features):
    def pairs(self, n_columns: int) -> tuple[NDArray, NDArray]:
        entries = np.arange(n_columns + 1, dtype=np.int32)
        return np.r_[0 * entries, entries[1:]], np.r_[entries, entries[1:]]

    def with_entry(self, j: Array, n_columns: int) -> Array:
        entries = np.arange(n_columns + 1, dtype=np.int32)
        return jnp.where(entries == 0, j, jnp.where(entries == j, n_columns + j, 2 * n_columns + 1))

    def moments_times(self, sums: Array, slopes: Array) -> Array:
        return sums[:, : slopes.shape[1]] * slopes[:, :1]  # only the intercept can be non-zero

    def coefficients(self, means: Array, whitener: Array) -> Array:
        precision = jnp.broadcast_to(whitener**2, means.shape)
        constant = linalg.small_sum(precision * means**2)
        return jnp.concatenate([constant[:, None], -2 * precision * means, precision], axis=1)

    def moments(self, sums: Array) -> tuple[Array, Array]:
        first, second = jnp.split(sums[:, 1:], 2, axis=1)
        return first, second


def features_of(structure: Structure) -> Features:
    return _Dense() if structure.is_dense else _Diagonal()
