"""A Metropolis move that exchanges the rows of two components whose priors differ.

Such a posterior has label-swapped modes of unequal mass, between which Gibbs steps never move.
"""

import jax
import jax.numpy as jnp

from jaxgmm.model import independent
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stored, take
from jaxgmm.shapes import Array, Float, Int


def random_swap(
    key: random.Key, exchangeable: Int[Array, " K"]
) -> tuple[Int[Array, "2 K"], Float[Array, ""]]:
    """The identity and one transposition, and the log uniform that decides between them."""
    size = len(exchangeable)
    uniforms = stored(random.uniform(key, (3,), random.Stream.SWAP))
    first = (uniforms[0] * size).astype(jnp.int32)
    second = (first + 1 + (uniforms[1] * (size - 1)).astype(jnp.int32)) % size
    same = jnp.arange(size, dtype=jnp.int32)
    swapped = jnp.where(same == first, second, jnp.where(same == second, first, same))
    is_useful = (
        (exchangeable[first] != exchangeable[second])
        & (exchangeable[first] >= 0)
        & (exchangeable[second] >= 0)
    )
    swapped = jnp.where(is_useful, swapped, same)
    return jnp.stack([same, swapped]), jnp.log(uniforms[2])


def choose_swap(
    key: random.Key, model: Model, hyper: Hyper, statistics: Statistics, parameters: Parameters
) -> Int[Array, " K"] | None:
    """With the parameters integrated out; they must be drawn afresh in the new order.

    Independent means cannot be integrated out, and go along with their rows. So do the
    common weights of groups.
    """
    if model.exchangeable is None:
        return None
    orders, threshold = random_swap(key, model.exchangeable)

    def log_marginal(order: Array) -> Array:
        means, groups, own = take((parameters.means, parameters.groups, statistics), order)
        given = model._replace(components=independent.given_means(model.components, means))
        rest = given.log_marginal(hyper.reordered(order), own, groups)
        return rest + independent.log_prior(model.components, means)

    current, proposed = jax.vmap(log_marginal)(orders)
    return jnp.where(threshold.astype(current.dtype) < proposed - current, orders[1], orders[0])
