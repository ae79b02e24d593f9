"""Per-row scores by which models are compared."""

import numpy as np
from scipy.special import entr, logsumexp

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.table import Table
from jaxgmm.shapes import Float, NDArray


def pointwise_log_likelihood(ensemble: Ensemble, table: Table) -> Float[NDArray, "S N"]:
    """Of each row and, where it is known, its label."""
    result = prediction.member_log_densities(ensemble, table.values)
    if table.labels is not None:
        known = np.flatnonzero(table.labels >= 0)
        for part in np.array_split(
            known, len(known) * ensemble.size * ensemble.n_components // 2**23 + 1
        ):
            probabilities = prediction.member_memberships(ensemble, table.values[part])
            own = probabilities[np.arange(len(part)), :, table.labels[part]]
            result[:, part] += np.log(np.maximum(own, 1e-300)).T
    return result


def leave_one_out(ensemble: Ensemble, table: Table) -> Float[NDArray, " N"]:
    """Log density of each row given the others, by truncated importance sampling."""
    sample, scores = ensemble.thinned(4000), []
    for part in prediction.row_pieces(sample, len(table.values)):
        logs = pointwise_log_likelihood(sample, table.take(part))
        log_ratios = np.minimum(-logs, logsumexp(-logs, 0) - np.log(sample.size) / 2)
        scores.append(logsumexp(log_ratios + logs, 0) - logsumexp(log_ratios, 0))
    return np.concatenate(scores)


def classification_entropy(ensemble: Ensemble, table: Table) -> float:
    entropies = entr(prediction.memberships(ensemble, table.values)).sum(1)
    if table.labels is not None:
        entropies[table.labels >= 0] = 0
    return float(np.average(entropies, weights=table.weights) * table.total_weight)


def total_log_likelihood(ensemble: Ensemble, table: Table) -> float:
    """Of one mixture."""
    logs = pointwise_log_likelihood(ensemble, table)[0]
    return float(np.average(logs, weights=table.weights) * table.total_weight)
