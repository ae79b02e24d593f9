"""Whether a maximum-likelihood optimum describes clusters, or only some accident of the rows."""

import numpy as np

from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.structures import Structure
from jaxgmm.search.climbs import Polished
from jaxgmm.search.moves import squared_distances
from jaxgmm.shapes import NDArray

_OF_REGULARISED, _OF_FIRST = 1 / 20, 1 / 2
"""A variance has collapsed if, in some direction, it is under both of these shares."""


def is_regular(model: Model, run: Polished, regularised: NDArray | None, hyper: Hyper) -> bool:
    """For one run that ended without a singular covariance.

    Without a `regularised` whitener of its own, it is held against its covariances shrunk towards
    the prior. A ridge is the user's own remedy, so only a collapse counts against it.
    """
    structure, (states, _, first) = model.structure, run
    as_measured, n_columns = model.components.as_measured, model.n_columns
    parameters = states.parameters._replace(whitener=as_measured(states.parameters.whitener))
    is_plain, is_free = model.components.ridge is None, model.components.fixed.whitener is None
    # EM stalls between two equal components.
    if (
        is_plain
        and states.tol > 0
        and model.exchangeable is None
        and _has_twins(structure, parameters)
    ):
        return False
    if not is_free:
        return True
    sharing = structure.pool_components(np.where(parameters.alive, states.counts, np.inf))
    if is_plain and sharing.min() <= structure.width(n_columns) + 0.5:
        return False
    if regularised is None:
        sizes = structure.pool_counts(states.counts, n_columns)
        scatters = structure.expand(sizes) * structure.covariance(states.parameters.whitener)
        regularised = structure.whitener(
            (hyper.scale + scatters) / structure.expand(hyper.dof + sizes)
        )
    is_kept = structure.least_ratio(parameters.whitener, as_measured(regularised)) > _OF_REGULARISED
    is_kept |= structure.least_ratio(parameters.whitener, as_measured(first.whitener)) > _OF_FIRST
    return bool(is_kept.all())


def _has_twins(structure: Structure, parameters: Parameters) -> bool:
    """Whether two living components are all but the same."""
    means, whitener = parameters.means, parameters.whitener
    is_near = (squared_distances(structure, parameters, means) < 0.05**2) & parameters.alive
    a, b = np.nonzero(np.triu(is_near & parameters.alive[:, None], 1))
    pairs = whitener[a % len(whitener)], whitener[b % len(whitener)]
    ratios = np.minimum(structure.least_ratio(*pairs), structure.least_ratio(*pairs[::-1]))
    return bool((ratios > 0.95).any())
