"""Every public call, on sizes that nothing was tuned to."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxgmm as gm
from benchmarks import core, peers, tools
from benchmarks.samplers import quietly
from benchmarks.tools import Settings, Shape, found, heading, row, steady, timed, warm_seconds

Calls = dict[str, Callable[[], Any]]


@tools.on_one_core
def single(settings: Settings) -> None:
    columns = "Gibbs", "bayesm", "EM", "scikit-learn float32", "gmmx"
    heading("One chain or restart, one core: ns per row and step", "shape", "type", *columns)
    cases = [
        (Shape(100, 1, 6, 1), "full"),
        (Shape(1000, 3, 4, 1), "full"),
        (Shape(200_000, 2, 8, 1), "full"),
        (Shape(15_000, 64, 8, 1), "full"),
        (Shape(6000, 256, 2, 1), "full"),
        (Shape(6000, 128, 12, 1), "tied"),
        (Shape(20_000, 256, 12, 1), "diag"),
        (Shape(20_000, 2, 256, 1), "spherical"),
    ]
    for shape, kind in cases[:1] if settings.tiny else cases:
        x, k = tools.clusters(shape, settings.seed, spread=1), shape.n_components
        start = gm.Mixture(np.full(k, 1 / k), x[:k] / 10, 2 * np.eye(shape.n_columns))
        options = {"covariance_type": kind, "init": start}
        is_served = kind == "full" and shape.n_columns <= 64  # wider rows take the others minutes
        runs: list[Callable[[int], Any] | None] = [
            lambda n, x=x, k=k, o=options: quietly(
                x, k, n_chains=1, n_warmup=0, n_draws=1, thin=n, **o
            ),
            partial(peers.bayesm_steps, x, k) if is_served and found("bayesm") else None,
            lambda n, x=x, k=k, o=options: gm.fit(x, k, tol=0, max_iter=n, reg_covar=1e-3, **o),
            partial(peers.scikit_learn_steps, x.astype(np.float32), k, covariance_type=kind)
            if found("sklearn")
            else None,
            partial(peers.gmmx_steps, x, k) if is_served and found("gmmx") else None,
        ]
        row(shape, kind, *(steady(run, settings) * 1e9 / len(x) if run else np.nan for run in runs))


def _with_missing(x: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.nan, x)


def _save_and_load(result: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        result.save(Path(folder) / "run.npz")
        gm.load(Path(folder) / "run.npz")


def main_calls(shape: Shape, kind: str, spread: float, n_draws: int) -> dict[str, float]:
    x, k, times = tools.clusters(shape, 1, spread), shape.n_components, {}
    options = {"n_chains": shape.n_chains, "n_warmup": n_draws // 2, "n_draws": n_draws}
    times["fit"], fit = timed(lambda: gm.fit(x, k, covariance_type=kind, prior=gm.Prior()))
    times["sample"], post = timed(lambda: quietly(x, k, covariance_type=kind, **options))
    calls: Calls = {
        "summary": post.summary,
        "predict": partial(fit.predict, x),
        "log_density": partial(post.log_density, x[:1000]),
        "impute": partial(fit.impute, _with_missing(x[:1000])),
        "partition": post.partition,
        "save, load": partial(_save_and_load, post),
    }
    return times | {name: timed(call)[0] for name, call in calls.items()}


def survey(settings: Settings) -> None:
    """Each figure includes its own compilation."""
    cases = [
        (Shape(50, 1, 1, 1), "full", 3, 1000),
        (Shape(777, 5, 3, 512), "tied", 1, 1000),
        (Shape(30_000, 3, 7, 8), "full", 1e4, 1000),
        (Shape(20_000, 256, 12, 4), "diag", 1, 100),
        (Shape(40_000, 2, 256, 4), "spherical", 100, 100),
        (Shape(8000, 128, 4, 4), "full", 1, 100),
    ]
    for index, (shape, *case) in enumerate(cases[:1] if settings.tiny else cases):
        run = tools.fresh_process(main_calls, shape, *case)
        if not index:
            columns = "shape", "type", "spread", "draws", *run["result"], "peak MB"
            heading("The main calls, in a fresh process: seconds", *columns)
        row(shape, *case, *run["result"].values(), run["megabytes"])


def _kernel_run(kernel: Any, x: np.ndarray) -> Callable[[], Any]:
    def chain(data: Any, key: jax.Array) -> Any:
        step = partial(kernel.step, data=data)
        keys = jax.random.split(key, 1500)
        return jax.lax.scan(lambda state, key: step(key, state), kernel.init(key, data), keys)

    run, data = jax.jit(jax.vmap(chain, (None, 0))), kernel.prepare(x, n_chains=8)
    return lambda: jax.block_until_ready(run(data, jax.random.split(jax.random.key(0), 8)))


def _drawn(plot: Callable[..., Any], *arguments: Any) -> None:
    from matplotlib import pyplot

    plot(*arguments)
    pyplot.gcf().canvas.draw()
    pyplot.close("all")


def every_call(n_rows: int) -> dict[str, list[float]]:
    x, times = tools.clusters((n_rows, 4, 3), 2), {}

    def measure(calls: Calls) -> None:
        times.update({name: [timed(call)[0], timed(call)[0]] for name, call in calls.items()})

    measure({"fit": partial(gm.fit, x, 3)})
    for method in ("blocked", "collapsed", "hmc"):
        measure({f"sample, {method}": partial(quietly, x, 3, method=method)})
    post, fit, rows = quietly(x, 3), gm.fit(x, 3), np.arange(n_rows)
    for name, options in {
        "Student-t and noise": {"family": "t", "noise": True},
        "errors": {"errors": 0.3},
        "groups": {"groups": rows % 5},
        "transform": {"transform": "asinh"},
    }.items():
        measure({f"fit, {name}": partial(gm.fit, x, 3, **options)})
        measure({f"sample, {name}": partial(quietly, x, 3, **options)})
    sets = [x[rows % 4 != part % 4][part:] for part in range(20)]
    calls: Calls = {
        "sample, with a progress bar": partial(quietly, x, 3, progress=True),
        "select, BIC, K=1..5": partial(gm.select, x, range(1, 6), covariance_type="full"),
        "select, leave-one-out, K=1..5": partial(gm.select, x, range(1, 6), criterion="loo"),
        "evidence": partial(gm.evidence, x, 3),
        "sample, K=1..6": partial(quietly, x, range(1, 7)),
        "fit_many, 20 tables": partial(gm.fit_many, sets, 3),
        "sample_many, 20 tables": partial(gm.sample_many, sets, 3),
        "likelihood_ratio_test": partial(gm.likelihood_ratio_test, x, 3),
        "Fit.summary": fit.summary,
        "Fit.summary, bootstrap": partial(fit.summary, "bootstrap"),
        "merge_components": fit.merge_components,
        "resume and summary": lambda: post.resume(1).summary(),
        "log_density": partial(post.log_density, x),
        "predict_proba": partial(post.predict_proba, x),
        "outlier_score": partial(post.outlier_score, x),
        "impute": partial(post.impute, _with_missing(x)),
        "denoise": partial(post.denoise, x, 0.3),
        "density_band": partial(post.density_band, x),
        "conditional": partial(post.conditional, {0: 0.0}),
        "simulate, 100,000 rows": partial(post.simulate, 100_000),
        "coclustering": post.coclustering,
        "partition": post.partition,
        "save and load": partial(_save_and_load, post),
        "plot.density": partial(_drawn, lambda: gm.plot.density(post.marginal([0, 1]), x[:, :2])),
        "plot.pairs": partial(_drawn, lambda: gm.plot.pairs(post, x)),
        "plot.predictive_check": partial(_drawn, lambda: gm.plot.predictive_check(post, x)),
        "plot.trace": partial(_drawn, lambda: gm.plot.trace(post)),
        **{
            f"{kernel.__name__} kernel, 8 x 1,500 steps": _kernel_run(kernel(3), x)
            for kernel in (gm.EM, gm.BlockedGibbs, gm.CollapsedGibbs)
        },
    }
    if found("sklearn"):
        calls["GaussianMixture.fit"] = lambda: gm.sklearn.GaussianMixture(3).fit(x)
        calls["GibbsGaussianMixture.fit"] = lambda: gm.sklearn.GibbsGaussianMixture(3).fit(x)
    measure(calls)
    return times


def calls(settings: Settings) -> None:
    n_rows = 40 if settings.tiny else 700
    run = tools.fresh_process(every_call, n_rows)
    heading(f"Every call in turn, N={n_rows} D=4 K=3: seconds", "call", "first", "again")
    for module in ("jax", "jaxgmm"):
        command = [sys.executable, "-c", f"import {module}"]
        row(f"import {module}", warm_seconds(partial(subprocess.run, command), settings), "")
    for name, seconds in run["result"].items():
        row(name, *seconds)
    print(f"\nThe process peaked at {run['megabytes']:,.0f} MB.")


def compile_seconds(shape: Shape) -> float:
    x = tools.clusters(shape, 0)
    first, again = (timed(partial(core.gibbs_steps, x, shape, 10))[0] for _ in range(2))
    return first - again


def sampling_seconds(shape: Shape, n_draws: int, settings: Settings) -> float:
    x = tools.clusters(shape, settings.seed)
    return warm_seconds(partial(core.gibbs_steps, x, shape, n_draws), settings)


def growth(settings: Settings) -> None:
    heading("Compiling a default sample: first call less second, seconds", "shape", "seconds")
    sizes = [(300, 1, 2), (300, 2, 3), (3000, 4, 6), (3000, 16, 8), (3000, 64, 4), (3000, 2, 64)]
    for size in sizes[:1] if settings.tiny else sizes:
        runs = [
            tools.fresh_process(compile_seconds, Shape(*size, 8)) for _ in range(settings.repeats)
        ]
        row(Shape(*size, 8), float(np.median([run["result"] for run in runs])))
    columns = "seconds", "times the first", "peak MB"
    heading("Ten times the work, once compiled", "sample", *columns)
    base, seconds = Shape(settings.size(5000), 3, 4, 8), []
    for shape, n_draws in [
        (base, 1000),
        (base._replace(n_rows=10 * base.n_rows), 1000),
        (base._replace(n_columns=30), 1000),
        (base._replace(n_components=40), 1000),
        (base._replace(n_chains=80), 1000),
        (base, 10_000),
    ]:
        run = tools.fresh_process(sampling_seconds, shape, n_draws, settings)
        seconds.append(run["result"])
        row(f"{shape}, {n_draws:,} draws", seconds[-1], seconds[-1] / seconds[0], run["megabytes"])
