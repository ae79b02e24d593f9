"""A Metropolis move that exchanges the rows of two components whose priors differ.

Such a posterior has label-swapped modes of unequal mass, between which Gibbs steps never move.
"""

import jax
import jax.numpy as jnp

from jaxgmm.model import conjugate
from jaxgmm.model.covariance import Structure
from jaxgmm.model.prior import Hyper
from jaxgmm.model.problem import Problem
from jaxgmm.model.statistics import Statistics
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stored, take
from jaxgmm.shapes import Array, Float, Int


def random_swap(
    key: random.Key, kinds: Int[Array, " K"]
) -> tuple[Int[Array, "2 K"], Float[Array, ""]]:
    """The identity and one transposition, and the log uniform that decides between them."""
    size = len(kinds)
    uniforms = stored(random.uniform(key, (3,), random.Stream.SWAP))
    first = (uniforms[0] * size).astype(jnp.int32)
    second = (first + 1 + (uniforms[1] * (size - 1)).astype(jnp.int32)) % size
    same = jnp.arange(size, dtype=jnp.int32)
    swapped = jnp.where(same == first, second, jnp.where(same == second, first, same))
    is_useful = (kinds[first] != kinds[second]) & (kinds[first] >= 0) & (kinds[second] >= 0)
    swapped = jnp.where(is_useful, swapped, same)
    return jnp.stack([same, swapped]), jnp.log(uniforms[2])


def maybe_swap(
    structure: Structure, key: random.Key, problem: Problem, hyper: Hyper, statistics: Statistics
) -> tuple[Statistics, Hyper, Int[Array, " K"] | None]:
    """With the parameters integrated out; they must be drawn afresh from the result."""
    if problem.kinds is None:
        return statistics, hyper, None
    orders, threshold = random_swap(key, problem.kinds)

    def log_marginal(order: Array) -> Array:
        assert problem.prior is not None
        return conjugate.log_marginal(
            structure, problem.prior, hyper.reordered(order), problem.fixed, take(statistics, order)
        )

    current, proposed = jax.vmap(log_marginal)(orders)
    order = jnp.where(threshold < proposed - current, orders[1], orders[0])
    return take(statistics, order), hyper.reordered(order), order
