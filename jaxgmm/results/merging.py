"""A mixture's components, joined into ever fewer clusters."""

from typing import Any

import numpy as np

from jaxgmm.analysis import merging
from jaxgmm.data.validation import as_count
from jaxgmm.results import text
from jaxgmm.results.distribution import Distribution
from jaxgmm.shapes import Float, Int, NDArray


class Merging:
    """What `Fit.merge_components` found. The density stays that of the whole mixture.

    Attributes
    ----------
    clusters : dict
        For each number of clusters, the components that each one holds.
    entropies : dict
        For each number of clusters, the entropy of the memberships, summed over the rows.
    elbow : int or None
        The number of clusters from which merging lowers the entropy far less. Components that
        are all well apart have no real elbow, so read it beside `entropies`. None if K is under 3.
    """

    def __init__(self, model: Distribution, levels: list[merging.Level]) -> None:
        self._model, self.elbow = model, merging.elbow(levels)
        self.clusters = {len(level.clusters): level.clusters for level in levels}
        self.entropies = {len(level.clusters): level.entropy for level in levels}

    def predict_proba(self, x: Any, n_clusters: int, **extras: Any) -> Float[NDArray, "N sources"]:
        """Probability that each row belongs to each cluster, and lastly to any noise.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
        n_clusters : int
        **extras
            The rows' `errors` and `groups`.

        Returns
        -------
        array of shape (N, n_clusters), or (N, n_clusters + 1) with noise

        Examples
        --------
        >>> fit.merge_components().predict_proba(x, n_clusters=1).shape
        (100, 1)
        """
        n_clusters, most = as_count(n_clusters, "n_clusters"), self._model.n_components
        if n_clusters > most:
            raise ValueError(f"n_clusters is {n_clusters}, but there are only {most} components.")
        shares = self._model.predict_proba(x, **extras)
        sums = [shares[:, list(cluster)].sum(1) for cluster in self.clusters[n_clusters]]
        return np.column_stack([*sums, shares[:, most:]])

    def predict(self, x: Any, n_clusters: int, **extras: Any) -> Int[NDArray, " N"]:
        """The most probable cluster of each row, or -1 for noise.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D)
        n_clusters : int
        **extras
            The rows' `errors` and `groups`.

        Returns
        -------
        array of shape (N,)

        Examples
        --------
        >>> np.bincount(fit.merge_components().predict(x, n_clusters=2))
        array([50, 50])
        """
        labels = self.predict_proba(x, n_clusters, **extras).argmax(1)
        return np.where(labels < n_clusters, labels, -1)

    def __repr__(self) -> str:
        return text.table(*self._cells(), n_left=4)

    def _repr_html_(self) -> str:
        return text.html_table(*self._cells())

    def _cells(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [
                str(count),
                f"{self.entropies[count]:,.1f}",
                "elbow" * (count == self.elbow),
                ", ".join("+".join(map(str, cluster)) for cluster in clusters),
            ]
            for count, clusters in self.clusters.items()
        ]
        return ["clusters", "entropy", "", "components"], rows
