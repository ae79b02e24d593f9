"""Merge away spare components, which Gibbs steps would take of the order of N sweeps to empty."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxgmm.inference import rearrange
from jaxgmm.inference.em import EM, EMState
from jaxgmm.inference.em_runs import Found, best_of_each
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.problem import Problem
from jaxgmm.numerics.arrays import concatenate, stack, take
from jaxgmm.shapes import Float, NDArray

_SPARSE_CONCENTRATION = 0.5
_MERGES_TRIED = 4
_PATIENCE = 3


class Polisher(NamedTuple):
    """EM on all rows, which settles what a sample of them cannot."""

    run: Callable[[Parameters], EMState]
    structure: Structure
    total_weight: float


def is_sparse(problem: Problem) -> bool:
    """Whether the prior expects some components to be empty, and any of them may be."""
    prior = problem.prior
    if prior is None or problem.kinds is not None or problem.fixed.log_weights is not None:
        return False
    is_learned = prior.concentration_rate is not None
    return is_learned or prior.initial.concentration.max() < _SPARSE_CONCENTRATION


def component_price(polisher: Polisher, problem: Problem) -> float:
    """The log-likelihood that one more component must gain, by Laplace's approximation."""
    assert problem.prior is not None
    name, n_columns = polisher.structure.name, problem.prior.mean.shape[1]
    one, two = (EM(count, covariance_type=name).n_parameters(n_columns) for count in (1, 2))
    concentration = problem.prior.initial.concentration.max()
    return (two - one) / 2 * np.log(polisher.total_weight) - np.log(concentration)


def priced(states: EMState, price: float) -> Float[NDArray, " C"]:
    scores = states.log_likelihood - price * states.parameters.alive.sum(1)
    return np.where(np.isfinite(Found.of(states).scores), scores, -np.inf)


def prune(starts: Parameters, polisher: Polisher, price: float) -> list[EMState]:
    """From each start, the best optimum found for each count, going down while that helps."""
    n_paths, levels, scores, proposals = len(starts.means), [], [], starts
    while True:
        states = polisher.run(proposals)
        best = best_of_each(priced(states, price), n_paths)
        levels.append(take(states, best))
        scores.append(priced(levels[-1], price))
        current = levels[-1].parameters
        if current.alive[0].sum() == 1 or np.argmax(scores, 0).max() < len(scores) - _PATIENCE:
            return [take(stack(levels), (slice(None), path)) for path in range(n_paths)]
        merge = partial(rearrange.merges, polisher.structure, count=_MERGES_TRIED)
        proposals = concatenate([merge(take(current, path)) for path in range(n_paths)])
