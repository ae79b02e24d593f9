"""The row-by-row scan of collapsed Gibbs. Every array ends in an axis L of chains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.model.predictive import WishartBlocks
from jaxgmm.numerics import linalg
from jaxgmm.numerics.arrays import lift, stored
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.rows.allocation import draw_labels
from jaxgmm.rows.arithmetic import TOLERANCE
from jaxgmm.rows.scores import normalise
from jaxgmm.shapes import Array, Bool, Float, Int

UNASSIGNED = -1

# Removing a row that holds nearly all of a scatter matrix cancels. The scan then stops, to be
# rebuilt without that row; above this share the error stays near eps / share**2.
_LEAST_REMAINING_SHARE = {"float64": 1e-5, "float32": 2e-2}


class Clusters(NamedTuple):
    counts: Float[Array, "K L"]
    sums: Float[Array, "D K L"]
    """Of the rows' offsets from the prior mean."""
    inverse_scale: Float[Array, "blocks width width G L"]
    log_determinant: Float[Array, "G L"]
    """Of the scale, summed over the blocks."""
    log_growth: Float[Array, "G L"] | None
    """If given, the scale holds the rounding variance of one more row, so that a candidate's update
    has rank one, and this much of the log determinant is due to it. Otherwise rounding counts as
    part of a row's distance: exactly in blocks of width 1, and to first order in wider ones."""


class Constants(NamedTuple):
    rows: Float[Array, "N E L"]
    uniforms: Float[Array, "N L"]
    known: Int[Array, "N L"] | None
    concentration: Float[Array, "K L"]
    fixed_log_weights: Float[Array, "K L"] | None
    mean: Float[Array, "D K L"]
    mean_variance: Float[Array, "... L"]
    dof: Float[Array, " L"]
    log_normalisers: Float[Array, "N+1 L"]
    """By the number of rows that share a covariance."""
    rounding: Float[Array, "blocks width L"] | None


class _View(NamedTuple):
    """One row, as each component sees it."""

    shrink: Float[Array, "K L"]
    solved: Float[Array, "blocks copies width K L"]
    distances: Float[Array, "blocks K L"]
    """The share by which the row would raise each determinant."""


def scan_rows(
    blocks: WishartBlocks,
    dtype: np.dtype,
    first_row: Int[Array, " L"],
    labels: Int[Array, "N L"],
    clusters: Clusters,
    constants: Constants,
    n_rows: Int[Array, " #L"],
) -> tuple[Int[Array, " L"], Int[Array, "N L"]]:
    """Redraw labels from `first_row` on. Returns the row at which to go on, and the labels."""
    end = n_rows.max()
    components = np.arange(len(clusters.counts), dtype=np.int32)[:, None]

    def visit(carry: tuple) -> tuple:
        # Reading from the array being written would make XLA copy it for every row.
        i, _, written, clusters = carry
        row, old, uniforms, known = jax.tree.map(
            lambda a: lax.dynamic_index_in_dim(a, i, keepdims=False, allow_negative_indices=False),
            (constants.rows, labels, constants.uniforms, constants.known),
        )
        offsets = row[1:, None] - constants.mean

        leaving = jnp.where(old[None] == components, -row[:1], 0)
        clusters = _tally(clusters, leaving, offsets)
        clusters, first = _add_rounding(clusters, leaving, constants, dtype)
        view = _view(blocks, clusters, constants, offsets)
        clusters, stretch = _rescale(clusters, leaving, view, dtype)
        further, last = _add_rounding(clusters, leaving, constants, dtype)
        clusters = clusters._replace(log_growth=further.log_growth)
        unsafe = first | last | _any(_cancels(stretch) | _is_coarse(clusters, leaving, constants))

        if _is_shared(clusters):
            view = _view(blocks, clusters, constants, offsets)
        else:  # only the row's own component changed, and along the row itself
            view = _View(
                view.shrink, view.solved * stretch[:, None, None], view.distances * stretch
            )
        scores = normalise(_log_predictive(blocks, clusters, constants, view, dtype))
        new = draw_labels(scores, uniforms).astype(jnp.int32)
        if known is not None:
            new = jnp.where(known >= 0, known, new)

        joining = jnp.where(new[None] == components, row[:1], 0)
        clusters, _ = _rescale(_tally(clusters, joining, offsets), joining, view, dtype)
        clusters, _ = _add_rounding(clusters, joining, constants, dtype)
        # Chains that were safe redo this row with the same uniform, and so to the same end.
        stop, new = unsafe.any(), jnp.where(unsafe, UNASSIGNED, new)
        return (
            jnp.where(stop, i, i + 1),
            stop,
            lax.dynamic_update_index_in_dim(written, new, i, 0),
            clusters,
        )

    def for_every_chain(a: Array) -> Array:
        return jnp.broadcast_to(a, (*a.shape[:-1], len(first_row)))

    start = (
        first_row[0],
        np.False_,
        for_every_chain(labels),
        jax.tree.map(for_every_chain, clusters),
    )
    i, _, written, _ = lax.while_loop(lambda c: (c[0] < end) & ~c[1], visit, start)
    return jnp.full_like(first_row, i), written


