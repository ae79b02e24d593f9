"""Much-repeated values, such as zeros in amounts or the limit of a clipped column.

A component gains so much by holding one exactly that an unrelated column would decide the
clusters. For ranking only, a value seen m times therefore stands for the interval that reaches
m / 4 other rows.
"""

import numpy as np

from jaxgmm.model.problem import Problem
from jaxgmm.model.table import Table
from jaxgmm.shapes import Float, NDArray

_MOST_ATOMS, _LEAST_SHARE = 3, 0.02


def with_wide_atoms(problem: Problem, rows: Table) -> Problem:
    if problem.prior is None or problem.prior.rounding is None:
        return problem
    columns, steps = problem.columns, problem.columns.intervals
    atoms, variances = np.zeros((2, _MOST_ATOMS, len(columns.resolution)))
    weights = np.ones(len(rows.values)) if rows.weights is None else rows.weights
    for j in np.flatnonzero((columns.tie_rate > 0) | (rows.weights is not None)):
        z = (rows.values[:, j] - columns.units.centre[j]) / columns.units.scale[j]
        found = _atoms(z[~np.isnan(z)], weights[~np.isnan(z)], steps[j])
        atoms[: len(found), j], variances[: len(found), j] = np.reshape(found, (-1, 2)).T
    if not variances.any():
        return problem
    rounding = problem.prior.rounding._replace(atoms=atoms, atom_variance=variances)
    return problem._replace(prior=problem.prior._replace(rounding=rounding))


def _atoms(
    z: Float[NDArray, " N"], weights: Float[NDArray, " N"], step: float
) -> list[tuple[float, float]]:
    """Each one's value, and the variance that its wider interval adds."""
    _, examples, bins = np.unique(np.round((z - z[:1]) / step), True, True)
    values, counts, found = z[examples], np.bincount(bins, weights), []
    for atom in np.argsort(-counts, kind="stable")[:_MOST_ATOMS]:
        if counts[atom] < max(_LEAST_SHARE * counts.sum(), 4 * weights.min()):
            break
        distances = abs(values - values[atom])
        order = np.argsort(distances)
        last = np.searchsorted(counts[order].cumsum(), 1.25 * counts[atom])
        reach = distances[order[min(last, len(order) - 1)]]
        if reach > 2.5 * step:
            found.append((values[atom], (reach**2 - step**2) / 12))
    return found
