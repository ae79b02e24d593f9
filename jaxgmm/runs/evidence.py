"""The log marginal likelihood, by sequential Monte Carlo over the rows.

Particles are labellings of the rows seen so far. Each stage refreshes them by a Gibbs sweep, labels
the next rows, and resamples. Starting from the prior, this covers all K! labellings of a mode.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxgmm.data.ordering import stratified_order
from jaxgmm.kernels.particles import Extension, Particle
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import no_statistics
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import ceil_div, ceil_power_of_two, concatenate, pieces, repeat, take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.runs.guide import Guide
from jaxgmm.runtime.driver import Checkpoint, Driver, Schedule
from jaxgmm.runtime.placement import choose_placement
from jaxgmm.runtime.progress import task
from jaxgmm.runtime.records import record_bytes
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.sizes import largest_group, step_cost
from jaxgmm.shapes import Float, Int, NDArray

N_POPULATIONS = 8
_FEWEST_PARTICLES, _MOST_PARTICLES, _PILOT_SHARE = 256, 4096, 8
_ROUNDS, _GOOD_ERROR = 5, 0.1
"""The most rounds. A table that could afford twice the particles may take twice as many."""
_BUDGET_NANOSECONDS = 2e9
_LEAST_GROWTH, _MOST_GROWTH = 0.15, 0.4
_EASY_VARIANCE = 0.7
"""Of a stage's weights, over their squared mean. While it is less, stages grow longer."""
_BLOCK_ROWS = 16
"""Most stages see few rows."""
_CPU_GROUP, _CALL_NANOSECONDS = 512, 5e7


class Evidence(NamedTuple):
    """A log marginal likelihood, and its standard error from independent populations."""

    log_evidence: float
    standard_error: float


