"""The mixtures that some columns follow, on their own or given the others."""

import numpy as np
from scipy.special import log_softmax

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.model.covariance import STRUCTURES
from jaxgmm.model.parameters import Parameters, Units
from jaxgmm.numerics.memory import require_memory
from jaxgmm.shapes import Float, NDArray

_FULL = STRUCTURES["full"]


def marginal(ensemble: Ensemble, columns: list[int]) -> Ensemble:
    return _with(
        ensemble,
        columns,
        ensemble.parameters.log_weights,
        ensemble.parameters.means[..., columns],
        _roots(ensemble, columns),
    )


def conditional(ensemble: Ensemble, given: list[int], values: Float[NDArray, " given"]) -> Ensemble:
    (log_weights, means, _), (centre, scale) = ensemble.parameters, ensemble.units
    rest, split = [j for j in range(ensemble.n_columns) if j not in given], len(given)
    roots = _roots(ensemble, given + rest)
    whitener = _FULL.root(roots[..., :split, :split])
    surprise = _FULL.whiten(whitener, (values - centre[given]) / scale[given] - means[..., given])
    log_weights = log_weights + np.log(_FULL.diagonal(whitener)).sum(-1) - (surprise**2).sum(-1) / 2
    means = means[..., rest] + _FULL.whiten(roots[..., split:, :split], surprise)
    return _with(ensemble, rest, log_softmax(log_weights, -1), means, roots[..., split:, split:])


def _roots(ensemble: Ensemble, columns: list[int]) -> Float[NDArray, "... G M M"]:
    """Cholesky factors for these columns in this order. QR keeps ill-conditioned ones intact."""
    structure, whitener = ensemble.structure, ensemble.parameters.whitener
    width = max(len(columns), structure.width(ensemble.n_columns))
    require_memory(
        32 * ensemble.size * ensemble.n_components * width**2,
        "Dense covariances",
        "Keep fewer draws.",
    )
    upper = np.linalg.qr(structure.dense_root(whitener, columns).swapaxes(-1, -2), mode="r")
    return upper.swapaxes(-1, -2) * np.sign(_FULL.diagonal(upper))[..., None, :]


def _with(
    ensemble: Ensemble, columns: list[int], log_weights: NDArray, means: NDArray, roots: NDArray
) -> Ensemble:
    units = Units(*(values[columns] for values in ensemble.units))
    return Ensemble(_FULL, units, Parameters(log_weights, means, _FULL.root(roots)))
