"""Which rows belong together: pairwise probabilities, and one partition of least expected loss."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.table import Table
from jaxgmm.numerics.memory import require_memory
from jaxgmm.shapes import Float, Int, NDArray

Term = Callable[[NDArray], NDArray]

# Up to a constant, each loss is sum f(cluster sizes) - 2 E sum f(overlaps with the true clusters).
LOSSES: dict[str, Term] = {"vi": lambda n: xlogy(n, np.maximum(n, 1e-300)), "binder": np.square}

_PIECE_VALUES = 2**22
_SPARE_CLUSTERS = 16
_FEW_ROWS = 20


def coclustering(ensemble: Ensemble, table: Table) -> Float[NDArray, "N N"]:
    count = len(table.values)
    advice = "Pass a subset, as coclustering(rows=...), or use partition()."
    require_memory(16 * count**2, f"A co-clustering matrix of {count:,} rows", advice)
    sample = ensemble.thinned(max(int(1e11 / ensemble.n_components / max(count, 100) ** 2), 200))
    together = np.zeros((count, count))
    for probabilities in _memberships(sample, table):
        flat = probabilities.reshape(count, probabilities.shape[1] * sample.n_components)
        together += flat @ flat.T
    together /= sample.size
    np.fill_diagonal(together, 1)
    return np.minimum(together, 1, out=together)


def partition(ensemble: Ensemble, table: Table, term: Term) -> Int[NDArray, " N"]:
    """`ensemble` is aligned. Rows that most likely are noise get -1, and form no cluster."""
    labels, is_clustered = np.full(len(table.values), -1), np.ones(len(table.values), bool)
    if ensemble.n_sources > ensemble.n_components:
        is_clustered = (
            prediction.memberships(ensemble, table.values).argmax(1) < ensemble.n_components
        )
        is_clustered |= False if table.labels is None else table.labels >= 0
        ensemble, table = ensemble.without_backgrounds(), table.take(is_clustered)
    if is_clustered.any():
        labels[is_clustered] = _least_loss(ensemble, table, term)
    return labels


def _least_loss(ensemble: Ensemble, table: Table, term: Term) -> Int[NDArray, " N"]:
    """A local search over partitions, scored against sampled labellings."""
    count, size = len(table.values), ensemble.n_components
    work = count * max(50, size * ensemble.structure.n_features(ensemble.n_columns) / 30)
    sample = ensemble.thinned(int(np.clip(1e9 / work, 100, 10_000 if count <= _FEW_ROWS else 1000)))
    labellings = prediction.member_labels(sample, table.values, np.zeros(2, np.uint32))
    if table.labels is not None:
        labellings[table.labels >= 0] = table.labels[table.labels >= 0, None]
    # Rows that hold nothing would each form a cluster of their own.
    weights = ~table.missing.all(1) * (np.ones(count) if table.weights is None else table.weights)
    search = _Search(labellings, weights, size, term)
    totals = search.add_over_draws(np.tile(np.eye(size), (sample.size, 1, 1)))
    n_other_starts = 8 if count <= _FEW_ROWS else 3 if count < 2000 else 0
    others = labellings.T[np.linspace(0, sample.size - 1, n_other_starts).astype(int)]
    best = min(
        (search.descend(start.astype(int)) for start in [totals.argmax(1), *others]),
        key=search.loss,
    )
    clusters = np.unique(best[weights > 0])
    profiles = np.array([weights[best == c] @ totals[best == c] for c in clusters])
    best[weights == 0] = clusters[(totals[weights == 0] @ profiles.T).argmax(1)]
    # The largest cluster from each component comes first, in the components' order.
    sources, sizes = profiles.argmax(1), profiles.sum(1)
    is_extra = [
        (sizes[sources == source] > own).any() for source, own in zip(sources, sizes, strict=True)
    ]
    return np.lexsort([sources, is_extra]).argsort()[np.searchsorted(clusters, best)]


def _memberships(ensemble: Ensemble, table: Table) -> Iterator[Float[NDArray, "N few K"]]:
    step = max(_PIECE_VALUES // max(len(table.values) * ensemble.n_components, 1), 1)
    step = min(step, ensemble.size)
    for first in range(0, ensemble.size, step):
        # Always `step` members, so that one compiled shape serves.
        members = ensemble.pick(np.arange(first, first + step) % ensemble.size)
        probabilities = prediction.member_memberships(members, table.values)
        probabilities = probabilities[:, : ensemble.size - first, : ensemble.n_components]
        if table.labels is not None:
            known = table.labels >= 0
            probabilities[known] = np.eye(ensemble.n_components)[table.labels[known], None]
        yield probabilities


class _Search:
    def __init__(
        self, labellings: Int[NDArray, "N S"], weights: Float[NDArray, " N"], size: int, term: Term
    ) -> None:
        self.labellings, self.weights, self.size, self.term = labellings, weights, size, term
        self.draws = np.arange(labellings.shape[1])

    def add_over_draws(self, values: Float[NDArray, "S K W"]) -> Float[NDArray, "N W"]:
        """For each row, the sum of the values of the components that it was drawn into."""
        n_draws, values = len(self.draws), values.reshape(-1, values.shape[2])
        result = np.empty((len(self.labellings), values.shape[1]))
        for first in range(0, len(result), step := _PIECE_VALUES // n_draws):
            cells = self.labellings[first : first + step] + self.size * self.draws
            parts = np.ones(cells.size), cells.ravel(), np.arange(len(cells) + 1) * n_draws
            result[first : first + step] = (
                sparse.csr_array(parts, (len(cells), len(values))) @ values
            )
        return result

    def loss(self, labels: Int[NDArray, " N"]) -> float:
        overlaps = self._overlaps(labels)
        return self.term(overlaps[0].sum(0)).sum() - 2 * self.term(overlaps).sum() / len(overlaps)

    def descend(self, labels: Int[NDArray, " N"]) -> Int[NDArray, " N"]:
        """Move single rows and merge clusters, until neither lowers the loss."""
        overlaps = self._overlaps(labels)
        for _ in range(50):
            moved = [self._move(row, labels, overlaps) for row in self._movable(labels, overlaps)]
            while self._merge(labels, overlaps):  # far cheaper than another look at every row
                moved.append(True)
            if not any(moved):
                break
        return labels

    def _overlaps(self, labels: NDArray) -> Float[NDArray, "S K clusters"]:
        width = self.size + _SPARE_CLUSTERS
        cells = (
            np.bincount(column.astype(int) * width + labels, self.weights, self.size * width)
            for column in self.labellings.T
        )
        return np.array(list(cells)).reshape(-1, self.size, width)

    def _movable(self, labels: NDArray, overlaps: NDArray) -> Int[NDArray, " n"]:
        """Rows that another cluster would suit better. Exact where every weight is 1."""
        if len(labels) <= _FEW_ROWS:
            return np.arange(len(labels))
        sizes = overlaps[0].sum(0)
        live = np.flatnonzero((sizes > 0) | (np.arange(len(sizes)) == sizes.argmin()))
        sizes, overlaps = sizes[live], overlaps[..., live]
        own = np.searchsorted(live, labels) % len(live)
        joining, staying = (self.term(overlaps + 1 - d) - self.term(overlaps - d) for d in (0, 1))
        costs = self.add_over_draws(joining)
        current = sum(staying[s][column, own] for s, column in enumerate(self.labellings.T))
        costs = self.term(sizes + 1) - self.term(sizes) - 2 * costs / len(self.draws)
        current = (self.term(sizes) - self.term(sizes - 1))[own] - 2 * current / len(self.draws)
        costs[np.arange(len(labels)), own] = np.inf
        return np.flatnonzero(costs.min(1) < current - 1e-9)

    def _move(self, row: int, labels: NDArray, overlaps: NDArray) -> bool:
        weight, old, components = self.weights[row], labels[row], self.labellings[row]
        overlaps[self.draws, components, old] -= weight
        sizes, shared = overlaps[0].sum(0), overlaps[self.draws, components]
        costs = self.term(sizes + weight) - self.term(sizes)
        costs -= 2 * (self.term(shared + weight) - self.term(shared)).mean(0)
        labels[row] = costs.argmin() if costs.min() < costs[old] - 1e-9 else old
        overlaps[self.draws, components, labels[row]] += weight
        return labels[row] != old

    def _merge(self, labels: NDArray, overlaps: NDArray) -> bool:
        live, best = np.unique(labels), (-1e-9, 0, 0)
        sizes, cells = overlaps[0].sum(0), overlaps.reshape(-1, overlaps.shape[-1])
        occupied = np.ascontiguousarray(cells.T > 0)

        def growth(one: NDArray, others: NDArray) -> NDArray:
            return self.term(one + others) - self.term(one) - self.term(others)

        for a in live[:-1]:
            # Only where this cluster has rows can a merger change anything.
            others, shared = live[live > a], cells[occupied[a]]
            overlap_growth = growth(shared[:, [a]], shared[:, others]).sum(0) / len(self.draws)
            changes = growth(sizes[a], sizes[others]) - 2 * overlap_growth
            best = min(best, (changes.min(), a, others[changes.argmin()]))
        _, a, b = best
        if a != b:
            labels[labels == b] = a
            overlaps[..., a] += overlaps[..., b]
            overlaps[..., b] = 0
        return a != b
