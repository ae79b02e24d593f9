"""Ways to share a block's rows among the components, and to supply what was not observed."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.model.family import Visit
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import ceil_power_of_two, lift, stored
from jaxgmm.rows.missing.conditional import Conditional, Noise, Sums
from jaxgmm.rows.scores import Scored, Scores
from jaxgmm.shapes import Array, Float, Int


def draw_labels(scores: Scores, uniforms: Float[Array, " B"]) -> Float[Array, " B"]:
    """Invert the unnormalised CDF. Labels are floats, which keeps the comparisons vectorised."""
    threshold = uniforms.astype(scores.total.dtype) * scores.total
    labels = running = jnp.zeros_like(threshold)
    for odds in scores.odds[:-1]:
        running = running + odds
        labels = labels + (running <= threshold).astype(labels.dtype)
    # Drawing them afresh for each component of a one-hot matrix would triple the pass's cost.
    return stored(labels)


def _one_hot(labels: Float[Array, " B"], scores: Scores) -> Float[Array, "K B"]:
    components = jnp.arange(len(scores.odds), dtype=labels.dtype)
    return (abs(labels[None] - components[:, None]) < 0.5).astype(scores.odds.dtype)


def own_values(shares: Float[Array, "K B"], values: Float[Array, "K _"]) -> Float[Array, "1 B"]:
    """Each row's from its one component; 0 for a row that has none."""
    return jnp.where(shares > 0, values, 0).sum(0, keepdims=True)


class Allocated(NamedTuple):
    """A block's rows, as they count for the K components."""

    shares: Float[Array, "K B"]
    multipliers: Float[Array, "#K B"] | None

    @property
    def masses(self) -> Float[Array, "K B"]:
        if self.multipliers is None:
            return self.shares
        return jnp.where(self.shares > 0, self.shares * self.multipliers, 0)


class Expected:
    """EM's allocation."""

    def shares(self, scored: Scored) -> Float[Array, "K B"]:
        shares, weights = scored.scores.probabilities, scored.block.weights
        dtype = scored.block.rows.dtype
        return shares if weights is None else shares.astype(dtype) * weights.astype(dtype)[None]

    def gammas(self, scored: Scored, shares: Array, shapes: Array, rates: Array) -> Array:
        return shapes / rates

    def complete(self, scored: Scored, missing: Conditional, rows: Allocated) -> Sums:
        return missing.expected_sums(rows.shares, rows.masses)

    def errors_of_cells(self, counts: Float[Array, "K D"]) -> tuple[Array, Array]:
        """For `sums_of_cells`."""
        return jnp.zeros_like(counts), counts


