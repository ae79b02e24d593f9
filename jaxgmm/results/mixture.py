"""One Gaussian mixture."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.model import validation
from jaxgmm.model.reading import in_column_order, own_names, read_names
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
        Names by which the columns of a DataFrame are matched; by default those of `means`, if it
        is a DataFrame. Labelled means and covariances are put in this order.
    """

    kind = "mixture"

    def __init__(
        self, weights: Any, means: Any, covariances: Any, *, columns: Sequence[str] | None = None
    ) -> None:
        weights = validation.as_weights(weights, "weights")
        shape = validation.as_means(means, "means", len(weights)).shape
        if columns is None and hasattr(means, "columns"):
            columns = own_names(means)
        names = read_names(columns, shape[1])

        def by_name(value: Any, what: str) -> Any:
            # A Series here has an entry for each component, not for each column.
            return value if getattr(value, "ndim", 0) == 1 else in_column_order(value, names, what)

        means = validation.as_means(by_name(means, "means"), "means", len(weights))
        covariances = validation.as_covariances(
            by_name(covariances, "covariances"), "covariances", *shape
        )
        super().__init__(Ensemble.from_values(weights, means, covariances), names)
        # Kept exactly as given, in place of the values that standard units would give back.
        vars(self).update(
            weights=read_only(weights), means=read_only(means), covariances=read_only(covariances)
        )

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
