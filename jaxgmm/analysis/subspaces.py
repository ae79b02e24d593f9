"""The mixtures that some columns follow, on their own or given the others."""

import numpy as np
from scipy.special import log_softmax

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.model.parameters import Parameters
from jaxgmm.numerics.arrays import take
from jaxgmm.shapes import Float, NDArray


def marginal(ensemble: Ensemble, columns: list[int]) -> Ensemble:
    log_weights, means, whitener = ensemble.parameters
    structure, (own, _, _) = ensemble.structure.split(whitener, columns, len(columns))
    return Ensemble(
        structure, take(ensemble.units, columns), Parameters(log_weights, means[..., columns], own)
    )


def conditional(ensemble: Ensemble, given: list[int], values: Float[NDArray, " given"]) -> Ensemble:
    log_weights, means, whitener = ensemble.parameters
    rest = [j for j in range(ensemble.n_columns) if j not in given]
    structure, (of_given, slopes, of_rest) = ensemble.structure.split(
        whitener, given + rest, len(given)
    )
    surprise = structure.whiten(
        of_given, take(ensemble.units, given).standardise(values) - means[..., given]
    )
    log_weights = (
        log_weights + np.log(structure.diagonal(of_given)).sum(-1) - (surprise**2).sum(-1) / 2
    )
    means = means[..., rest] + (0 if slopes is None else structure.whiten(slopes, surprise))
    return Ensemble(
        structure,
        take(ensemble.units, rest),
        Parameters(log_softmax(log_weights, -1), means, of_rest),
    )
