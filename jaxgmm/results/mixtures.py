"""One mixture for each posterior draw."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.validation import as_chances, as_count, as_number
from jaxgmm.numerics.arrays import pieces, take
from jaxgmm.results import text
from jaxgmm.results.distribution import Distribution
from jaxgmm.results.mixture import Mixture, mixture_of
from jaxgmm.runtime.progress import counted
from jaxgmm.shapes import Float, NDArray


class Mixtures(Distribution):
    """Parameters have axes `[chain, draw, ...]`, and predictions average over the draws."""

    kind = "mixtures"

    @property
    def n_chains(self) -> int:
        """The length of the first axis of each parameter."""
        return self._ensemble.shape[0]

    @property
    def n_draws(self) -> int:
        """The draws in each chain."""
        return self._ensemble.shape[1]

    def density_band(
        self, x: Any, *, errors: Any = None, groups: Any = None, level: float = 0.95
    ) -> tuple[Float[NDArray, " N"], Float[NDArray, " N"]]:
        """Lower and upper ends of the equal-tailed credible interval of the density at each row.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
            NaN marks a missing value. A DataFrame is matched by name.
        errors, groups : optional
            As for `log_density`.
        level : float

        Returns
        -------
        lower, upper : arrays of shape (N,)

        Examples
        --------
        >>> lower, upper = post.density_band(x)
        >>> upper.shape
        (100,)
        """
        table, is_outside = self._read_inside(x, errors, groups)

        def densities(part: slice) -> Float[NDArray, "n S"]:
            logs = prediction.member_log_densities(self._ensemble, table.take(part))
            return np.exp(logs.T, order="C") * ~is_outside[part, None]

        return _band(densities, prediction.row_pieces(self._ensemble, len(table.values)), level)

    def cdf_band(
        self, x: Any, *, upper: bool = False, level: float = 0.95
    ) -> tuple[Float[NDArray, " N"], Float[NDArray, " N"]]:
        """The equal-tailed credible interval of `cdf` at each value.

        Parameters
        ----------
        x, upper
            As for `cdf`.
        level : float

        Returns
        -------
        lower, upper : arrays of shape (N,)

        Examples
        --------
        >>> np.round(post.marginal(0).cdf_band(2.5), 1)
        array([[0.4],
               [0.6]])
        """
        return self._band_of(self._cdf, self._read_values(x), upper, level)

    def quantile_band(
        self, q: Any, *, upper: bool = False, level: float = 0.95
    ) -> tuple[Float[NDArray, " N"], Float[NDArray, " N"]]:
        """The equal-tailed credible interval of each `quantile`.

        Parameters
        ----------
        q, upper
            As for `quantile`, but strictly between 0 and 1.
        level : float

        Returns
        -------
        lower, upper : arrays of shape (N,)

        Examples
        --------
        >>> lower, upper = post.marginal(0).quantile_band([0.75])
        >>> (lower < 5) & (upper > 5)
        array([ True])
        """
        if np.isin(chances := as_chances(q, "q"), [0, 1]).any():
            raise ValueError("For a band, q must lie strictly between 0 and 1.")
        return self._band_of(self._quantiles, chances, upper, level)

    def thinned(self, n_draws: int) -> "Mixtures":
        """At most `n_draws` evenly spread draws, as one chain: for quicker predictions.

        Parameters
        ----------
        n_draws : int

        Returns
        -------
        Mixtures

        Examples
        --------
        >>> post.thinned(100).means.shape
        (1, 100, 2, 2)
        """
        picked = self._aligned.thinned(as_count(n_draws, "n_draws"))
        chain = replace(picked, parameters=take(picked.parameters, None))
        return Mixtures(chain, self.column_labels)

    def as_mixtures(self, n_draws: int) -> list[Mixture]:
        """At most `n_draws` evenly spread draws, each as a `Mixture`.

        Parameters
        ----------
        n_draws : int

        Returns
        -------
        list of Mixture

        Examples
        --------
        >>> [draw.n_components for draw in post.as_mixtures(3)]
        [2, 2, 2]
        """
        picked = self._aligned.thinned(as_count(n_draws, "n_draws"))
        return [mixture_of(picked.pick(i), self.column_labels) for i in range(picked.size)]

    def _band_of(
        self, function: Callable, values: Float[NDArray, " N"], upper: bool, level: float
    ) -> tuple[Float[NDArray, " N"], Float[NDArray, " N"]]:
        laws, size = self._laws().apart(), self._ensemble.size

        def draws_of(part: slice) -> Float[NDArray, "n S"]:
            return function(laws, values[part].repeat(size), upper).reshape(-1, size)

        return _band(draws_of, pieces((len(values), size)), level)

    def _derived(self, ensemble: Ensemble, columns: tuple[str, ...] | None) -> "Mixtures":
        return Mixtures(ensemble, columns)

    def _parts(self) -> list:
        return [f"Mixtures: {self._size()}, {self._length()}"]

    def _length(self) -> str:
        return f"{text.count(self.n_chains, 'chain')} of {text.count(self.n_draws, 'draw')}"


def _band(
    draws_of: Callable[[slice], Float[NDArray, "n S"]], parts: list[slice], level: float
) -> tuple[Float[NDArray, " N"], Float[NDArray, " N"]]:
    ends = 0.5 + np.array([-0.5, 0.5]) * as_number(level, "level", 0, 1)
    each = (np.quantile(draws_of(part), ends, axis=1) for part in counted("Scoring", parts))
    lower, upper = np.hstack([np.empty((2, 0)), *each])
    return lower, upper
