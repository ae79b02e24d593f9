"""Chosen pairs of a row and a component, gathered so that matrix products can take them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.numerics.arrays import ceil_div, ceil_power_of_two, stored
from jaxgmm.numerics.linalg import IN_BOUNDS, gather
from jaxgmm.shapes import Array, Bool, Float, Int

_FEWEST_ROWS, _ROWS_AT_ONCE = 32, 512
_PLACES = np.arange(32, dtype=np.uint32)
"""Of a word's bits."""


class Tiles(NamedTuple):
    """Each holds rows of one component. Unused entries still name some row."""

    components: Int[Array, " tiles"]
    rows: Int[Array, "tiles T"]
    is_used: Bool[Array, "tiles T"]

    def offsets(
        self, rows: Float[Array, "B E"], origin: Float[Array, "K D"]
    ) -> Float[Array, "tiles T E"]:
        """`[1, x - origin]`."""
        means = stored(gather(jnp.pad(origin, ((0, 0), (1, 0))), self.components, 0))
        return stored(gather(rows, self.rows, 0) - means[:, None])


def fold_tiles(
    is_chosen: Bool[Array, "K B"], add: Callable[[Array, Tiles], Array], total: Array
) -> Array:
    """Visit each chosen pair once. Pairs are counted as the bits of words, since a running sum over
    all of them would cost more than the products."""
    count, length = is_chosen.shape
    # Longer tiles suit the products, but each component leaves half of its last one unused.
    size = max(ceil_power_of_two(ceil_div(length, 8 * count)), _FEWEST_ROWS)
    at_once = ceil_div(_ROWS_AT_ONCE, size)
    bits = jnp.pad(is_chosen, ((0, 0), (0, -length % len(_PLACES)))).reshape(
        count, len(_PLACES), -1
    )
    words = stored(sum(bits[:, place].astype(np.uint32) << place for place in _PLACES))
    n_words, ends = words.shape[1], _count_bits(words).cumsum(1)
    n_tiles = ceil_div(ends[:, -1], size)
    tile_ends = n_tiles.cumsum()

    def add_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, total = carry
        numbers = first + np.arange(at_once, dtype=np.int32)
        own = jnp.minimum(_count(tile_ends[None] <= numbers[:, None]), count - 1)
        of_own = partial(gather, index=own, axis=0)
        starts = (numbers - of_own(tile_ends - n_tiles)) * size
        ranks = stored(starts[:, None] + np.arange(size, dtype=np.int32)[None])
        word = jnp.minimum(_count(of_own(ends)[..., None] <= ranks[:, None]), n_words - 1)
        value, end = stored([a.at[own[:, None], word].get(**IN_BOUNDS) for a in (words, ends)])
        # A pair's bit is the last that has `end - rank` set ones at or above it.
        above = _count_bits(value[:, None] >> _PLACES[None, 1:, None])
        rows = jnp.minimum(_count(above >= (end - ranks)[:, None]) * n_words + word, length - 1)
        return first + at_once, add(total, stored(Tiles(own, rows, ranks < end)))

    return lax.while_loop(lambda carry: carry[0] < tile_ends[-1], add_next, (np.int32(0), total))[1]


def _count(flags: Bool[Array, "..."]) -> Int[Array, "..."]:
    return flags.sum(1, dtype=np.int32)


def _count_bits(words: Int[Array, "..."]) -> Int[Array, "..."]:
    return lax.population_count(words).astype(np.int32)
