"""First guesses, from rows picked in several ways."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.data.blocks import Data
from jaxgmm.model.parameters import DEAD, Parameters
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.linalg import matmul, small_sum
from jaxgmm.shapes import Array, Float, Int

N_STYLES = 4
SEEDINGS = {"varied": (0, 2, 1, 3), "k-means++": (0,), "rows": (2,)}
_MOST_ROWS = 2**14


def seed_parameters(
    target: Target,
    key: random.Key,
    style: Int[Array, ""],
    n_alive: Int[Array, ""],
) -> Parameters:
    """Put `n_alive` equal components on chosen rows.

    Style 0 is greedy k-means++ and style 1 plain k-means++. Styles 2 and 3 pick rows uniformly,
    which finds optima that spread-out seeds miss; style 3 also starts with wide components.
    """
    model, structure, n_components = target.model, target.model.structure, target.model.n_components
    x, weights, labels = _some_rows(key, target.data)
    is_alive = jnp.arange(n_components, dtype=n_alive.dtype) < n_alive
    n_trials = 2 + int(math.log(n_components))

    def add_seed(carry: tuple[Array, Array], turn: tuple[Array, Array]) -> tuple[tuple, Array]:
        (nearest, owners), (component, uniforms) = carry, turn
        by_distance = (style < 2) & (nearest.max() > 0) & (nearest[0] < jnp.inf)
        masses = jnp.where(by_distance, nearest * weights, weights)
        if labels is not None:
            own = jnp.where(labels == component.astype(labels.dtype), weights, 0)
            masses = jnp.where(own.any(), own, masses)
        trials = x[:, _pick(masses, uniforms)]
        distances = _squared_distances(trials, x)
        costs = (jnp.minimum(distances, nearest[None]) * weights[None]).sum(1)
        best = jnp.where(by_distance & (style == 0), costs.argmin(), 0)
        seed, closer = trials[:, best], (distances[best] < nearest) & is_alive[component]
        return (jnp.minimum(distances[best], nearest), jnp.where(closer, component, owners)), seed

    start = (jnp.full_like(weights, jnp.inf), jnp.zeros(len(weights), int))
    # Components with known rows choose first.
    order = (
        np.arange(n_components) if model.exchangeable is None else jnp.argsort(model.exchangeable)
    )
    turns = order, random.uniform(key, (n_components, n_trials))
    (_, owners), means = lax.scan(add_seed, start, turns)
    means = means if model.exchangeable is None else means[jnp.argsort(order)]
    columns = target.data.columns
    # A row lies about twice as far from a seed, in variance, as from its cluster's centre.
    to_seeds = ((x - means[owners].T) ** 2 * weights[None]).sum(1) / weights.sum()
    within = to_seeds / 2 + columns.resolution**2 / 12
    variance = structure.average_columns(jnp.where(style == 3, columns.variance, within))
    diagonal = 1 / jnp.sqrt(jnp.where(variance > 0, variance, 1))
    n_covariances = structure.n_covariances(n_components)
    whitener = structure.from_diagonal(jnp.tile(diagonal, (n_covariances, 1)))
    log_weights = jnp.where(is_alive, -jnp.log(jnp.asarray(n_alive, x.dtype)), DEAD)
    family = model.components.family.for_seed((style == 1) | (style == 2))
    seed = model.held(Parameters(log_weights.astype(x.dtype), means, whitener, family))
    return model.with_even_groups(seed)


def _some_rows(
    key: random.Key, data: Data
) -> tuple[Float[Array, "D M"], Float[Array, " M"], Int[Array, " M"] | None]:
    blocks = data.standard_blocks
    weights = blocks.rows[:, 0] if blocks.weights is None else blocks.weights
    if blocks.pattern is not None:  # a missing cell reads as the column's mean: a poor seed
        weights = weights / (1 + 10 * blocks.pattern.is_missing.sum(1, dtype=weights.dtype))
    x = jnp.swapaxes(blocks.rows[:, 1:], 0, 1)
    parts = jax.tree.map(lambda a: a.reshape(*a.shape[:-2], -1), (x, weights, blocks.labels))
    if weights.size <= 2 * _MOST_ROWS:
        return parts
    chosen = (random.uniform(key, (_MOST_ROWS,), random.Stream.SUBSET) * weights.size).astype(int)
    return jax.tree.map(lambda a: a[..., chosen], parts)


def _squared_distances(trials: Float[Array, "D T"], x: Float[Array, "D M"]) -> Float[Array, "T M"]:
    if len(x) <= 8:
        return small_sum((x[:, None] - trials[..., None]) ** 2, 0)
    # Far quicker for wide rows. Its rounding only blurs which of two close rows is picked.
    return jnp.maximum(
        (trials**2).sum(0)[:, None] + (x**2).sum(0)[None] - 2 * matmul(trials.T, x), 0
    )


def _pick(masses: Float[Array, " M"], uniforms: Float[Array, " T"]) -> Int[Array, " T"]:
    cumulative = jnp.cumsum(masses)
    return (cumulative[None] < uniforms[:, None].astype(masses.dtype) * cumulative[-1]).sum(1)
