"""One Gaussian mixture."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.model import validation
from jaxgmm.results import text
from jaxgmm.results.model import Model, read_only

_SHOWN_COMPONENTS, _SHOWN_COLUMNS = 12, 4


class Mixture(Model):
    """A Gaussian mixture with known parameters.

    Parameters
    ----------
    weights : array of shape (K,)
    means : array of shape (K, D), or (K,) for one column
    covariances : array of shape (K, D, D), or (D, D) if shared, or (K,) variances for one column
    columns : sequence of str, optional
        Names by which the columns of a DataFrame are matched.
    """

    kind = "mixture"

    def __init__(
        self, weights: Any, means: Any, covariances: Any, *, columns: Sequence[str] | None = None
    ) -> None:
        self.weights = read_only(validation.as_weights(weights, "weights"))
        self.means = read_only(validation.as_means(means, "means", len(self.weights)))
        self.covariances = read_only(
            validation.as_covariances(covariances, "covariances", *self.means.shape)
        )
        if columns is not None and len(columns) != self.means.shape[1]:
            raise ValueError(
                f"{len(columns)} column names were given for {self.means.shape[1]} columns."
            )
        ensemble = Ensemble.from_values(self.weights, self.means, self.covariances)
        super().__init__(ensemble, None if columns is None else tuple(map(str, columns)))

    def __repr__(self) -> str:
        return f"Mixture: {text.size(self.n_components, self.n_features)}\n{self._table()}"

    def _derived(self, ensemble: Ensemble, columns: tuple[str, ...] | None) -> "Mixture":
        return mixture_of(ensemble, columns)

    def _contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {"weights": self.weights, "means": self.means, "covariances": self.covariances}

    def _table(self) -> str:
        sds = np.sqrt(np.diagonal(self.covariances, axis1=1, axis2=2))
        labels = self.column_labels[:_SHOWN_COLUMNS]
        rows = [
            [str(k), f"{self.weights[k]:.3f}"]
            + [
                f"{text.number(self.means[k, j], sds[k, j])} ({sds[k, j]:.3g})"
                for j in range(len(labels))
            ]
            for k in range(min(self.n_components, _SHOWN_COMPONENTS))
        ]
        shortened = len(rows) < self.n_components or len(labels) < self.n_features
        header = ["", "weight", *(f"{label} (sd)" for label in labels)]
        return text.table(header, rows) + "\n..." * shortened


def mixture_of(ensemble: Ensemble, columns: tuple[str, ...] | None) -> Mixture:
    """Wrap sound parameters, without the loss of a trip through covariances."""
    mixture = Mixture.__new__(Mixture)
    Model.__init__(mixture, ensemble, columns)
    return mixture
