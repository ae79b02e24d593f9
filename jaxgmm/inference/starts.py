"""Where chains start, and which modes they may jump between."""

from typing import NamedTuple

import numpy as np

from jaxgmm.inference import pruning
from jaxgmm.inference.em import EMState
from jaxgmm.inference.em_runs import Found
from jaxgmm.inference.pruning import Polisher
from jaxgmm.inference.search import MODE_MARGIN, Search
from jaxgmm.inference.seeding import N_STYLES
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.problem import Modes, Problem
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, take
from jaxgmm.shapes import Float, Int, NDArray

_MOST_MODES = 8
_SAME_OPTIMUM = 0.5


class Ancestry(NamedTuple):
    """How independent the starts were."""

    n_searches: int
    n_agreeing: int
    """Searches that ended, each on its own, close to the best optimum."""
    n_moved: int
    """Chains whose own search ended far below, and which began from another's result."""
    order: Int[NDArray, " C"]
    """The chains, listed so that those which began alike are neighbours."""


class Starts(NamedTuple):
    parameters: Parameters
    ancestry: Ancestry | None = None
    modes: Modes | None = None


def find_starts(
    search: Search, problem: Problem, key: random.Key, n_chains: int, polisher: Polisher
) -> Starts:
    """Give each chain the best of its own searches, unless that is far below the best of all."""
    seed_key, improve_key = random.subkeys(key, 2)
    tries = int(np.clip(search.affordable // n_chains, 2, max(8, 32 // n_chains)))
    found = search.from_seeds(seed_key, np.tile(np.arange(tries) % N_STYLES, n_chains))
    own, own_scores = found.best_of_each(n_chains)
    own = search.to_target(own)
    if not np.isfinite(found.scores).any():  # the sampler's own steps will name the trouble
        return Starts(own)
    if pruning.is_sparse(problem):
        n_paths = np.clip(search.affordable // 100, 2, 4) if search.is_whole else 2
        return _pruned(take(own, np.argsort(-own_scores)[:n_paths]), n_chains, problem, polisher)
    met, ends = search.improve(found, improve_key)
    met = concatenate([found, met])
    ends = np.r_[ends, np.sort(found.scores)[: len(found.scores) - len(ends)]]
    floor = met.scores.max() - search.margin
    best = search.to_target(take(met.parameters, _leaders(met, search.resolution, search.margin)))
    modes, keeps = None, own_scores >= floor
    if len(best.means) > 1:
        states = polisher.run(best)
        polished = Found.of(states)
        if len(leaders := _leaders(polished)):
            best, modes = take(polished.parameters, leaders), _modes(states, polished.scores)
        keeps &= search.is_whole  # otherwise only the polished optima are known to be good
    fallback = n_chains + np.arange(n_chains) % len(best.means)
    chosen = take(concatenate([own, best]), np.where(keeps, np.arange(n_chains), fallback))
    return Starts(chosen, _ancestry(chosen, ends, floor, int((own_scores < floor).sum())), modes)


def _pruned(starts: Parameters, n_chains: int, problem: Problem, polisher: Polisher) -> Starts:
    """Share the chains among the paths of merges that end near the best."""
    price = pruning.component_price(polisher, problem)
    paths = pruning.prune(starts, polisher, price)
    levels = [Found(path.parameters, pruning.priced(path, price)) for path in paths]
    ends = concatenate([path.best_of_each(1) for path in levels])
    floor = ends.scores.max() - MODE_MARGIN
    good = np.flatnonzero(ends.scores >= floor)
    chosen = take(ends.parameters, np.resize(good, n_chains))
    ancestry = _ancestry(chosen, ends.scores, floor, n_chains - len(good))
    return Starts(chosen, ancestry, _modes(concatenate(paths), concatenate(levels).scores))


def _leaders(
    found: Found, resolution: float = _SAME_OPTIMUM, margin: float = MODE_MARGIN
) -> Int[NDArray, " modes"]:
    leaders, _ = found.distinct(resolution, most=_MOST_MODES)
    return leaders[found.scores[leaders] >= found.scores.max() - margin]


def _modes(states: EMState, scores: Float[NDArray, " C"]) -> Modes | None:
    leaders = _leaders(Found(states.parameters, scores))
    if len(leaders) < 2:
        return None
    # Always the same number of slots, so that the sweep's compiled shape is the same. Spare ones
    # go to the highest modes, between which most jumps happen.
    is_high = scores[leaders] >= scores[leaders[1]] - 2
    slots = np.r_[leaders, np.resize(leaders[is_high], _MOST_MODES - len(leaders))]
    return take(Modes(states.parameters, states.log_likelihood), slots)


def _ancestry(
    chosen: Parameters, ends: Float[NDArray, " searches"], floor: float, n_moved: int
) -> Ancestry:
    outline = np.sort(chosen.means[..., 0] * np.exp(chosen.log_weights)).round(2)
    return Ancestry(len(ends), int((ends >= floor).sum()), n_moved, np.lexsort(outline.T))
