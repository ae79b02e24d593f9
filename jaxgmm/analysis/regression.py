"""The distribution of one column in each row, given what that row holds in the others."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxgmm.analysis import subspaces
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.tails import Laws
from jaxgmm.data.patterns import sort_by_pattern
from jaxgmm.data.table import Table
from jaxgmm.numerics.arrays import pieces
from jaxgmm.runtime.progress import task
from jaxgmm.shapes import Float, Int, NDArray

_MOST_MEMBERS = 512


def laws_given(
    ensemble: Ensemble, table: Table, column: int
) -> Iterator[tuple[Int[NDArray, " n"], Laws]]:
    """Some rows at a time, which all lack this column. Members stay equally weighted."""
    if not len(table.values):
        return
    few, (order, firsts) = ensemble.thinned(_MOST_MEMBERS), sort_by_pattern(table.missing)
    with task("Regression", len(order)) as count:
        for alike in np.split(order, firsts[1:]):
            given = np.flatnonzero(~table.missing[alike[0]]).tolist()
            own = subspaces.marginal(few, [*given, column])
            for part in pieces((len(alike), own.parameters.means.size), 2**21):
                rows = table.take(alike[part])
                values, known = rows.values[:, None, None, given], list(range(len(given)))
                weighted = _with_rows_weights(own, rows)
                yield (
                    alike[part],
                    Laws.of(subspaces.conditional(weighted, known, values.astype(float))),
                )
                count(len(values))


def transformed_means(ensemble: Ensemble, table: Table, column: int) -> Float[NDArray, " N"]:
    """In the user's units. Over several members it is their median, since one whose empty component
    is very wide could outweigh all the others."""
    own = ensemble.transform_of([column])
    result = np.empty(len(table.values))
    assert own is not None
    for rows, laws in laws_given(ensemble, table, column):
        if laws.dof is not None:
            raise ValueError(
                "A transformed Student-t column need not have a mean. Take draws, or a quantile "
                "with regress."
            )
        result[rows] = np.median(laws.means(lambda y: own.inverse(y[..., None])[..., 0]), 1)
    return result


def _with_rows_weights(ensemble: Ensemble, rows: Table) -> Ensemble:
    """With a leading axis of rows on the log weights."""
    parameters, numbers = ensemble.parameters, rows.extras.get("groups")
    ratios = np.zeros((len(rows.values), 1, 1))
    if numbers is not None and parameters.groups is not None:
        ratios = np.moveaxis(parameters.groups.log_ratios[..., numbers] * (numbers >= 0), -1, 0)
    own = parameters._replace(log_weights=parameters.log_weights + ratios, groups=None)
    return replace(ensemble, parameters=own)
