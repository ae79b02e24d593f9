"""The mixtures that some columns follow, on their own or given the others."""

from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.model.parameters import Parameters
from jaxgmm.numerics.arrays import take
from jaxgmm.shapes import Float, NDArray


def marginal(ensemble: Ensemble, columns: list[int]) -> Ensemble:
    old = ensemble.parameters
    whitener, _, _ = ensemble.structure.split(old.whitener, columns, len(columns))
    means, family = old.means[..., columns], old.family.of_columns(columns)
    return replace(
        ensemble,
        structure=ensemble.structure.of_columns(),
        units=take(ensemble.units, columns),
        transform=ensemble.transform_of(columns),
        parameters=old._replace(means=means, whitener=whitener, family=family),
    )


def conditional(
    ensemble: Ensemble, given: list[int], values: Float[NDArray, "... given"]
) -> Ensemble:
    """Leading axes of `values` broadcast against the members and components."""
    old, structure = ensemble.parameters, ensemble.structure.of_columns()
    rest = np.setdiff1d(range(ensemble.n_columns), given).tolist()
    of_given, slopes, whitener = structure.split(old.whitener, given + rest, len(given))
    offsets = take(ensemble.units, given).standardise(values) - old.means[..., given]
    surprise = structure.whiten(of_given, offsets)
    peaks = old.log_weights + np.log(structure.diagonal(of_given) / np.sqrt(2 * np.pi)).sum(-1)
    family, logs, factors = old.family.given(peaks, (surprise**2).sum(-1), given)
    if factors is not None:
        structure, whitener = (
            structure.of_scaled_components(),
            whitener / structure.expand(factors**0.5),
        )
    means = old.means[..., rest] + (0 if slopes is None else structure.whiten(slopes, surprise))
    new = Parameters(log_softmax(logs, -1), means, whitener, family.of_columns(rest))
    transform = ensemble.transform_of(rest)
    return Ensemble(
        structure, take(ensemble.units, rest), new, ensemble.device, transform=transform
    )
