"""Densities and memberships of rows under an ensemble, in float64 and bounded memory."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.model import rows
from jaxgmm.model.covariance import Structure
from jaxgmm.model.data import block_rows
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import Arithmetic, exact_arithmetic
from jaxgmm.model.tiling import choose_tile, cpu_count
from jaxgmm.numerics.arrays import ceil_div
from jaxgmm.numerics.programs import in_threads, program
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

Summarise = Callable[[rows.Scores, Bool[Array, " S"]], Float[Array, "... B"]]
"""Reduces one block's scores under a group of members, some of which are padding."""

_PIECE_ROWS = 2**13
_FEW_ROWS = 32


def log_density(ensemble: Ensemble, x: Float[NDArray, "N D"]) -> Float[NDArray, " N"]:
    """Log of the density averaged over the members."""
    total = _reduce(ensemble, x, _log_density_sum, np.logaddexp, np.full(len(x), -np.inf))
    return total - np.log(ensemble.size) - ensemble.units.log_volume


def memberships(ensemble: Ensemble, x: Float[NDArray, "N D"]) -> Float[NDArray, "N K"]:
    """Component probabilities averaged over the members."""
    total = _reduce(ensemble, x, _membership_sum, np.add, np.zeros((len(x), ensemble.n_components)))
    return np.divide(total, ensemble.size, out=total)


def member_log_densities(ensemble: Ensemble, x: Float[NDArray, "N D"]) -> Float[NDArray, "S N"]:
    result = np.empty((ensemble.size, len(x)))
    for members, part, values in _tiles(ensemble, x, _each_log_density):
        result[members, part] = values.T[: len(members)]
    return np.subtract(result, ensemble.units.log_volume, out=result)


def member_memberships(ensemble: Ensemble, x: Float[NDArray, "N D"]) -> Float[NDArray, "N S K"]:
    result = np.empty((len(x), ensemble.size, ensemble.n_components))
    for members, part, values in _tiles(ensemble, x, _each_membership):
        result[part, members] = values[:, : len(members)]
    return result


def _each_log_density(scores: rows.Scores, real: Array) -> Float[Array, "S B"]:
    return scores.log_density


def _each_membership(scores: rows.Scores, real: Array) -> Float[Array, "S K B"]:
    return scores.odds / scores.total[:, None]


def _log_density_sum(scores: rows.Scores, real: Array) -> Float[Array, " B"]:
    # From the peaks and totals, which saves a logarithm for every member and row.
    peaks = jnp.where(real[:, None], scores.peak, -jnp.inf)
    top = peaks.max(0)
    return top + jnp.log((jnp.exp(peaks - top) * scores.total).sum(0))


def _membership_sum(scores: rows.Scores, real: Array) -> Float[Array, "K B"]:
    return (scores.odds * (real[:, None] / scores.total)[:, None]).sum(0)


def _reduce(
    ensemble: Ensemble, x: NDArray, summarise: Summarise, combine: np.ufunc, total: NDArray
) -> NDArray:
    for members, part, values in _tiles(ensemble, x, summarise):
        total[part] = combine(total[part], values) if members[0] else values
    return total


def _tiles(
    ensemble: Ensemble, x: Float[NDArray, "N D"], summarise: Summarise
) -> Iterator[tuple[Int[NDArray, " group"], slice, Float[NDArray, "rows ..."]]]:
    """Visit each group of members with each piece of the rows.

    Compiled shapes depend on the number of rows only through whether there are very few.
    """
    structure, n_workers = ensemble.structure, cpu_count()
    piece = _FEW_ROWS if len(x) <= _FEW_ROWS and ensemble.size > 64 else _PIECE_ROWS
    tile = choose_tile(structure, ensemble.n_components, (piece, ensemble.n_columns), ensemble.size)
    n_blocks = ceil_div(piece, tile.block_size)

    def groups() -> Iterator[tuple]:
        for first in range(0, ensemble.size, tile.group_size):
            members = np.arange(first, first + tile.group_size)
            parameters = ensemble.pick(np.minimum(members, ensemble.size - 1)).parameters
            yield members[members < ensemble.size], parameters

    def work(task: tuple[slice, NDArray, tuple]) -> tuple[NDArray, slice, NDArray]:
        part, blocks, (members, parameters) = task
        count = min(part.stop, len(x)) - part.start
        arithmetic = exact_arithmetic(structure, parameters)
        run = program(_score, structure, arithmetic, summarise, threaded=n_workers > 1)
        real = np.arange(tile.group_size) < len(members)
        used = ceil_div(count, tile.block_size)
        values = np.asarray(run(parameters, real, blocks, np.int32(used)))[:used]
        return members, part, np.moveaxis(values, -1, 1).reshape(-1, *values.shape[1:-1])[:count]

    def tasks() -> Iterator[tuple]:
        for start in range(0, len(x), piece):
            part = slice(start, start + piece)
            blocks = block_rows(x[part], ensemble.units, tile.block_size)
            blocks = np.pad(blocks, ((0, n_blocks - len(blocks)), (0, 0), (0, 0)))
            yield from ((part, blocks, group) for group in groups())

    pending = tasks()
    while batch := list(islice(pending, 8 * n_workers)):
        yield from in_threads(work, batch, n_workers)


def _score(
    structure: Structure,
    arithmetic: Arithmetic,
    summarise: Summarise,
    parameters: Parameters,
    real: Bool[Array, " S"],
    blocks: Float[Array, "blocks 1+D B"],
    n_used: Int[Array, ""],
) -> Float[Array, "blocks ... B"]:
    scorers = jax.vmap(partial(rows.make_scorer, structure, arithmetic=arithmetic))(parameters)

    def score_block(block: Array) -> Array:
        scores = jax.vmap(lambda s: rows.normalise(rows.log_joint(structure, s, block)))(scorers)
        return summarise(scores, real)

    shape = jax.eval_shape(score_block, blocks[0]).shape
    return lax.fori_loop(
        0,
        n_used,
        lambda i, result: lax.dynamic_update_index_in_dim(result, score_block(blocks[i]), i, 0),
        jnp.empty((len(blocks), *shape)),
    )
