"""Unconstrained coordinates in which HMC moves the parameters under a `Prior`."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.inference.sampler import prior_of
from jaxgmm.model import conjugate
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.prior import Hyper
from jaxgmm.model.problem import Problem
from jaxgmm.shapes import Array, Float, Int


class Place(NamedTuple):
    """What, beside a position, determines the parameters."""

    anchor: Parameters
    """The chain's start."""
    order: Int[Array, " K"]
    """Swap moves change only this, so the geometry that HMC has adapted to stays as it is."""
    hyper: Hyper


class Coordinates(Protocol):
    def origin(self, anchor: Parameters, problem: Problem) -> list[Array]: ...

    def evaluate(
        self, position: list[Array], place: Place, problem: Problem
    ) -> tuple[Parameters, Float[Array, ""]]:
        """The parameters, and the log prior density of the position."""


@dataclass(frozen=True)
class ConjugateCoordinates:
    """Offsets from the start, in units of about one posterior standard deviation."""

    structure: Structure

    def origin(self, anchor: Parameters, problem: Problem) -> list[Array]:
        blank = anchor._replace(whitener=anchor.whitener[:, self._free_entries(anchor)])
        return [
            jnp.zeros_like(value)
            for value, held in zip(blank, problem.fixed, strict=True)
            if held is None
        ]

    def evaluate(
        self, position: list[Array], place: Place, problem: Problem
    ) -> tuple[Parameters, Array]:
        structure, prior, order = self.structure, prior_of(problem), place.order
        log_weights, means, whitener = anchor = place.anchor
        counts = jnp.exp(log_weights) * problem.data.total_weight
        sizes, n_columns = jnp.sqrt(counts + 1), means.shape[1]
        free = iter(position)
        offsets = Parameters(*(next(free) if held is None else None for held in problem.fixed))
        log_density = 0.0
        if offsets.log_weights is not None:
            log_shares = jnp.log(counts + place.hyper.concentration) + offsets.log_weights / sizes
            log_weights = jax.nn.log_softmax(log_shares)
            # Moving along `sizes` changes no weight; a standard normal pins that direction.
            idle = offsets.log_weights @ sizes / jnp.linalg.norm(sizes)
            log_density += log_weights.sum() - idle**2 / 2
        if offsets.means is not None:
            means += structure.unwhiten(whitener, offsets.means / sizes[:, None])
        if offsets.whitener is not None:
            dof = prior.initial.dof + structure.pool_counts(counts, n_columns)
            steps = jnp.zeros_like(whitener).at[:, self._free_entries(anchor)].set(offsets.whitener)
            steps /= structure.expand(jnp.sqrt(dof))
            log_diagonal = structure.diagonal(steps) / 2**0.5
            whitener = structure.stretch(whitener, jnp.exp(log_diagonal), steps)
            # The Jacobian of the map from these coordinates to the covariance.
            powers = structure.bartlett_dofs(0 * dof, n_columns) - structure.width(n_columns) - 1
            log_density += (powers * log_diagonal).sum()
        whitener = whitener[order] if len(whitener) > 1 else whitener
        parameters = Parameters(log_weights[order], means[order], whitener)
        parameters = parameters.replace_fixed(problem.fixed)
        log_density += conjugate.log_prior(structure, prior, place.hyper, problem.fixed, parameters)
        return parameters, log_density

    def _free_entries(self, anchor: Parameters) -> np.ndarray:
        mask = np.ones(anchor.whitener.shape[1:], bool)
        return np.tril(mask) if mask.ndim == 2 else mask
