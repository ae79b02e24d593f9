"""Tune the moves that sum the labels out, and keep those that pay.

Trials run on copies of the chains, and are judged by counted work.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.kernels.em import EMState
from jaxgmm.kernels.marginal.move import Tally
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.target import Marginal, Moves
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, repeat, take
from jaxgmm.runs.budget import Costs
from jaxgmm.runtime.driver import Checkpoint, Schedule
from jaxgmm.runtime.hosts import agreed
from jaxgmm.runtime.stages import Stage, Work, advance
from jaxgmm.search import climbs, laplace
from jaxgmm.search.climbs import Starts
from jaxgmm.search.finder import Search
from jaxgmm.search.policy import CHAIN_TEMPERATURE, MARGIN
from jaxgmm.shapes import Float, NDArray

MOST_MODES = 16
_N_SWEEPS = 8000
"""About what the climbs and the trials are worth."""
_MOST_CHAINS, _N_DRAWS = 16, 48
"""The chains that trials copy, and the earlier draws that are climbed from."""
_N_MOVES, _N_JUMPS = 12, 48
"""For each chain in a trial."""
_ACCEPTANCE, _QUARTER_TURN, _MOST_LEAPFROG = 0.7, 1.5, 32
_CLEAR_LEAD = 1.3
"""By which HMC under the first mode's approximation must beat that under the nearest one's."""
_LEAST_GAIN = 2
"""Of HMC over sweeps, for equal work."""
_LEAST_JUMP_ACCEPTANCE = 1e-3


def slowness(parameters: Parameters) -> float:
    """From a few successive draws: a low estimate of the worst parameter's autocorrelation time."""
    n_chains, n_draws = parameters.means.shape[:2]
    means = parameters.means.reshape(n_chains, n_draws, -1)
    values = np.dstack([np.exp(parameters.log_weights), means])
    steps = np.square(np.diff(values, axis=1)).mean(1)
    ratios = np.divide(values.var(1), steps, out=np.zeros_like(steps), where=steps > 0)
    return 4 * np.sort(ratios, axis=1)[:, -1].mean() - 1


def tune(
    search: Search,
    stage: Stage,
    checkpoint: Checkpoint,
    draws: Parameters | None,
    costs: Costs,
    most_modes: int,
) -> Work[Marginal | None]:
    """Modes come from where the chains are, from their `draws`, and from `stage.moves`."""
    n_chains = len(checkpoint.keys)
    chains = np.linspace(0, n_chains - 1, min(n_chains, _MOST_CHAINS)).round().astype(int)
    states, keys, levels = take(checkpoint.chains, chains)
    starts = _places(stage, Starts(states.parameters, states.hyper), draws, chains)
    optima, shares = yield from _modes(search, *starts, most_modes)
    if not len(shares):  # every climb collapsed
        return None
    arithmetic = stage.arithmetics.options[levels.max()]
    approximations = yield from laplace.approximate(
        replace(stage, moves=Moves()), arithmetic, optima
    )
    # One mode or the most, so that there are only two programs.
    slots = np.arange(1 if len(shares) == 1 else MOST_MODES)
    untuned = Marginal(
        take(agreed(approximations, stage.devices), slots % len(shares)),
        np.pad(shares, (0, len(slots) - len(shares))),
        interval=np.int32(1),
        moves_in_cycle=np.array([1, 0], np.int32),
        step_size=np.float64(0),
        n_leapfrog=np.int32(1),
        n_hmc_modes=np.int32(len(slots)),
    )
    keys = keys + random.sibling_key(np.zeros(2, np.uint32), random.Sibling.TRIAL)[None]
    trials = _Trials(stage, Checkpoint(states, keys, levels, checkpoint.step))
    best = bounded = yield from _tune_hmc(trials, untuned, costs)
    if len(shares) > 1:
        unbounded = yield from _tune_hmc(trials, untuned._replace(n_hmc_modes=np.int32(1)), costs)
        best = unbounded if unbounded.speed > _CLEAR_LEAD * best.speed else best
    hmc = best.marginal
    hmc_cost, jump_cost = (costs.move(hmc, is_jump) / costs.sweep for is_jump in (False, True))
    n_hmc, n_jumps = int(best.speed > _LEAST_GAIN * 2 / costs.sweep), 0
    if len(shares) > 1:
        jumps = untuned._replace(moves_in_cycle=np.array([0, 1], np.int32))
        tally = yield from trials.run(jumps, _N_JUMPS)
        # As much work as HMC, or less if that passes between the modes too.
        share = 1 if best is bounded else 1 / 4
        if tally.acceptance > _LEAST_JUMP_ACCEPTANCE:
            n_jumps = math.ceil(share * hmc_cost / jump_cost)
    if not n_hmc and not n_jumps:
        return None
    # Sweeps keep a fifth of the work beside HMC, and a third beside jumps alone.
    cost = np.average([hmc_cost, jump_cost], weights=[n_hmc, n_jumps])
    interval = max(round(cost / (4 if n_hmc else 2)), 1)
    return hmc._replace(
        interval=np.int32(interval), moves_in_cycle=np.array([n_hmc, n_jumps], np.int32)
    )


def work_of(costs: Costs, n_modes: int) -> float:
    return _N_SWEEPS * costs.sweep + n_modes * costs.approximation


