"""The components of an ensemble's members, or of their Student-t predictives, as one list."""

import math
from typing import NamedTuple

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.model.predictive import Predictive, as_student_t
from jaxgmm.shapes import Float, Int, NDArray


class Sources(NamedTuple):
    log_weights: Float[NDArray, " J"]
    means: Float[NDArray, "J D"]
    roots: Float[NDArray, "J matrix"]
    """Of the covariances; for Student-t's, of the scales times the degrees of freedom."""
    dof: Float[NDArray, " J"] | None
    """None for Gaussians."""


def sources_of(
    ensemble: Ensemble, predictive: Predictive | None, members: Int[NDArray, " S"]
) -> Sources:
    structure, dof = ensemble.structure, None
    parameters = ensemble.pick(members).parameters
    if predictive is not None:
        parameters = as_student_t(structure, ensemble.gather(predictive, members))
    log_weights, means, roots = (
        parameters.log_weights,
        parameters.means,
        structure.root(parameters.whitener),
    )
    if np.isfinite(tails := parameters.family.tail_dof).all():
        roots, dof = roots * structure.expand(np.sqrt(tails)), tails.ravel()
    shape = structure.from_diagonal(means[0, 0]).shape
    return Sources(
        log_weights.ravel() - math.log(len(members)),
        means.reshape(log_weights.size, -1),
        np.broadcast_to(roots, log_weights.shape + shape).reshape(-1, *shape),
        dof,
    )