def estimate_evidence(run: Run, key: random.Key, n_particles: int | None = None) -> Evidence:
    """With `n_particles` unset, add rounds while the error is large, each with a new row order.

    A small pilot chooses the stages and the first guide. It counts for nothing else, so that each
    round is unbiased.
    """
    run, rng = replace(run, algorithm=Extension()), np.random.default_rng(key)
    affordable = _BUDGET_NANOSECONDS / (_sweep_cost(run) * (1 + 1 / _LEAST_GROWTH))
    usual = int(np.clip(2 ** np.round(np.log2(affordable)), _FEWEST_PARTICLES, _MOST_PARTICLES))
    count = n_particles or usual
    most_rounds = _ROUNDS * (2 if affordable > count * 2**0.5 else 1)
    n_rounds = 1 if n_particles or affordable < count / 2 else most_rounds
    each = max(count // N_POPULATIONS, 2)
    rounds, totals = _Rounds(run, each * N_POPULATIONS, rng), np.empty(0)
    last = rounds.next(1, max(count // _PILOT_SHARE, 16), Guide(run.model))
    for _ in range(n_rounds):
        last = rounds.next(N_POPULATIONS, each, Guide.towards(run.model, last.hyper), last.stops)
        totals = np.r_[totals, last.totals]
        value = special.logsumexp(totals) - np.log(len(totals))
        # Populations far apart make the usual error of a mean of ratios far too small.
        error = max(np.exp(totals - value).std(ddof=1), totals.std(ddof=1)) / np.sqrt(len(totals))
        if error < _GOOD_ERROR:
            break
    log_volume = run.n_rows * np.log(run.columns.units.scale).sum()
    return Evidence(float(value - log_volume + run.log_likelihood_offset), float(error))


def _sweep_cost(run: Run) -> float:
    return step_cost(run.algorithm.traits, run.model, run.n_rows)


class _Round(NamedTuple):
    totals: Float[NDArray, " populations"]
    hyper: Hyper
    """Of the last particles."""
    stops: list[int]
    """The rows seen after each stage."""


class _Rounds:
    """Passes through the rows, of up to `count` particles, which share one compiled program."""

    def __init__(self, run: Run, count: int, rng: np.random.Generator) -> None:
        self.run, self.rng, model = run, rng, run.model
        self.blank = no_statistics(model.structure, model.n_components, model.n_columns)
        n_bytes = 4 * count * record_bytes((self.blank, model.first_hyper))
        require_memory(n_bytes, f"{count:,} particles", "Lower n_particles.")
        self.arithmetics = run.stage(count).arithmetics
        usual = choose_placement(run.algorithm.traits, model, run.rows.values.shape, count)
        shape, quick = (_BLOCK_ROWS, model.n_columns), count
        size = largest_group(usual.hardware, model.structure, model.n_components, shape)
        if not usual.hardware.is_accelerator:
            # So many take a fraction of a second, after which progress shows and Ctrl-C works.
            quick = ceil_power_of_two(int(_CALL_NANOSECONDS / _sweep_cost(run)))
            size = min(size, quick, _CPU_GROUP)
        size = min(size, ceil_div(count, usual.n_workers))
        self.placement = replace(usual, group_size=size, block_size=_BLOCK_ROWS)
        self.batch_size = size * usual.n_workers * ceil_div(quick, size)

    def next(
        self, n_populations: int, each: int, guide: Guide, stops: list[int] | None = None
    ) -> _Round:
        """Without `stops`, it chooses its own."""
        run, n_rows, count = self.run, self.run.n_rows, n_populations * each
        order = stratified_order(run.rows.values / run.columns.units.scale, self.rng)
        data = self.placement.load(run.columns, run.rows.take(order), False)
        model = self.placement.put(run.model)
        seen, stop, made = 0, 1, list[int]()
        states = repeat(self.blank, count), guide.after(0, n_rows).draw(count, self.rng)
        totals = np.zeros(n_populations)
        with task("Evidence", n_rows * count) as advance:
            while seen < n_rows:
                before, after = guide.after(seen, n_rows), guide.after(stop, n_rows)
                span = self.placement.put(np.array([seen, stop], np.int32))
                particles = Particle(*states, repeat(before.pull(), count), np.zeros(count))
                target = Target(model, data._replace(span=span))
                statistics, hyper, _, logs = self._extend(particles, target, stop - seen, advance)
                logs = logs + after.log_density(hyper) - before.log_density(hyper)
                logs = logs.reshape(n_populations, each)
                totals += special.logsumexp(logs, 1) - np.log(each)
                weights = special.softmax(logs, 1)
                states = take((statistics, hyper), _resample(weights, self.rng))
                made.append(stop)
                seen, stop = stop, min(_next_stop(seen, stop, np.var(each * weights)), n_rows)
                stop = stops[len(made)] if stops and seen < n_rows else stop
        return _Round(totals, states[1], made)

    def _extend(
        self, particles: Particle, target: Target, n_new: int, advance: Callable[[int], None]
    ) -> Particle:
        driver = Driver(self.run.algorithm, target, self.placement, self.arithmetics)
        count, moved = len(particles.log_weight), []
        keys = self.rng.integers(2**32, size=(count, 2), dtype=np.uint32)
        for part in pieces((count,), self.batch_size):
            start = Checkpoint.at(0, take((particles, keys, np.zeros(count, int)), part))
            moved.append(driver.run(start, Schedule(1, 0)).checkpoint.states)
            advance(n_new * len(start.keys))
        return concatenate(moved)


def _next_stop(start: int, stop: int, variance: float) -> int:
    """After a stage over these rows, whose weights had this relative variance."""
    growth = (stop - start) / stop * np.sqrt(_EASY_VARIANCE / (variance + 1e-9))
    return stop + max(round(stop * np.clip(growth, _LEAST_GROWTH, _MOST_GROWTH)), 1)


def _resample(
    weights: Float[NDArray, "populations each"], rng: np.random.Generator
) -> Int[NDArray, " C"]:
    """Systematic resampling within each population."""
    n_populations, each = weights.shape
    points = (np.arange(each) + rng.random((n_populations, 1))) / each
    chosen = np.minimum(list(map(np.searchsorted, weights.cumsum(1), points)), each - 1)
    return (chosen + each * np.arange(n_populations)[:, None]).ravel()
