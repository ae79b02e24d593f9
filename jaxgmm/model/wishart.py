"""The inverse-Wishart distribution of a structure's covariances, at an identity scale."""

import math

import jax.numpy as jnp
import numpy as np

from jaxgmm.model.structures import Structure
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.numerics.special import digamma, log_gamma
from jaxgmm.shapes import Array, Float


def bartlett_dofs(
    structure: Structure, dof: Float[Array, " G"], n_columns: int
) -> Float[Array, "G V"]:
    """Degrees of freedom of the chi variables in a draw."""
    # Counted from the last row, which keeps the drawn whitener lower triangular.
    losses = np.arange(structure.n_variances(n_columns))[::-1] % structure.width(n_columns)
    return dof[:, None] - losses[None].astype(dof.dtype)


def log_constant(
    structure: Structure, dof: Float[Array, " G"], n_columns: int
) -> Float[Array, " G"]:
    """The inverse-Wishart's log normaliser at an identity scale, up to a constant."""
    halves = bartlett_dofs(structure, dof, n_columns) / 2
    return -small_sum(log_gamma(halves)) - dof * (halves.shape[1] * math.log(2) / 2)


def log_determinant_gap(
    structure: Structure, dof: Float[Array, " G"], n_columns: int
) -> Float[Array, " G"]:
    """How far the expected log determinant of a precision lies below that of its expectation."""
    halves = bartlett_dofs(structure, dof, n_columns) / 2
    return halves.shape[1] * jnp.log(dof / 2) - small_sum(digamma(halves))


def log_peak(structure: Structure, dof: Float[Array, " G"], n_columns: int) -> Float[Array, " G"]:
    """The Wishart's log density, on the log scale, at its own mean."""
    constant = log_constant(structure, dof, n_columns)
    return constant + structure.n_variances(n_columns) / 2 * dof * (jnp.log(dof) - 1)
