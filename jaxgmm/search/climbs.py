"""Batches of seeds and of climbs, and where they ended."""

from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.kernels.em import EMState, Status
from jaxgmm.kernels.seeding import seed_parameters
from jaxgmm.model.constraint import Constraint
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.target import Target
from jaxgmm.numerics.arrays import repeat, take
from jaxgmm.runtime.driver import Checkpoint, Driver, Schedule
from jaxgmm.runtime.stages import Batch, Stage, Work
from jaxgmm.search.policy import same_score
from jaxgmm.shapes import Array, Float, Int, NDArray

_FEWEST_STEPS = 8


class Starts(NamedTuple):
    parameters: Parameters
    hyper: Hyper | None
    constraint: Constraint | None = None
    """If it is not the model's own."""

    @classmethod
    def of(cls, states: EMState) -> "Starts":
        return cls(states.parameters, states.hyper, states.constraint)


class Limits(NamedTuple):
    max_iter: Array
    tol: Array
    min_iter: Array = 0


class Polished(NamedTuple):
    states: EMState
    histories: Float[NDArray, "C steps"]
    first: Parameters
    """After one step."""


def draw_seeds(
    stage: Stage, keys: Int[NDArray, "C 2"], styles: Int[NDArray, " C"], n_alive: Array
) -> Work[Parameters]:
    return (yield Batch(stage, _draw_seeds, (keys, styles, np.full_like(styles, n_alive))))


def climb(stage: Stage, starts: Starts, limits: Limits) -> Work[EMState]:
    """Run from each start. A last step scores the parameters that `max_iter` steps reached."""
    return (yield Batch(stage, _climb, _limited(starts, limits)))


def polish(stage: Stage, starts: Starts, limits: Limits) -> Work[Polished]:
    """`climb`, with a record of the way."""
    return (yield Batch(stage, _polish, _limited(starts, limits)))


def scores_of(states: EMState) -> Float[NDArray, " C"]:
    """Minus infinity for a run that failed."""
    is_whole = (states.status <= Status.OUT_OF_STEPS) & np.isfinite(states.objective)
    return np.where(is_whole, states.objective, -np.inf)


def distinct(
    parameters: Parameters,
    counts: Float[NDArray, "C K"],
    scores: Float[NDArray, " C"],
    votes: Int[NDArray, " C"],
    most: int,
    ranks: Float[NDArray, " C"] | None = None,
) -> tuple[Int[NDArray, " optima"], Int[NDArray, " optima"]]:
    """The best run at each optimum, best first, and the votes of all that reached it.

    `ranks` can give another order than the scores'.
    """
    left = np.argsort(-(scores if ranks is None else ranks), kind="stable")
    left = left[np.isfinite(scores[left])]
    leaders: list[int] = []
    totals = []
    if len(left):
        total = max(counts[left[0]].sum(), 1)
        outline = outlines(np.nan_to_num(counts / total), np.nan_to_num(parameters.means))
    while len(left) and len(leaders) < most:
        same = abs(scores[left[0]] - scores[left]) < same_score(total)
        same &= abs(outline[left] - outline[left[0]]).max(1) < 0.05
        leaders.append(left[0])
        totals.append(votes[left[same]].sum())
        left = left[~same]
    return np.array(leaders, int), np.array(totals, int)


def outlines(
    weights: Float[NDArray, "C K"], means: Float[NDArray, "C K D"]
) -> Float[NDArray, "C F"]:
    """Sorted, so that labels do not matter; means tell apart mirror images of equal score."""
    moments = np.sort(weights[..., None] * np.arcsinh(means), axis=1)
    return np.hstack([np.sort(weights), moments.reshape(len(means), -1)])


def _draw_seeds(driver: Driver, runs: tuple[NDArray, ...]) -> Parameters:
    return driver.map(_seed, runs)


def _seed(run: tuple[Array, ...], target: Target) -> Parameters:
    return seed_parameters(target, *run)


def _limited(starts: Starts, limits: Limits) -> tuple[Starts, Limits]:
    typed = Limits(np.int32(limits.max_iter), np.float64(limits.tol), np.int32(limits.min_iter))
    return starts, repeat(typed, len(starts.parameters.means))


def _begin(driver: Driver, starts: Starts, limits: Limits) -> Checkpoint:
    checkpoint = driver.start(np.zeros((len(limits.tol), 2), np.uint32), *starts)
    return checkpoint._replace(states=checkpoint.states._replace(**limits._asdict()))


def _climb(driver: Driver, runs: tuple[Starts, Limits]) -> EMState:
    return _run_out(driver, _begin(driver, *runs))[0]


def _polish(driver: Driver, runs: tuple[Starts, Limits]) -> Polished:
    first = driver.run(_begin(driver, *runs), Schedule(0, 1))
    states, later = _run_out(driver, first.checkpoint, keeps_history=True)
    histories = np.hstack([first.records, *later])
    return Polished(states, histories, first.checkpoint.states.parameters)


def _run_out(
    driver: Driver, checkpoint: Checkpoint, keeps_history: bool = False
) -> tuple[EMState, list[Float[NDArray, "C _"]]]:
    """A group runs as long as its slowest member. So while groups wait for a worker, the runs that
    go on are regrouped, at fixed steps, which keeps the results independent of the clock."""
    chains, step, histories = jax.tree.map(np.array, checkpoint.chains), int(checkpoint.step), []
    states, placement = chains[0], driver.placement
    end = int(states.max_iter.max()) + 1
    while step < end and len(going := np.flatnonzero(states.status == Status.RUNNING)):
        is_crowded = len(going) > placement.group_size * placement.n_workers
        count = min(max(step // 2, _FEWEST_STEPS) if is_crowded else end, end - step)
        schedule = Schedule(0, count) if keeps_history else Schedule(count, 0)
        ended, records = driver.of_chains(going).run(
            Checkpoint.at(step, take(chains, going)), schedule
        )
        for whole, part in zip(*map(jax.tree.leaves, (chains, ended.chains)), strict=True):
            whole[going] = part
        histories.append(np.zeros((len(states.status), records.shape[1])))
        histories[-1][going], step = records, step + count
    return states, histories
