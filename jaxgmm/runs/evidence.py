"""The log marginal likelihood, by sequential Monte Carlo over the rows.

Particles are labellings of the rows seen so far. Each stage refreshes them by a collapsed Gibbs
sweep, then labels the next rows one by one; the product of those rows' predictive densities is
the particle's weight. Starting from the prior, this covers all K! labellings of a mode.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from jaxgmm.inference.collapsed_gibbs import CollapsedGibbs, CollapsedState
from jaxgmm.inference.collapsed_sweep import UNASSIGNED
from jaxgmm.inference.driver import Driver
from jaxgmm.inference.sampler import prior_of
from jaxgmm.inference.task import Task
from jaxgmm.model.precision import SHORT_LADDER, TOLERANCE, Arithmetic, next_rung
from jaxgmm.model.prior import FACTOR_SHAPE, HYPER_SHAPE, Hyper
from jaxgmm.model.problem import Problem
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import repeat, take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.shapes import Array, Float, Int, NDArray

N_POPULATIONS = 8
_GROWTH = 1.15
_MOST_ROUNDS, _GOOD_ERROR = 5, 0.1
_BUDGET_NANOSECONDS = 2e10


class Evidence(NamedTuple):
    """A log marginal likelihood, and its standard error from independent populations."""

    log_evidence: float
    standard_error: float


def estimate(task: Task, key: random.Key, n_particles: int | None = None) -> Evidence:
    """With `n_particles` unset, add rounds while the error is large, each with a new row order.

    An unlucky order favours the wrong mode for a long time, and few particles survive it.
    """
    cost = task.step_cost / (1 - 1 / _GROWTH)
    affordable = _BUDGET_NANOSECONDS / cost
    count = n_particles or int(2 ** np.clip(np.round(np.log2(affordable)), 8, 13))
    n_rounds = 1 if n_particles or affordable < count / 2 else _MOST_ROUNDS
    rng, totals = np.random.default_rng(key), np.empty(0)
    for _ in range(n_rounds):
        shuffled = replace(task, rows=task.rows.take(rng.permutation(task.n_rows)))
        totals = np.r_[totals, _run_populations(shuffled, rng, count)]
        value = special.logsumexp(totals) - np.log(len(totals))
        # Populations far apart make the usual error of a mean of ratios far too small.
        error = max(np.exp(totals - value).std(ddof=1), totals.std(ddof=1)) / np.sqrt(len(totals))
        if error < _GOOD_ERROR:
            break
    log_volume = task.n_rows * np.log(task.problem.columns.units.scale).sum()
    return Evidence(float(value - log_volume + task.log_likelihood_offset), float(error))


def _run_populations(
    task: Task, rng: np.random.Generator, n_particles: int
) -> Float[NDArray, " populations"]:
    each = max(n_particles // N_POPULATIONS, 2)
    count = each * N_POPULATIONS
    require_memory(16 * count * task.n_rows, f"{count:,} particles", "Lower n_particles.")
    driver = task.stage(count, SHORT_LADDER).driver
    states = _prior_particles(driver, task.problem, count, rng)
    totals, seen, rung = np.zeros(N_POPULATIONS), 0, 0
    while seen < task.n_rows:
        stop = min(max(int(seen * _GROWTH), seen + 1), task.n_rows)
        inputs = (
            rng.integers(2**32, size=(count, 2), dtype=np.uint32),
            states,
            np.tile(np.array([seen, stop], np.int32), (count, 1)),
        )
        moved, log_weights, errors = driver.map(
            _stage, (task.kernel.without_values(), driver.ladder[rung]), inputs
        )
        if not errors.max() <= TOLERANCE:
            rung = next_rung(driver.ladder, rung)
            continue
        if task.problem.fixed.log_weights is None:
            mass = states.hyper.concentration.sum(1)
            log_weights -= special.gammaln(mass + stop) - special.gammaln(mass + seen)
        log_weights = log_weights.reshape(N_POPULATIONS, each)
        totals += special.logsumexp(log_weights, 1) - np.log(each)
        states, seen = take(moved, _resample(log_weights, rng)), stop
    return totals


def _prior_particles(
    driver: Driver, problem: Problem, count: int, rng: np.random.Generator
) -> CollapsedState:
    prior, kernel = prior_of(problem), driver.kernel
    concentration, mean_precision, scale, dof, factors = repeat(prior.initial, count)
    if prior.concentration_rate is not None:
        concentration = concentration * rng.exponential(size=(count, 1))
    if prior.mean_precision_rate is not None:
        mean_precision = rng.gamma(HYPER_SHAPE, 1 / prior.mean_precision_rate, mean_precision.shape)
    if prior.most_spare_dof is not None:
        least = kernel.structure.width(prior.mean.shape[1]) + 1
        dof = least + prior.most_spare_dof ** rng.random(count)
    if prior.scale_rate is not None:
        scale = kernel.structure.from_diagonal(
            rng.gamma(HYPER_SHAPE, dof[:, None] / prior.scale_rate)
        )
    if factors is not None:
        factors = rng.gamma(FACTOR_SHAPE, 1 / FACTOR_SHAPE, factors.shape)
    blank = kernel.empty_parameters(problem)
    parameters = blank._replace(
        whitener=blank.whitener + kernel.structure.whitener(prior.initial.scale)
    )
    n_blocks, _, block_size = driver.problem.data.blocks.rows.shape
    return CollapsedState(
        repeat(parameters, count),
        Hyper(concentration, mean_precision, scale, dof, factors),
        np.full((count, n_blocks * block_size), UNASSIGNED, np.int32),
        np.zeros((count, kernel.n_components)),
        np.zeros(count, np.int32),
    )


def _stage(static: tuple[CollapsedGibbs, Arithmetic], particles: tuple, problem: Problem) -> tuple:
    kernel, arithmetic = static

    def one(key: random.Key, state: CollapsedState, span: Array) -> tuple:
        swept = kernel.sweep(key, state, problem, arithmetic, span)
        return (
            kernel.with_labels(key, state, problem, swept.labels, swept.statistics),
            swept.log_predictive,
            swept.error,
        )

    return jax.vmap(one)(*particles)


def _resample(
    log_weights: Float[NDArray, "populations each"], rng: np.random.Generator
) -> Int[NDArray, " C"]:
    """Systematic resampling within each population."""
    n_populations, each = log_weights.shape
    cumulative = special.softmax(log_weights, 1).cumsum(1)
    points = (np.arange(each) + rng.random((n_populations, 1))) / each
    chosen = np.minimum(list(map(np.searchsorted, cumulative, points)), each - 1)
    return (chosen + each * np.arange(n_populations)[:, None]).ravel()
