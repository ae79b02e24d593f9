"""Good starts at a cost that does not grow with N: short EM runs on a sample of the rows."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxgmm.inference.driver import Driver, Outcome, Schedule
from jaxgmm.inference.em import EM, EMState, Status
from jaxgmm.inference.kernel import Kernel
from jaxgmm.inference.placement import place
from jaxgmm.inference.seeding import N_STYLES, seed_parameters
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters, Units
from jaxgmm.model.precision import LADDERS
from jaxgmm.model.problem import Problem
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.shapes import Array, Int, NDArray

_SEARCH_STEPS = 50
_SEARCH_TOL = 1e-5
_SEARCH_NANOSECONDS = 2e9


def make_pool(kernel: Kernel, table: Table, units: Units, key: random.Key) -> Table:
    """The rows to search on: the table itself if it is small, or else a weighted sample."""
    x = table.values
    size = max(4096, 8 * kernel.n_components * (kernel.structure.width(x.shape[1]) + 1))
    if len(x) <= 2 * size:
        return table
    # A lightweight coreset (Bachem, Lucic and Krause, 2018): favouring distant rows keeps the
    # small, far clusters that a uniform sample would miss.
    pieces = np.array_split(x, x.size // 2**18 + 1)
    distances = np.concatenate([np.nansum(units.standardise(piece) ** 2, 1) for piece in pieces])
    weights = np.ones(len(x)) if table.weights is None else table.weights
    chances = weights * (1 + distances / max(np.average(distances, weights=weights), 1e-300))
    chances *= size / chances.sum()
    if table.labels is not None:  # a few known rows decide which component is which
        chances += 50 / np.bincount(table.labels + 1)[table.labels + 1]
    chosen = np.flatnonzero(np.random.default_rng(key).random(len(x)) < chances)
    weights = weights[chosen] / np.minimum(chances[chosen], 1)
    return replace(table.take(chosen), weights=weights / weights.mean())


def run_em(
    driver: Driver, starts: Parameters, max_iter: int, tol: float, progress: bool | None = False
) -> Outcome:
    """Run EM from each start. A last step scores the parameters that `max_iter` steps reached."""
    count = len(starts.means)
    checkpoint = driver.start(np.zeros((count, 2), np.uint32), starts)
    limits = {"max_iter": np.full(count, max_iter, np.int32), "tol": np.full(count, float(tol))}
    checkpoint = checkpoint._replace(states=checkpoint.states._replace(**limits))
    outcome = driver.run(checkpoint, Schedule(0, max_iter + 1), progress)
    if outcome.interrupted:
        raise KeyboardInterrupt
    return outcome


def draw_seeds(driver: Driver, key: random.Key, styles: Int[NDArray, " C"]) -> Parameters:
    kernel, placement = driver.kernel, driver.placement
    seed_group = placement.program(_seed_group, kernel.structure, kernel.n_components)
    return placement.map(seed_group, (random.subkeys(key, len(styles)), styles), driver.problem)


def _seed_group(
    structure: Structure, n_components: int, chains: tuple[Array, Array], problem: Problem
) -> Parameters:
    keys, styles = chains
    seed = partial(seed_parameters, structure, n_components)
    return jax.vmap(seed, (0, None, 0))(keys, problem, styles)


def affordable_searches(kernel: Kernel, pool: Table) -> int:
    return int(_SEARCH_NANOSECONDS / (_SEARCH_STEPS * kernel.step_cost(*pool.values.shape)))


def search(
    kernel: Kernel, problem: Problem, pool: Table, key: random.Key, styles: Int[NDArray, " C"]
) -> EMState:
    """Short MAP runs from fresh seeds. The problem's prior keeps them from collapsing."""
    assert problem.prior is not None
    prior = problem.prior._replace(concentration=np.maximum(problem.prior.concentration, 1))
    em = EM(kernel.n_components, covariance_type=kernel.covariance_type)
    placement = place(em.structure, em.n_components, pool.values.shape, len(styles))
    driver = Driver(
        em, placement.load(problem._replace(prior=prior), pool), placement, LADDERS["float64"]
    )
    outcome = run_em(driver, draw_seeds(driver, key, styles), _SEARCH_STEPS, _SEARCH_TOL)
    states = outcome.checkpoint.states
    usable = (states.status <= Status.OUT_OF_STEPS) & np.isfinite(states.objective)
    return states._replace(objective=np.where(usable, states.objective, -np.inf))


def chain_starts(
    kernel: Kernel, problem: Problem, pool: Table, key: random.Key, n_chains: int
) -> Parameters:
    """For each chain, the best of its own searches, so that chains stay independent."""
    tries = int(np.clip(affordable_searches(kernel, pool) // n_chains, 2, 8))
    found = search(kernel, problem, pool, key, np.tile(np.arange(tries) % N_STYLES, n_chains))
    best = found.objective.reshape(n_chains, tries).argmax(1)
    return take(found.parameters, np.arange(n_chains) * tries + best)
