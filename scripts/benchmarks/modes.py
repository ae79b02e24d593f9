"""Hard posteriors: how surely and how soon the chains reach the best mode, and how they mix."""

import itertools
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import jaxgmm as gm
from benchmarks import peers, rivals, tools
from benchmarks.samplers import ess, quietly
from benchmarks.tools import Settings, found, heading, row, warm_seconds

PROBLEMS = ("GvHD, K=5", "20 clusters, D=2", "20 clusters, D=10")
GVHD_LEVEL = -209_490
"""The main mode's mean log-likelihood."""
PATIENCE_SECONDS = 10
BAYESM_SWEEPS = 1500


def twenty_clusters(n_columns: int, seed: int) -> gm.Mixture:
    """The largest has twenty times the weight of the smallest."""
    rng = np.random.default_rng(seed)
    weights = np.geomspace(1, 20, 20)
    if n_columns == 2:
        cells = np.stack(np.divmod(rng.permutation(30)[:20], 6), axis=1)
        means = 7 * cells + rng.normal(size=(20, 2)) / 2
    else:
        means = 2.5 * rng.normal(size=(20, n_columns))
    a = rng.normal(size=(20, n_columns, n_columns))
    return gm.Mixture(
        weights / weights.sum(), means, (a @ a.mT / n_columns + np.eye(n_columns)) / 2
    )


def hard_problem(name: str, seed: int) -> tuple[np.ndarray, int, float] | None:
    """Rows, K, and a log-likelihood that draws exceed only in the best mode."""
    if name.startswith("GvHD"):
        x = tools.public_table("gvhd_pos.csv")
        return None if x is None else (x, 5, GVHD_LEVEL - 30)
    truth = twenty_clusters(int(name.partition("=")[2]), seed)
    x = truth.simulate(10_000, seed=seed)
    draws = quietly(x, 20, init=truth, n_warmup=20, n_draws=20).log_likelihood
    return x, 20, draws.mean() - 5 * draws.std()


def default_starts(x: np.ndarray, n_components: int, seed: int) -> rivals.Progress:
    for attempt in itertools.count():
        post = quietly(x, n_components, n_warmup=20, n_draws=1, seed=(seed << 16) + attempt)
        yield post.log_likelihood[:, 0]


WAYS: dict[str, Callable[[np.ndarray, int, int], rivals.Progress]] = {
    "default: restarts, splits and merges": default_starts,
    "population resampling": rivals.resampling,
    "tempering": rivals.tempering,
    "plain Gibbs": rivals.plain_gibbs,
}


def arrival_seconds(name: str, settings: Settings) -> list[list[float]]:
    """For each way and seed, once compiled; infinite if patience runs out."""

    def until_arrival(way: Callable, seed: int, patience: float) -> float:
        x, k, level = problems[seed]
        start = time.perf_counter()
        for log_likelihoods in way(x, k, seed):
            if (elapsed := time.perf_counter() - start) > patience:
                break
            if log_likelihoods.min() > level:
                return elapsed
        return np.inf

    seeds = range(settings.seed, settings.seed + settings.repeats)
    problems = {seed: hard_problem(name, seed) for seed in seeds}
    if problems[settings.seed] is None:
        return []
    for way in WAYS.values():
        until_arrival(way, settings.seed, 0)
    patience = 0.1 if settings.tiny else PATIENCE_SECONDS
    return [[until_arrival(way, seed, patience) for seed in seeds] for way in WAYS.values()]


def arrival(settings: Settings) -> None:
    heading("Seconds until the chains reach the best mode, on one core, by seed", "data", *WAYS)
    for name in PROBLEMS[1:2] if settings.tiny else PROBLEMS:
        ways = tools.fresh_process(arrival_seconds, name, settings, cores=1)["result"]
        shown = [[f"{s:.1f}" if s < np.inf else "-" for s in seconds] for seconds in ways]
        row(name, *map(", ".join, shown))
    if found("bayesm") and not settings.tiny and (problem := hard_problem(PROBLEMS[0], 0)):
        seconds, traces = _bayesm_chains(*problem[:2], BAYESM_SWEEPS)
        arrived = (traces[:, 500:].mean(1) > problem[2]).sum()
        print(
            f"\nbayesm on GvHD: {arrived} of 8 chains in {BAYESM_SWEEPS} sweeps, {seconds:.0f} s."
        )


def reliability(settings: Settings) -> None:
    count = 1 if settings.tiny else 20
    heading(
        f"Default starts, {count} seeds", "data", "seeds in which every chain is in the best mode"
    )
    for name in PROBLEMS:
        problems = [hard_problem(name, settings.seed + turn) for turn in range(count)]
        if problems[0] is not None:
            runs = enumerate(problems, settings.seed)
            row(name, sum(next(default_starts(x, k, s)).min() > level for s, (x, k, level) in runs))


def _bayesm_chains(x: np.ndarray, n_components: int, n_sweeps: int) -> tuple[float, np.ndarray]:
    """Its default prior assumes standardised columns."""
    standard = (x - x.mean(0)) / x.std(0)
    runs = [
        peers.bayesm(standard, n_components, n_sweeps, seed, "log_likelihood") for seed in range(8)
    ]
    seconds, traces = zip(*runs, strict=True)
    return sum(seconds), np.array(traces) - len(x) * np.log(x.std(0)).sum()


def _effective_draws(traces: np.ndarray) -> float:
    """Chain by chain, so that being trapped does not count against a sampler."""
    return sum(ess(trace[None]) for trace in traces)


def mixing(settings: Settings) -> None:
    columns = "bayesm", "jaxgmm, its prior", "ratio", "jaxgmm, default prior", "ratio"
    title = "Effective draws a second of the log-likelihood: 8 chains of 500 + 1000 sweeps"
    heading(title, "data", *columns)
    for name, k in [("galaxies.csv", 6), ("gvhd_pos.csv", 5)][: 1 if settings.tiny else 2]:
        if (x := tools.public_table(name)) is None:
            continue
        peer, cells, dof = np.nan, [], x.shape[1] + 2
        if found("bayesm"):
            seconds, traces = _bayesm_chains(x, k, 1500)
            peer = _effective_draws(traces[:, 500:]) / seconds
        for prior in gm.Prior(5, x.mean(0), 0.01, dof, dof * x.var(0)), None:
            run = partial(quietly, x, k, prior=prior, n_draws=1000, seed=settings.seed)
            rate = _effective_draws(run().log_likelihood) / warm_seconds(run, settings)
            cells += [rate, rate / peer]
        row(f"{name}, K={k}", peer, *cells)
