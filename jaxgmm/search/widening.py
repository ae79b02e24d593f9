"""Wider intervals, for ranking only, where an accident of one column would decide the clusters.

A component gains much by holding a much-repeated value exactly, such as the limit of a clipped
column; so a value seen m times stands for the interval that reaches m / 4 other rows. Diagonal
covariances gain much by splitting along a column and its copy; so the copy says next to nothing.
"""

import numpy as np

from jaxgmm.data.columns import Columns
from jaxgmm.data.table import Table
from jaxgmm.model.model import Model
from jaxgmm.shapes import Bool, Float, NDArray

_MOST_ATOMS, _LEAST_SHARE = 3, 0.02
_COPY_WIDENING = 10


def with_wide_intervals(model: Model, columns: Columns, rows: Table) -> Model:
    if model.prior is None or model.prior.rounding is None:
        return model
    structure, steps = model.structure, columns.intervals
    atoms, variances = np.zeros((2, _MOST_ATOMS, len(columns.resolution)))
    weights = rows.row_weights
    for j in np.flatnonzero((columns.tie_rate > 0) | (rows.weights is not None)):
        z = (rows.values[:, j] - columns.units.centre[j]) / columns.units.scale[j]
        found = _atoms(z[~np.isnan(z)], weights[~np.isnan(z)], steps[j])
        atoms[: len(found), j], variances[: len(found), j] = np.reshape(found, (-1, 2)).T
    rounding = own = model.prior.rounding
    if variances.any():
        rounding = rounding._replace(atoms=atoms, atom_variance=variances)
    if (
        not (structure.is_dense or structure.shares_scale)
        and (copies := _copies(columns, rows)).any()
    ):
        rounding = rounding._replace(
            variance=rounding.variance + _COPY_WIDENING * copies * columns.variance
        )
    if rounding is own:
        return model
    return model.with_prior(rounding=rounding)


def _copies(columns: Columns, rows: Table) -> Bool[NDArray, " D"]:
    """Columns that equal an earlier one but for their units."""
    z = np.nan_to_num(columns.units.standardise(rows.values))
    probes = abs(np.random.default_rng(0).normal(size=(4, len(z))) @ z) / np.sqrt(len(z))
    _, firsts = np.unique(probes.round(4), return_index=True, axis=1)
    return ~np.isin(np.arange(z.shape[1]), firsts)


def _atoms(
    z: Float[NDArray, " N"], weights: Float[NDArray, " N"], step: float
) -> list[tuple[float, float]]:
    """Each one's value, and the variance that its wider interval adds."""
    z_middle = np.sort(z)[len(z) // 2 :][:1]  # a value on the grid, and no stray
    _, examples, bins = np.unique(np.round((z - z_middle) / step), True, True)
    values, counts, found = z[examples], np.bincount(bins, weights), []
    for atom in np.argsort(-counts, kind="stable")[:_MOST_ATOMS]:
        if counts[atom] < max(_LEAST_SHARE * counts.sum(), 4 * weights.min()):
            break
        distances = abs(values - values[atom])
        order = np.argsort(distances)
        last = np.searchsorted(counts[order].cumsum(), 1.25 * counts[atom])
        reach = distances[order[min(int(last), len(order) - 1)]]
        if reach > 2.5 * step:
            found.append((values[atom], (reach**2 - step**2) / 12))
    return found
