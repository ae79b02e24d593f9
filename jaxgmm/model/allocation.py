"""Ways to share a block's rows among the components, and to fill their missing cells."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.model import gaps
from jaxgmm.model.covariance import Structure
from jaxgmm.model.data import Block
from jaxgmm.model.gaps import Regressions
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stored
from jaxgmm.shapes import Array, Float, Int


class Scores(NamedTuple):
    odds: Float[Array, "K B"]
    """Membership probabilities times `total`."""
    total: Float[Array, " B"]
    peak: Float[Array, " B"]

    @property
    def log_density(self) -> Float[Array, " B"]:
        return self.peak + jnp.log(self.total)

    @property
    def probabilities(self) -> Float[Array, "K B"]:
        return self.odds * (1 / self.total)


class Scored(NamedTuple):
    """A block under one mixture."""

    block: Block
    log_joint: Float[Array, "K B"]
    scores: Scores
    origin: Float[Array, "K D"] | None
    regressions: Regressions | None


def normalise(log_joint: Float[Array, "K B"], dtype: np.dtype | None = None) -> Scores:
    peak = log_joint.max(0)
    odds = jnp.exp(jnp.asarray(log_joint - peak, dtype))
    # Added in the order of `draw_labels`, so that rounding leaves no gap at the top of the CDF.
    return Scores(odds, reduce(jnp.add, odds), peak)


def draw_labels(scores: Scores, uniforms: Float[Array, " B"]) -> Float[Array, " B"]:
    """Invert the unnormalised CDF. Labels are floats, which keeps the comparisons vectorised."""
    threshold = uniforms * scores.total
    labels = running = jnp.zeros_like(threshold)
    for odds in scores.odds[:-1]:
        running = running + odds
        labels = labels + (running <= threshold)
    # Drawing them afresh for each component of a one-hot matrix would triple the pass's cost.
    return stored(labels)


def _one_hot(labels: Float[Array, " B"], scores: Scores) -> Float[Array, "K B"]:
    components = jnp.arange(len(scores.odds), dtype=labels.dtype)
    return (abs(labels - components[:, None]) < 0.5).astype(scores.odds.dtype)


class Expected:
    """EM's allocation."""

    def shares(self, scored: Scored) -> Float[Array, "K B"]:
        shares, weights = scored.scores.probabilities, scored.block.weights
        dtype = scored.block.rows.dtype
        return shares if weights is None else shares.astype(dtype) * weights.astype(dtype)

    def complete(self, structure: Structure, scored: Scored, shares: Array, sums: Array) -> Array:
        assert scored.regressions is not None
        return gaps.expected_sums(structure, scored.regressions, sums)


class Drawn(NamedTuple):
    """Gibbs's allocation. Rows with missing cells must have weights of at most 1."""

    key: random.Key

    def labels(self, scored: Scored) -> Float[Array, " B"]:
        uniforms = random.uniform_at(self.key, random.Stream.LABELS, scored.block.positions)
        return draw_labels(scored.scores, uniforms)

    def shares(self, scored: Scored) -> Float[Array, "K B"]:
        if scored.block.weights is None:
            return _one_hot(self.labels(scored), scored.scores)
        # A weight counts repeats of a row, and each repeat has a label of its own.
        odds, counts = scored.scores.odds, scored.block.weights
        key = random.derive(self.key, random.Stream.SPLITS, scored.block.number)
        keys = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"), len(odds))

        def take_share(left: Array, component: tuple[Array, Array]) -> tuple[Array, Array]:
            taken = jax.random.binomial(component[0], left, component[1], dtype=counts.dtype)
            return left - taken, taken

        remaining = lax.cumsum(odds.astype(counts.dtype), reverse=True)
        chances = jnp.where(odds > 0, jnp.minimum(odds / remaining, 1), 0)
        return lax.scan(take_share, counts, (keys, chances))[1]

    def fill(self, scored: Scored, shares: Array) -> Float[Array, "1+D B"]:
        def noise(column: Array) -> Array:
            return random.normal_at(self.key, random.Stream.CELLS + column, scored.block.positions)

        assert scored.regressions is not None
        rows = scored.block.rows
        return gaps.fill_rows(scored.regressions, scored.origin, rows, shares * rows[0], noise)

    def complete(self, structure: Structure, scored: Scored, shares: Array, sums: Array) -> Array:
        assert scored.regressions is not None
        filled = self.fill(scored, shares)
        return gaps.filled_sums(structure, scored.regressions, scored.origin, filled, shares, sums)


class Given(NamedTuple):
    """Labels that are already drawn, for complete rows. A label of -1 leaves its row out."""

    labels: Int[Array, " rows"]

    def shares(self, scored: Scored) -> Float[Array, "K B"]:
        labels = self.labels.reshape(-1, scored.block.rows.shape[1])[scored.block.number]
        return _one_hot(labels, scored.scores)

    def complete(self, structure: Structure, scored: Scored, shares: Array, sums: Array) -> Array:
        raise TypeError("Labels alone do not determine missing cells.")


Allocation = Expected | Drawn | Given