class Drawn(NamedTuple):
    """Gibbs's allocation. Rows with missing cells must have weights of at most 1."""

    key: random.Key
    drawn: Int[Array, " B"] | None = None
    """One block's labels, if they have been stored."""

    def stored_with(self, scored: Scored, logs: Float[Array, " B"]) -> tuple["Drawn", Array]:
        """Store a block's labels in the last few bits of its log densities, and read both back.

        Given two results, XLA's GPU compiler would store every component's score on the way.
        """
        whole, labels = np.dtype(f"u{logs.dtype.itemsize}"), self.labels(scored)
        mask = whole.type(ceil_power_of_two(len(scored.scores.odds)) - 1)
        both = (lax.bitcast_convert_type(logs, whole) & ~mask) | labels.astype(whole)
        both = lax.optimization_barrier(both)
        drawn = lax.optimization_barrier((both & mask).astype(np.uint8))
        midway = (both & ~mask) | (mask >> 1)
        return Drawn(self.key, drawn), lax.bitcast_convert_type(midway, logs.dtype)

    def labels(self, scored: Scored) -> Float[Array, " B"]:
        uniforms = random.uniform_at(self.key, random.Stream.LABELS, scored.block.positions)
        return draw_labels(scored.scores, uniforms)

    def shares(self, scored: Scored) -> Float[Array, "K B"]:
        if self.drawn is not None:
            sources = np.arange(len(scored.scores.odds), dtype=np.uint8)[:, None]
            return (self.drawn[None] == sources).astype(scored.scores.odds.dtype)
        if scored.block.weights is None:
            return _one_hot(self.labels(scored), scored.scores)
        # A weight counts repeats of a row, and each repeat has a label of its own.
        counts = scored.block.weights
        odds = scored.scores.odds.astype(counts.dtype)
        key = random.derive(self.key, random.Stream.SPLITS, scored.block.number)
        keys = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"), len(odds))

        def take_share(left: Array, component: tuple[Array, Array]) -> tuple[Array, Array]:
            taken = jax.random.binomial(component[0], left, component[1], dtype=counts.dtype)
            return left - taken, taken

        remaining = lax.cumsum(odds, reverse=True)
        chances = jnp.where(odds > 0, jnp.minimum(odds / remaining, 1), 0)
        return lax.scan(take_share, counts, (keys, chances))[1]

    def gammas(self, scored: Scored, shares: Array, shapes: Array, rates: Array) -> Array:
        """The mean over a row's repeats in each component, or one draw for its own component."""
        shares, positions = shares[: len(shapes)], scored.block.positions[None]
        key = random.sibling_key(self.key, random.Sibling.MULTIPLIERS)
        if scored.block.weights is None:
            shapes, rates = (own_values(shares, a) for a in (shapes, rates))
        else:
            shapes, rates = shares * shapes, shares * rates
            positions = positions * len(shares) + np.arange(len(shares), dtype=np.uint32)[:, None]
        draws = random.gamma_at(key, positions, jnp.where(shapes > 0, shapes, 1e6))
        return stored(jnp.where(shapes > 0, draws / rates, 1))

    def noise(self, scored: Scored, allocated: Allocated) -> Noise:
        (shares, multipliers), positions = allocated, scored.block.positions
        spread = 1 if multipliers is None else (shares * lax.rsqrt(multipliers)).sum(0)

        def normals(numbers: Array) -> Array:
            streams = random.Stream.CELLS.value + numbers
            values = random.normal_at(self.key, streams, lift(positions, numbers))
            return values.astype(shares.dtype) * lift(jnp.asarray(spread, shares.dtype), values)

        return normals

    def complete(self, scored: Scored, missing: Conditional, rows: Allocated) -> Sums:
        return missing.drawn_sums(rows.shares, rows.masses, self.noise(scored, rows))

    def errors_of_cells(self, counts: Float[Array, "K D"]) -> tuple[Array, Array]:
        """The mean and the scatter of so many normals, which are independent of each other."""
        key, has_scatter = random.sibling_key(self.key, random.Sibling.CELLS), counts > 1.5
        shapes = jnp.where(has_scatter, counts - 1, 1).ravel() / 2
        logs, normals, _ = random.variates(key, shapes, counts.size)
        squares = jnp.where(has_scatter, 2 * jnp.exp(logs).reshape(counts.shape), 0)
        return normals.reshape(counts.shape).astype(counts.dtype), squares


class Given(NamedTuple):
    """Labels that are already drawn, for complete rows. A label of -1 leaves its row out."""

    labels: Int[Array, " rows"]

    def shares(self, scored: Scored) -> Float[Array, "K B"]:
        labels = self.labels.reshape(-1, scored.block.rows.shape[1])[scored.block.number]
        return _one_hot(labels.astype(np.float32), scored.scores)

    def gammas(self, *_: Any) -> Array:
        raise TypeError("Labels alone do not determine the rows' precisions.")

    def complete(self, *_: Any) -> Any:
        raise TypeError("Labels alone do not determine missing cells.")

    def errors_of_cells(self, *_: Any) -> Any:
        return self.complete()


Allocation = Expected | Drawn | Given


def allocate(allocation: Allocation, scored: Scored) -> tuple[Allocated, Visit]:
    real, size = scored.block.rows[:1], len(scored.linear)
    shares = allocation.shares(scored).astype(real.dtype)
    gammas = partial(allocation.gammas, scored, shares)
    visit = scored.scorer.family.visit(scored.gaussians, shares * real, gammas)
    return Allocated(shares[:size], visit.multipliers), visit
