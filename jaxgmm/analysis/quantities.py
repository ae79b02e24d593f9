"""The scalar quantities of a run that summaries, diagnostics and trace plots report."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.shapes import Bool, Float, NDArray

_MOST_COLUMNS_CORRELATED = 4


class Quantity(NamedTuple):
    name: str
    draws: Float[NDArray, "C S"]
    component: int | None = None
    meaningful: Bool[NDArray, "C S"] | None = None
    """Where the component holds rows; elsewhere its mean and covariance are only the prior's."""


def component_quantities(
    ensemble: Ensemble,
    occupied: Bool[NDArray, "C S K"],
    labels: tuple[str, ...],
    components: list[int],
) -> Iterator[Quantity]:
    """One at a time, so that memory stays near that of one component's draws."""
    structure, (centre, scale) = ensemble.structure, ensemble.units
    log_weights, means, whitener = ensemble.parameters
    for k in components:
        used = occupied[..., k]
        yield Quantity(f"weight[{k}]", np.exp(log_weights[..., k]), k)
        for j, label in enumerate(labels):
            yield Quantity(f"mean[{k}, {label}]", centre[j] + scale[j] * means[:, :, k, j], k, used)
        roots = structure.root(whitener[:, :, k % whitener.shape[2]])
        variances = (roots**2).reshape(*roots.shape[:3], -1).sum(-1)
        sds = np.broadcast_to(np.sqrt(variances), means[:, :, k].shape)
        for j, label in enumerate(labels):
            yield Quantity(f"sd[{k}, {label}]", scale[j] * sds[..., j], k, used)
        if 1 < structure.width(len(labels)) <= _MOST_COLUMNS_CORRELATED:
            for i, j in combinations(range(len(labels)), 2):
                correlation = (roots[:, :, i] * roots[:, :, j]).sum(-1) / sds[..., i] / sds[..., j]
                yield Quantity(f"corr[{k}, {labels[i]}, {labels[j]}]", correlation, k, used)
