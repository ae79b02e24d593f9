"""Find optima at a cost that does not grow with N: short EM runs on a sample of the rows."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.inference import rearrange
from jaxgmm.inference.driver import Driver
from jaxgmm.inference.em import EM, EMState
from jaxgmm.inference.em_runs import Found, draw_seeds, map_problem, run_em
from jaxgmm.inference.kernel import Kernel
from jaxgmm.inference.momentum import MomentumEM
from jaxgmm.inference.placement import agreed, is_local, place, spans_hosts
from jaxgmm.inference.pool import pool_size, sample_rows
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import LADDERS, SHORT_LADDER
from jaxgmm.model.prior import Prior, standard_prior
from jaxgmm.model.problem import Problem
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, take
from jaxgmm.shapes import Float, Int, NDArray


class Stopping(NamedTuple):
    max_iter: int
    tol: float


MODE_MARGIN = 15
"""An optimum more than this far below the best holds no posterior mass to speak of."""

SHORT_RUN = Stopping(30, 1e-5)
LONG_RUN = Stopping(60, 1e-7)

_BUDGET_NANOSECONDS = 1.2e9
_LINEAGES = 3
_PATIENCE = 2


def _affordable(kernel: Kernel, n_rows: int, n_columns: int) -> int:
    return int(_BUDGET_NANOSECONDS / (SHORT_RUN.max_iter * kernel.step_cost(n_rows, n_columns)))


@dataclass
class Search:
    """MAP runs, under the problem's prior or else the default one, which keeps them sound."""

    em: EM
    problem: Problem
    pool: Table
    is_whole: bool
    """Whether the pool is the whole table, and the model the caller's own."""
    target: Structure
    devices: tuple[jax.Device, ...] | None
    n_alive: int
    _first_driver: Driver | None = field(default=None, init=False)

    @classmethod
    def create(
        cls,
        kernel: Kernel,
        problem: Problem,
        table: Table,
        key: random.Key,
        devices: tuple[jax.Device, ...] | None,
        n_alive: int,
    ) -> "Search":
        em = MomentumEM(kernel.n_components, covariance_type=kernel.covariance_type)
        (n_rows, n_columns), prior = table.values.shape, problem.prior
        affordable = _affordable(em, min(n_rows, pool_size(em, n_columns)), n_columns)
        can_simplify = problem.fixed.whitener is None and problem.columns.variance.all()
        if affordable < 4 and em.structure.width(n_columns) > 8 and can_simplify:
            em, prior = replace(em, covariance_type="diag"), None
        if prior is None:
            prior = standard_prior(
                Prior(), em.structure, em.n_components, problem.columns, kernel.fixed or {}
            )
        pool = sample_rows(table, pool_size(em, n_columns), problem.columns.units, key)
        is_whole = pool is table and not spans_hosts(devices) and em.structure == kernel.structure
        problem = map_problem(problem._replace(prior=prior))
        return cls(em, problem, pool, is_whole, kernel.structure, devices, n_alive)

    @property
    def affordable(self) -> int:
        """Runs that fit in about a second."""
        return _affordable(self.em, *self.pool.values.shape)

    @property
    def resolution(self) -> float:
        """Runs to one optimum end within about this score of each other."""
        return min(1e-3 * self.pool.total_weight, 4)

    @property
    def margin(self) -> float:
        """An optimum this far below the best may still be the best on all rows, or hold mass."""
        noise = 0 if self.is_whole else self.pool.total_weight**0.5 / 2
        return MODE_MARGIN + noise

    def from_seeds(self, key: random.Key, styles: Int[NDArray, " C"]) -> Found:
        return self.climb(draw_seeds(self._driver(len(styles)), key, styles, self.n_alive))

    def climb(self, starts: Parameters) -> Found:
        return Found.of(self.states(starts))

    def agree(self, scores: Float[NDArray, " C"]) -> bool:
        """Whether so many independent runs reached the best score that it is likely the highest."""
        return bool(np.mean(scores >= scores.max() - MODE_MARGIN) >= 0.3)

    def improve(
        self, found: Found, key: random.Key, force: bool = False
    ) -> tuple[Found, Float[NDArray, " lineages"]]:
        """Split one component and merge two others (Ueda et al., 2000), while that helps.

        Returns the good optima that were met, and the score at which each lineage ended. Nothing
        is tried when enough of the searches already agree.
        """
        leaders = np.argsort(-found.scores)[:_LINEAGES]
        n_alive = found.parameters.alive[leaders[0]].sum()
        can_rearrange = n_alive >= 3 and self.problem.fixed.means is None
        if not can_rearrange or (self.agree(found.scores) and not force):
            return take(found, leaders[:1]), np.empty(0)
        rng, met = np.random.default_rng(key), []
        ends: list[float] = []
        n_proposals = int(np.clip(2 * n_alive, 16, max(self.affordable, 16)))
        for leader in leaders[np.isfinite(found.scores[leaders])]:
            current, stalled = take(found, leader), 0
            for _ in range(int(np.clip(3 * self.affordable / n_proposals, 2, 30))):
                # A lineage that has joined an earlier one would only repeat its work.
                has_joined = any(abs(current.scores - end) < self.resolution for end in ends)
                if has_joined or stalled == _PATIENCE:
                    break
                proposals = rearrange.split_and_merge(
                    self.em.structure, current.parameters, n_proposals, rng
                )
                tried = self.climb(self._with_fixed(proposals))
                met.append(take(tried, tried.scores > current.scores - self.margin))
                gain = tried.scores.max() - current.scores
                stalled = 0 if gain > self.resolution else stalled + 1
                if gain > 0:
                    current = take(tried, tried.scores.argmax())
            ends.append(current.scores)
        return concatenate([take(found, leaders[:1]), *met]), np.array(ends)

    def to_target(self, parameters: Parameters) -> Parameters:
        """Undo the use of diagonal covariances for a search that was too costly otherwise."""
        if self.em.structure == self.target:
            return parameters
        weights = np.exp(parameters.log_weights).T[..., None] + 1e-300
        variances = np.swapaxes(parameters.whitener, 0, 1) ** -2
        pool = self.target.pool_components
        pooled = np.swapaxes(pool(weights * variances) / pool(weights), 0, 1)
        return parameters._replace(whitener=self.target.from_diagonal(pooled**-0.5))

    def _with_fixed(self, parameters: Parameters) -> Parameters:
        held = parameters.replace_fixed(self.problem.fixed)
        return jax.tree.map(lambda a, like: np.broadcast_to(a, like.shape), held, parameters)

    def states(self, starts: Parameters, stopping: Stopping = SHORT_RUN) -> EMState:
        states = run_em(self._driver(len(starts.means)), starts, *stopping).checkpoint.states
        return agreed(states, self.devices)

    def _driver(self, count: int) -> Driver:
        """Sized by the first batch of runs. Later batches reuse its compiled loop."""
        if self._first_driver is None:
            own = self.devices and tuple(filter(is_local, self.devices))
            placement = place(self.em, self.pool.values.shape, count, own)
            # Only a costly search gains more from float32 than a second compilation would lose.
            ladder = LADDERS[None] if self.affordable < min(2 * count, 100) else SHORT_LADDER
            problem = placement.load(self.problem, self.pool)
            self._first_driver = Driver(self.em, problem, placement, ladder)
        return self._first_driver
