"""The statistics that the variational estimator takes from the rows: at a start, and at a step."""

from collections.abc import Iterator

import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus

from jaxgmm.data.reading import read_training_table
from jaxgmm.kernels.em import EMStep
from jaxgmm.model.options import Options
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.statistics import Statistics, complete_log_likelihood
from jaxgmm.model.structures import Structure
from jaxgmm.model.target import Target
from jaxgmm.numerics.arrays import take
from jaxgmm.rows.allocation import Expected
from jaxgmm.rows.arithmetic import Arithmetic, exact_arithmetic
from jaxgmm.rows.passes import pass_over_rows
from jaxgmm.runtime.run import Run
from jaxgmm.shapes import Array, Float, NDArray
from jaxgmm.sklearn.updates import Factors

STARTS = ("kmeans", "k-means++", "random", "random_from_data")


class Rows:
    """Laid out once, for any number of passes."""

    def __init__(self, x: Float[NDArray, "N D"], count: int, covariance_type: str) -> None:
        options = Options(count, covariance_type=covariance_type)
        table = read_training_table(x, None, None, count)
        run = Run.create(EMStep(), options, table, keeps_columns=True)
        self._units, self._driver = run.columns.units, run.stage(1).driver

    def expected(self, factors: Factors) -> tuple[Statistics, float]:
        """In the data's units; and the entropy of the memberships."""
        structure, (centre, scale) = factors.structure, self._units
        parameters = factors.scoring(self._units)
        arithmetic = exact_arithmetic(structure, parameters)
        own, entropy = take(self._driver.map(_expected, take(parameters, None), arithmetic), 0)
        scatter = own.scatter * structure.outer(scale, scale)
        return own._replace(means=centre + scale * own.means, scatter=scatter), float(entropy)


def _expected(
    arithmetic: Arithmetic, parameters: Parameters, target: Target
) -> tuple[Statistics, Float[Array, ""]]:
    totals = pass_over_rows(target, arithmetic, parameters, Expected())
    complete = complete_log_likelihood(target.model.structure, parameters, totals.statistics)
    return totals.statistics, totals.log_normaliser + target.data.log_volume - complete


def first_statistics(
    structure: Structure,
    x: Float[NDArray, "N D"],
    count: int,
    way: str,
    state: np.random.RandomState,
) -> Statistics:
    """It takes the same random numbers as scikit-learn does, and so makes the same start."""

    def scatter_of(offsets: NDArray, shares: NDArray) -> NDArray:
        return (shares * offsets.T) @ offsets if structure.is_dense else shares @ offsets**2

    each, is_left = [], np.ones(len(x), bool)
    for rows, shares in _first_members(x, count, way, state):
        own, total, is_left[rows] = x[rows], shares.sum(), False
        mean = shares @ own / (total or 1)
        each.append((total, total, mean, scatter_of(own - mean, shares)))
    statistics = Statistics(*map(np.array, zip(*each, strict=True)))
    if structure.is_tied:  # there, rows that no component holds count as lying about zero
        statistics.scatter[0] += scatter_of(x[is_left], np.ones(is_left.sum()))
    return statistics


def _first_members(
    x: Float[NDArray, "N D"], count: int, way: str, state: np.random.RandomState
) -> Iterator[tuple[NDArray | slice, NDArray]]:
    """Each component's rows, and its shares of them."""
    if way == "random":
        shares = state.uniform(size=(len(x), count))
        return ((slice(None), own) for own in shares.T / shares.sum(1))
    if way == "kmeans":
        labels = KMeans(count, n_init=1, random_state=state).fit(x).labels_
        members = [np.flatnonzero(labels == k) for k in range(count)]
    elif way == "k-means++":
        members = kmeans_plusplus(x, count, random_state=state)[1][:, None]
    else:
        members = list(state.choice(len(x), (count, 1), replace=False))
    return ((rows, np.ones(len(rows))) for rows in members)
