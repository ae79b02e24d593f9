"""Unconstrained coordinates in which HMC moves the parameters under a `Prior`."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.model import wishart
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.target import Target
from jaxgmm.shapes import Array, Float, Int


class Frame(NamedTuple):
    """What, beside a position, determines the parameters."""

    anchor: Parameters
    """The chain's start."""
    order: Int[Array, " K"]
    """Swap moves change only this, so the geometry that HMC has adapted to stays as it is."""
    hyper: Hyper


class Coordinates(Protocol):
    def origin(self, anchor: Parameters, target: Target) -> list[Array]: ...

    def evaluate(
        self, position: list[Array], frame: Frame, target: Target
    ) -> tuple[Parameters, Float[Array, ""]]:
        """The parameters, and the log prior density of the position."""


@dataclass(frozen=True)
class ConjugateCoordinates:
    """Offsets from the start, in units of about one posterior standard deviation."""

    def origin(self, anchor: Parameters, target: Target) -> list[Array]:
        blank = anchor.log_weights, anchor.means, anchor.whitener[:, self._free_entries(anchor)]
        return [
            jnp.zeros_like(value)
            for value, held in zip(blank, _fixed(target.model), strict=True)
            if held is None
        ]

    def evaluate(
        self, position: list[Array], frame: Frame, target: Target
    ) -> tuple[Parameters, Array]:
        structure, prior, order = (
            target.model.structure,
            target.model.components.given_prior,
            frame.order,
        )
        anchor = frame.anchor
        log_weights, means, whitener = anchor.log_weights, anchor.means, anchor.whitener
        counts = jnp.exp(log_weights) * target.data.total_weight
        sizes, n_columns = jnp.sqrt(counts + 1), means.shape[1]
        free = iter(position)
        of_weights, of_means, of_whitener = (
            next(free) if held is None else None for held in _fixed(target.model)
        )
        log_density = 0.0
        if of_weights is not None:
            log_shares = jnp.log(counts + frame.hyper.concentration) + of_weights / sizes
            log_weights = jax.nn.log_softmax(log_shares)
            # Moving along `sizes` changes no weight; a standard normal pins that direction.
            idle = of_weights @ sizes / jnp.linalg.norm(sizes)
            log_density += log_weights.sum() - idle**2 / 2
        if of_means is not None:
            means += structure.unwhiten(whitener, of_means / sizes[:, None])
        if of_whitener is not None:
            dof = prior.initial.dof + structure.pool_counts(counts, n_columns)
            steps = jnp.zeros_like(whitener).at[:, self._free_entries(anchor)].set(of_whitener)
            steps /= structure.expand(jnp.sqrt(dof))
            log_diagonal = structure.diagonal(steps) / 2**0.5
            whitener = structure.stretch(whitener, jnp.exp(log_diagonal), steps)
            # The Jacobian of the map from these coordinates to the covariance.
            powers = (
                wishart.bartlett_dofs(structure, 0 * dof, n_columns)
                - structure.width(n_columns)
                - 1
            )
            log_density += (powers * log_diagonal).sum()
        parameters = target.model.held(
            Parameters(log_weights, means, whitener).of_components(order)
        )
        return parameters, log_density + target.model.log_prior(frame.hyper, parameters)

    def _free_entries(self, anchor: Parameters) -> np.ndarray:
        mask = np.ones(anchor.whitener.shape[1:], bool)
        return np.tril(mask) if mask.ndim == 2 else mask


def _fixed(model: Model) -> tuple[Array | None, ...]:
    return model.weights.fixed, model.components.fixed.means, model.components.fixed.whitener
