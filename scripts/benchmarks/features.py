"""Everything around the samplers: summaries, prediction, real tables, selection and defaults."""

from functools import partial

import numpy as np

import jaxgmm as gm
from benchmarks import peers, tools
from benchmarks.samplers import quietly
from benchmarks.tools import Settings, Shape, found, heading, row, timed, warm_seconds


def summary_run(shape: Shape, n_draws: int, n_new_rows: int) -> list[float]:
    x = tools.clusters(shape, 0)
    sampling, post = timed(
        lambda: quietly(x, shape.n_components, n_chains=shape.n_chains, n_draws=n_draws)
    )
    summary, _ = timed(post.summary)
    new = np.resize(x, (n_new_rows, x.shape[1]))
    return [sampling, summary, timed(lambda: post.thinned(200).predict_proba(new))[0]]


def analysis(settings: Settings) -> None:
    columns = "sample", "summary", "new rows", "predict_proba over 200 draws", "peak MB"
    heading("Summaries and prediction in a fresh process: seconds", "shape", "draws", *columns)
    cases = [
        (Shape(5000, 2, 4, 32), 1000, 100_000),
        (Shape(272, 2, 2, 410), 1000, 100_000),
        (Shape(272, 2, 2, 4096), 1000, 1_000_000),
    ]
    for shape, n_draws, n_new in [(Shape(100, 2, 2, 4), 20, 100)] if settings.tiny else cases:
        run = tools.fresh_process(summary_run, shape, n_draws, n_new)
        row(shape, n_draws, *run["result"][:2], f"{n_new:,}", run["result"][2], run["megabytes"])


def tables(settings: Settings) -> None:
    heading("Real tables, once compiled", "case", "seconds", "baseline", "its seconds", "ratio")

    def compare(case: str, ours: float, baseline: str, theirs: float) -> None:
        row(case, ours, baseline, theirs, theirs / ours)

    shape = Shape(settings.size(100_000), 8, 5, 4)
    x = tools.clusters(shape, settings.seed)
    if not found("sklearn"):
        return
    sets = [tools.clusters((200, 2, 3), seed) for seed in range(20 if settings.tiny else 1000)]
    ours = warm_seconds(
        lambda: gm.fit_many(sets, 3, prior=gm.Prior(), n_init=8, tol=1e-4), settings
    )
    loop = (
        timed(lambda: [peers.scikit_learn(rows, 3, n_init=8, tol=1e-4) for rows in sets[::10]])[0]
        * 10
    )
    compare(
        f"fit_many, {len(sets)} sets of 200 rows, 8 restarts",
        ours,
        "scikit-learn loop (a tenth, x10)",
        loop,
    )
    estimator = warm_seconds(lambda: gm.sklearn.GaussianMixture(5, random_state=0).fit(x), settings)
    seed = np.random.RandomState(0).randint(2**31)
    compare(
        f"the estimator, N={len(x):,}",
        estimator,
        "gm.fit",
        warm_seconds(lambda: gm.fit(x, 5, seed=seed), settings),
    )


def bic_search(program: str, shape: Shape, seed: int) -> int:
    x, counts = tools.clusters(shape, seed), range(1, 11)
    if program == "jaxgmm":
        return gm.select(x, counts, covariance_type="full", n_init=shape.n_chains).n_components
    return min(counts, key=lambda k: peers.scikit_learn(x, k, n_init=shape.n_chains).bic(x))


def selection(settings: Settings) -> None:
    if not found("sklearn"):
        return
    heading(
        "BIC over K=1..10 in a fresh process: seconds",
        "shape",
        "jaxgmm",
        "its K",
        "scikit-learn",
        "its K",
        "ratio",
    )
    shape = Shape(settings.size(100_000), 4, 5, 8)
    ours, peer = (
        tools.fresh_process(bic_search, program, shape, settings.seed)
        for program in ("jaxgmm", "sklearn")
    )
    row(
        shape,
        ours["seconds"],
        ours["result"],
        peer["seconds"],
        peer["result"],
        peer["seconds"] / ours["seconds"],
    )


def models(settings: Settings) -> None:
    if not found("mclust"):
        return
    columns = "first call", "again", "Mclust", "ratio", "BIC gained"
    heading("The default select of 14 types and K=1..9: seconds", "table", *columns)
    shapes = [(150, 4, 3), (1000, 3, 4), (5000, 4, 4), (5000, 10, 5), (30_000, 3, 6)]
    for shape in shapes[: 1 if settings.tiny else None]:
        x = tools.clusters(shape, settings.seed, 2)
        first, result = timed(call := partial(gm.select, x, range(1, 10)))
        again = float(np.median([timed(call)[0] for _ in range(settings.repeats)]))
        (peer,) = peers.mclust([(x, x[:10])])
        assert peer is not None
        name = "N={:,} D={} K={}".format(*shape)
        row(name, first, again, peer.seconds, peer.seconds / again, peer.bic - result.best.bic)


def defaults(settings: Settings) -> None:
    if not found("sklearn"):
        return
    heading(
        "Default calls, once compiled: seconds",
        "shape",
        "call",
        "jaxgmm",
        "scikit-learn",
        "ratio",
        "log-likelihood gain",
    )
    for *size, spread in [(2, 8, 3), (10, 6, 3), (3, 4, 1), (1, 3, 20)]:
        shape = Shape(settings.size(500_000), *size, 1)
        x, k = tools.clusters(shape, settings.seed, spread), shape.n_components
        fit, peer = gm.fit(x, k), peers.scikit_learn(x, k)
        ours, seconds = (
            warm_seconds(partial(f, x, k), settings) for f in (gm.fit, peers.scikit_learn)
        )
        row(
            shape, "fit", ours, seconds, seconds / ours, fit.log_likelihood - peer.score(x) * len(x)
        )
        for name, theirs in [
            ("log_density", peer.score_samples),
            ("predict_proba", peer.predict_proba),
        ]:
            ours, seconds = (
                warm_seconds(partial(call, x), settings) for call in (getattr(fit, name), theirs)
            )
            row(shape, name, ours, seconds, seconds / ours, "")
