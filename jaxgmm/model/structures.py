"""The six conjugate covariance structures: a form of matrix, and what shares it.

Shared axes are kept with length 1, so broadcasting does the rest.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.model.matrices import DenseMatrices, DiagonalMatrices, Matrices
from jaxgmm.numerics import linalg
from jaxgmm.numerics.special import log
from jaxgmm.shapes import Array, Bool, Float, Shaped


@dataclass(frozen=True)
class Structure(Matrices):
    """To pool is to add up over the components or the columns that share a variance."""

    name: ClassVar[str]
    is_tied: ClassVar[bool] = False
    """Whether components share one covariance."""
    shares_scale: ClassVar[bool] = False
    """Whether columns share a variance, and so must share a unit."""

    @property
    def has_one_form(self) -> bool:
        """Whether components share one dense covariance."""
        return self.is_tied and self.is_dense

    def n_covariances(self, n_components: int) -> int:
        return 1 if self.is_tied else n_components

    def n_parameters(self, n_components: int, n_columns: int) -> int:
        return self.n_covariances(n_components) * sum(self.part_sizes(n_columns))

    def part_sizes(self, n_columns: int) -> tuple[int, int, int]:
        """The parameters in one covariance's volume, shape and orientation."""
        return 1, self.n_variances(n_columns) - 1, n_columns * (self.width(n_columns) - 1) // 2

    def of_columns(self) -> "Structure":
        """What some of the columns have, in whatever units."""
        return self._like(self.is_tied, False)

    def of_scaled_components(self) -> "Structure":
        """What is left when each component's covariance is multiplied by a number of its own."""
        return self._like(False, self.shares_scale)

    def beside_errors(self, are_correlated: bool) -> "Structure":
        """What a covariance has once a row's errors of measurement are added to it."""
        return Full() if self.is_dense or are_correlated else Diagonal()

    def _like(self, is_tied: bool, shares_scale: bool) -> "Structure":
        wanted = self.is_dense, is_tied, shares_scale
        return next(s for s in _ALL if (s.is_dense, s.is_tied, s.shares_scale) == wanted)

    def n_variances(self, n_columns: int) -> int:
        """Diagonal entries of one covariance that can differ."""
        return n_columns // self.multiplicity(n_columns)

    def pool_components(self, values: Shaped[Array, "K ..."]) -> Shaped[Array, "G ..."]:
        """Add up what belongs to components that share a covariance."""
        return values.sum(0, keepdims=True) if self.is_tied else values

    def any_sharing(self, flags: Bool[Array, "K ..."]) -> Bool[Array, "G ..."]:
        """For each covariance, whether a component that has it is flagged."""
        return self.pool_components(flags.astype(np.int32)) > 0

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

    def pool_counts(self, counts: Float[Array, "K ..."], n_columns: int) -> Float[Array, "G ..."]:
        return self.pool_components(counts) * self.multiplicity(n_columns)

    def average_columns(self, values: Float[Array, "... D"]) -> Array:
        return self.pool_columns(values) / self.multiplicity(values.shape[-1])

    def log_determinant(self, whitener: Array, n_columns: int) -> Float[Array, "..."]:
        """Log determinant of each D x D whitener."""
        return linalg.small_sum(log(self.diagonal(whitener))) * self.multiplicity(n_columns)


@jax.tree_util.register_static
class Full(Structure, DenseMatrices):
    name = "full"


@jax.tree_util.register_static
class Tied(Full):
    name = "tied"
    is_tied = True

    def apportion(self, scatter: Array, counts: Array) -> Array:
        return self.pool(scatter) * self.expand(counts / jnp.maximum(counts.sum(), 1e-30))


@jax.tree_util.register_static
class Diagonal(Structure, DiagonalMatrices):
    name = "diag"


@jax.tree_util.register_static
class Spherical(Diagonal):
    name = "spherical"
    shares_scale = True

    def pool_columns(self, values: Array) -> Array:
        return values.sum(-1, keepdims=True)

    def multiplicity(self, n_columns: int) -> int:
        return n_columns

    def from_dense(self, dense: Array) -> Array:
        return self.average_columns(super().from_dense(dense))


@jax.tree_util.register_static
class TiedDiagonal(Diagonal):
    name = "EEI"
    is_tied = True


@jax.tree_util.register_static
class TiedSpherical(Spherical):
    name = "EII"
    is_tied = True


_ALL = Full(), Tied(), Diagonal(), Spherical(), TiedDiagonal(), TiedSpherical()
