"""Merge away spare components, which Gibbs steps would take of the order of N sweeps to empty."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgmm.inference import rearrange
from jaxgmm.inference.em import EM, EMState
from jaxgmm.inference.em_runs import Found
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.problem import Problem
from jaxgmm.numerics.arrays import stack, take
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


def prune(start: Parameters, polisher: Polisher, price: float) -> EMState:
    """The best optimum found for each number of components, going down while that helps."""
    levels, scores, proposals = [], [], take(start, None)
    while True:
        states = polisher.run(proposals)
        scores.append(priced(states, price).max())
        levels.append(take(states, priced(states, price).argmax()))
        current = levels[-1].parameters
        if current.alive.sum() == 1 or np.argmax(scores) < len(scores) - _PATIENCE:
            return stack(levels)
        proposals = rearrange.merges(polisher.structure, current, _MERGES_TRIED)
