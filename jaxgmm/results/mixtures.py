"""One mixture for each posterior draw."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.validation import as_count, as_number
from jaxgmm.numerics.arrays import take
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
        return self._ensemble.shape[0]

    @property
    def n_draws(self) -> int:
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
        """
        level, table = as_number(level, "level", 0, 1), self._read_table(x, errors, groups)
        band = np.empty((2, n_rows := len(table.values)))
        for part in counted("Scoring", prediction.row_pieces(self._ensemble, n_rows)):
            logs = prediction.member_log_densities(self._ensemble, table.take(part))
            band[:, part] = np.quantile(
                np.exp(logs.T, order="C"), [(1 - level) / 2, (1 + level) / 2], axis=1
            )
        return band[0], band[1]

    def thinned(self, n_draws: int) -> "Mixtures":
        """At most `n_draws` evenly spread draws, as one chain: for quicker predictions.

        Parameters
        ----------
        n_draws : int

        Returns
        -------
        Mixtures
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
        """
        picked = self._aligned.thinned(as_count(n_draws, "n_draws"))
        return [mixture_of(picked.pick(i), self.column_labels) for i in range(picked.size)]

    def _derived(self, ensemble: Ensemble, columns: tuple[str, ...] | None) -> "Mixtures":
        return Mixtures(ensemble, columns)

    def __repr__(self) -> str:
        return f"Mixtures: {self._size()}, {self._length()}"

    def _length(self) -> str:
        return f"{text.count(self.n_chains, 'chain')} of {text.count(self.n_draws, 'draw')}"
