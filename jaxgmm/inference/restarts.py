"""EM from many starts, and the distinct optima that it finds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxgmm.inference import starts
from jaxgmm.inference.driver import Driver
from jaxgmm.inference.em import EM, EMState, Status
from jaxgmm.inference.placement import place
from jaxgmm.inference.seeding import N_STYLES
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import ladder_for
from jaxgmm.model.prior import Prior, standard_prior
from jaxgmm.model.problem import Problem
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.shapes import Float, Int, NDArray

_FINALISTS = 4
MOST_RESTARTS = 128


class Optimum(NamedTuple):
    state: EMState
    history: Float[NDArray, " steps"]
    n_restarts: int


@dataclass(frozen=True)
class Restarts:
    em: EM
    problem: Problem
    """Everything but the rows, which are laid out once the number of runs is known."""
    table: Table
    max_iter: int
    tol: float
    dtype: str | None
    progress: bool | None

    def from_start(self, start: Parameters) -> list[Optimum]:
        return self._climb(self._driver(1), take(start, None))

    def from_seeds(self, key: random.Key, n_init: int | None) -> list[Optimum]:
        """The distinct sound optima, best first."""
        em, columns = self.em, self.problem.columns
        pool_key, seed_key = random.subkeys(key, 2)
        pool = starts.make_pool(em, self.table, columns.units, pool_key)
        if n_init is None:
            affordable = np.clip(starts.affordable_searches(em, pool), N_STYLES, MOST_RESTARTS)
            n_init = 1 if em.n_components == 1 else int(affordable) // N_STYLES * N_STYLES
        styles = np.arange(n_init) % N_STYLES
        if pool is self.table:
            driver = self._driver(n_init)
            return self._climb(driver, starts.draw_seeds(driver, seed_key, styles))
        prior = self.problem.prior or standard_prior(
            Prior(), em.structure, em.n_components, columns, em.fixed or {}
        )
        found = starts.search(em, self.problem._replace(prior=prior), pool, seed_key, styles)
        if self.tol == 0:  # a set number of steps, from every start
            return self._climb(self._driver(n_init), found.parameters)
        leaders, votes = _distinct(found, len(pool.values), slack=30)
        # On the sample, the difference between two optima is only good to about sqrt(rows).
        close = found.objective[leaders] >= found.objective.max() - len(pool.values) ** 0.5
        width = min(int(close.sum()), _FINALISTS)
        driver = self._driver(width)
        for first in range(0, len(leaders), width):
            batch = slice(first, first + width)
            if optima := self._climb(driver, take(found.parameters, leaders[batch]), votes[batch]):
                return optima
        return []

    def explain_failure(self) -> str:
        """Why no run ended at a sound optimum."""
        x = self.table.values[:: len(self.table.values) // 100_000 + 1]
        x = np.where(np.isnan(x), self.problem.columns.units.centre, x)
        n_distinct, n_components = len(np.unique(x, axis=0)), self.em.n_components
        standard = self.problem.columns.units.standardise(x)
        strengths = np.linalg.svd(standard - standard.mean(0), compute_uv=False)
        if n_distinct <= n_components:
            cause = f"x has only {n_distinct} distinct rows for {n_components} components"
        elif self.em.structure.width(x.shape[1]) > 1 and strengths[-1] < 1e-5 * strengths[0]:
            cause = "some columns of x are copies or linear combinations of others, or nearly so"
        else:
            cause = "a component collapsed onto repeated values, an outlier, or too few rows"
        remedies = ["fewer components or columns", "prior=gm.Prior() for a MAP estimate"]
        if self.em.prior:
            remedies[1] = "a prior with a larger scale"
        if self.dtype == "float32":
            remedies.append("the default dtype, as float32 may be too coarse")
        return (
            f"Every EM run ended in a singular covariance: {cause}. Try {', or '.join(remedies)}."
        )

    def _driver(self, n_runs: int) -> Driver:
        placement = place(self.em.structure, self.em.n_components, self.table.values.shape, n_runs)
        rows_per_step = n_runs * len(self.table.values)
        # Among many restarts some collapse, which float32 cannot tell from its own rounding; nor
        # can it resolve a very fine tolerance.
        exacting = self.tol > 0 and (rows_per_step < 2**19 or self.tol < 1e-9)
        ladder = ladder_for(self.dtype or ("float64" if exacting else None), rows_per_step)
        return Driver(self.em, placement.load(self.problem, self.table), placement, ladder)

    def _climb(
        self, driver: Driver, parameters: Parameters, votes: Int[NDArray, " C"] | None = None
    ) -> list[Optimum]:
        outcome = starts.run_em(driver, parameters, self.max_iter, self.tol, self.progress)
        states = outcome.checkpoint.states
        leaders, votes = _distinct(states, self.table.total_weight, slack=1, votes=votes)
        return [
            Optimum(take(states, i), outcome.records[i, : states.n_iter[i] + 1].copy(), int(count))
            for i, count in zip(leaders, votes, strict=True)
        ]


def _distinct(
    states: EMState, n_rows: float, slack: float, votes: Int[NDArray, " C"] | None = None
) -> tuple[Int[NDArray, " optima"], Int[NDArray, " optima"]]:
    """The best run at each optimum, best first, and how many runs reached it."""
    sound = np.flatnonzero((states.status <= Status.OUT_OF_STEPS) & np.isfinite(states.objective))
    order = sound[np.argsort(-states.objective[sound], kind="stable")]
    weights = np.sort(np.exp(states.parameters.log_weights), axis=1)
    votes = np.ones(len(weights), int) if votes is None else votes
    leaders: list[int] = []
    totals: list[int] = []
    for run in order:
        same = states.objective[leaders] - states.objective[run] < 1e-5 * slack * n_rows
        same &= abs(weights[leaders] - weights[run]).max(1, initial=0) < 0.01 * slack**0.5
        if same.any():
            totals[same.argmax()] += votes[run]
        else:
            leaders.append(run)
            totals.append(votes[run])
    return np.array(leaders, int), np.array(totals, int)
