"""What rows can carry: errors of measurement beside pygmmis, and groups beside plain rows."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxgmm as gm
from benchmarks import peers, tools
from benchmarks.samplers import quietly
from benchmarks.tools import Settings, Shape, found, heading, row, steady


def _problem(shape: Shape, seed: int) -> tuple[np.ndarray, np.ndarray, gm.Mixture]:
    """Measured rows, their standard errors, and a start."""
    x, labels = tools.labelled_clusters(shape, seed, 3)
    rng, count = np.random.default_rng(seed), shape.n_components
    means = [x[labels == k].mean(0) for k in range(count)]
    sds = rng.uniform(0.2, 1, x.shape)
    start = gm.Mixture(np.ones(count) / count, means, np.eye(shape.n_columns))
    return x + sds * rng.normal(size=x.shape), sds, start


def _em_steps(x: np.ndarray, start: gm.Mixture, n_steps: int, **options: Any) -> None:
    gm.fit(x, start.n_components, init=start, tol=0, max_iter=n_steps, **options)


def _sweeps(x: np.ndarray, start: gm.Mixture, n_steps: int, **options: Any) -> None:
    quietly(x, start.n_components, init=start, n_warmup=0, n_draws=1, thin=n_steps, **options)


def memory_with_errors(shape: Shape, seed: int) -> float:
    """The rise in peak memory of a default fit, over the size of the rows and their errors."""
    x, sds, _ = _problem(shape, seed)
    gm.fit(x[:20_000], shape.n_components, errors=sds[:20_000])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = tools.peak_megabytes()
    gm.fit(x, shape.n_components, errors=sds)
    return (tools.peak_megabytes() - before) * 2**20 / (x.nbytes + sds.nbytes)


@tools.on_one_core
def errors(settings: Settings) -> None:
    has_peer = found("pygmmis")
    columns = "EM", "with covariances", "pygmmis", "ratio", "Gibbs, 8 chains"
    heading("Errors of measurement, one core: ns per row, run and step", "shape", *columns)
    shapes = [Shape(20_000, 2, 5, 1), Shape(20_000, 5, 8, 1), Shape(7001, 11, 3, 1)]
    for shape in [Shape(300, 2, 2, 1)] if settings.tiny else shapes:
        x, sds, start = _problem(shape, settings.seed)
        covariances = sds[..., None] ** 2 * np.eye(shape.n_columns)
        runs = [partial(_em_steps, x, start, errors=own) for own in (sds, covariances)]
        runs += [partial(peers.pygmmis_steps, x, covariances, start)] * has_peer
        ours, dense, peer, *_ = *(steady(run, settings) * 1e9 / len(x) for run in runs), np.nan
        sweep = steady(partial(_sweeps, x, start, errors=sds), settings) * 1e9 / len(x) / 8
        row(shape, ours, dense, peer, peer / ours, sweep)
    shape = Shape(settings.size(10**6), 5, 4, 1)
    with tempfile.TemporaryDirectory() as folder:
        # The second process loads its programs, and so leaves out the compiler's memory.
        measure = partial(tools.fresh_process, memory_with_errors, shape, settings.seed)
        added = [measure(cache=folder) for _ in range(2)][1]["result"]
    print(f"\nA default fit of {shape} adds {added:.2f} times its rows and errors.")


def groups(settings: Settings) -> None:
    counts = (2, 20, 200, 2000)[: 1 if settings.tiny else None]
    title = "A sweep with groups of unequal size, over a plain one"
    heading(title, "shape", "plain, ns per row and chain", *(f"{n:,} groups" for n in counts))
    shapes = [Shape(100_000, 2, 4, 8), Shape(65_000, 7, 10, 8)]
    for shape in [Shape(300, 2, 2, 8)] if settings.tiny else shapes:
        (x, _, start), rng = _problem(shape, settings.seed), np.random.default_rng(settings.seed)
        labels = [rng.choice(n, len(x), p=rng.dirichlet(np.ones(n))) for n in counts]
        plain, *grouped = (
            steady(partial(_sweeps, x, start, groups=own), settings) for own in [None, *labels]
        )
        row(shape, plain * 1e9 / len(x) / shape.n_chains, *(each / plain for each in grouped))
