"""Which rows belong together: pairwise probabilities, and one partition of least expected loss."""

from collections.abc import Iterator

import numpy as np

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.labelling import member_labels
from jaxgmm.analysis.least_loss import Descent, Labellings, Term
from jaxgmm.data.table import Table
from jaxgmm.numerics.arrays import pieces
from jaxgmm.numerics.memory import require_memory
from jaxgmm.runtime.progress import showing, task
from jaxgmm.shapes import Float, Int, NDArray

_PIECE_VALUES = 2**22
_FEW_ROWS = 20


def coclustering(ensemble: Ensemble, table: Table) -> Float[NDArray, "N N"]:
    count = len(table.values)
    advice = "Pass a subset, as coclustering(rows=...), or use partition()."
    require_memory(8 * count**2, f"A co-clustering matrix of {count:,} rows", advice)
    sample = ensemble.thinned(max(int(1e11 / ensemble.n_components / max(count, 100) ** 2), 200))
    together = np.zeros((count, count))
    with task("Co-clustering", sample.size * count) as advance:
        for probabilities in _memberships(sample, table):
            flat = probabilities.reshape(count, probabilities.shape[1] * sample.n_components)
            # In strips, each up to the diagonal, so that no one product is long.
            for part in pieces((count, count), _PIECE_VALUES):
                strip = flat[part]
                together[part, : part.stop] += strip @ flat[: part.stop].T
                advance(len(strip) * probabilities.shape[1])
    for row in range(count):
        together[row, row:] = together[row:, row]
    together /= sample.size
    np.fill_diagonal(together, 1)
    return np.minimum(together, 1, out=together)


@showing()
def partition(ensemble: Ensemble, table: Table, term: Term) -> Int[NDArray, " N"]:
    """`ensemble` is aligned. Rows that most likely are noise get -1, and form no cluster."""
    labels, is_clustered = np.full(len(table.values), -1), np.ones(len(table.values), bool)
    if ensemble.n_sources > ensemble.n_components:
        is_clustered = prediction.memberships(ensemble, table).argmax(1) < ensemble.n_components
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
    labellings = member_labels(sample, table, np.zeros(2, np.uint32))
    if table.labels is not None:
        labellings[table.labels >= 0] = table.labels[table.labels >= 0, None]
    # Rows that hold nothing would each form a cluster of their own.
    weights = ~table.missing.all(1) * table.row_weights
    drawn = Labellings(labellings, weights, size)
    commonest = [drawn.tallies(rows).argmax(1) for rows in drawn.in_pieces(np.arange(count))]
    n_other_starts = 8 if count <= _FEW_ROWS else 3 if count < 2000 else 0
    others = labellings.T[np.linspace(0, sample.size - 1, n_other_starts).astype(int)]
    descents = (Descent(drawn, term, start).run() for start in [np.concatenate(commonest), *others])
    found = min(descents, key=lambda descent: descent.loss)
    best, clusters = found.labels, np.unique(found.labels[weights > 0])
    overlaps = found.overlaps.tocoo()
    profiles = np.zeros((found.width, size))
    np.add.at(profiles, (overlaps.col, overlaps.row % size), overlaps.data)
    profiles = profiles[clusters]
    for rows in drawn.in_pieces(np.flatnonzero(weights == 0)):
        best[rows] = clusters[(drawn.tallies(rows) @ profiles.T).argmax(1)]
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
        probabilities = prediction.member_memberships(members, table)
        probabilities = probabilities[:, : ensemble.size - first, : ensemble.n_components]
        if table.labels is not None:
            known = table.labels >= 0
            probabilities[known] = np.eye(ensemble.n_components)[table.labels[known], None]
        yield probabilities
