"""Mixture parameters, and the standard units in which the algorithms hold them."""

from typing import NamedTuple

import numpy as np

from jaxgmm.model.covariance import Structure
from jaxgmm.numerics.arrays import namespace
from jaxgmm.shapes import Array, Bool, Float

DEAD = -1e30
"""The log weight of a component that takes no part, so that one shape serves any count."""


class Parameters(NamedTuple):
    """One mixture in standard units. Leading axes, if any, index chains or draws."""

    log_weights: Float[Array, "... K"]
    means: Float[Array, "... K D"]
    whitener: Float[Array, "... G matrix"]

    @property
    def alive(self) -> Bool[Array, "... K"]:
        return self.log_weights > DEAD / 2

    def replace_fixed(self, fixed: "Parameters") -> "Parameters":
        """Take every field of `fixed` that is not None."""
        pairs = zip(self, fixed, strict=True)
        return Parameters(*(free if held is None else held for free, held in pairs))

    def with_fixed_in_each(self, fixed: "Parameters") -> "Parameters":
        """`replace_fixed` for a stack on the host."""
        pairs = zip(self.replace_fixed(fixed), self, strict=True)
        return Parameters(*(np.broadcast_to(value, like.shape) for value, like in pairs))


class Units(NamedTuple):
    """The map from standard units to the user's: ``x = centre + scale * z``."""

    centre: Float[Array, " D"]
    scale: Float[Array, " D"]

    def standardise(self, points: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return (points - self.centre) / self.scale

    def standardise_matrix(self, structure: Structure, dense: Float[Array, "... D D"]) -> Array:
        return structure.from_dense(dense / self.scale[:, None] / self.scale)

    def restore(self, points: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return self.centre + self.scale * points

    def restore_covariances(
        self, structure: Structure, parameters: Parameters
    ) -> Float[Array, "... K D D"]:
        n_columns = len(self.scale)
        dense = structure.dense_covariance(parameters.whitener, n_columns)
        dense = dense * (self.scale[:, None] * self.scale)
        return namespace(dense).broadcast_to(dense, (*parameters.means.shape, n_columns))


def standard_parameters(
    structure: Structure,
    units: Units,
    weights: Float[Array, " K"] | None = None,
    means: Float[Array, "K D"] | None = None,
    covariances: Float[Array, "K D D"] | None = None,
) -> Parameters:
    """Convert whichever parts are given. Covariances must already have the structure."""
    log_weights = whitener = None
    if weights is not None:
        xp = namespace(weights)
        log_weights = xp.log(xp.maximum(weights, xp.finfo(weights.dtype).tiny))
        if xp is np:  # A given 0 is exact, but leaves its component alive for a sampler to fill.
            log_weights = np.where(weights > 0, log_weights, DEAD / 4)
    if means is not None:
        means = units.standardise(means)
    if covariances is not None:
        n_groups = len(structure.pool_components(covariances))
        whitener = structure.whitener(units.standardise_matrix(structure, covariances[:n_groups]))
    return Parameters(log_weights, means, whitener)
