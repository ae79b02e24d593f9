"""The Student-t mixture that predicts a new row once the parameters are integrated out."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln

from jaxgmm.model.conjugate import Conditional
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.structures import Structure
from jaxgmm.model.student_t import StudentT
from jaxgmm.numerics.special import log_gamma
from jaxgmm.shapes import Array, Float


class WishartBlocks(NamedTuple):
    """The columns as independent inverse-Wishart blocks, each shared by `copies` sets of them."""

    n_blocks: int
    copies: int
    width: int

    @classmethod
    def of(cls, structure: Structure, n_columns: int) -> "WishartBlocks":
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
            ratio = log_gamma(upper) - log_gamma(upper - half)
        else:
            ratio = math.lgamma(half) - betaln(upper - half, half)
        return self.n_blocks * (ratio - half * math.log(math.pi))


class Predictive(NamedTuple):
    parameters: Parameters
    """The expected weights, the locations, and the whitener of the inverse-Wishart scale."""
    mean_variance: Float[Array, "... K"]
    dof: Float[Array, "... G"]


def integrate_out(
    model: Model, hyper: Hyper, counts: Float[Array, " K"], conditional: Conditional
) -> Predictive:
    log_weights = model.weights.expected(hyper.concentration, counts)
    parameters = Parameters(
        log_weights, conditional.mean, model.structure.whitener(conditional.scale)
    )
    return Predictive(parameters, conditional.mean_variance, conditional.dof)


def as_student_t(structure: Structure, predictive: Predictive) -> Parameters:
    """On the host. With diagonal covariances, only each column's own marginal is right."""
    own = predictive.parameters
    dof = np.broadcast_to(degrees_of_freedom(structure, predictive), own.log_weights.shape)
    whitener = own.whitener * structure.expand(np.sqrt(dof / (1 + predictive.mean_variance)))
    return own._replace(whitener=whitener, family=StudentT(degrees_of_freedom=dof))


def degrees_of_freedom(structure: Structure, predictive: Predictive) -> Float[Array, "... G"]:
    """Those of each t, which are the same for any subset of its columns."""
    return predictive.dof - structure.width(predictive.parameters.means.shape[-1]) + 1
