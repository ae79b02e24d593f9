"""Some columns of many rows, given their other ones."""

from typing import Any

import numpy as np

from jaxgmm.analysis import imputation
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.regression import laws_given
from jaxgmm.data.table import Table
from jaxgmm.data.validation import as_chances, as_count, as_key
from jaxgmm.numerics.memory import require_memory
from jaxgmm.results import text
from jaxgmm.runtime.progress import showing
from jaxgmm.shapes import Float, NDArray


class Regression:
    """What `regress` returns: for each row, the distribution of the chosen columns.

    Results are in the data's units, and end in an axis of rows and then one of those columns. The
    last is left out if the column was not given in a list.

    Attributes
    ----------
    columns : tuple of str
        The chosen ones.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        table: Table,
        chosen: list[int],
        labels: tuple[str, ...],
        is_one: bool,
    ) -> None:
        self._ensemble, self._table, self._chosen = ensemble, table, chosen
        self._last_axis = 0 if is_one else slice(None)
        self.columns = tuple(labels[j] for j in chosen)

    def mean(self) -> Float[NDArray, "N ..."]:
        """The expected values.

        Returns
        -------
        array of shape (N,) or (N, columns)

        Examples
        --------
        >>> model.regress([0, 5], 1).mean().round(1)
        array([0., 5.])
        """
        with showing():
            means = imputation.expected(self._ensemble, self._table, False, self._chosen)
        return means[:, self._chosen][:, self._last_axis]

    def quantile(self, q: Any) -> Float[NDArray, "..."]:
        """Quantiles of each column on its own. A posterior uses 512 evenly spread draws.

        Parameters
        ----------
        q : number or array of shape (Q,), from 0 to 1

        Returns
        -------
        array of shape (N,) or (N, columns), after an axis for `q` if that has one

        Examples
        --------
        >>> lower, upper = model.regress([0, 5], 1).quantile([0.05, 0.95])
        >>> upper.round(1)
        array([1.6, 6.6])
        """
        levels = as_chances(q, "q")
        result = np.empty((len(levels), len(self._table.values), len(self._chosen)))
        with showing():
            for place, column in enumerate(self._chosen):
                for rows, laws in laws_given(self._ensemble, self._table, column):
                    values = laws.quantiles(levels.repeat(len(rows)))
                    result[:, rows, place] = values.reshape(len(levels), len(rows))
        result = self._ensemble.in_users_units(result, self._chosen)
        return result[slice(None) if np.ndim(q) else 0][..., self._last_axis]

    def cdf(self, y: Any, *, upper: bool = False) -> Float[NDArray, "N ..."]:
        """For each column on its own, the chance of a value up to `y`; from draws as in `quantile`.

        Parameters
        ----------
        y : number, or array that broadcasts to the shape of `mean()`
        upper : bool
            Give the chance of a greater value.

        Returns
        -------
        array of shape (N,) or (N, columns)

        Examples
        --------
        >>> model.regress([0, 5], 1).cdf(5, upper=True).round(2)
        array([0. , 0.5])
        """
        result = np.empty((len(self._table.values), len(self._chosen)))
        result[:, self._last_axis] = np.ma.array(y, float).filled(np.nan)
        result = self._ensemble.on_fitted_scale(result, self._chosen)
        with showing():
            for values, column in zip(result.T, self._chosen, strict=True):
                for rows, laws in laws_given(self._ensemble, self._table, column):
                    values[rows] = laws.cdf(values[rows], upper)
        return result[:, self._last_axis]

    def simulate(self, n_draws: int, *, seed: Any = None) -> Float[NDArray, "n_draws N ..."]:
        """Joint draws of the columns. For a posterior, each table comes from one of its draws.

        Parameters
        ----------
        n_draws : int
        seed : int, JAX key or None

        Returns
        -------
        array of shape (n_draws, N) or (n_draws, N, columns)

        Examples
        --------
        >>> model.regress([0, 5], 1).simulate(100).shape
        (100, 2)
        """
        n_draws = as_count(n_draws, "n_draws")
        require_memory(2 * n_draws * self._table.values.nbytes, f"{n_draws:,} draws", "Take fewer.")
        with showing():
            draws = imputation.drawn(self._ensemble, self._table, False, n_draws, as_key(seed))
        return draws[..., self._chosen][..., self._last_axis]

    def __repr__(self) -> str:
        rows = text.count(len(self._table.values), "row")
        return f"Regression of {text.listing(self.columns)} in {rows}"