def with_tally(checkpoint: Checkpoint, marginal: Marginal | None) -> Checkpoint:
    """With states of the form that these moves need."""
    tally = None if marginal is None else Tally(*np.zeros((2, len(checkpoint.keys))))
    return checkpoint._replace(states=checkpoint.states._replace(tally=tally))


def _places(
    stage: Stage, current: Starts, draws: Parameters | None, chains: NDArray
) -> tuple[Starts, NDArray]:
    """Where to climb from, and how many draws each place stands for."""
    parts, visits = [current], [np.ones(len(chains), int)]
    if draws is not None:
        draws = take(draws, chains)
        owners, times, sizes = _unlike_draws(draws)
        parts.append(Starts(take(draws, (owners, times)), take(current.hyper, owners)))
        visits.append(sizes)
    if (modes := stage.moves.modes) is not None:
        visits.append(np.zeros(len(modes.log_normalisers), int))
        parts.append(Starts(modes.parameters, take(current.hyper, visits[-1])))
    return agreed((concatenate(parts), np.concatenate(visits)), stage.devices)


def _unlike_draws(draws: Parameters) -> tuple[NDArray, NDArray, NDArray]:
    """Chains and times of draws that each lie farthest from those before, which finds rare modes
    too; and how many draws lie nearest to each."""
    _, n_draws, *shape = draws.means.shape
    weights = np.exp(draws.log_weights).reshape(-1, shape[0])
    outlines = climbs.outlines(weights, draws.means.reshape(-1, *shape))
    outlines /= np.median(abs(np.diff(outlines, axis=0)), axis=0) + 1e-12
    chosen, nearest, gaps = [0], np.zeros(len(outlines), int), np.full(len(outlines), np.inf)
    for place in range(_N_DRAWS):
        distances = np.square(outlines - outlines[chosen[place]]).sum(1)
        nearest[distances < gaps], gaps = place, np.minimum(gaps, distances)
        chosen.append(int(gaps.argmax()))
    chains, times = np.divmod(chosen[:-1], n_draws)
    return chains, times, np.bincount(nearest, minlength=_N_DRAWS)


def _modes(
    search: Search, starts: Starts, visits: NDArray, most: int
) -> Work[tuple[EMState, Float[NDArray, " modes"]]]:
    """The bound misjudges the mass of a mode whose clusters overlap, so visits count too."""
    assert starts.hyper is not None
    hyper = starts.hyper._replace(
        concentration=repeat(search.model.weights.concentration, len(visits))
    )
    states = yield from search.climb_on(search.exact, starts._replace(hyper=hyper))
    scores = climbs.scores_of(states)
    chosen, visits = climbs.distinct(states.parameters, states.counts, scores, visits, len(scores))
    shortfalls = scores.max() - scores[chosen]
    parts = np.exp(-shortfalls / CHAIN_TEMPERATURE), np.sqrt(visits)
    shares = np.sum([part / max(part.sum(), 1) for part in parts], 0)
    kept = np.flatnonzero((visits > 0) | (shortfalls < MARGIN))
    kept = kept[np.argsort(-shares[kept], kind="stable")[:most]]
    return take(states, chosen[kept]), shares[kept] / shares[kept].sum()


class _Trials:
    def __init__(self, stage: Stage, checkpoint: Checkpoint) -> None:
        self.stage, self.checkpoint = stage, checkpoint

    def run(self, marginal: Marginal, n_steps: int) -> Work[Tally]:
        """The mean for a move."""
        stage = replace(self.stage, moves=self.stage.moves._replace(marginal=marginal))
        outcome = yield from advance(
            stage, with_tally(self.checkpoint, marginal), Schedule(n_steps, 0)
        )
        self.checkpoint = outcome.checkpoint
        tally = jax.tree.map(lambda sums: sums.mean() / n_steps, self.checkpoint.states.tally)
        return agreed(tally, stage.devices)


class _Tried(NamedTuple):
    marginal: Marginal
    tally: Tally
    speed: float
    """Squared distance for a unit of work."""


def _tune_hmc(trials: _Trials, untuned: Marginal, costs: Costs) -> Work[_Tried]:
    """First the step size, then the length."""

    def attempt(step_size: float, n_leapfrog: int) -> Work[_Tried]:
        marginal = untuned._replace(
            step_size=np.float64(step_size), n_leapfrog=np.int32(n_leapfrog)
        )
        tally = yield from trials.run(marginal, _N_MOVES)
        return _Tried(marginal, tally, tally.squared_distance / costs.move(marginal))

    # The error in energy grows with the number of coordinates times the step size to the fourth.
    n_leapfrog, tried = max(math.ceil(costs.n_coordinates**0.25), 3), []
    for factor in (1, 2):
        best = yield from attempt(_QUARTER_TURN / (factor * n_leapfrog), factor * n_leapfrog)
        tried.append(best)
        if best.tally.acceptance > _ACCEPTANCE:
            break
    else:
        best = max(tried, key=lambda one: one.speed)
    # On a Gaussian, twice the length gives twice the squared distance, and on a ridge four times.
    while (n_leapfrog := 2 * int(best.marginal.n_leapfrog)) <= _MOST_LEAPFROG:
        longer = yield from attempt(best.marginal.step_size, n_leapfrog)
        if longer.tally.squared_distance < 2.4 * best.tally.squared_distance:
            break
        best = longer
    return best