def _tally(clusters: Clusters, change: Float[Array, "K L"], offsets: Array) -> Clusters:
    return clusters._replace(
        counts=clusters.counts + change, sums=clusters.sums + change[None] * offsets
    )


def _view(blocks: WishartBlocks, clusters: Clusters, constants: Constants, offsets: Array) -> _View:
    variance = constants.mean_variance / (1 + clusters.counts * constants.mean_variance)
    residuals = (offsets - variance[None] * clusters.sums).reshape(*blocks, *variance.shape)
    solved = small_sum(clusters.inverse_scale[:, None] * residuals[:, :, None], 3)
    if blocks.width > 1:  # or each entry of its outer product would repeat the sums
        solved = stored(solved)
    shrink = 1 / (1 + variance)
    distances = shrink[None] * small_sum(small_sum(solved * residuals, 2), 1)
    if constants.rounding is not None and clusters.log_growth is None:
        distances += _rounding_distances(clusters, constants.rounding)
    return _View(shrink, solved, distances)


def _rounding_distances(clusters: Clusters, rounding: Array) -> Float[Array, "blocks G L"]:
    inverse = clusters.inverse_scale
    return sum(inverse[:, j, j] * rounding[:, j, None] for j in range(inverse.shape[1]))


def _is_coarse(
    clusters: Clusters, leaving: Float[Array, "K L"], constants: Constants
) -> Bool[Array, "..."]:
    """Whether the cluster that a row left is now too tight for the first order."""
    is_exact = clusters.log_growth is not None or clusters.inverse_scale.shape[1] == 1
    if constants.rounding is None or is_exact:
        return np.False_
    sizes = constants.dof[None] + _pool(clusters, clusters.counts)
    return (-leaving * sizes)[None] * _rounding_distances(clusters, constants.rounding) > TOLERANCE


def _rescale(
    clusters: Clusters, change: Float[Array, "K L"], view: _View, dtype: np.dtype
) -> tuple[Clusters, Float[Array, "blocks K L"]]:
    """Add or remove the row by Sherman and Morrison's formula; also old over new determinant."""
    growth = change[None] * view.distances
    stretch = 1 / (1 + growth)
    if view.solved.shape[2] == 1:  # the distance says it all, rounding included
        inverse = clusters.inverse_scale * (1 / (1 + _pool(clusters, growth)))[:, None, None]
    else:
        outer = small_sum(view.solved[:, :, :, None] * view.solved[:, :, None], 1)
        update = ((change * view.shrink)[None] * stretch)[:, None, None] * outer
        inverse = clusters.inverse_scale - _pool(clusters, update)
    log_ratio = small_sum(_log1p(growth.astype(dtype)), 0).astype(growth.dtype)
    clusters = clusters._replace(
        inverse_scale=inverse,
        log_determinant=clusters.log_determinant + _pool(clusters, log_ratio),
    )
    return clusters, stretch


