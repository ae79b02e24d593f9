"""The components' weights under a Dirichlet prior. Another model of them has these methods too."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln

from jaxgmm.model.parameters import DEAD, Groups, Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.special import digamma, log, log_gamma
from jaxgmm.shapes import Array, Float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dirichlet:
    """Methods take the current concentration, since a sampler may learn it."""

    concentration: Float[Array, " K"] | None
    """Its first value; None without a prior."""
    rate: Float[Array, ""] | None
    """Of the exponential prior from which it is learned, if it is."""
    fixed: Float[Array, " K"] | None
    """Log weights."""

    def held(self, log_weights: Array) -> Array:
        return log_weights if self.fixed is None else self.fixed

    def n_parameters(self, n_components: int) -> int:
        return (n_components - 1) * (self.fixed is None)

    def maximise(
        self, concentration: Float[Array, " K"] | None, counts: Float[Array, " K"]
    ) -> Float[Array, " K"]:
        masses = jnp.maximum(counts if concentration is None else concentration + counts - 1, 1e-30)
        return self.held(jnp.log(masses / masses.sum()))

    def expected(
        self, concentration: Float[Array, " K"], counts: Float[Array, " K"]
    ) -> Float[Array, " K"]:
        """The logs of the posterior means."""
        masses = concentration + counts
        return self.held(log(masses / masses.sum()))

    def expected_logs(
        self, concentration: Float[Array, " K"], counts: Float[Array, " K"]
    ) -> Float[Array, " K"]:
        masses = jnp.maximum(concentration + counts, 1e-3)
        return self.held(digamma(masses) - jnp.log(masses.sum()))

    def even_groups(self, log_weights: Array, like: Groups | None = None) -> Groups | None:
        """If the rows come in groups: all with these weights, and as concentrated as `like`."""
        return None

    def common_counts(self, statistics: Statistics, groups: Groups | None) -> Float[Array, " K"]:
        """Those from which the mixture's own weights are estimated."""
        return statistics.counts

    def gamma_shapes(
        self, concentration: Float[Array, " K"], statistics: Statistics, groups: Groups | None
    ) -> Float[Array, "K ..."]:
        return concentration + statistics.counts

    def draw(self, log_gammas: Float[Array, "K ..."], like: Parameters) -> Parameters:
        return like._replace(
            log_weights=self.held(jnp.maximum(jax.nn.log_softmax(log_gammas), DEAD))
        )

    def log_prior(self, concentration: Float[Array, " K"], parameters: Parameters) -> Array:
        """Up to a constant."""
        if self.fixed is not None:
            return 0.0
        return jnp.where(parameters.alive, (concentration - 1) * parameters.log_weights, 0).sum()

    def log_marginal(
        self, concentration: Float[Array, " K"], counts: Float[Array, " K"]
    ) -> Float[Array, ""]:
        """Of the labels, with the weights integrated out."""
        if self.fixed is not None:
            return (counts * self.fixed).sum()
        bases, rises = (jnp.append(values, values.sum()) for values in (concentration, counts))
        before, after = log_gamma(jnp.stack([bases, bases + rises]))
        return (after - before)[:-1].sum() - (after - before)[-1]

    def log_labels(
        self, concentration: Float[Array, " K"], statistics: Statistics, groups: Groups | None
    ) -> Float[Array, ""]:
        """The same, whether or not the rows come in groups."""
        return self.log_marginal(concentration, statistics.counts)

    def log_labellings(self, hyper: Hyper, counts: Float[Array, " K"]) -> Float[Array, ""]:
        """What turns `log_marginal` into the probability of the labels' partition, which has one
        labelling for each way to place its clusters among exchangeable components."""
        places = jnp.arange(len(counts))
        choices = jnp.where(places < (counts > 0).sum(), hyper.alive.sum() - places, 1)
        return jnp.log(choices.astype(counts.dtype)).sum()

    def log_joint(
        self, hyper: Hyper, statistics: Statistics, groups: Groups | None
    ) -> Float[Array, ""]:
        """Of the labels and of whatever `learn` changes, as far as `carried` does too."""
        return self.log_labels(hyper.concentration, statistics, groups)

    def carried(
        self, hyper: Hyper, origin: Float[Array, " K"], goal: Float[Array, " K"]
    ) -> Float[Array, " K"]:
        """The concentration after a jump between modes with these counts."""
        return hyper.concentration

    def for_search(self) -> "Dirichlet":
        return self

    def learn_groups(
        self, key: random.Key, statistics: Statistics, groups: Groups | None
    ) -> Groups | None:
        """A sampler's step on what the groups share. Their own weights must be drawn next."""
        return None

    def learn(self, key: random.Key, hyper: Hyper, counts: Float[Array, " K"]) -> Hyper:
        """A Metropolis step on the concentration's logarithm, with the weights integrated out."""
        if self.rate is None:
            return hyper
        uniforms = stored(random.uniform(key, (2,), random.Stream.CONCENTRATION)).astype(
            counts.dtype
        )
        values = hyper.concentration[0] * jnp.exp(
            np.array([0, 4], counts.dtype) * (uniforms[0] - 0.5)
        )

        def log_rising(base: Array, count: Array) -> Array:
            count_or_one = jnp.maximum(
                count, 1
            )  # terms free of `base` cancel between the two values
            return jnp.where(count > 0, -betaln(base, count_or_one), 0)

        logs = jnp.log(values) - self.rate * values
        logs += log_rising(values[:, None], counts[None]).sum(1) - log_rising(
            hyper.alive.sum(dtype=counts.dtype) * values, counts.sum()
        )
        chosen = jnp.where(jnp.log(uniforms[1]) < logs[1] - logs[0], values[1], values[0])
        return hyper._replace(concentration=jnp.where(hyper.alive, chosen, hyper.concentration))
