"""Mixture parameters, in the standard units in which the algorithms hold them."""

from typing import NamedTuple

import numpy as np

from jaxgmm.data.units import Units
from jaxgmm.model.family import Family
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import lift, namespace, take
from jaxgmm.shapes import Array, Bool, Float, Int

DEAD = -1e30
"""The log weight of a component that takes no part, so that one shape serves any count."""


class Groups(NamedTuple):
    """The weights of each group of rows, which are Dirichlet about the common ones."""

    log_ratios: Float[Array, "... K groups"]
    """To the mixture's own weights."""
    log_masses: Float[Array, "... K"]
    """Of that Dirichlet's parameters: the concentration times the common weights."""

    @property
    def masses(self) -> Float[Array, "... K"]:
        return namespace(self).exp(self.log_masses)


class Parameters(NamedTuple):
    """One mixture in standard units. Leading axes, if any, index chains or draws."""

    log_weights: Float[Array, "... K"]
    """Among the components, whatever a background takes."""
    means: Float[Array, "... K D"]
    whitener: Float[Array, "... G matrix"]
    """Of the scales, which for Gaussians are the covariances."""
    family: Family = Family()
    groups: Groups | None = None

    @property
    def own_log_weights(self) -> Float[Array, "..."]:
        """Those that the rows follow, with a last axis of groups if there are any."""
        if self.groups is None:
            return self.log_weights
        return self.log_weights[..., None] + self.groups.log_ratios

    @property
    def alive(self) -> Bool[Array, "... K"]:
        return self.log_weights > DEAD / 2

    def of_components(self, order: Int[Array, "... M"]) -> "Parameters":
        """These components of each mixture. A shared whitener stays as it is."""
        index = (*np.indices(order.shape, sparse=True)[:-1], order)
        is_shared = self.whitener.shape[order.ndim - 1] == 1
        return Parameters(
            self.log_weights[index],
            self.means[index],
            self.whitener if is_shared else self.whitener[index],
            self.family.map_components(lambda values: values[index]),
            take(self.groups, index),
        )


def standard_scales(
    structure: Structure, units: Units, scales: Array, are_diagonals: bool
) -> Array:
    """From matrices `[..., D, D]`, or from their diagonals."""
    if are_diagonals:
        diagonals = scales / lift(units.scale**2, scales)
        return structure.from_diagonal(structure.average_columns(diagonals))
    return structure.from_dense(scales / lift(units.scale[:, None] * units.scale[None], scales))


def user_scales(
    structure: Structure, units: Units, parameters: Parameters
) -> Float[Array, "... K D D"]:
    n_columns = len(units.scale)
    dense = structure.dense_covariance(parameters.whitener, n_columns)
    dense = dense * lift(units.scale[:, None] * units.scale[None], dense)
    return namespace(dense).broadcast_to(dense, (*parameters.means.shape, n_columns))


def standard_parameters(
    structure: Structure,
    units: Units,
    weights: Float[Array, " K"] | None = None,
    means: Float[Array, "K D"] | None = None,
    covariances: Float[Array, "#K ..."] | None = None,
) -> Parameters:
    """Convert whichever parts are given. Covariances, or their diagonals, must already have
    the structure."""
    log_weights = whitener = None
    if weights is not None:
        xp = namespace(weights)
        log_weights = xp.log(xp.maximum(weights, xp.finfo(weights.dtype).tiny))
        if xp is np:  # A given 0 is exact, but leaves its component alive for a sampler to fill.
            log_weights = np.where(weights > 0, log_weights, DEAD / 4)
    if means is not None:
        means = units.standardise(means)
    if covariances is not None:
        n_covariances = structure.n_covariances(len(covariances))
        scales = standard_scales(
            structure, units, covariances[:n_covariances], covariances.ndim == 2
        )
        whitener = structure.whitener(scales)
    return Parameters(log_weights, means, whitener)


def covariances_of(scales: Float[Array, "... K _ D"], dof: Array) -> Float[Array, "... K _ D"]:
    """Of Student-t's. At 2 degrees of freedom or fewer every entry but a 0 is infinite."""
    xp = namespace(scales, dof)
    dof = xp.broadcast_to(dof, scales.shape[:-2])[..., None, None]
    ratios = xp.where(dof > 2, 1 + 2 / xp.where(dof > 2, dof - 2, 1), xp.inf)
    return scales * xp.where(scales == 0, 0, ratios)
