"""Weights when the number of components is unknown, sampled by telescoping.

Given the partition, the posterior of K depends only on the number of clusters (Frühwirth-Schnatter,
Malsiner-Walli and Grün, 2021). Every chain has room for the largest K, and switches off the
components beyond its own, so all chains keep one shape.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from jaxgmm.model.parameters import Groups
from jaxgmm.model.standard_prior import NO_CONCENTRATION, Hyper
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.weights import Dirichlet
from jaxgmm.numerics import random
from jaxgmm.numerics.special import log_gamma
from jaxgmm.shapes import Array, Bool, Float

_SEARCH_CONCENTRATION = 0.2
"""Sparse enough for the search to merge components, and to find several numbers of clusters."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UnknownCount(Dirichlet):
    """K is uniform on the possible counts. Given K, the weights are symmetric Dirichlet."""

    concentration: Float[Array, " K"]
    is_possible: Bool[Array, " K"]
    """For each count from 1."""

    def log_marginal(
        self, concentration: Float[Array, " K"], counts: Float[Array, " K"]
    ) -> Float[Array, ""]:
        """Of the labels' partition, with K summed out too."""
        own = self.concentration
        clusters = (log_gamma(own + counts) - log_gamma(own)).sum()
        return clusters + logsumexp(self._log_odds(counts))

    def log_labellings(self, hyper: Hyper, counts: Float[Array, " K"]) -> Float[Array, ""]:
        return jnp.zeros_like(counts[0])

    def log_joint(
        self, hyper: Hyper, statistics: Statistics, groups: Groups | None
    ) -> Float[Array, ""]:
        """Of K, and of the labels in any of their K! orders."""
        count, counts = hyper.alive.sum(), statistics.counts
        total = Dirichlet.log_marginal(self, hyper.concentration, counts)
        total += log_gamma(1 + count.astype(total.dtype))
        is_possible = self.is_possible[count - 1] & (hyper.alive | (counts == 0)).all()
        return jnp.where(is_possible, total, -jnp.inf)

    def carried(
        self, hyper: Hyper, origin: Float[Array, " K"], goal: Float[Array, " K"]
    ) -> Float[Array, " K"]:
        """K changes with the number of clusters, which come first. NaN if there is no room."""
        count = hyper.alive.sum() + (goal > 0).sum() - (origin > 0).sum()
        concentration = jnp.where(
            jnp.arange(len(goal)) < count, self.concentration, NO_CONCENTRATION
        )
        return jnp.where(count <= len(goal), concentration, jnp.nan)

    def for_search(self) -> Dirichlet:
        return Dirichlet(np.full(len(self.is_possible), _SEARCH_CONCENTRATION), None, None)

    def learn(self, key: random.Key, hyper: Hyper, counts: Float[Array, " K"]) -> Hyper:
        """Draw K. The empty components are about to be drawn from the prior, so any will do."""
        odds = jax.nn.softmax(self._log_odds(counts)).cumsum()
        uniform = random.uniform(key, (), random.Stream.CONCENTRATION).astype(odds.dtype)
        count, occupied = 1 + (odds < uniform * odds[-1]).sum(), counts > 0
        is_alive = occupied | (occupied.sum() + (~occupied).cumsum() <= count)
        return hyper._replace(
            concentration=jnp.where(is_alive, self.concentration, NO_CONCENTRATION)
        )

    def _log_odds(self, counts: Float[Array, " K"]) -> Float[Array, " K"]:
        """Of each count from 1, given the partition."""
        sizes = jnp.arange(1, len(counts) + 1, dtype=counts.dtype)
        n_empty, totals = sizes - (counts > 0).sum(dtype=counts.dtype), sizes * self.concentration
        arguments = sizes + 1, totals, jnp.maximum(n_empty, 0) + 1, totals + counts.sum()
        logs = log_gamma(jnp.stack(arguments))
        logs = logs[0] + logs[1] - logs[2] - logs[3]
        return jnp.where(self.is_possible & (n_empty >= 0), logs, -jnp.inf)