def _add_rounding(
    clusters: Clusters, change: Float[Array, "K L"], constants: Constants, dtype: np.dtype
) -> tuple[Clusters, Bool[Array, "..."]]:
    """Add or remove one row's rounding variance, column by column; also whether that cancelled."""
    if constants.rounding is None or clusters.log_growth is None:
        return clusters, np.False_
    is_own, sign = _pool(clusters, abs(change)), small_sum(change, 0)
    added = sign[None, None] * constants.rounding

    def add_column(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        inverse, growths = carry
        column, variance = linalg.entry(inverse, j, -2), linalg.entry(added, j, -2)
        growth = variance * linalg.entry(column, j, -2)
        scaled = (variance / (1 + growth))[:, None] * column
        inverse -= scaled[:, :, None] * column[:, None]
        if isinstance(j, int):  # unrolled steps would each repeat those before them
            inverse = stored(inverse)
        return inverse, linalg.with_entry(growths, j, -2, growth)

    own = stored(small_sum(lift(is_own, clusters.inverse_scale) * clusters.inverse_scale, -2))
    width = own.shape[1]
    inverse, growths = linalg.for_each_row(width, add_column, (own, jnp.zeros_like(own[:, 0])))
    growths = stored(growths)
    log_ratio = stored(small_sum(small_sum(_log1p(growths.astype(dtype)), 0), 0))
    log_ratio = log_ratio.astype(is_own.dtype)[None]
    clusters = clusters._replace(
        inverse_scale=jnp.where(
            lift(is_own > 0, clusters.inverse_scale), inverse[..., None, :], clusters.inverse_scale
        ),
        log_determinant=clusters.log_determinant + is_own * log_ratio,
        log_growth=jnp.where(is_own > 0, sign[None] * log_ratio, clusters.log_growth),
    )
    return clusters, _any(_cancels(1 / (1 + growths)))


def _cancels(stretch: Float[Array, "..."]) -> Bool[Array, "..."]:
    return ~((stretch > 0) & (stretch <= 1 / _LEAST_REMAINING_SHARE[stretch.dtype.name]))


def _any(flags: Bool[Array, "_ _ L"]) -> Bool[Array, " L"]:
    return small_sum(small_sum(flags.astype(np.float32), 0), 0) > 0


def _log_predictive(
    blocks: WishartBlocks, clusters: Clusters, constants: Constants, view: _View, dtype: np.dtype
) -> Float[Array, "K L"]:
    sharing = _pool(clusters, clusters.counts)
    log_weights = constants.fixed_log_weights
    if log_weights is None:
        log_weights = jnp.log((constants.concentration + clusters.counts).astype(dtype))
    power = (constants.dof[None] + blocks.copies * (sharing + 1)) / 2
    normalisers = jnp.take_along_axis(
        constants.log_normalisers, sharing.astype(jnp.int32), 0, mode="promise_in_bounds"
    )
    if clusters.log_growth is not None:
        normalisers -= (power - blocks.copies / 2) * clusters.log_growth
    return (
        log_weights.astype(power.dtype)
        + normalisers
        - blocks.copies / 2 * clusters.log_determinant
        + len(clusters.sums) / 2 * jnp.log(view.shrink.astype(dtype)).astype(power.dtype)
        - power * small_sum(_log1p(view.distances.astype(dtype)), 0).astype(power.dtype)
    ).astype(dtype)


def _pool(clusters: Clusters, values: Float[Array, "... K L"]) -> Float[Array, "... G L"]:
    return small_sum(values, -2)[..., None, :] if _is_shared(clusters) else values


def _is_shared(clusters: Clusters) -> bool:
    return len(clusters.log_determinant) < len(clusters.counts)


def _log1p(t: Array) -> Array:
    """XLA's own takes 1.2 times as long on a CPU, and this is much of a row's cost."""
    series = t * (1 - t * (1 / 2 - t * (1 / 3 - t / 4)))
    return jnp.where(abs(t) < 0.01, series, jnp.log(1 + t))
