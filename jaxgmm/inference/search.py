"""Find optima at a cost that does not grow with N: short EM runs on a sample of the rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from jaxgmm.inference import rearrange
from jaxgmm.inference.driver import Driver
from jaxgmm.inference.em import EM, EMState
from jaxgmm.inference.em_runs import Found, draw_seeds, map_problem, run_em
from jaxgmm.inference.kernel import Kernel
from jaxgmm.inference.placement import gather_from_hosts, place, spans_hosts
from jaxgmm.inference.pool import pool_size, sample_rows
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import LADDERS
from jaxgmm.model.prior import Prior, standard_prior
from jaxgmm.model.problem import Problem
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, take
from jaxgmm.shapes import Float, Int, NDArray

MODE_MARGIN = 15
"""An optimum more than this far below the best holds no posterior mass to speak of."""

_STEPS = 50
_TOL = 1e-5
_BUDGET_NANOSECONDS = 2e9
_LINEAGES = 3
_PATIENCE = 2


def _affordable(kernel: Kernel, n_rows: int, n_columns: int) -> int:
    return int(_BUDGET_NANOSECONDS / (_STEPS * kernel.step_cost(n_rows, n_columns)))


@dataclass(frozen=True)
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
        em = EM(kernel.n_components, covariance_type=kernel.covariance_type)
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
        return cls(
            em,
            map_problem(problem._replace(prior=prior)),
            pool,
            is_whole,
            kernel.structure,
            devices,
            n_alive,
        )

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
        if (
            (self.agree(found.scores) and not force)
            or n_alive < 3
            or self.problem.fixed.means is not None
        ):
            return take(found, leaders[:1]), np.empty(0)
        rng, met = np.random.default_rng(key), []
        ends: list[float] = []
        n_proposals = int(np.clip(2 * n_alive, 16, max(self.affordable, 16)))
        for leader in leaders[np.isfinite(found.scores[leaders])]:
            current, stalled = take(found, leader), 0
            for _ in range(int(np.clip(3 * self.affordable / n_proposals, 2, 30))):
                # A lineage that has joined an earlier one would only repeat its work.
                if stalled == _PATIENCE or any(
                    abs(current.scores - end) < self.resolution for end in ends
                ):
                    break
                proposals = rearrange.split_and_merge(
                    self.em.structure, current.parameters, n_proposals, rng
                )
                tried = self.climb(self._with_fixed(proposals))
                met.append(take(tried, tried.scores > current.scores - self.margin))
                stalled = (
                    0 if tried.scores.max() > current.scores + self.resolution else stalled + 1
                )
                if tried.scores.max() > current.scores:
                    current = take(tried, tried.scores.argmax())
            ends.append(current.scores)
        return concatenate([take(found, leaders[:1]), *met]), np.array(ends)

    def prune(self, best: Parameters, log_concentration: float) -> Found:
        """Merge components one by one, scoring each count by a Laplace approximation."""
        n_columns = self.pool.values.shape[1]
        sizes = [
            EM(k, covariance_type=self.em.covariance_type).n_parameters(n_columns) for k in (1, 2)
        ]
        price = (sizes[1] - sizes[0]) / 2 * np.log(self.pool.total_weight) - log_concentration
        levels, proposals = [], take(best, None)
        while True:
            states = self.states(proposals)
            sound = np.isfinite(Found.of(states).scores)
            scores = np.where(
                sound, states.log_likelihood, -np.inf
            ) - price * states.parameters.alive.sum(1)
            levels.append(take(Found(states.parameters, scores), [scores.argmax()]))
            current = take(levels[-1].parameters, 0)
            recent = max(level.scores[0] for level in levels[-3:])
            if current.alive.sum() == 1 or recent < max(level.scores[0] for level in levels):
                return concatenate(levels)
            proposals = rearrange.merges(self.em.structure, current, 4)

    def to_target(self, parameters: Parameters) -> Parameters:
        """Undo the use of diagonal covariances for a search that was too costly otherwise."""
        if self.em.structure == self.target:
            return parameters
        weights = np.exp(parameters.log_weights).T[..., None] + 1e-300
        variances = np.swapaxes(parameters.whitener, 0, 1) ** -2
        pooled = self.target.pool_components(weights * variances) / self.target.pool_components(
            weights
        )
        return parameters._replace(
            whitener=self.target.from_diagonal(np.swapaxes(pooled, 0, 1) ** -0.5)
        )

    def _with_fixed(self, parameters: Parameters) -> Parameters:
        held = parameters.replace_fixed(self.problem.fixed)
        return jax.tree.map(lambda a, like: np.broadcast_to(a, like.shape), held, parameters)

    def states(self, starts: Parameters, tol: float = _TOL) -> EMState:
        n_steps = _STEPS if tol == _TOL else 10 * _STEPS
        states = run_em(self._driver(len(starts.means)), starts, n_steps, tol).checkpoint.states
        # Hosts must take the same decisions, even if their hardware rounds differently.
        return take(gather_from_hosts(states), 0) if spans_hosts(self.devices) else states

    @cached_property
    def _drivers(self) -> list[Driver]:
        return []

    def _driver(self, count: int) -> Driver:
        """Sized by the first batch of runs. Later batches reuse its compiled loop."""
        if not self._drivers:
            devices = self.devices and tuple(
                d for d in self.devices if d.process_index == jax.process_index()
            )
            placement = place(self.em, self.pool.values.shape, count, devices)
            # Only a costly search gains more from float32 than a second compilation would lose.
            ladder = LADDERS[
                None if self.affordable < 2 * count and self.affordable < 100 else "float64"
            ]
            self._drivers.append(
                Driver(self.em, placement.load(self.problem, self.pool), placement, ladder)
            )
        return self._drivers[0]
