"""Find optima at a cost that does not grow with N: short EM runs on a sample of the rows."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.inference import rearrange
from jaxgmm.inference.driver import Driver, Outcome, Schedule
from jaxgmm.inference.em import EM, EMState, Status
from jaxgmm.inference.kernel import Kernel
from jaxgmm.inference.placement import gather_from_hosts, place, spans_hosts
from jaxgmm.inference.seeding import seed_parameters
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters, Units
from jaxgmm.model.precision import LADDERS
from jaxgmm.model.prior import Prior, standard_prior
from jaxgmm.model.problem import Problem
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import concatenate, take
from jaxgmm.shapes import Array, Float, Int, NDArray

MODE_MARGIN = 15
"""An optimum more than this far below the best holds no posterior mass to speak of."""

_STEPS = 50
_TOL = 1e-5
_BUDGET_NANOSECONDS = 2e9
_POOL_ROWS = 4096
_LINEAGES = 3
_PATIENCE = 2


class Found(NamedTuple):
    """Where some runs ended."""

    parameters: Parameters
    scores: Float[NDArray, " C"]
    """Minus infinity for a run that failed."""

    @classmethod
    def of(cls, states: EMState) -> "Found":
        sound = (states.status <= Status.OUT_OF_STEPS) & np.isfinite(states.objective)
        return cls(states.parameters, np.where(sound, states.objective, -np.inf))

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


def draw_seeds(
    driver: Driver, key: random.Key, styles: Int[NDArray, " C"], n_alive: int | None = None
) -> Parameters:
    kernel = driver.kernel
    chains = (
        random.subkeys(key, len(styles)),
        styles,
        np.full_like(styles, n_alive or kernel.n_components),
    )
    return driver.map(_seed_group, (kernel.structure, kernel.n_components), chains)


def _seed_group(
    model: tuple[Structure, int], chains: tuple[Array, ...], problem: Problem
) -> Parameters:
    return jax.vmap(partial(seed_parameters, *model), (problem.chain_axis, 0, 0, 0))(
        problem, *chains
    )


def map_problem(problem: Problem) -> Problem:
    """With a concentration for which a mode exists."""
    assert problem.prior is not None
    initial = problem.prior.initial
    initial = initial._replace(concentration=np.maximum(initial.concentration, 1))
    return problem._replace(prior=problem.prior._replace(initial=initial, concentration_rate=None))


def pool_size(kernel: Kernel, n_columns: int) -> int:
    return max(_POOL_ROWS, 8 * kernel.n_components * (kernel.structure.width(n_columns) + 1))


def _affordable(kernel: Kernel, n_rows: int, n_columns: int) -> int:
    return int(_BUDGET_NANOSECONDS / (_STEPS * kernel.step_cost(n_rows, n_columns)))


def sample_rows(table: Table, size: int, units: Units, key: random.Key) -> Table:
    x = table.values
    if len(x) <= 2 * size:
        return table
    # A lightweight coreset (Bachem, Lucic and Krause, 2018): favouring distant rows keeps the
    # small, far clusters that a uniform sample would miss.
    pieces = np.array_split(x, x.size // 2**16 + 1)
    distances = np.concatenate(
        [
            np.nan_to_num(units.standardise(piece) ** 2, copy=False) @ np.ones(x.shape[1])
            for piece in pieces
        ]
    )
    weights = np.ones(len(x)) if table.weights is None else table.weights
    chances = weights * (1 + distances / max(np.average(distances, weights=weights), 1e-300))
    chances *= size / chances.sum()
    if table.labels is not None:  # a few known rows decide which component is which
        chances += 50 / np.bincount(table.labels + 1)[table.labels + 1]
    rng = np.random.default_rng(key)
    # Drawn by one race, so that the size, and with it the compiled shape, is always the same.
    times = rng.random(len(x)) / chances
    order = np.argpartition(times, size)
    chosen = order[:size]
    weights = weights[chosen] / np.minimum(chances[chosen] * times[order[size]], 1)
    return replace(table.take(chosen), weights=weights / weights.mean())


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
