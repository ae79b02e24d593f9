"""Where chains start, and which modes they may jump between."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgmm.inference.em import EMState
from jaxgmm.inference.em_runs import Found
from jaxgmm.inference.search import MODE_MARGIN, Search
from jaxgmm.inference.seeding import N_STYLES
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.problem import Modes, Problem
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, take
from jaxgmm.shapes import Int, NDArray

MOST_MODES = 8
_SPARSE_CONCENTRATION = 0.5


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
    search: Search,
    problem: Problem,
    key: random.Key,
    n_chains: int,
    polish: Callable[[Parameters], EMState],
) -> Starts:
    """Give each chain the best of its own searches, unless that is far below the best of all.

    `polish` runs EM on all rows, which tells close optima apart.
    """
    seed_key, improve_key = random.subkeys(key, 2)
    tries = int(np.clip(search.affordable // n_chains, 2, max(8, 32 // n_chains)))
    found = search.from_seeds(seed_key, np.tile(np.arange(tries) % N_STYLES, n_chains))
    own = take(found, np.arange(n_chains) * tries + found.scores.reshape(n_chains, -1).argmax(1))
    if not np.isfinite(found.scores).any():  # the sampler's own steps will name the trouble
        return Starts(search.to_target(own.parameters))
    assert problem.prior is not None
    concentration = problem.prior.initial.concentration.max()
    is_sparse = (
        concentration < _SPARSE_CONCENTRATION or problem.prior.concentration_rate is not None
    )
    if is_sparse and problem.kinds is None and problem.fixed.log_weights is None:
        # Gibbs steps would take of the order of N sweeps to empty a redundant component.
        leaders = np.argsort(-own.scores)[: np.clip(search.affordable // 100, 2, 4)]
        paths = [search.prune(take(own.parameters, i), np.log(concentration)) for i in leaders]
        ends, met = np.array([path.scores.max() for path in paths]), concatenate(paths)
        own = take(
            concatenate([take(p, [p.scores.argmax()]) for p in paths]),
            np.arange(n_chains) % len(paths),
        )
        n_searches, n_shared = len(paths), n_chains - len(paths)
    else:
        met, ends = search.improve(found, improve_key)
        met, n_searches, n_shared = concatenate([found, met]), len(found.scores), 0
        ends = np.r_[ends, np.sort(found.scores)[: len(found.scores) - len(ends)]]
    floor = met.scores.max() - search.margin
    leaders, _ = met.distinct(search.resolution, most=MOST_MODES)
    best = search.to_target(take(met.parameters, leaders[met.scores[leaders] >= floor]))
    parameters, modes, keeps = search.to_target(own.parameters), None, own.scores >= floor
    if len(best.means) > 1:
        best, modes = _close_modes(best, polish)
        if not search.is_whole:  # only the polished optima are known to be good on all rows
            keeps &= False
    fallback = len(own.scores) + np.arange(n_chains) % len(best.means)
    chosen = take(concatenate([parameters, best]), np.where(keeps, np.arange(n_chains), fallback))
    outline = np.sort(chosen.means[..., 0] * np.exp(chosen.log_weights)).round(2)
    order = np.lexsort(outline.T)
    n_moved = max(int((own.scores < floor).sum()), n_shared)
    return Starts(chosen, Ancestry(n_searches, int((ends >= floor).sum()), n_moved, order), modes)


def _close_modes(
    candidates: Parameters, polish: Callable[[Parameters], EMState]
) -> tuple[Parameters, Modes | None]:
    states = polish(candidates)
    found = Found.of(states)
    leaders, _ = found.distinct(0.5)
    if not len(leaders):
        return candidates, None
    # Optima with different numbers of components are not comparable by height.
    sizes = states.parameters.alive[leaders].sum(1)
    tops = np.array([found.scores[leaders[sizes == size]].max() for size in sizes])
    leaders = leaders[found.scores[leaders] >= tops - MODE_MARGIN]
    best = take(states.parameters, leaders)
    # Always the same number of slots, so that the sweep's compiled shape is the same.
    slots = np.resize(leaders, MOST_MODES)
    modes = Modes(take(states.parameters, slots), states.log_likelihood[slots])
    return best, modes if len(leaders) > 1 else None
