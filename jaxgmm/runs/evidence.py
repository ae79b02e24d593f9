"""The log marginal likelihood, by sequential Monte Carlo over the rows.

Particles are labellings of the rows seen so far. Each stage refreshes them by a collapsed Gibbs
sweep, then labels the next rows one by one; the product of those rows' predictive densities is
the particle's weight. Starting from the prior, this covers all K! labellings of a mode.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxgmm.kernels.algorithm import Info
from jaxgmm.kernels.collapsed import CollapsedState, CollapsedSweep
from jaxgmm.kernels.collapsed_sweep import UNASSIGNED
from jaxgmm.model.model import Model
from jaxgmm.model.standard_prior import FACTOR_SHAPE, HYPER_SHAPE, Hyper
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import repeat, take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.rows.arithmetic import Arithmetic, Needs
from jaxgmm.runtime.driver import Checkpoint, Schedule
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.sizes import step_cost
from jaxgmm.shapes import Array, Float, Int, NDArray, PyTree

N_POPULATIONS = 8
_GROWTH = 1.15
_MOST_ROUNDS, _GOOD_ERROR = 5, 0.1
_BUDGET_NANOSECONDS = 2e10


class Evidence(NamedTuple):
    """A log marginal likelihood, and its standard error from independent populations."""

    log_evidence: float
    standard_error: float


def estimate_evidence(run: Run, key: random.Key, n_particles: int | None = None) -> Evidence:
    """With `n_particles` unset, add rounds while the error is large, each with a new row order.

    An unlucky order favours the wrong mode for a long time, and few particles survive it.
    """
    cost = step_cost(run.algorithm.traits, run.model, run.n_rows) / (1 - 1 / _GROWTH)
    affordable = _BUDGET_NANOSECONDS / cost
    count = n_particles or int(2 ** np.clip(np.round(np.log2(affordable)), 8, 13))
    n_rounds = 1 if n_particles or affordable < count / 2 else _MOST_ROUNDS
    rng, totals = np.random.default_rng(key), np.empty(0)
    for _ in range(n_rounds):
        shuffled = replace(run, rows=run.rows.take(rng.permutation(run.n_rows)))
        totals = np.r_[totals, _run_populations(shuffled, rng, count)]
        value = special.logsumexp(totals) - np.log(len(totals))
        # Populations far apart make the usual error of a mean of ratios far too small.
        error = max(np.exp(totals - value).std(ddof=1), totals.std(ddof=1)) / np.sqrt(len(totals))
        if error < _GOOD_ERROR:
            break
    log_volume = run.n_rows * np.log(run.columns.units.scale).sum()
    return Evidence(float(value - log_volume + run.log_likelihood_offset), float(error))


class _Particle(NamedTuple):
    state: CollapsedState
    span: Int[Array, "2"]
    """The rows that its stage adds."""
    log_weight: Float[Array, ""]


def _run_populations(
    run: Run, rng: np.random.Generator, n_particles: int
) -> Float[NDArray, " populations"]:
    each = max(n_particles // N_POPULATIONS, 2)
    count = each * N_POPULATIONS
    require_memory(16 * count * run.n_rows, f"{count:,} particles", "Lower n_particles.")
    driver = replace(run, algorithm=_Extension()).stage(count, Needs(mixed_size=np.inf)).driver
    states = _prior_particles(run.model, driver.target.data.shape[0], count, rng)
    totals, seen, levels = np.zeros(N_POPULATIONS), 0, np.zeros(count, int)
    while seen < run.n_rows:
        stop = min(max(int(seen * _GROWTH), seen + 1), run.n_rows)
        particles = _Particle(
            states, repeat(np.array([seen, stop], np.int32), count), np.zeros(count)
        )
        keys = rng.integers(2**32, size=(count, 2), dtype=np.uint32)
        outcome = driver.run(Checkpoint(particles, keys, levels, 0), Schedule(1, 0))
        (moved, _, log_weights), _, levels, _ = outcome.checkpoint
        if run.model.weights.fixed is None:
            mass = states.hyper.concentration.sum(1)
            log_weights -= special.gammaln(mass + stop) - special.gammaln(mass + seen)
        log_weights = log_weights.reshape(N_POPULATIONS, each)
        totals += special.logsumexp(log_weights, 1) - np.log(each)
        states, seen = take(moved, _resample(log_weights, rng)), stop
    return totals


def _prior_particles(
    model: Model, n_rows: int, count: int, rng: np.random.Generator
) -> CollapsedState:
    prior = model.components.given_prior
    concentration, mean_precision, scale, dof, factors = repeat(model.first_hyper, count)
    if model.weights.rate is not None:
        concentration = concentration * rng.exponential(size=(count, 1))
    if prior.mean_precision_rate is not None:
        mean_precision = rng.gamma(HYPER_SHAPE, 1 / prior.mean_precision_rate, mean_precision.shape)
    if prior.most_spare_dof is not None:
        least = model.structure.width(prior.mean.shape[1]) + 1
        dof = least + prior.most_spare_dof ** rng.random(count)
    if prior.scale_rate is not None:
        scale = model.structure.from_diagonal(
            rng.gamma(HYPER_SHAPE, dof[:, None] / prior.scale_rate)
        )
    if factors is not None:
        factors = rng.gamma(FACTOR_SHAPE, 1 / FACTOR_SHAPE, factors.shape)
    blank = model.blank()
    parameters = blank._replace(
        whitener=blank.whitener + model.structure.whitener(prior.initial.scale)
    )
    return CollapsedState(
        repeat(parameters, count),
        Hyper(concentration, mean_precision, scale, dof, factors),
        np.full((count, n_rows), UNASSIGNED, np.int32),
        np.zeros((count, model.n_components)),
        np.zeros(count, np.int32),
    )


@dataclass(frozen=True, kw_only=True)
class _Extension(CollapsedSweep):
    """One stage of one particle."""

    def step(
        self, key: random.Key, particle: Any, target: Target, arithmetic: Arithmetic
    ) -> tuple[Any, Info]:
        state, span, _ = particle
        swept = self.sweep(key, state, target, arithmetic, span)
        new = self.with_labels(key, state, target.model, swept.labels, swept.statistics)
        info = Info(state.parameters, swept.log_likelihood, state.counts, swept.error)
        return _Particle(new, span, swept.log_predictive), info

    def for_rows(self, states: PyTree, n_rows: int) -> PyTree:
        return states

    def record(self, state: PyTree, info: Info) -> Any:
        return None

    def empty_record(self, model: Model) -> Any:
        return None


def _resample(
    log_weights: Float[NDArray, "populations each"], rng: np.random.Generator
) -> Int[NDArray, " C"]:
    """Systematic resampling within each population."""
    n_populations, each = log_weights.shape
    cumulative = special.softmax(log_weights, 1).cumsum(1)
    points = (np.arange(each) + rng.random((n_populations, 1))) / each
    chosen = np.minimum(list(map(np.searchsorted, cumulative, points)), each - 1)
    return (chosen + each * np.arange(n_populations)[:, None]).ravel()
