"""A local search for the partition of least expected loss against sampled labellings.

A cell is one component in one labelling. The loss depends only on how much of each cluster lies in
each cell. With many components a cell meets few clusters, so that table is sparse.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from jaxgmm.numerics.arrays import pieces
from jaxgmm.runtime.progress import task
from jaxgmm.shapes import Float, Int, NDArray

Term = Callable[[NDArray], NDArray]

# Up to a constant, each loss is sum f(cluster sizes) - 2 E sum f(overlaps with the true clusters).
LOSSES: dict[str, Term] = {"vi": lambda n: xlogy(n, np.maximum(n, 1e-300)), "binder": np.square}

_PIECE_VALUES = 2**21
_SPARE_CLUSTERS = 16
_MOST_ROUNDS = 50
_LEAST_GAIN = 1e-9


class Labellings:
    """Of weighted rows, among `size` components."""

    def __init__(
        self, labels: Int[NDArray, "N S"], weights: Float[NDArray, " N"], size: int
    ) -> None:
        self.labels, self.weights, self.size, self.n_draws = labels, weights, size, labels.shape[1]

    def cells(self, rows: Int[NDArray, " n"]) -> Int[NDArray, "n S"]:
        return self.labels[rows] + self.size * np.arange(self.n_draws, dtype=np.int32)

    def in_pieces(self, rows: Int[NDArray, " n"]) -> Iterator[Int[NDArray, " piece"]]:
        with task("Partitioning") as count:
            for part in pieces((len(rows), self.n_draws + self.size), _PIECE_VALUES):
                yield rows[part]
                count(len(rows[part]))

    def add_over_draws(
        self, rows: Int[NDArray, " n"], values: sparse.csr_array
    ) -> Float[NDArray, "n W"]:
        """For each row, the sum of the values, `[cell, W]`, of the cells that it lies in."""
        if 8 * values.nnz > np.prod(values.shape):  # a dense product is then the quicker
            return self._membership(rows) @ values.toarray()
        return (self._membership(rows) @ values).toarray()

    def tallies(self, rows: Int[NDArray, " n"]) -> Float[NDArray, "n K"]:
        """How often each row was drawn into each component."""
        places = self.labels[rows] + self.size * np.arange(len(rows))[:, None]
        counts = np.bincount(places.ravel(), minlength=len(rows) * self.size)
        return counts.reshape(-1, self.size).astype(float)

    def overlaps(
        self, rows: Int[NDArray, " n"], clusters: Int[NDArray, " n"], width: int
    ) -> sparse.csr_array:
        """The weight of these rows, by `[cell, cluster]`."""
        places = clusters, np.arange(len(rows))
        members = sparse.csr_array((self.weights[rows], places), (width, len(rows)))
        return (members @ self._membership(rows)).T.tocsr()

    def _membership(self, rows: Int[NDArray, " n"]) -> sparse.csr_array:
        cells = self.cells(rows).ravel()
        starts = np.arange(len(rows) + 1, dtype=np.int32) * self.n_draws
        shape = len(rows), self.n_draws * self.size
        return sparse.csr_array((np.ones(len(cells)), cells, starts), shape)


class Descent:
    """One partition, which only changes for the better. Rows without weight keep their labels."""

    def __init__(self, sample: Labellings, term: Term, start: Int[NDArray, " N"]) -> None:
        self.sample, self.term, self.labels = sample, term, start.astype(int)
        self.width, self.rows = sample.size + _SPARE_CLUSTERS, np.flatnonzero(sample.weights)
        self.sizes = np.bincount(self.labels, sample.weights, self.width)
        self.overlaps = sparse.csr_array((sample.n_draws * sample.size, self.width))
        for rows in sample.in_pieces(self.rows):
            self.overlaps += sample.overlaps(rows, self.labels[rows], self.width)

    @property
    def loss(self) -> float:
        shared = self.term(self.overlaps.data).sum() / self.sample.n_draws
        return float(self.term(self.sizes).sum() - 2 * shared)

    def run(self) -> "Descent":
        """Move single rows and merge clusters, until neither lowers the loss."""
        # Rows of about one weight share their tables of costs.
        classes = np.floor(4 * np.log2(self.sample.weights[self.rows]))
        groups = [self.rows[classes == each] for each in np.unique(classes)]
        for _ in range(_MOST_ROUNDS):
            n_moves = sum(
                self._move(*self._wishes(rows))
                for group in groups
                for rows in self.sample.in_pieces(group)
            )
            if not self._merge() + n_moves:
                break
        return self

    def _wishes(self, rows: Int[NDArray, " n"]) -> tuple[Int[NDArray, " m"], Int[NDArray, " m"]]:
        """Those that another cluster would suit better, the keenest first, and those clusters."""
        sample, labels = self.sample, self.labels[rows]
        weight, own, share = (
            sample.weights[rows].min(),
            (np.arange(len(rows)), labels),
            2 / sample.n_draws,
        )
        # Costs of joining a cluster, or of staying in one, over that of forming a new one.
        joining, staying = self.overlaps.copy(), self.overlaps.copy()
        joining.data = self._growth(joining.data, weight)
        staying.data = self._growth(staying.data - weight, weight)
        kept = staying[sample.cells(rows).ravel(), labels.repeat(sample.n_draws)]
        current = self._growth(self.sizes - weight, weight)[labels]
        current -= share * kept.reshape(len(rows), -1).sum(1)
        changes = self._growth(self.sizes, weight) - share * sample.add_over_draws(rows, joining)
        changes -= current[:, None]
        changes[own] = np.inf
        targets, least = changes.argmin(1), changes.min(1)
        keen = np.flatnonzero(least < -_LEAST_GAIN)
        keen = keen[np.argsort(least[keen], kind="stable")]
        rows, targets, empty = rows[keen], targets[keen], np.flatnonzero(self.sizes == 0)
        loners = np.flatnonzero(self.sizes[targets] == 0)[: len(empty)]
        targets[loners] = empty[: len(loners)]
        return rows, targets

    def _move(self, rows: Int[NDArray, " n"], targets: Int[NDArray, " n"]) -> int:
        """In turn, each if it still gains after those before it. Returns how many moved."""
        if not len(rows):
            return 0
        ends = np.stack([self.labels[rows], targets], 1)
        entries = self.sample.cells(rows)[:, None] * np.int64(self.width) + ends[..., None]
        entries, places = np.unique(entries, return_inverse=True)
        shared = np.ravel(self.overlaps[np.divmod(entries, self.width)])
        for row, pair, own in zip(rows, ends, places.reshape(len(rows), 2, -1), strict=True):
            step = self.sample.weights[row] * np.array([-1.0, 1.0])
            sizes, before = self.sizes[pair], shared[own]
            after = before + step[:, None]
            change = (self.term(sizes + step) - self.term(sizes)).sum()
            change -= 2 * (self.term(after) - self.term(before)).sum() / self.sample.n_draws
            if change < -_LEAST_GAIN:
                self.labels[row], self.sizes[pair], shared[own] = pair[1], sizes + step, after
        moved = self.labels[rows] == targets
        left, joined = (self.sample.overlaps(rows[moved], e, self.width) for e in ends[moved].T)
        self.overlaps += joined - left
        return int(moved.sum())

    def _merge(self) -> int:
        """Merge the best pair for as long as that gains. Returns how many were merged."""
        changes, n_merges = np.zeros((self.width, self.width)), 0
        stale = np.flatnonzero(self.sizes)
        with task("Partitioning") as count:
            while True:
                by_cluster = self.overlaps.T.tocsr()
                for a in stale:
                    changes[a] = changes[:, a] = self._merging_changes(by_cluster, a)
                    count(0)
                a, b = np.unravel_index(changes.argmin(), changes.shape)
                if changes[a, b] >= -_LEAST_GAIN:
                    return n_merges
                self.labels[self.labels == b] = a
                self.sizes[[a, b]] = self.sizes[[a, b]].sum(), 0
                entries = self.overlaps.tocoo()
                places = entries.row, np.where(entries.col == b, a, entries.col)
                self.overlaps = sparse.csr_array((entries.data, places), entries.shape)
                changes[b] = changes[:, b] = 0
                stale, n_merges = np.array([a]), n_merges + 1

    def _merging_changes(self, by_cluster: sparse.csr_array, a: np.integer) -> Float[NDArray, " W"]:
        own = slice(*by_cluster.indptr[a : a + 2])
        others = self.overlaps[by_cluster.indices[own]]
        growth = self._growth(np.repeat(by_cluster.data[own], np.diff(others.indptr)), others.data)
        shared = np.bincount(others.indices, growth, self.width) / self.sample.n_draws
        changes = self._growth(self.sizes, self.sizes[a]) - 2 * shared
        changes[a] = 0
        return changes

    def _growth(self, one: NDArray, other: NDArray | float) -> NDArray:
        """Zero where either is, so only the stored overlaps count."""
        return self.term(one + other) - self.term(one) - self.term(np.asarray(other))
