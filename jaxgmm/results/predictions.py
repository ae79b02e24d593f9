"""What a result says of each of some rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxgmm.analysis import imputation, outliers, prediction, traced
from jaxgmm.data.reading import (
    read_new_table,
    read_traced_rows,
    write_filled,
)
from jaxgmm.data.table import Table
from jaxgmm.data.transforms import transformed
from jaxgmm.data.validation import as_count, as_key
from jaxgmm.numerics.arrays import is_traced
from jaxgmm.numerics.memory import require_memory
from jaxgmm.results.result import Result
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray


class Predictions(Result):
    def log_density(self, x: Any, *, errors: Any = None, groups: Any = None) -> Array:
        """Log density of each row's observed values; for a posterior, the predictive one.

        `jax.jit`, `jax.grad` and `jax.vmap` can trace it. It then gives a JAX array.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors : optional
            Of these rows, as for `gm.fit`. Without them, the rows are taken as true values.
        groups : array of shape (N,), or one label, optional
            Rows without one, or with a new one, get the common weights.

        Returns
        -------
        array of shape (N,)

        Examples
        --------
        >>> model.log_density([[0, 0], [0, np.nan]]).round(2)
        array([-2.53, -1.61])
        >>> jax.grad(model.log_density)(np.array([1.0, -1.0])).round(2)
        Array([-1.,  1.], dtype=float32)
        """
        if is_traced(x, errors):
            return self.traced_log_density(x, errors, groups)
        table, is_outside = self._read_inside(x, errors, groups)
        logs = prediction.log_density(self._ensemble, table, self._predictive)
        logs[is_outside] = -np.inf
        return logs

    def predict_proba(self, x: Any, *, errors: Any = None, groups: Any = None) -> Array:
        """Probability that each row belongs to each component, and lastly to any noise.

        JAX can trace it, like `log_density`.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors, groups : optional
            As for `log_density`.

        Returns
        -------
        array of shape (N, K), or (N, K + 1) with noise

        Examples
        --------
        >>> model.predict_proba([[2.5, 2.5]]).round(2)
        array([[0.5, 0.5]])
        """
        if is_traced(x, errors):
            rows, extras, shape = self._read_traced(x, errors, groups)
            return traced.memberships(self._aligned, rows, extras).reshape(
                *shape, self._ensemble.n_sources
            )
        table = self._read_table(x, errors, groups)
        return prediction.memberships(self._aligned, table)

    def predict(self, x: Any, *, errors: Any = None, groups: Any = None) -> Int[NDArray, " N"]:
        """The most probable component of each row, or -1 for noise.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors, groups : optional
            As for `log_density`.

        Returns
        -------
        array of shape (N,)

        Examples
        --------
        >>> model.predict([[0, 1], [6, np.nan]])
        array([0, 1])
        """
        return prediction.likeliest(self._aligned, self._read_table(x, errors, groups))

    def outlier_score(
        self, x: Any, *, errors: Any = None, groups: Any = None
    ) -> Float[NDArray, " N"]:
        """Minus log10 of the chance that a new row has a lower density than this one.

        About one row in 10**s scores above s, whichever columns are missing.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors, groups : optional
            As for `log_density`. The new row has the same ones, so each distinct set of errors
            costs a table of its own, which takes some milliseconds.

        Returns
        -------
        array of shape (N,)

        Examples
        --------
        >>> model.outlier_score([[0, 1], [9, 0]]) > 3
        array([False,  True])
        """
        table = self._read_table(x, errors, groups)
        return outliers.scores_among_like(self._ensemble, table, self._predictive)

    def impute(
        self,
        x: Any,
        *,
        errors: Any = None,
        groups: Any = None,
        n_draws: int | None = None,
        seed: Any = None,
    ) -> Any:
        """Fill the missing cells with their expected values, leaving the rest as they are.

        With `n_draws`, return that many tables filled by random draws, for multiple imputation:
        an array `[draw, row, column]`, or a list of frames if `x` is a DataFrame.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors, groups : optional
            As for `log_density`.
        n_draws : int, optional
        seed : int, JAX key or None

        Returns
        -------
        `x` with its cells filled, in its own form; or `n_draws` of them

        Examples
        --------
        >>> model.impute([[6, np.nan]]).round(1)
        array([[6., 5.]])
        """
        return self._filled(x, errors, groups, False, n_draws, seed)

    def denoise(
        self,
        x: Any,
        errors: Any,
        *,
        groups: Any = None,
        n_draws: int | None = None,
        seed: Any = None,
    ) -> Any:
        """The expected true values behind measured ones, missing cells included.

        Parameters
        ----------
        x, errors, groups
            As for `log_density`. A value whose error is 0 stays as it is.
        n_draws, seed
            For so many tables of random draws, as in `impute`.

        Returns
        -------
        a table in the form of `x`; or `n_draws` of them

        Examples
        --------
        >>> model.denoise([[7, 7]], errors=[[1, 0]]).round(1)
        array([[6., 7.]])
        """
        if errors is None:
            raise TypeError("denoise needs the errors of x.")
        return self._filled(x, errors, groups, True, n_draws, seed)

    def read_rows(self, x: Any, *, on_fitted_scale: bool = False) -> Float[NDArray, "N D"]:
        """As an array with the model's columns, in their order.

        :meta private:
        """
        return (self._read_table if on_fitted_scale else self._read_given)(x, None, None).values

    def traced_log_density(self, x: Any, errors: Any = None, groups: Any = None) -> Array:
        """`log_density` in JAX, whether or not `x` is being traced.

        :meta private:
        """
        rows, extras, shape = self._read_traced(x, errors, groups)
        return traced.log_density(self._ensemble, rows, extras, self._predictive).reshape(shape)

    def _read_given(self, x: Any, errors: Any, groups: Any) -> Table:
        """In the user's units."""
        table = read_new_table(x, self.n_features, self.columns, self.groups, errors, groups)
        self._require_possible(table.extras)
        return table

    def _read_table(self, x: Any, errors: Any, groups: Any) -> Table:
        return transformed(self._read_given(x, errors, groups), self._ensemble.transform)

    def _read_inside(self, x: Any, errors: Any, groups: Any) -> tuple[Table, Bool[NDArray, " N"]]:
        """Also the rows that lie beyond a transform's limits, which the table leaves empty."""
        table, transform = self._read_given(x, errors, groups), self._ensemble.transform
        if transform is None:
            return table, np.zeros(len(table.values), bool)
        is_outside = transform.is_outside(table.values).any(1)
        table = replace(table, values=np.where(is_outside[:, None], np.nan, table.values))
        return transformed(table, transform), is_outside

    def _read_traced(self, x: Any, errors: Any, groups: Any) -> tuple[Array, dict, tuple]:
        """The rows, their extras, and the leading axes that they came in."""
        rows, extras, shape = read_traced_rows(x, self.n_features, errors)
        if groups is not None:
            blank = np.zeros((len(rows), self.n_features))
            extras |= self._read_given(blank, None, groups).extras
        self._require_possible(extras)
        return rows, extras, shape

    def _require_possible(self, extras: dict) -> None:
        if "errors" in extras and (self.family != "gaussian" or self.transform):
            raise ValueError("errors need Gaussian components, and no transform.")

    def _filled(
        self, x: Any, errors: Any, groups: Any, denoises: bool, n_draws: int | None, seed: Any
    ) -> Any:
        given = self._read_given(x, errors, groups)
        table = transformed(given, self._ensemble.transform)

        def written(filled: Float[NDArray, "N D"]) -> Any:
            if table is not given:  # a transform and its inverse can change the last digits
                filled = np.where(given.missing, filled, given.values)
            return write_filled(x, filled, self.columns)

        if n_draws is None:
            return written(imputation.expected(self._ensemble, table, denoises))
        n_draws = as_count(n_draws, "n_draws")
        require_memory(2 * n_draws * table.values.nbytes, f"{n_draws:,} tables", "Lower n_draws.")
        draws = imputation.drawn(self._ensemble, table, denoises, n_draws, as_key(seed))
        tables = list(map(written, draws))
        return np.stack(tables) if isinstance(tables[0], np.ndarray) else tables
