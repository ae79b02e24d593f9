"""Where chains start, and which modes they may jump between."""

from typing import NamedTuple

import numpy as np

from jaxgmm.kernels.em import EMState
from jaxgmm.kernels.variational import mixtures_of
from jaxgmm.model.target import Modes
from jaxgmm.numerics.arrays import take
from jaxgmm.runtime.stages import Work
from jaxgmm.search.climbs import Starts
from jaxgmm.search.finder import Search
from jaxgmm.search.policy import CHAIN_TEMPERATURE, MARGIN, MOST_OPTIMA
from jaxgmm.shapes import Float, Int, NDArray


class Agreement(NamedTuple):
    """How independent the starts were."""

    n_searches: int
    n_agreeing: int
    """Searches that ended, each on its own, close to the best optimum."""
    order: Int[NDArray, " C"]
    """The chains, listed so that those which began alike are neighbours."""


def start_chains(
    search: Search, n_chains: int, can_jump: bool
) -> Work[tuple[Starts, Agreement, Modes | None]]:
    found = yield from search.find()
    states = found.states
    if len(states.n_iter) > 1 or search.is_whole:  # a sample's only optimum is start enough
        states = yield from search.settle(states)
    scores = search.scores(states)
    shares = np.exp((scores - scores[0]) / CHAIN_TEMPERATURE).cumsum()
    chosen = take(states, np.searchsorted(shares, np.arange(n_chains) / n_chains * shares[-1]))
    starts = Starts(search.model.held_in_each(mixtures_of(chosen)), chosen.hyper)
    agreement = Agreement(
        len(found.shortfalls), int((found.shortfalls < MARGIN).sum()), np.arange(n_chains)
    )
    return starts, agreement, _modes(states, scores) if can_jump and len(shares) > 1 else None


def _modes(states: EMState, scores: Float[NDArray, " modes"]) -> Modes:
    # Always the same number of slots, so that the sweep's compiled shape is the same. Spare ones
    # go to the highest modes, between which most jumps happen.
    every = np.arange(len(scores))
    is_high = scores >= scores[1] - 2
    slots = np.r_[every, np.resize(every[is_high], MOST_OPTIMA - len(every))]
    return take(Modes(states.parameters, states.log_likelihood), slots)
