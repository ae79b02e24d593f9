"""Batches of EM runs: their seeds, and where they ended."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.inference.driver import Checkpoint, Driver, Outcome, Schedule
from jaxgmm.inference.em import EMState, Status
from jaxgmm.inference.seeding import seed_parameters
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.problem import Problem
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.shapes import Array, Float, Int, NDArray


class Found(NamedTuple):
    """Where some runs ended."""

    parameters: Parameters
    scores: Float[NDArray, " C"]
    """Minus infinity for a run that failed."""

    @classmethod
    def of(cls, states: EMState) -> "Found":
        sound = (states.status <= Status.OUT_OF_STEPS) & np.isfinite(states.objective)
        return cls(states.parameters, np.where(sound, states.objective, -np.inf))

    def best_of_each(self, n_sets: int) -> "Found":
        return take(self, best_of_each(self.scores, n_sets))

    def distinct(
        self, resolution: float, votes: Int[NDArray, " C"] | None = None, most: int = 256
    ) -> tuple[Int[NDArray, " optima"], Int[NDArray, " optima"]]:
        """The best run at each optimum, best first, and how many runs reached it."""
        log_weights, means, _ = self.parameters
        weights = np.exp(log_weights)
        # Sorted, so that labels do not matter; means tell apart mirror images of equal score.
        outline = np.hstack(
            [np.sort(weights), np.sort(weights[..., None] * means, axis=1).reshape(len(means), -1)]
        )
        votes = np.ones(len(weights), int) if votes is None else votes
        left = np.argsort(-self.scores, kind="stable")[: np.isfinite(self.scores).sum()]
        leaders: list[int] = []
        totals = []
        while len(left) and len(leaders) < most:
            same = self.scores[left[0]] - self.scores[left] < resolution
            same &= abs(outline[left] - outline[left[0]]).max(1) < 0.05
            leaders.append(left[0])
            totals.append(votes[left[same]].sum())
            left = left[~same]
        return np.array(leaders, int), np.array(totals, int)


def best_of_each(scores: Float[NDArray, " C"], n_sets: int) -> Int[NDArray, " n_sets"]:
    """Where the highest score of each equal set of consecutive runs lies."""
    sets = scores.reshape(n_sets, -1)
    return np.arange(n_sets) * sets.shape[1] + sets.argmax(1)


def start_em(driver: Driver, starts: Parameters, max_iter: int, tol: float) -> Checkpoint:
    count = len(starts.means)
    checkpoint = driver.start(np.zeros((count, 2), np.uint32), starts)
    limits = {"max_iter": np.full(count, max_iter, np.int32), "tol": np.full(count, float(tol))}
    return checkpoint._replace(states=checkpoint.states._replace(**limits))


def advance_em(
    driver: Driver, checkpoint: Checkpoint, n_steps: int, progress: bool | None = False
) -> Outcome:
    outcome = driver.run(checkpoint, Schedule(0, n_steps), progress)
    if outcome.interrupted:
        raise KeyboardInterrupt
    return outcome


def run_em(
    driver: Driver, starts: Parameters, max_iter: int, tol: float, progress: bool | None = False
) -> Outcome:
    """Run EM from each start. A last step scores the parameters that `max_iter` steps reached."""
    return advance_em(driver, start_em(driver, starts, max_iter, tol), max_iter + 1, progress)


def draw_seeds(
    driver: Driver, key: random.Key, styles: Int[NDArray, " C"], n_alive: int | None = None
) -> Parameters:
    kernel = driver.kernel
    sizes = np.full_like(styles, n_alive or kernel.n_components)
    chains = random.subkeys(key, len(styles)), styles, sizes
    return driver.map(_seed_group, (kernel.structure, kernel.n_components), chains)


def _seed_group(
    model: tuple[Structure, int], chains: tuple[Array, ...], problem: Problem
) -> Parameters:
    seed_each = jax.vmap(partial(seed_parameters, *model), (problem.chain_axis, 0, 0, 0))
    return seed_each(problem, *chains)


def map_problem(problem: Problem) -> Problem:
    """With a concentration for which a mode exists."""
    assert problem.prior is not None
    initial = problem.prior.initial
    initial = initial._replace(concentration=np.maximum(initial.concentration, 1))
    return problem._replace(prior=problem.prior._replace(initial=initial, concentration_rate=None))
