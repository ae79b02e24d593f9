"""A result as a distribution: its tails, its draws, and the distributions that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgmm.analysis import subspaces
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.tails import Laws
from jaxgmm.data.reading import own_names, read_new_rows
from jaxgmm.data.validation import as_chances, as_count, as_floats, as_key
from jaxgmm.model.predictive import Predictive, as_student_t
from jaxgmm.numerics.memory import require_memory
from jaxgmm.results.predictions import Predictions
from jaxgmm.results.regression import Regression
from jaxgmm.shapes import Float, Int, NDArray


class Distribution(Predictions):
    """What a single mixture and a stack of them have in common."""

    def cdf(self, x: Any, *, upper: bool = False) -> Any:
        """For a model of one column: the chance of a value up to `x`.

        Parameters
        ----------
        x : number, or array or Series of them
        upper : bool
            Give the chance of a value above `x`, which keeps its precision however small it is.

        Returns
        -------
        number, or array of shape (N,)

        Examples
        --------
        >>> model = gm.Mixture([0.5, 0.5], [0, 10], [1, 1])
        >>> model.cdf([0, 5]).round(3)
        array([0.25, 0.5 ])
        """
        chances = self._cdf(self._laws(self._predictive), self._read_values(x), upper)
        return chances if np.ndim(x) else chances[0]

    def quantile(self, q: Any, *, upper: bool = False) -> Any:
        """For a model of one column: the inverse of `cdf`.

        Parameters
        ----------
        q : number or array of shape (N,), from 0 to 1
        upper : bool
            Take `q` as the chance of a greater value.

        Returns
        -------
        number, or array of shape (N,)

        Examples
        --------
        >>> gm.Mixture([1], [0], [1]).quantile([0.025, 0.975]).round(2)
        array([-1.96,  1.96])
        """
        values = self._quantiles(self._laws(self._predictive), as_chances(q, "q"), upper)
        return values if np.ndim(q) else values[0]

    def simulate(self, n: int, *, seed: Any = None) -> Float[NDArray, "n D"]:
        """Draw `n` independent rows. Without a seed, each call gives new ones.

        Parameters
        ----------
        n : int
        seed : int, JAX key or None

        Returns
        -------
        array of shape (n, D)

        Examples
        --------
        >>> model.simulate(10, seed=0).shape
        (10, 2)
        """
        return self._simulate(self._ensemble, n, seed)[0]

    def simulate_labelled(
        self, n: int, *, seed: Any = None
    ) -> tuple[Float[NDArray, "n D"], Int[NDArray, " n"]]:
        """`n` independent rows, and the component that each came from, or -1 for noise.

        Parameters
        ----------
        n : int
        seed : int, JAX key or None

        Returns
        -------
        rows : array of shape (n, D)
        labels : array of shape (n,)

        Examples
        --------
        >>> rows, labels = model.simulate_labelled(100, seed=0)
        >>> rows[labels == 1].mean(0).round()
        array([5., 5.])
        """
        return self._simulate(self._aligned, n, seed)

    def for_group(self, label: Any) -> Any:
        """The model of one group's rows: the shared components, with that group's weights.

        Parameters
        ----------
        label : one of `groups`

        Returns
        -------
        Mixture, or for a posterior Mixtures

        Examples
        --------
        >>> grouped = gm.fit(x, 2, groups=["u"] * 60 + ["v"] * 40)
        >>> grouped.for_group("u").weights.round(1)
        array([0.8, 0.2])
        """
        (number,) = self.group_numbers([label])
        return self._derived(self._aligned.of_group(number), self.column_labels)

    def on_fitted_scale(self) -> Any:
        """The model of the transformed values, which its parameters describe.

        Returns
        -------
        Mixture, or for a posterior Mixtures
            With `fitted_labels` for its columns, and no transform.

        Examples
        --------
        >>> prices = gm.Mixture([1], [0], [1], columns=["price"], transform="log")
        >>> prices.on_fitted_scale().columns
        ('log(price)',)
        """
        if self.transform is None:
            return self
        return self._derived(replace(self._aligned, transform=None), self.fitted_labels)

    def marginal(self, columns: int | str | Sequence[int | str]) -> Any:
        """The model of some columns alone, given by position or name.

        Parameters
        ----------
        columns : int, str, or a sequence of them

        Returns
        -------
        Mixture, or for a posterior Mixtures

        Examples
        --------
        >>> model.marginal(0).means
        array([[0.],
               [5.]])
        """
        chosen = self.column_numbers(columns)
        if not chosen:
            raise ValueError("marginal needs at least one column.")
        return self._derive(subspaces.marginal(self._aligned, chosen), chosen)

    def conditional(self, given: Mapping[int | str, float]) -> Any:
        """The model of the other columns, given ``{column: value}``, under the common weights.

        Parameters
        ----------
        given : dict
            Keys are positions or names.

        Returns
        -------
        Mixture, or for a posterior Mixtures

        Examples
        --------
        >>> model.conditional({0: 3}).weights.round(2)
        array([0.08, 0.92])
        """
        if not hasattr(given, "keys"):
            raise TypeError("conditional takes a dict such as {column: value}.")
        known = self.column_numbers(list(given.keys()))
        values = as_floats([given[column] for column in given.keys()], "Each given value")  # noqa: SIM118
        if not 0 < len(known) < self.n_features or values.ndim != 1:
            raise ValueError("Give one number each for at least one column, but not for all.")
        rest = np.setdiff1d(range(self.n_features), known).tolist()
        row = np.full(self.n_features, np.nan)
        row[known] = values
        values = self._read_table(row[None], None, None).values[0, known]
        return self._derive(subspaces.conditional(self._aligned, known, values), rest)

    def regress(self, x: Any, columns: Any, *, groups: Any = None) -> Regression:
        """For each row, the distribution of some columns given its other ones.

        Parameters
        ----------
        x : array, list, DataFrame or Series
            The other columns, in the model's order or by name; NaN marks a missing value. It may
            also hold all columns, and the chosen ones are then ignored.
        columns : int, str, or a sequence of them
            Those to predict.
        groups : optional
            As for `log_density`.

        Returns
        -------
        Regression

        Examples
        --------
        >>> line = gm.Mixture([1], [[0, 0]], [[1, 0.8], [0.8, 1]], columns=["a", "b"])
        >>> line.regress([0, 1, 2], "b").mean().round(2)
        array([0. , 0.8, 1.6])
        """
        chosen = self.column_numbers(columns)
        rest = np.setdiff1d(range(self.n_features), chosen).tolist()
        if not chosen or not rest:
            raise ValueError("Choose at least one column, but not all.")
        if (
            np.ndim(x) == 2
            and np.shape(x)[1] == self.n_features
            and not (self.columns and own_names(x))
        ):
            x = read_new_rows(x, self.n_features, None)[:, rest]
        given = read_new_rows(
            [x] if np.isscalar(x) else x,
            len(rest),
            self.columns and tuple(self.columns[j] for j in rest),
        )
        rows = np.full((len(given), self.n_features), np.nan)
        rows[:, rest] = given
        table = self._read_table(rows, None, groups)
        return Regression(self._ensemble, table, chosen, self.column_labels, np.ndim(columns) == 0)

    def to_numpyro(self) -> Any:
        """As a prior or a likelihood in a NumPyro model; for a posterior, the predictive.

        Returns
        -------
        numpyro.distributions.Distribution
            With the event shape ``(D,)``. Its `log_prob` is `log_density`.

        Examples
        --------
        >>> model.to_numpyro().event_shape
        (2,)
        """
        from jaxgmm.results.numpyro_export import MixtureDistribution

        if self.noise_bounds is not None:
            raise ValueError(
                "Noise has the same density everywhere, so this is no proper distribution. For a "
                'likelihood use numpyro.factor with log_density; for a prior, family="t".'
            )
        return MixtureDistribution(self, self._ensemble.transform)

    def _laws(self, predictive: Predictive | None = None) -> Laws:
        if self.n_features != 1:
            raise ValueError(
                f"This needs a model of one column, not {self.n_features}; choose one with "
                "marginal(column)."
            )
        ensemble = self._ensemble.without_groups()
        if predictive is not None:
            ensemble = replace(ensemble, parameters=as_student_t(ensemble.structure, predictive))
        return Laws.of(ensemble.pick(np.arange(ensemble.size)[None]))

    def _cdf(self, laws: Laws, x: Float[NDArray, " N"], upper: bool) -> Float[NDArray, " N"]:
        return laws.cdf(self._ensemble.on_fitted_scale(x[:, None])[:, 0], upper)

    def _quantiles(self, laws: Laws, q: Float[NDArray, " N"], upper: bool) -> Float[NDArray, " N"]:
        values = -laws.mirrored().quantiles(q) if upper else laws.quantiles(q)
        return self._ensemble.in_users_units(values[:, None])[:, 0]

    def _read_values(self, x: Any) -> Float[NDArray, " N"]:
        """Of the one column. Unlike a row's, they may be infinite."""
        is_table = hasattr(x, "columns") or hasattr(x, "name") or np.ndim(x) > 1
        if is_table:
            return self.read_rows(x)[:, 0].astype(float)
        return np.ma.array(x, float, ndmin=1).filled(np.nan)

    def _simulate(self, ensemble: Ensemble, n: int, seed: Any) -> tuple[NDArray, NDArray]:
        n = as_count(n, "n", least=0)
        require_memory(8 * n * (self.n_features + 1), f"{n:,} rows", "Simulate fewer at a time.")
        rows, labels = ensemble.simulate(n, np.random.default_rng(as_key(seed)))
        return ensemble.in_users_units(rows), labels

    def _derived(self, ensemble: Ensemble, columns: tuple[str, ...] | None) -> "Distribution":
        raise NotImplementedError

    def _derive(self, ensemble: Ensemble, positions: list[int]) -> "Distribution":
        return self._derived(ensemble, tuple(map(self.column_labels.__getitem__, positions)))
