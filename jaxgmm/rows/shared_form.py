"""The pass for Gaussians with one dense covariance, at a cost that grows only with K times D.

The quadratic term of a row's scores is the same for every component, so memberships do not depend
on it. Its sum over the rows, and the pooled scatter, come from the table's own second moments.
"""

import jax.numpy as jnp

from jaxgmm.data.blocks import Block
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import matmul
from jaxgmm.rows.products import row_sums
from jaxgmm.shapes import Array, Float


def coefficients(parameters: Parameters) -> Float[Array, "K E"]:
    """Of `[1, x]` in the squared distances."""
    (whitener,) = parameters.whitener
    images = matmul(parameters.means, whitener.T)
    return jnp.hstack([(images**2).sum(1, keepdims=True), -2 * matmul(images, whitener)])


def accumulate(block: Block, shares: Float[Array, "K B"]) -> Float[Array, "K E"]:
    """A row's shares must add up to its weight in the moments, to the precision of the sums."""
    totals = stored(sum(shares))
    weights = 1 if block.weights is None else block.weights.astype(shares.dtype)
    factors = stored(weights / jnp.where(totals > 0, totals, 1))
    return row_sums(shares * factors[None], block.rows)


def quadratic_total(
    structure: Structure, parameters: Parameters, moments: Float[Array, "D D"]
) -> Float[Array, ""]:
    """What the log densities of all rows lack."""
    return -(structure.precision(parameters.whitener)[0] * moments).sum() / 2


def statistics(
    structure: Structure, sums: Float[Array, "K E"], moments: Float[Array, "D D"]
) -> Statistics:
    counts, first = sums[:, 0], sums[:, 1:]
    means = first / jnp.where(counts > 0, counts, 1)[:, None]
    scatter = structure.apportion((moments - matmul(first.T, means))[None], counts)
    return Statistics(counts, counts, means, scatter)
