"""Many small data sets in one compiled program: each run has a problem of its own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxgmm.inference.driver import Driver, Schedule
from jaxgmm.inference.em_runs import Found, draw_seeds, map_problem, run_em
from jaxgmm.inference.kernel import Kernel
from jaxgmm.inference.momentum import MomentumEM
from jaxgmm.inference.placement import place
from jaxgmm.inference.restarts import Optimum, list_optima
from jaxgmm.inference.sampling import Job, Trace
from jaxgmm.inference.search import SHORT_RUN
from jaxgmm.inference.seeding import N_STYLES
from jaxgmm.inference.starts import Ancestry
from jaxgmm.inference.task import Task
from jaxgmm.model.data import pad_blocks
from jaxgmm.model.precision import LADDERS
from jaxgmm.model.problem import Problem, Stacked
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import ceil_div, stack, take

_SEARCHES_PER_CHAIN = 4
_EASY_LENGTH = 512


def fit_many(
    tasks: Sequence[Task],
    key: random.Key,
    n_init: int,
    max_iter: int,
    tol: float,
    progress: bool | None,
) -> list[list[Optimum]]:
    results: list[list[Optimum]] = [[] for _ in tasks]
    for members, problem in _batches(tasks):
        driver = _driver(tasks[0].kernel, problem, n_init, tasks[0].dtype)
        styles = np.tile(np.arange(n_init) % N_STYLES, len(members))
        outcome = run_em(driver, draw_seeds(driver, key, styles), max_iter, tol, progress)
        for position, member in enumerate(members):
            own = slice(position * n_init, (position + 1) * n_init)
            results[member] = list_optima(
                take(outcome.checkpoint.states, own),
                outcome.records[own],
                tasks[member].total_weight,
            )
    return results


def sample_many(
    jobs: Sequence[Job], key: random.Key, n_warmup: int, n_draws: int, progress: bool | None
) -> list[Trace]:
    kernel, n_chains, dtype = jobs[0].task.kernel, jobs[0].n_chains, jobs[0].task.dtype
    jobs[0].require_possible(n_warmup, n_draws, len(jobs))
    em = MomentumEM(kernel.n_components, covariance_type=kernel.covariance_type)
    n_searches, traces = n_chains * _SEARCHES_PER_CHAIN, {}
    for members, problem in _batches([job.task for job in jobs]):
        key, start_key, chain_key = random.subkeys(key, 3)
        count = n_chains * len(members)
        driver = _driver(em, map_problem(problem), n_searches, "float64")
        seeds = draw_seeds(driver, start_key, np.arange(count * _SEARCHES_PER_CHAIN) % N_STYLES)
        found = Found.of(run_em(driver, seeds, *SHORT_RUN).checkpoint.states).best_of_each(count)
        driver = _driver(kernel, problem, n_chains, dtype)
        checkpoint = driver.start(random.subkeys(chain_key, count), found.parameters)
        schedule = Schedule(n_warmup, n_draws, jobs[0].thin)
        checkpoint, draws, interrupted = driver.run(checkpoint, schedule, progress)
        if interrupted:
            raise KeyboardInterrupt
        for position, member in enumerate(members):
            own = slice(position * n_chains, (position + 1) * n_chains)
            ancestry = Ancestry(n_searches, 0, 0, np.argsort(found.scores[own]))
            traces[member] = Trace(take(draws, own), checkpoint.of_chains(own), ancestry)
    return [traces[member] for member in range(len(jobs))]


def _batches(tasks: Sequence[Task]) -> Iterator[tuple[list[int], Problem]]:
    """Stack data sets of one form, padded to one length. A much longer one gets its own batch."""
    batches = defaultdict(list)
    for position, task in enumerate(tasks):
        length_class = int(np.ceil(np.log(max(task.n_rows / _EASY_LENGTH, 1)) / np.log(4)))
        batches[length_class, task.rows.has_gaps].append(position)
    for members in batches.values():
        longest = max(tasks[member].n_rows for member in members)
        block_size = 8 * ceil_div(longest, 8 * ceil_div(longest, 1024))
        problems = [
            tasks[m].problem.with_rows(tasks[m].rows, block_size, spread=True) for m in members
        ]
        n_blocks = max(len(problem.data.blocks.rows) for problem in problems)
        problems = [
            p._replace(data=p.data._replace(blocks=pad_blocks(p.data.blocks, n_blocks)))
            for p in problems
        ]
        yield members, stack(problems)._replace(stacked=Stacked())


def _driver(kernel: Kernel, problem: Problem, n_each: int, dtype: str | None) -> Driver:
    n_sets, n_blocks, width, block_size = problem.data.blocks.rows.shape
    # Each run has its own features here, so it takes more room than when they are shared.
    placement = place(kernel, (n_blocks * block_size, width - 1), n_sets * n_each)
    if placement.on_cpu:
        placement = replace(placement, group_size=min(placement.group_size, 32))
    return Driver(
        kernel,
        problem,
        placement,
        LADDERS[dtype or "float64"],
        np.repeat(np.arange(n_sets), n_each),
    )
