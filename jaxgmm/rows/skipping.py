"""The two products for wide rows, on only those pairs of a row and a component that matter.

In many columns nearly every membership is negligible. A few columns give a bound on each score,
which shows most pairs to be so. The rest are gathered into tiles of one component each, and taken
about its own mean. Cost then grows little with K, and float32 serves clusters that lie far apart.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxgmm.data.blocks import Block
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import ceil_div, stored
from jaxgmm.numerics.batching import any_in_batch
from jaxgmm.numerics.hardware import Hardware
from jaxgmm.numerics.linalg import IN_BOUNDS, gather, matmul
from jaxgmm.rows.features import whitening_maps
from jaxgmm.rows.products import to_triangle
from jaxgmm.rows.tiles import Tiles, fold_tiles
from jaxgmm.shapes import Array, Bool, Float

NEGLIGIBLE = 1e-12
"""A membership, relative to its row's largest."""
_PART_ROWS = 128
_DENSE_SHARE = 0.2
"""Of all pairs. Beyond it, scoring every one is quicker than gathering."""

LogJoint = Callable[[Float[Array, "K B"]], Float[Array, "K B"]]
"""From squared distances, with which it must fall."""


def pays(room: Hardware, structure: Structure, n_components: int, shape: tuple[int, ...]) -> bool:
    """For complete rows, in blocks of this shape."""
    has_own = structure.is_dense and not structure.is_tied and n_components > 1
    return has_own and shape[0] >= room.skipping_rows and shape[1] >= room.skipping_columns


def representable(parameters: Parameters, dtype: np.dtype) -> Parameters:
    """The mixture that the pass really scores. A peak taken from the unrounded whitener would
    shift all of a component's rows the same way."""
    info = np.finfo(dtype)
    means, whitener = (
        lax.reduce_precision(a, info.nexp, info.nmant)
        for a in (parameters.means, parameters.whitener)
    )
    return parameters._replace(means=means, whitener=whitener)


def distances(
    parameters: Parameters, block: Block, highest: LogJoint, actual: LogJoint
) -> Float[Array, "K B"]:
    """Squared Mahalanobis distances, or lower bounds for pairs that are negligible even so.

    Those in the first columns are such bounds, and `highest` turns them into bounds on `actual`.
    Each row is finished under the component that promises most, and then under all that could
    rival the result.
    """
    means, whitener, dtype = parameters.means, parameters.whitener, block.rows.dtype
    affine = whitening_maps(means, whitener).astype(dtype)
    size, is_real = ceil_div(block.n_columns, 3), block.rows[:1] > 0
    least = _squares(affine[:, :size, : 1 + size], block.rows[: 1 + size])
    hopes = stored(highest(least))
    centred = jnp.pad(whitener.mT.astype(dtype), ((0, 0), (1, 0), (0, 0)))
    finish = partial(_in_tiles, centred, means.astype(dtype), stored(block.rows.T))

    def refine(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values, is_known, bar = carry
        is_wanted = stored(~is_known & is_real & (hopes >= bar[None]))
        values, is_known = lax.cond(
            any_in_batch(is_wanted.sum(dtype=np.int32) > int(_DENSE_SHARE * is_wanted.size)),
            lambda: (least + _squares(affine[:, size:], block.rows), jnp.ones_like(is_known)),
            lambda: (finish(is_wanted, values), is_known | is_wanted),
        )
        best = reduce(jnp.maximum, jnp.where(is_known, actual(values), -jnp.inf))
        return values, is_known, best + math.log(NEGLIGIBLE)

    start = least, jnp.zeros(least.shape, bool), reduce(jnp.maximum, hopes)
    return lax.fori_loop(0, 2, refine, start)[0]


def accumulate(
    origin: Float[Array, "K D"], block: Block, masses: Float[Array, "K B"]
) -> Float[Array, "K F"]:
    masses = stored(masses)
    least = NEGLIGIBLE * stored(reduce(jnp.maximum, masses))[None]
    matters = ~(masses <= least) & (block.rows[:1] > 0)  # a NaN counts, so that it shows
    return to_triangle(_sums(origin, stored(block.rows.T), matters, masses))


def _squares(maps: Float[Array, "K M E"], rows: Float[Array, "E B"]) -> Float[Array, "K B"]:
    """Of all pairs, for so few rows at a time that their images stay in the cache."""
    (count, size, _), length = maps.shape, rows.shape[1]
    maps = maps.swapaxes(0, 1).reshape(-1, len(rows))
    parts = jnp.pad(rows, ((0, 0), (0, -length % _PART_ROWS))).reshape(len(rows), -1, _PART_ROWS)

    def of_part(part: Float[Array, "E rows"]) -> Float[Array, "K rows"]:
        return sum(image**2 for image in stored(matmul(maps, part)).reshape(size, count, -1))

    squares = lax.map(of_part, parts.swapaxes(0, 1))
    return stored(squares.swapaxes(0, 1).reshape(count, -1)[:, :length])


@sequential_vmap
def _in_tiles(
    maps: Float[Array, "K E D"],
    origin: Float[Array, "K D"],
    rows: Float[Array, "B E"],
    is_chosen: Bool[Array, "K B"],
    others: Float[Array, "K B"],
) -> Float[Array, "K B"]:
    def add(values: Array, tiles: Tiles) -> Array:
        images = matmul(tiles.offsets(rows, origin), gather(maps, tiles.components, 0))
        places = jnp.where(tiles.is_used, tiles.rows, len(rows))
        return values.at[tiles.components[:, None], places].set((images**2).sum(2), mode="drop")

    return fold_tiles(is_chosen, add, others)


@sequential_vmap
def _sums(
    origin: Float[Array, "K D"],
    rows: Float[Array, "B E"],
    is_chosen: Bool[Array, "K B"],
    masses: Float[Array, "K B"],
) -> Float[Array, "K E E"]:
    def add(sums: Array, tiles: Tiles) -> Array:
        z = tiles.offsets(rows, origin)
        own = masses.at[tiles.components[:, None], tiles.rows].get(**IN_BOUNDS)
        weighted = stored(z * stored(jnp.where(tiles.is_used, own, 0))[..., None])
        return sums.at[tiles.components].add(matmul(weighted.mT, z), **IN_BOUNDS)

    size = rows.shape[1]
    return fold_tiles(is_chosen, add, jnp.zeros((len(masses), size, size), masses.dtype))
