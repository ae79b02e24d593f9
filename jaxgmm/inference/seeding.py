"""First guesses, from rows picked in several ways."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.model.covariance import Structure
from jaxgmm.model.data import Data
from jaxgmm.model.parameters import DEAD, Parameters
from jaxgmm.model.problem import Problem
from jaxgmm.numerics import random
from jaxgmm.numerics.linalg import matmul, small_sum
from jaxgmm.shapes import Array, Float, Int

N_STYLES = 4
SEEDINGS = {"varied": (0, 2, 1, 3), "k-means++": (0,), "rows": (2,)}
_MOST_ROWS = 2**14


def seed_parameters(
    structure: Structure,
    n_components: int,
    problem: Problem,
    key: random.Key,
    style: Int[Array, ""],
    n_alive: Int[Array, ""],
) -> Parameters:
    """Put `n_alive` equal components on chosen rows.

    Style 0 is greedy k-means++ and style 1 plain k-means++. Styles 2 and 3 pick rows uniformly,
    which finds optima that spread-out seeds miss; style 3 also starts with wide components.
    """
    x, weights, labels = _some_rows(key, problem.data)
    n_trials = 2 + int(math.log(n_components))

    def add_seed(carry: tuple[Array, Array], turn: tuple[Array, Array]) -> tuple[tuple, Array]:
        (nearest, owners), (component, uniforms) = carry, turn
        by_distance = (style < 2) & (nearest.max() > 0) & (nearest[0] < jnp.inf)
        masses = jnp.where(by_distance, nearest * weights, weights)
        if labels is not None:
            own = weights * (labels == component)
            masses = jnp.where(own.any(), own, masses)
        trials = x[:, _pick(masses, uniforms)]
        distances = _squared_distances(trials, x)
        costs = (jnp.minimum(distances, nearest) * weights).sum(1)
        best = jnp.where(by_distance & (style == 0), costs.argmin(), 0)
        seed, closer = trials[:, best], (distances[best] < nearest) & (component < n_alive)
        return (jnp.minimum(distances[best], nearest), jnp.where(closer, component, owners)), seed

    start = (jnp.full_like(weights, jnp.inf), jnp.zeros(len(weights), int))
    # Components with known rows choose first.
    order = np.arange(n_components) if problem.kinds is None else jnp.argsort(problem.kinds)
    turns = order, random.uniform(key, (n_components, n_trials))
    (_, owners), means = lax.scan(add_seed, start, turns)
    means = means if problem.kinds is None else means[jnp.argsort(order)]
    columns = problem.columns
    # A row lies about twice as far from a seed, in variance, as from its cluster's centre.
    to_seeds = ((x - means[owners].T) ** 2 * weights).sum(1) / weights.sum()
    within = to_seeds / 2 + columns.resolution**2 / 12
    variance = structure.average_columns(jnp.where(style == 3, columns.variance, within))
    diagonal = 1 / jnp.sqrt(jnp.where(variance > 0, variance, 1))
    n_groups = len(structure.pool_components(np.ones(n_components)))
    whitener = structure.from_diagonal(jnp.tile(diagonal, (n_groups, 1)))
    log_weights = jnp.where(np.arange(n_components) < n_alive, -jnp.log(n_alive), DEAD)
    return Parameters(log_weights.astype(x.dtype), means, whitener).replace_fixed(problem.fixed)


def _some_rows(
    key: random.Key, data: Data
) -> tuple[Float[Array, "D M"], Float[Array, " M"], Int[Array, " M"] | None]:
    blocks = data.blocks
    weights = blocks.rows[:, 0] if blocks.weights is None else blocks.weights
    if blocks.gaps is not None:  # a missing cell reads as the column's mean: a poor seed
        weights = weights / (1 + 10 * blocks.gaps.count[:, None])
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
    return jnp.maximum((trials**2).sum(0)[:, None] + (x**2).sum(0) - 2 * matmul(trials.T, x), 0)


def _pick(masses: Float[Array, " M"], uniforms: Float[Array, " T"]) -> Int[Array, " T"]:
    cumulative = jnp.cumsum(masses)
    return (cumulative < uniforms[:, None] * cumulative[-1]).sum(1)
