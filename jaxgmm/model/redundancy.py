"""Columns that are constant, or linear in earlier ones. They say nothing about the clusters.

Each would cost every component a row of covariances, and so favour fewer clusters. The algorithms
therefore run without them, and results get them back as regressions that all components share.
"""

from typing import NamedTuple

import numpy as np

from jaxgmm.data.columns import STRAY_DEVIATIONS, Columns, Gather, surveyed_rows
from jaxgmm.data.table import Table
from jaxgmm.data.units import Units
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.predictive import Predictive, degrees_of_freedom
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import pieces
from jaxgmm.shapes import Bool, Float, NDArray

_LARGEST_RESIDUAL, _LEAST_RESIDUAL = 0.02, 1e-3
"""Standard deviations, relative to a cluster's width."""


class Redundant(NamedTuple):
    """In the standard units of all columns."""

    units: Units
    is_dropped: Bool[NDArray, " D"]
    relations: Float[NDArray, "dropped E"]
    """Their products with `[1, z]` are standard normal. Each ends at its own column."""
    log_likelihood: float
    """What the dropped columns add, whatever the parameters."""

    @property
    def n_parameters(self) -> int:
        """Each relation's slopes and variance, and its intercept."""
        return int(np.count_nonzero(self.relations[:, 1:])) + len(self.relations)

    def widen(self, parameters: Parameters, whitener_divisor: NDArray | float = 1.0) -> Parameters:
        """Parameters of all columns, for any leading axes."""
        narrow_means, narrow = parameters.means, parameters.whitener
        dropped, kept = np.flatnonzero(self.is_dropped), np.flatnonzero(~self.is_dropped)
        rows, intercepts = self.relations[:, 1:], self.relations[:, 0]
        own = rows[np.arange(len(dropped)), dropped]
        means = np.empty((*narrow_means.shape[:-1], len(self.is_dropped)))
        means[..., kept] = narrow_means
        means[..., dropped] = -(intercepts + narrow_means @ rows[:, kept].T) / own
        divisor = np.asarray(whitener_divisor)[..., None]
        if narrow.ndim == narrow_means.ndim:
            whitener = np.empty_like(means)
            whitener[..., kept], whitener[..., dropped] = narrow, own / divisor
        else:
            whitener = np.zeros((*narrow.shape[:-2], *[len(self.is_dropped)] * 2))
            whitener[..., kept[:, None], kept] = narrow
            whitener[..., dropped, :] = rows / divisor[..., None]
        family = parameters.family.widened(self.is_dropped, -intercepts / own, 1 / own)
        return parameters._replace(means=means, whitener=whitener, family=family)

    def widen_predictive(self, structure: Structure, predictive: Predictive) -> Predictive:
        """With the same degrees of freedom, so that the kept columns' marginal is as it was."""
        wide, narrow = len(self.is_dropped), predictive.parameters.means.shape[-1]
        divisor = np.sqrt(degrees_of_freedom(structure, predictive))
        dof = predictive.dof + structure.width(wide) - structure.width(narrow)
        return predictive._replace(parameters=self.widen(predictive.parameters, divisor), dof=dof)


def find_redundant(
    structure: Structure, columns: Columns, table: Table, overview: Table, gather: Gather
) -> Redundant | None:
    """Only what this structure of covariances can hold: no constants if spherical, and no linear
    relations if diagonal. Such columns leave those covariances regular."""
    n_columns = len(columns.variance)
    if structure.shares_scale and n_columns > 1:
        return None
    is_constant = columns.variance == 0
    found = {j: np.eye(1, 1 + n_columns, 1 + j)[0] for j in np.flatnonzero(is_constant).tolist()}
    if structure.is_dense and n_columns > 1:
        found |= _linear_relations(columns, overview)
    if is_constant.all():
        del found[0]
    if not found:
        return None
    own = np.array(sorted(found))
    relations = np.array([found[j] for j in sorted(found)])
    largest, squares, weight = gather(_residuals(relations, own, columns.units, table))
    largest, squares, weight = largest.max(0), squares.sum(0), weight.sum(0)
    widths = np.where(is_constant[own], 0, columns.width[own])
    # A residual larger than rounding explains could itself hold the clusters.
    rounding = abs(relations[:, 1:]) @ columns.resolution
    holds = (largest <= rounding) & (squares <= weight * (_LARGEST_RESIDUAL * widths) ** 2)
    if columns.errors is not None:  # which would hide a relation, or make one up
        holds &= ~relations[:, 1:][:, columns.errors.greatest > 0].any(1)
    if not holds.any():
        return None
    least = np.where(widths > 0, _LEAST_RESIDUAL * widths, columns.resolution[own] / 12**0.5)
    sds = np.maximum(np.sqrt(squares / weight), least)
    logs = -weight * np.log(np.sqrt(2 * np.pi) * sds * columns.units.scale[own])
    return Redundant(
        columns.units,
        np.isin(np.arange(n_columns), own[holds]),
        (relations / sds[:, None])[holds],
        float((logs - squares / sds**2 / 2)[holds].sum()),
    )


