"""How soon a default `sample` converges, and its effective draws a second beside the peers'."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import jaxgmm as gm
from benchmarks import peers, tools
from benchmarks.quality import REAL
from benchmarks.samplers import quietly
from benchmarks.tools import Settings, found, heading, row, timed
from jaxgmm.analysis.convergence import assess
from jaxgmm.runtime.threads import cpu_count

CASES = {
    "faithful.csv": (2, 3, 5),
    "galaxies.csv": (3, 4, 6),
    "iris.csv": (3, 4),
    "penguins.csv": (3, 5),
    "gvhd_pos.csv": (5, 9, 13),
    "olive.csv": (4, 9),
    "ais.csv": (2, 3),
    "enzyme.csv": (3, 5),
    "pisa_usa15.csv": (4,),
}
OVERLAPPING = {
    "D=1, K=2": gm.Mixture([0.25, 0.75], [0, 2], [1, 1]),
    "D=2, K=3": gm.Mixture(np.ones(3) / 3, [[0, 0], [1, 2], [2.2, 0]], np.eye(2)),
}
BAYESM_SWEEPS, NUTS_STEPS, NUTS_CHAINS = 12_000, 1000, 2


def converged(settings: Settings) -> None:
    import pandas as pd

    heading("Default sample: seconds", "table", "K", "first", "again", "thin", "R-hat", "ESS", "ok")
    columns, results = {file: own for file, _, own, _ in REAL}, []
    for file, counts in list(CASES.items())[: 1 if settings.tiny else None]:
        if (path := tools.public_path(file)) is None:
            continue
        x = pd.read_csv(path).iloc[:, columns[file]]
        for k in counts:
            (first, _), (again, post) = (
                timed(partial(quietly, x, k, seed=settings.seed)) for _ in range(2)
            )
            verdict = post.diagnose()
            results.append((verdict.ok, again))
            row(file, k, first, again, post.thin, f"{verdict.rhat:.3f}", verdict.ess, verdict.ok)
    passed, seconds = zip(*results, strict=True)
    print(f"\n{sum(passed)} of {len(passed)} pass; median {statistics.median(seconds):.2f} s.")


def overlap(settings: Settings) -> None:
    """All sample the posterior under bayesm's default prior. Warm-up counts, compilation not."""
    title = "The worst parameter's effective draws a second, N=20,000"
    heading(title, "clusters", "jaxgmm", "bayesm", "ratio", "NUTS", "ratio", "default prior")
    for name, truth in OVERLAPPING.items():
        x, k = truth.simulate(settings.size(20_000), seed=settings.seed), truth.n_components
        x, dof = (x - x.mean(0)) / x.std(0), x.shape[1] + 2
        priors = gm.Prior(5, 0, 0.01, dof, dof), None
        ours, usual = (_our_rate(x, k, prior, settings) for prior in priors)
        gibbs = _bayesm_rate(x, k, settings) if found("bayesm") else np.nan
        nuts = _nuts_rate(x, k, priors[0], settings)
        row(name, ours, gibbs, ours / gibbs, nuts, ours / nuts, usual)


def worst_ess(draws: np.ndarray) -> float:
    """Of `[chain, draw, component, weight and means and sds]`, ordered by their first mean."""
    order = draws[..., 1].mean(1).argsort(1)
    draws = np.take_along_axis(draws, order[:, None, :, None], 2).reshape(*draws.shape[:2], -1)
    results = [assess(values, np.arange(len(draws))) for values in np.moveaxis(draws, 2, 0)]
    return min(min(result.ess_bulk, result.ess_tail) for result in results)


def _joined(weights: Any, means: Any, covariances: Any) -> np.ndarray:
    sds = np.sqrt(np.diagonal(covariances, axis1=-2, axis2=-1))
    return np.concatenate([weights[..., None], means, sds], -1)


def _our_rate(x: np.ndarray, k: int, prior: gm.Prior | None, settings: Settings) -> float:
    rates = []
    for seed in range(1 + settings.repeats):  # the first compiles
        seconds, post = timed(partial(quietly, x, k, prior=prior, seed=seed))
        rates.append(worst_ess(_joined(post.weights, post.means, post.covariances)) / seconds)
    return statistics.median(rates[1:])


def _bayesm_rate(x: np.ndarray, k: int, settings: Settings) -> float:
    """A chain on each core, less its first tenth."""
    n_sweeps = settings.size(BAYESM_SWEEPS)
    with ThreadPoolExecutor() as workers:
        chain = partial(peers.bayesm, x, k, n_sweeps, traced="parameters")
        seconds, draws = zip(*workers.map(chain, range(cpu_count())), strict=True)
    kept = np.reshape(draws, (len(draws), n_sweeps, k, -1))[:, n_sweeps // 10 :]
    return worst_ess(kept) / max(seconds)


def _nuts_rate(x: np.ndarray, k: int, prior: gm.Prior, settings: Settings) -> float:
    """With the labels summed out and NumPyro's defaults, from the mode.

    Chains run in turn, and are credited with a perfect gain from every core.
    """
    import jax
    import numpyro
    from numpyro import distributions as dist
    from numpyro.infer import NUTS, init_to_value

    fit, n_steps, identity = gm.fit(x, k), settings.size(NUTS_STEPS), np.eye(x.shape[1])

    def model() -> None:
        weights = numpyro.sample("weights", dist.Dirichlet(np.full(k, prior.concentration)))
        with numpyro.plate("components", k):
            precisions = numpyro.sample(
                "precisions", dist.Wishart(prior.dof, identity / prior.scale)
            )
            around = dist.MultivariateNormal(precision_matrix=prior.mean_precision * precisions)
            means = numpyro.sample("means", around)
        parts = dist.MultivariateNormal(means, precision_matrix=precisions)
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), parts), obs=x)

    start = {
        "weights": fit.weights,
        "means": fit.means,
        "precisions": np.linalg.inv(fit.covariances),
    }
    kernel = NUTS(model, init_strategy=init_to_value(values=start))
    states = [
        kernel.init(jax.random.key(c), n_steps // 2, None, (), {}) for c in range(NUTS_CHAINS)
    ]
    constrain = kernel.postprocess_fn((), {})

    def chain(state: Any) -> Any:
        step = lambda state, _: (kernel.sample(state, (), {}), constrain(state.z))  # noqa: E731
        return jax.lax.scan(step, state, length=n_steps)[1]

    run = jax.jit(chain).lower(states[0]).compile()
    seconds, chains = timed(lambda: [jax.device_get(run(state)) for state in states])
    draws = [_joined(c["weights"], c["means"], np.linalg.inv(c["precisions"])) for c in chains]
    return worst_ess(np.array(draws, float)[:, n_steps // 2 :]) / seconds * cpu_count()
