"""The ends of the range: a small table in a new process, scattered missing values, and memory."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import jaxgmm as gm
from benchmarks import peers, tools
from benchmarks.samplers import quietly
from benchmarks.tools import Settings, Shape, found, heading, row, steady, timed, warm_seconds


def first_calls(n_rows: int, seed: int) -> list[float]:
    x = tools.clusters((n_rows, 3, 3), seed)
    fitting, _ = timed(lambda: gm.fit(x, 3).predict(x))
    sampling, post = timed(lambda: quietly(x, 3, n_draws=1000))
    seconds = fitting, sampling, timed(post.summary)[0], timed(lambda: post.predict(x))[0]
    return [*seconds, sum(seconds)]


def first(settings: Settings) -> None:
    """Each later process has other rows, and another number of them."""
    columns = "fit, predict", "sample", "summary", "predict", "all", "with imports"
    heading("About 200 rows, D=3, K=3, in a new process: seconds", "process", *columns)
    lengths = np.random.default_rng(settings.seed).integers(170, 230, 1 + settings.repeats).tolist()
    with tempfile.TemporaryDirectory() as folder:
        runs = [tools.fresh_process(first_calls, n, n, cache=folder) for n in lengths]
    seconds = np.array([[*run["result"], run["seconds"]] for run in runs])
    row("the first ever", *seconds[0])
    row("any later one", *np.median(seconds[1:], 0))
    if found("bayesm"):
        x = tools.clusters((200, 3, 3), settings.seed)
        row(
            "bayesm, 8 chains", "", sum(peers.bayesm_steps(x, 3, 1500) for _ in range(8)), *[""] * 4
        )


def missing(settings: Settings) -> None:
    columns = "EM step", "if complete", "sweep", "if complete", "predict_proba", "impute"
    heading("Cells missing at random: ms", "shape", "type", "missing", *columns)
    cases = [
        (Shape(3000, 24, 4, 1), "full", 0.2),
        (Shape(1000, 60, 3, 1), "full", 0.2),
        (Shape(5000, 10, 4, 1), "full", 0.1),
        (Shape(100_000, 4, 4, 1), "full", 0.05),
        (Shape(3000, 24, 4, 1), "diag", 0.2),
        (Shape(50_000, 100, 8, 1), "diag", 0.2),
    ]
    for shape, kind, share in [(Shape(60, 3, 2, 1), "full", 0.1)] if settings.tiny else cases:
        whole, labels = tools.labelled_clusters(shape, settings.seed, 1)
        x = np.where(np.random.default_rng(0).random(whole.shape) < share, np.nan, whole)
        means = [whole[labels == k].mean(0) for k in range(shape.n_components)]
        start = gm.Mixture(np.full(len(means), 1 / len(means)), means, np.eye(shape.n_columns))
        seconds = [
            steady(partial(steps, rows, start, kind), settings)
            for steps in (_em_steps, _sweeps)
            for rows in (x, whole)
        ]
        fit = _em_steps(x, start, kind, 1)
        seconds += [warm_seconds(partial(f, x), settings) for f in (fit.predict_proba, fit.impute)]
        row(shape, kind, f"{share:.0%}", *(1e3 * each for each in seconds))


def _em_steps(x: np.ndarray, start: gm.Mixture, kind: str, n_steps: int) -> gm.Fit:
    return gm.fit(x, start.n_components, covariance_type=kind, init=start, tol=0, max_iter=n_steps)


def _sweeps(x: np.ndarray, start: gm.Mixture, kind: str, n_steps: int) -> None:
    lengths = {"n_chains": 1, "n_warmup": 0, "n_draws": 1, "thin": n_steps}
    quietly(x, start.n_components, covariance_type=kind, init=start, **lengths)


def added_memory(path: str, call: str, is_mapped: bool) -> float:
    """The rise in peak memory over the size of the table, once a part of it has compiled most."""
    x = np.load(path, mmap_mode="r" if is_mapped else None)
    x.max()  # so that a mapped file's own pages are counted before
    fit = gm.fit(x[:20_000], 4)
    calls = {
        "fit": lambda: gm.fit(x, 4),
        "sample": lambda: gm.sample(x, 4, n_chains=2, n_warmup=2, n_draws=4),
        "predict": lambda: fit.predict(x),
    }
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = tools.peak_megabytes()
    with warnings.catch_warnings(action="ignore", category=gm.ConvergenceWarning):
        calls[call]()
    return (tools.peak_megabytes() - before) * 2**20 / x.nbytes


def memory(settings: Settings) -> None:
    calls, n_rows = ("fit", "sample", "predict"), settings.size(8_000_000)
    heading(f"Memory added to {n_rows:,} x 8 float32 values, over their size", "table", *calls)
    x = tools.clusters((n_rows, 8, 4), settings.seed).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/rows.npy"
        for name in ("in memory", "memory-mapped", "with 5% of cells missing")[
            : 3 - 2 * settings.tiny
        ]:
            if "missing" in name:
                x[np.random.default_rng(0).random(x.shape, np.float32) < 0.05] = np.nan
            np.save(path, x)
            measure = partial(tools.fresh_process, added_memory, path, cache=folder)
            is_mapped = name == "memory-mapped"
            # The second process loads its programs, and so leaves out the compiler's memory.
            row(name, *([measure(c, is_mapped) for _ in range(2)][1]["result"] for c in calls))