def _linear_relations(columns: Columns, overview: Table) -> dict[int, Float[NDArray, " E"]]:
    """Columns that earlier ones nearly determine in a sample of the rows, with their residuals."""
    z = columns.units.standardise(surveyed_rows(overview).values)
    z = z[(abs(z) < STRAY_DEVIATIONS**2).all(1)]
    z = np.column_stack([np.ones(len(z)), z])
    gram, size = z.T @ z, z.shape[1]
    # Rows of an inverse Cholesky factor, which passes over the dependent columns.
    basis, found = np.zeros((size, size)), dict[int, NDArray]()
    for j in range(size):
        # With few rows, any column is a combination of enough others.
        if 2 * (j - len(found)) + 4 > len(z):
            break
        relation = np.eye(1, size, j)[0] - (basis[:j] @ gram[j]) @ basis[:j]
        squares = relation @ gram @ relation
        if squares < 1e-6 * gram[j, j]:  # the product has cancelled
            relation -= (basis[:j] @ (z.T @ (z @ relation))) @ basis[:j]
            squares = np.square(z @ relation).sum()
        if j and squares <= len(z) * (_LARGEST_RESIDUAL * columns.width[j - 1]) ** 2:
            found[j - 1] = _fewest_terms(relation, j, z, squares)
        else:
            basis[j] = relation / np.sqrt(squares)
    return {j: relation for j, relation in found.items() if columns.variance[j] > 0}


def _fewest_terms(relation: NDArray, own: int, z: Float[NDArray, "N E"], squares: float) -> NDArray:
    """Refit without the columns that play no part, whose missing values then do not matter."""
    is_used = abs(relation) > 1e-9 + 10 * np.sqrt(squares) / len(z)
    is_used[[0, own]] = True, False
    fewer = np.eye(1, len(relation), own)[0]
    fewer[is_used] = -np.linalg.lstsq(z[:, is_used], z[:, own])[0]
    return fewer if np.square(z @ fewer).sum() <= 2 * squares + 1e-20 * len(z) else relation


def _residuals(
    relations: Float[NDArray, "M E"], own: NDArray, units: Units, table: Table
) -> tuple[NDArray, NDArray, NDArray]:
    """Each relation's largest residual, sum of squares and weight, where its own column is seen.

    The largest is infinite if it is seen beside a missing source, since it then adds information.
    """
    largest, squares, weight = np.zeros((3, len(own)))
    used = np.flatnonzero(relations[:, 1:].any(0))
    slopes = relations[:, 1 + used].T
    for part in map(table.take, pieces((len(table.values), len(used)))):
        z = (part.values[:, used] - units.centre[used]) / units.scale[used]
        is_seen = ~np.isnan(part.values[:, own])
        residuals = is_seen * (relations[:, 0] + np.nan_to_num(z) @ slopes)
        weights = part.row_weights
        is_unexplained = (is_seen & (np.isnan(z) @ abs(slopes) > 0)).any(0)
        largest = np.maximum(largest, np.where(is_unexplained, np.inf, abs(residuals).max(0)))
        squares, weight = squares + weights @ residuals**2, weight + weights @ is_seen
    return largest, squares, weight
