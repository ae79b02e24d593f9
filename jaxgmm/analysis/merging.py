"""Join components into clusters, always the pair whose union most lowers the entropy of the
memberships (Baudry and others, 2010)."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from jaxgmm.runtime.progress import counted
from jaxgmm.shapes import Float, NDArray


class Level(NamedTuple):
    clusters: tuple[tuple[int, ...], ...]
    """The components of each, in order of their first."""
    entropy: float
    n_merged: float
    """Rows in the cluster that was last joined."""


def merge(
    memberships: Float[NDArray, "N sources"], weights: Float[NDArray, " N"], n_components: int
) -> list[Level]:
    """From all components down to one cluster. A background stays apart."""
    shares: dict[tuple, NDArray] = {(k,): memberships[:, k].copy() for k in range(n_components)}
    entropies = {cluster: weights @ entr(own) for cluster, own in shares.items()}

    def gain(a: tuple, b: tuple) -> float:
        return entropies[a] + entropies[b] - weights @ entr(shares[a] + shares[b])

    gains = {(a, b): gain(a, b) for a in counted("Merging", list(shares)) for b in shares if a < b}
    levels = [Level(tuple(shares), float((weights @ entr(memberships)).sum()), 0.0)]
    for _ in counted("Merging", range(n_components - 1)):
        a, b = pair = max(gains, key=gains.__getitem__)
        entropy, joined = max(levels[-1].entropy - gains[pair], 0), tuple(sorted(a + b))
        shares[joined] = shares.pop(a) + shares.pop(b)
        entropies[joined] = weights @ entr(shares[joined])
        gains = {other: value for other, value in gains.items() if not {a, b} & set(other)}
        gains |= {(other, joined): gain(other, joined) for other in shares if other != joined}
        levels.append(Level(tuple(sorted(shares)), float(entropy), float(weights @ shares[joined])))
    return levels


def elbow(levels: list[Level]) -> int | None:
    """The number of clusters at which two straight lines best fit the entropy, plotted against
    the rows merged so far. It takes at least three levels."""
    rows = np.cumsum([level.n_merged for level in levels])
    entropies = np.array([level.entropy for level in levels])

    def misfit(part: slice) -> float:
        design = np.column_stack([np.ones(len(rows)), rows / rows[-1]])[part]
        fitted = design @ np.linalg.lstsq(design, entropies[part])[0]
        return np.square(entropies[part] - fitted).sum()

    bends = range(1, len(levels) - 1)
    best = min(bends, key=lambda i: misfit(slice(i + 1)) + misfit(slice(i, None)), default=None)
    return None if best is None else len(levels) - best
