"""Blocked Gibbs beside bayesm, and EM beside scikit-learn and gmmx."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers, tools
from benchmarks.tools import Settings, Shape, found, heading, row, steady

SHAPES = [
    Shape(100, 1, 6, 256),
    Shape(272, 2, 3, 256),
    Shape(10_000, 4, 5, 8),
    Shape(1_000_000, 2, 8, 4),
    Shape(100_000, 16, 16, 4),
    Shape(20_000, 48, 16, 1),
    Shape(20_000, 64, 32, 1),
]


def shapes(settings: Settings) -> list[Shape]:
    """The standard shapes, then two drawn from the seed."""
    if settings.tiny:
        return SHAPES[1:2]
    rng = np.random.default_rng(settings.seed)
    ranges = [[(300, 3000), (1, 6), (2, 9), (9, 70)], [(20_000, 200_000), (3, 13), (3, 13), (4, 9)]]
    return SHAPES + [Shape(*(int(rng.integers(*r)) for r in four)) for four in ranges]


def gibbs_steps(x: np.ndarray, shape: Shape, n_steps: int, **options: Any) -> None:
    import jaxgmm as gm

    with warnings.catch_warnings(action="ignore", category=gm.ConvergenceWarning):
        gm.sample(
            x, shape.n_components, n_chains=shape.n_chains, n_warmup=0, n_draws=n_steps, **options
        )


def em_steps(x: np.ndarray, shape: Shape, n_steps: int, **options: Any) -> None:
    import jaxgmm as gm

    starts = {} if "init" in options else {"n_init": shape.n_chains}
    gm.fit(x, shape.n_components, tol=0, max_iter=n_steps, **starts, **options)


def _own_steps(method: str, x: np.ndarray, labels: np.ndarray, shape: Shape) -> Callable:
    """From the true clusters where one start serves, which spares each timing a search."""
    import jaxgmm as gm

    if method == "em" and shape.n_chains > 1:
        return partial(em_steps, x, shape)
    parts = [x[labels == k] for k in range(shape.n_components)]
    weights, means = [len(part) / len(x) for part in parts], [part.mean(0) for part in parts]
    start = gm.Mixture(weights, means, [np.atleast_2d(np.cov(part.T)) for part in parts])
    return partial({"gibbs": gibbs_steps, "em": em_steps}[method], x, shape, init=start)


def nanoseconds(method: str, shape: Shape, settings: Settings) -> float:
    """Steady cost for each row, chain and step."""
    (x, labels), k = tools.labelled_clusters(shape, settings.seed, 3), shape.n_components
    if method in ("gibbs", "em"):
        return (
            steady(_own_steps(method, x, labels, shape), settings) * 1e9 / len(x) / shape.n_chains
        )
    if not found(method.removesuffix("32")):
        return np.nan
    run = {
        "bayesm": partial(peers.bayesm_steps, x, k),
        "sklearn": partial(peers.scikit_learn_steps, x, k),
        "sklearn32": partial(peers.scikit_learn_steps, x.astype(np.float32), k),
        "gmmx": partial(peers.gmmx_steps, x, k),
    }[method]
    return steady(run, settings) * 1e9 / len(x)


def each_cost(methods: tuple[str, ...], shape: Shape, settings: Settings) -> list[float]:
    return [nanoseconds(method, shape, settings) for method in methods]


def _on_one_core(methods: tuple[str, ...], shape: Shape, settings: Settings) -> list[float]:
    return tools.fresh_process(each_cost, methods, shape, settings, cores=1)["result"]


def _ratios(ratios: list[float]) -> None:
    if np.isfinite(ratios).all():
        standard = ratios[: len(SHAPES)]
        print(f"\nGeometric mean {tools.geometric_mean(standard):.1f}x on the standard shapes.")


def gibbs(settings: Settings) -> None:
    found("bayesm")
    heading(
        "Blocked Gibbs, one core: ns per row, chain and sweep", "shape", "jaxgmm", "bayesm", "ratio"
    )
    ratios = []
    for shape in shapes(settings):
        ours, peer = _on_one_core(("gibbs", "bayesm"), shape, settings)
        ratios.append(peer / ours)
        row(shape, ours, peer, ratios[-1])
    _ratios(ratios)


def em(settings: Settings) -> None:
    found("sklearn"), found("gmmx")
    columns = "shape", "jaxgmm", "scikit-learn", "in float32", "gmmx", "ratio to the fastest"
    heading("EM, one core: ns per row, restart and step", *columns)
    ratios = []
    for shape in shapes(settings):
        methods = ("em", "sklearn", "sklearn32", "gmmx")
        ours, *others = _on_one_core(methods, shape, settings)
        ratios.append(np.fmin.reduce(others) / ours)
        row(shape, ours, *others, ratios[-1])
    _ratios(ratios)


def whole_call(method: str, shape: Shape, seed: int, n_steps: int) -> None:
    x = tools.clusters(shape, seed)
    if method == "sklearn":
        peers.scikit_learn_steps(x, shape.n_components, n_steps)
    else:
        {"gibbs": gibbs_steps, "em": em_steps}[method](x, shape, n_steps)


def whole(settings: Settings) -> None:
    """Peers run one chain or restart, as that is all they do at a time."""
    columns = (
        "Gibbs, all chains",
        "MB",
        "bayesm, one",
        "EM, all restarts",
        "MB",
        "scikit-learn, one",
        "MB",
    )
    heading("Whole call in a fresh process: seconds", "shape", "steps", *columns)
    for shape in shapes(settings)[: len(SHAPES)]:
        n_steps = int(np.clip(2e8 / shape.n_rows / shape.n_components / shape.n_columns, 5, 1000))
        cells = []
        for method in ("gibbs", "em", "sklearn"):
            run = {"seconds": np.nan, "megabytes": np.nan}
            if method != "sklearn" or found("sklearn"):
                run = tools.fresh_process(whole_call, method, shape, settings.seed, n_steps)
            cells += [run["seconds"], run["megabytes"]]
        x = tools.clusters(shape, settings.seed)
        peer = peers.bayesm_steps(x, shape.n_components, n_steps) if found("bayesm") else np.nan
        row(shape, n_steps, *cells[:2], peer, *cells[2:])


def scaling(settings: Settings) -> None:
    heading("Cores: ns per row, chain and sweep", "shape", "one", "two", "gain")
    for shape in SHAPES[1:2] if settings.tiny else SHAPES[1:4]:
        runs = [tools.fresh_process(nanoseconds, "gibbs", shape, settings, cores=n) for n in (1, 2)]
        row(shape, runs[0]["result"], runs[1]["result"], runs[0]["result"] / runs[1]["result"])
    heading("Rows: 30 sweeps in a fresh process", "shape", "seconds", "peak MB", "MB of data")
    for n_rows in (100_000, 1_000_000, 10_000_000):
        shape = Shape(settings.size(n_rows), 2, 8, 4)
        run = tools.fresh_process(whole_call, "gibbs", shape, settings.seed, 30)
        row(shape, run["seconds"], run["megabytes"], 16 * shape.n_rows / 2**20)


def faithful_run(sampler: str) -> None:
    x = tools.public_table("faithful.csv")
    if sampler == "jaxgmm":
        import jaxgmm as gm

        gm.sample(x, 2)
        return
    import jax
    from numpyro.infer import MCMC, NUTS

    sizes = {"num_warmup": 500, "num_samples": 1000, "num_chains": 4}
    mcmc = MCMC(
        NUTS(peers.numpyro_model(x, 2)), chain_method="vectorized", progress_bar=False, **sizes
    )
    mcmc.run(jax.random.key(0))
    jax.block_until_ready(mcmc.get_samples())


def faithful(settings: Settings) -> None:
    heading(
        "Old Faithful in a fresh process: seconds", "default gm.sample", "NumPyro NUTS", "ratio"
    )
    ours, peer = (
        float(
            np.median(
                [tools.fresh_process(faithful_run, s)["seconds"] for _ in range(settings.repeats)]
            )
        )
        for s in ("jaxgmm", "numpyro")
    )
    row(ours, peer, peer / ours)
