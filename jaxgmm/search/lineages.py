"""Optima that are being improved by moves, each independently of the others."""

from dataclasses import dataclass

import numpy as np

from jaxgmm.kernels.em import EMState
from jaxgmm.numerics.arrays import take
from jaxgmm.shapes import Float, NDArray


@dataclass
class Lineage:
    state: EMState
    score: float
    n_stalled: int = 0
    has_joined: bool = False
    stride: int = 1
    """Moves made at once. With many components several usually succeed, so it grows on success."""

    def choose(self, tried: EMState, scores: Float[NDArray, " C"], close: float) -> None:
        """Take the best of a round, whose first run is the optimum itself, climbed further."""
        if scores.max() > max(scores[0], self.score) + close:
            most = max(self.state.parameters.alive.sum() // 8, 1)
            self.n_stalled, self.stride = 0, min(2 * self.stride, most)
        else:
            self.n_stalled, self.stride = self.n_stalled + (self.stride == 1), 1
        if scores.max() > self.score:
            self.state, self.score = take(tried, scores.argmax()), scores.max()


def going_on(lineages: list[Lineage], close: float, patience: int) -> list[Lineage]:
    """One that has joined another would only repeat its work; one that most confirm needs less."""
    scores, active = np.array([lineage.score for lineage in lineages]), []
    for position in np.flatnonzero(np.isfinite(scores)):
        lineage, is_same = lineages[position], abs(scores - scores[position]) < close
        lineage.has_joined |= bool(is_same[:position].any())
        is_confirmed = is_same.sum() > max(len(lineages) / 2, 1)
        if not lineage.has_joined and lineage.n_stalled < (1 if is_confirmed else patience):
            active.append(lineage)
    return active
