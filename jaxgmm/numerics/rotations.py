"""Jacobi's rotations, towards the axes of each of several matrices, or towards common ones.

For common axes they are Flury and Gautschi's (1986). They go on from earlier axes, as no library's
eigenvectors can, and stay accurate when the columns' units differ vastly.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.shapes import Array, Bool, Float

_TIE_BREAKER = 1e-12
"""Between axes of equal cost no turn would gain at first, however far they were from the best."""


def sweep(
    axes: Float[Array, "K D D"],
    images: Float[Array, "K D D"],
    costs: Float[Array, "K D"],
    are_common: Bool[Array, ""],
) -> tuple[Float[Array, "K D D"], Float[Array, "K D D"]]:
    """Turn each pair of axes once, by the angle that most lowers ``sum(costs * axis @ image)``.

    Axes are rows, and their images are their products with the K matrices.
    """
    size = axes.shape[-1]
    costs = costs * (
        1 + max(_TIE_BREAKER, np.finfo(costs.dtype).eps) * np.arange(size)[None]
    ).astype(costs.dtype)
    # As [axis, entry, matrix]. An odd number gets a partner of zeros, whose cost marks it.
    pad = (0, size % 2), (0, 0), (0, 0)
    parts = [jnp.pad(jnp.moveaxis(a, 0, -1), pad) for a in (axes, images, costs[..., None])]
    half = len(parts[0]) // 2

    def turn(_: Array, halves: list[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
        (a, b), (image_a, image_b), (cost_a, cost_b) = halves
        gaps = jnp.where(cost_a * cost_b > 0, cost_a - cost_b, 0)
        slopes = [
            gaps * products.sum(1, keepdims=True)
            for products in ((a * image_a - b * image_b) / 2, a * image_b)
        ]
        cos, sin = _best_turn(*(jnp.where(are_common, s.sum(2, keepdims=True), s) for s in slopes))
        turned = [(cos * u + sin * v, cos * v - sin * u) for u, v in halves[:2]]
        return [_next_pairs(*pair) for pair in (*turned, halves[2])]

    halves = lax.fori_loop(0, 2 * half - 1, turn, [(a[:half], a[half:]) for a in parts])
    axes, images = (jnp.moveaxis(jnp.concatenate(pair)[:size], -1, 0) for pair in halves[:2])
    return axes, images


def _best_turn(even: Array, odd: Array) -> tuple[Array, Array]:
    """The cosine and sine of the angle t that minimises ``even * cos(2 t) + odd * sin(2 t)``."""
    largest = jnp.maximum(abs(even), abs(odd))
    even, odd = jnp.where(largest > 0, even / largest, -1), jnp.where(largest > 0, odd / largest, 0)
    longer = jnp.sqrt(even**2 + odd**2) + abs(even)
    length = jnp.sqrt(longer**2 + odd**2)
    cos, sin = jnp.where(even <= 0, longer, -odd), jnp.where(even <= 0, -odd, longer)
    return cos / length, sin / length


def _next_pairs(top: Array, bottom: Array) -> tuple[Array, Array]:
    """A round-robin tournament, after which every axis is back in its place."""
    if len(top) == 1:
        return top, bottom
    return jnp.concatenate([top[:1], bottom[:1], top[1:-1]]), jnp.concatenate(
        [bottom[1:], top[-1:]]
    )
