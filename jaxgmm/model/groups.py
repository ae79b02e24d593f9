"""Weights for groups of rows that share the components.

The common weights b are Dirichlet, and each group's own are Dirichlet(c b). A group's weights then
vary as much as the mean of 1 + c rows would, and the prior is uniform on the root of 1 / (1 + c).
Both b and c are updated with the groups' weights integrated out, which would otherwise hold them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from jaxgmm.model.parameters import DEAD, Groups, Parameters
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.weights import Dirichlet
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import namespace, select, stored
from jaxgmm.numerics.special import digamma, log, log_gamma
from jaxgmm.shapes import Array, Float, NDArray

_LOG_LEAST_MASS = -57.0
"""Keeps the logarithm of a gamma variable of that shape above `DEAD`."""
_MOST_TOTAL = {"float64": 1e10, "float32": 1e4}
"""Where the prior on c is cut off. Beyond it, differences of log-gamma functions are noise."""
_N_ROUNDS = 2
"""Of Metropolis steps in a sweep."""
_SPREAD = 2.4
"""Of a random walk's steps, in standard deviations."""

Counts = Float[Array, "K groups"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grouped(Dirichlet):
    """What it inherits concerns the common weights."""

    concentration: Array
    n_groups: int = field(metadata={"static": True})

    def n_parameters(self, n_components: int) -> int:
        """The groups' own weights are integrated out, and c counts instead."""
        return n_components * (n_components > 1)

    def even_groups(self, log_weights: Array, like: Groups | None = None) -> Groups:
        xp, count = namespace(log_weights), log_weights.shape[-1]
        log_total = np.log(count) if like is None else np.log(like.masses.sum())
        log_masses = xp.maximum(log_weights + log_total.astype(log_weights.dtype), _LOG_LEAST_MASS)
        return Groups(xp.zeros((*log_weights.shape, self.n_groups), log_masses.dtype), log_masses)

    def common_counts(self, statistics: Statistics, groups: Groups | None) -> Float[Array, " K"]:
        """How many rows are expected to have followed the common weights, and not an earlier row
        of their group, in Polya's urn."""
        assert groups is not None
        masses = _masses(groups.log_masses)[:, None]
        return (masses * _risen(digamma, masses, statistics.group_counts)).sum(1)

    def log_labels(
        self, concentration: Float[Array, " K"], statistics: Statistics, groups: Groups | None
    ) -> Float[Array, ""]:
        """With the density of the logarithms of b and c."""
        assert groups is not None
        own = concentration * jax.nn.log_softmax(groups.log_masses) - log_gamma(concentration)
        common = jnp.where(concentration > 1e-30, own, 0).sum() + log_gamma(concentration.sum())
        return common + log_marginal(groups.log_masses, statistics.group_counts)

    def gamma_shapes(
        self, concentration: Float[Array, " K"], statistics: Statistics, groups: Groups | None
    ) -> Counts:
        assert groups is not None
        return _masses(groups.log_masses)[:, None] + statistics.group_counts

    def draw(self, log_gammas: Counts, like: Parameters) -> Parameters:
        assert like.groups is not None
        common = jax.nn.log_softmax(like.groups.log_masses)
        log_ratios = jax.nn.log_softmax(log_gammas, 0) - common[:, None]
        return like._replace(
            log_weights=jnp.where(self.concentration > 1e-30, common, DEAD),
            groups=like.groups._replace(log_ratios=log_ratios),
        )

    def learn_groups(
        self, key: random.Key, statistics: Statistics, groups: Groups | None
    ) -> Groups:
        assert groups is not None
        counts, dtype = statistics.group_counts, groups.log_masses.dtype
        own_key = random.sibling_key(key, random.Sibling.GROUPS)
        places = np.arange(_N_ROUNDS * (len(counts) + 2), dtype=np.uint32).reshape(_N_ROUNDS, -1)
        normals = stored(random.normal_at(own_key, random.Stream.CELLS, places)).astype(dtype)
        uniforms = stored(random.uniform(own_key, places.shape)).astype(dtype)

        def one_round(now: tuple[Array, Array], noise: tuple[Array, Array]) -> tuple[tuple, None]:
            now = _move_pairs(*now, self.concentration, counts, noise[0][1:], noise[1][1:])
            return _move_total(*now, counts, noise[0][0], noise[1][0]), None

        first = groups.log_masses, _terms(groups.log_masses, counts)
        return groups._replace(log_masses=lax.scan(one_round, first, (normals, uniforms))[0][0])


def log_marginal(log_masses: Float[Array, " K"], counts: Counts) -> Float[Array, ""]:
    """Of the labels given b, and of log c, with the groups' weights integrated out."""
    return _terms(log_masses, counts).sum() + _of_total(jax.nn.logsumexp(log_masses), counts)


def climb(
    old: Groups, common: Float[Array, " K"], base: Float[Array, " K"], counts: Counts
) -> Groups:
    """A step of variational EM, given the logs of b. The ratios then take `base` to the expected
    logarithms of the groups' weights, by which that scores the rows."""

    def slope(log_total: Array) -> Array:
        total, masses = jnp.exp(log_total), _masses(common + log_total)[:, None]
        rises = (masses * _risen(digamma, masses, counts)).sum()
        rises -= total * _risen(digamma, total, counts.sum(0)).sum()
        return rises + 1 - 1.5 * total / (1 + total)

    here = jax.nn.logsumexp(old.log_masses)
    rise, bend = jax.jvp(slope, (here,), (jnp.ones_like(here),))
    step = rise / jnp.maximum(jnp.maximum(-bend, abs(rise)), 1e-30)
    trials = common[None] + (here + step * np.array([1, 0.25, 0], step.dtype))[:, None]
    log_masses = trials[jax.vmap(log_marginal, (0, None))(trials, counts).argmax()]
    shapes = jnp.maximum(_masses(log_masses)[:, None] + counts, 1e-3)
    logs = digamma(shapes) - digamma(shapes.sum(0, keepdims=True))
    return Groups(logs - base[:, None], jnp.maximum(log_masses, _LOG_LEAST_MASS))


def score_and_gain(old: Parameters, new: Parameters, counts: Array) -> tuple[Array, Array]:
    """What integrating the groups' weights out adds to the log-likelihood of `old`, and to the rise
    in the complete one."""
    if old.groups is None or new.groups is None:
        return 0.0, 0.0
    before, after = (log_marginal(groups.log_masses, counts) for groups in (old.groups, new.groups))
    counts = jnp.where(old.alive[:, None], counts, 0)
    steps = new.own_log_weights - old.own_log_weights
    gain = after - before + (counts * (jnp.minimum(steps**2, 1) / 2 - steps)).sum()
    return before - (counts * old.own_log_weights).sum(), gain


def with_expected_weights(
    parameters: Parameters, counts: Float[NDArray, "..."] | None
) -> Parameters:
    """With each group's posterior mean in place of what scored its rows; on the host."""
    if (groups := parameters.groups) is None:
        return parameters
    common, masses = special.log_softmax(groups.log_masses, -1), groups.masses[..., None] + counts
    log_ratios = np.log(masses / masses.sum(-2, keepdims=True)) - common[..., None]
    return parameters._replace(
        log_weights=np.where(parameters.alive, common, DEAD),
        groups=groups._replace(log_ratios=log_ratios),
    )


def _masses(log_masses: Array) -> Array:
    return jnp.exp(jnp.maximum(log_masses, _LOG_LEAST_MASS))


def _risen(function: Callable[[Array], Array], base: Array, counts: Array) -> Array:
    return jnp.where(counts > 0, function(base + counts) - function(base), 0)


def _terms(log_masses: Float[Array, " K"], counts: Counts) -> Float[Array, " K"]:
    """What `log_marginal` has from each component."""
    return stored(_risen(log_gamma, stored(_masses(log_masses))[:, None], counts)).sum(1)


def _of_total(log_total: Float[Array, ""], counts: Counts) -> Float[Array, ""]:
    """The rest of it. The prior's part is 0 at its mode, where c is 2."""
    total = jnp.exp(log_total)
    prior = log_total - math.log(2) - 1.5 * jnp.log((1 + total) / 3)
    return prior - _risen(log_gamma, total, counts.sum(0)).sum()


def _move_pairs(
    log_masses: Float[Array, " K"],
    terms: Float[Array, " K"],
    concentration: Float[Array, " K"],
    counts: Counts,
    normals: Float[Array, " M"],
    uniforms: Float[Array, " M"],
) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
    """Random pairs of components share their mass out anew. That keeps c, so each pair is accepted
    on its own."""
    own = np.arange(len(counts), dtype=np.int32)
    n_alive = (concentration > 1e-30).sum(dtype=np.int32)  # they come first
    turn = (uniforms[-1] * n_alive.astype(uniforms.dtype)).astype(np.int32)
    other = jnp.where(own < n_alive, (turn - own) % n_alive, own)
    # A group informs a small mass as one row would, and a large one as all its rows do.
    usual = jnp.exp(log_masses).sum() * counts.sum(1, keepdims=True) / (counts.sum() + 1e-30)
    sizes = (counts * (1 + usual) / (counts + usual + 1e-30)).sum(1)
    sizes += jnp.maximum(concentration, 1e-3)
    variances = (1 + 1 / sizes) / sizes
    steps = _SPREAD * jnp.sqrt((variances + variances[other]) / 2) * (normals[own] - normals[other])
    odds = log_masses - log_masses[other] + steps
    proposed = jnp.logaddexp(log_masses, log_masses[other]) + jax.nn.log_sigmoid(odds)
    new_terms = _terms(proposed, counts)
    gains = new_terms - terms + concentration * (proposed - log_masses)
    is_accepted = log(uniforms[jnp.minimum(own, other)]) < gains + gains[other]
    return select(is_accepted & (own != other), (proposed, new_terms), (log_masses, terms))


def _move_total(
    log_masses: Float[Array, " K"],
    terms: Float[Array, " K"],
    counts: Counts,
    normal: Float[Array, ""],
    uniform: Float[Array, ""],
) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
    """A step in log c. Groups that are far smaller than c say little of it."""
    spare, n_clusters = (
        jnp.maximum(counts.sum(0) - 1, 0),
        (counts.sum(1) > 0).sum(dtype=counts.dtype),
    )

    def spread(log_total: Array) -> Array:
        n_telling = jnp.maximum(jnp.square(spare / (spare + jnp.exp(log_total))).sum() - 1, 0)
        return _SPREAD * lax.rsqrt(0.25 + jnp.maximum(n_clusters - 1, 0) * n_telling / 2)

    here = jax.nn.logsumexp(log_masses)
    step = (forth := spread(here)) * normal
    back, new_terms = spread(here + step), _terms(log_masses + step, counts)
    gain = (new_terms - terms).sum() + _of_total(here + step, counts) - _of_total(here, counts)
    gain += jnp.log(forth / back) + (normal**2 - (step / back) ** 2) / 2
    is_accepted = (jnp.log(uniform) < gain) & (here + step < math.log(_MOST_TOTAL[here.dtype.name]))
    return select(is_accepted, (log_masses + step, new_terms), (log_masses, terms))
