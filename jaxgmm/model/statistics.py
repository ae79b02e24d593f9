"""Per-component sufficient statistics: the seam between the rows and the parameters."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgmm.model.parameters import Parameters
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.linalg import small_matmul, small_sum
from jaxgmm.shapes import Array, Float


class Statistics(NamedTuple):
    """Rows count by their family's multipliers of the precision in all but `counts`."""

    counts: Float[Array, " K"]
    masses: Float[Array, " K"]
    means: Float[Array, "K D"]
    scatter: Float[Array, "K ..."]
    """Sums of outer products about `means`."""
    group_counts: Array = None
    """`[K, groups]`, if the rows come in groups."""


def no_statistics(structure: Structure, n_components: int, n_columns: int) -> Statistics:
    """Of no rows, on the host."""
    counts, means = np.zeros(n_components), np.zeros((n_components, n_columns))
    return Statistics(counts, counts, means, structure.outer(means, means))


def combined(structure: Structure, one: Statistics, other: Statistics) -> Statistics:
    """Of two sets of rows together."""
    masses, offsets = one.masses + other.masses, other.means - one.means
    shifts = (other.masses / jnp.where(masses > 0, masses, 1))[:, None] * offsets
    scatter = one.scatter + other.scatter + structure.outer(one.masses[:, None] * shifts, offsets)
    return Statistics(one.counts + other.counts, masses, one.means + shifts, scatter)


def log_peaks(structure: Structure, parameters: Parameters) -> Float[Array, "... K"]:
    """Log of each weighted component's density at its own mean."""
    n_columns = parameters.means.shape[-1]
    log_determinant = structure.log_determinant(parameters.whitener, n_columns)
    return parameters.log_weights + log_determinant - n_columns / 2 * math.log(2 * math.pi)


def with_overall_weights(parameters: Parameters, statistics: Statistics) -> Parameters:
    """With the weights of these rows as a whole, whatever their groups."""
    if parameters.groups is None or statistics.group_counts is None:
        return parameters
    sizes = statistics.group_counts.sum(0, keepdims=True)
    weights = (jnp.exp(parameters.own_log_weights) * sizes).sum(1) / sizes.sum()
    return parameters._replace(log_weights=jnp.log(weights + 1e-30), groups=None)


def cross_log_likelihoods(
    structure: Structure, parameters: Parameters, statistics: Statistics
) -> Float[Array, "K K"]:
    """Log density of the rows of cluster i, and of their labels, if they came from component j."""
    parameters = with_overall_weights(parameters, statistics)
    offsets = statistics.means[:, None] - parameters.means[None]
    at_means = (
        log_peaks(structure, parameters)[None]
        - small_sum(structure.whiten(parameters.whitener, offsets) ** 2) / 2
    )
    precision = structure.precision(parameters.whitener)
    precision = jnp.broadcast_to(precision, statistics.scatter.shape).reshape(len(offsets), -1)
    spread = small_matmul(statistics.scatter.reshape(precision.shape), precision.T)
    return statistics.counts[:, None] * at_means - spread / 2


def complete_log_likelihood(
    structure: Structure, parameters: Parameters, statistics: Statistics
) -> Float[Array, ""]:
    """Gaussian log density of the rows and their labels, at a cost that does not depend on N."""
    distances = structure.whiten(parameters.whitener, statistics.means - parameters.means)
    at_means = statistics.counts * log_peaks(structure, parameters)
    at_means -= statistics.masses * small_sum(distances**2) / 2
    if parameters.groups is not None:
        at_means += (statistics.group_counts * parameters.groups.log_ratios).sum(1)
    spread = (structure.precision(parameters.whitener) * statistics.scatter).sum()
    return jnp.where(statistics.counts > 0, at_means, 0).sum() - spread / 2
