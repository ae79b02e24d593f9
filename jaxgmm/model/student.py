"""The Student-t mixture that predicts a new row once the parameters are integrated out."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import betaln, gammaln

from jaxgmm.model.conjugate import Conditional
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.numerics.linalg import small_matmul, small_sum
from jaxgmm.shapes import Array, Float


class Blocks(NamedTuple):
    """The columns as independent inverse-Wishart blocks, each shared by `copies` sets of them."""

    n_blocks: int
    copies: int
    width: int

    @classmethod
    def of(cls, structure: Structure, n_columns: int) -> "Blocks":
        copies, width = structure.multiplicity(n_columns), structure.width(n_columns)
        return cls(n_columns // (copies * width), copies, width)

    def split(self, matrices: Float[Array, "G ..."]) -> Float[Array, "G blocks width width"]:
        return matrices.reshape(len(matrices), self.n_blocks, self.width, self.width)

    def log_normaliser(self, dof: Float[Array, "..."]) -> Float[Array, "..."]:
        """The part of the log density that depends on the degrees of freedom alone."""
        half = self.copies * self.width / 2
        upper = (dof + self.copies) / 2
        # The difference cancels in float32; in float64 it beats betaln, which is good to 1e-6.
        if upper.dtype == jnp.float64:
            ratio = gammaln(upper) - gammaln(upper - half)
        else:
            ratio = math.lgamma(half) - betaln(upper - half, half)
        return self.n_blocks * (ratio - half * math.log(math.pi))


class Students(NamedTuple):
    parameters: Parameters
    """The expected weights, the locations, and the whitener of the inverse-Wishart scale."""
    mean_variance: Float[Array, "... K"]
    dof: Float[Array, "... G"]


def predictive(structure: Structure, conditional: Conditional, fixed: Parameters) -> Students:
    log_weights = fixed.log_weights
    if log_weights is None:
        log_weights = jnp.log(conditional.concentration / conditional.concentration.sum())
    parameters = Parameters(log_weights, conditional.mean, structure.whitener(conditional.scale))
    return Students(parameters, conditional.mean_variance, conditional.dof)


def log_peaks(structure: Structure, students: Students) -> Float[Array, " K"]:
    log_weights, means, whitener = students.parameters
    n_columns = means.shape[-1]
    return (
        log_weights
        + Blocks.of(structure, n_columns).log_normaliser(students.dof)
        + structure.log_determinant(whitener, n_columns)
        - n_columns / 2 * jnp.log1p(students.mean_variance)
    )


def log_kernels(
    structure: Structure, students: Students, x: Float[Array, "D B"]
) -> Float[Array, "K B"]:
    """Log densities relative to the peaks."""
    _, means, whitener = students.parameters
    blocks = Blocks.of(structure, len(x))
    offsets = (x - means[..., None]).reshape(len(means), *blocks, -1)
    whitener = blocks.split(whitener)[:, :, None]
    squares = (
        small_matmul(whitener, offsets).reshape(len(means), blocks.n_blocks, -1, x.shape[1]) ** 2
    )
    distances = small_sum(squares, 2) / (1 + students.mean_variance)[:, None, None]
    return -(students.dof[:, None] + blocks.copies) / 2 * small_sum(jnp.log(1 + distances), 1)
