"""A component for each row, drawn under each member of an ensemble.

Of many components, few can reach any one neighbourhood of rows. Only those are scored there, once
a bound shows that the rest are too unlikely for a uniform draw to resolve.
"""

from functools import reduce

import jax.numpy as jnp
import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.evaluation import Query, evaluate
from jaxgmm.analysis.prediction import keep_members, prepare_draw
from jaxgmm.data.blocks import Block
from jaxgmm.data.ordering import neighbourhoods
from jaxgmm.data.table import Table
from jaxgmm.model.statistics import log_peaks
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import random
from jaxgmm.rows.allocation import draw_labels
from jaxgmm.rows.scores import Scores, score
from jaxgmm.runtime.progress import task
from jaxgmm.shapes import Array, Float, Int, NDArray

_NEIGHBOURS, _SHORTLIST = 1024, 32
_LOG_NEGLIGIBLE = -23 * np.log(2)
_LABELS_AT_ONCE = 16


def member_labels(ensemble: Ensemble, table: Table, key: random.Key) -> Int[NDArray, "N S"]:
    """The ensemble is flat."""
    x, is_plain = table.values, not (table.has_missing or table.unlabelled().extras)
    has_bound = ensemble.parameters.family.has_gaussian_components and is_plain
    if not has_bound or ensemble.n_components <= 2 * _SHORTLIST:
        return _draw(ensemble, table, key)[0]
    z = (x - ensemble.units.centre) / ensemble.units.scale
    peaks = np.asarray(log_peaks(ensemble.structure, ensemble.parameters))
    sds = np.sqrt(ensemble.diagonals()) / ensemble.units.scale
    means, groups = ensemble.parameters.means, neighbourhoods(z, _NEIGHBOURS)
    result = np.empty((len(x), ensemble.size), np.int16)
    with task("Scoring", len(x)) as count:
        for rows, own_key in zip(groups, random.subkeys(key, len(groups)), strict=True):
            # No row is nearer to a component than their box is along any one column.
            gaps = np.maximum(z[rows].min(0) - means, means - z[rows].max(0)).clip(0)
            ceilings = peaks - (gaps / sds).max(2) ** 2 / 2
            result[rows] = _draw_among_nearest(ensemble, table.take(rows), own_key, ceilings)
            count(len(rows))
    return result


def _draw_among_nearest(
    ensemble: Ensemble, table: Table, key: random.Key, ceilings: Float[NDArray, "S K"]
) -> Int[NDArray, "N S"]:
    """`ceilings` bound each weighted component's log density at these rows."""
    size, total = _SHORTLIST, ensemble.n_components
    while 2 * size < total:
        order = np.argpartition(-ceilings, size, 1)
        rest = np.take_along_axis(ceilings, order[:, size, None], 1)[:, 0] + np.log(total - size)
        if (rest - ceilings.max(1)).max() < _LOG_NEGLIGIBLE:  # or it is sure to fail
            places, least = _draw(ensemble.of_components(order[:, :size]), table, key)
            if (rest - least).max() < _LOG_NEGLIGIBLE:
                return np.take_along_axis(order.T, places, 0)
        size *= 2
    return _draw(ensemble, table, key)[0]


def _draw(
    ensemble: Ensemble, table: Table, key: random.Key
) -> tuple[Int[NDArray, "N S"], Float[NDArray, " S"]]:
    """Also a floor under each member's log densities."""
    labels = np.empty((len(table.values), ensemble.size), np.int16)
    least = np.full(ensemble.size, np.inf)
    keyed = ensemble.parameters, random.subkeys(key, ensemble.size)
    for members, part, values in evaluate(_EACH_LABEL, ensemble, table, keyed):
        drawn, peaks = np.moveaxis(values[:, : len(members)], 2, 0)
        labels[part, members[0] : members[-1] + 1] = drawn.round()
        least[members] = np.minimum(least[members], peaks.min(0))
    return labels, least


def _label_and_peak(structure: Structure, prepared: tuple, block: Block) -> Float[Array, "2 B"]:
    """A run of components, then one within it. One draw among hundreds compiles for seconds."""
    scorer, allocation = prepared
    odds, _, peak = score(structure, scorer, block, np.dtype(np.float32)).scores
    width = min(len(odds), _LABELS_AT_ONCE)
    runs = jnp.pad(odds, ((0, -len(odds) % width), (0, 0))).reshape(-1, width, len(peak))

    def draw(odds: Float[Array, "M B"], stream: random.Stream) -> Float[Array, " B"]:
        uniforms = random.uniform_at(allocation.key, stream, block.positions)
        return draw_labels(Scores(odds, reduce(jnp.add, odds), peak), uniforms)

    run = draw(runs.sum(1), random.Stream.SUBSET)
    own = jnp.take_along_axis(runs, run.astype(np.int32)[None, None], 0, mode="clip")[0]
    return jnp.stack([width * run + draw(own, random.Stream.LABELS), peak.astype(run.dtype)])


_EACH_LABEL = Query(prepare_draw, _label_and_peak, keep_members)
