"""Collapsed Gibbs and HMC beside their peers, and effective samples a second."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jaxgmm as gm
from benchmarks import peers, tools, univariate
from benchmarks.tools import Settings, Shape, found, heading, row, steady, timed
from jaxgmm.analysis.convergence import assess


def ess(draws: Any) -> float:
    return assess(np.asarray(draws, float), np.arange(len(draws))).ess_bulk


def quietly(x: np.ndarray, n_components: Any, **options: Any) -> gm.Posterior:
    with warnings.catch_warnings(action="ignore", category=gm.ConvergenceWarning):
        return gm.sample(x, n_components, **options)


def collapsed(settings: Settings) -> None:
    heading(
        "Collapsed Gibbs: microseconds per chain-sweep",
        "shape",
        "jaxgmm",
        "SciPy",
        "Numba",
        "ESS/s",
        "blocked ESS/s",
    )
    vague = gm.Prior.normal_gamma(
        univariate.MEAN, univariate.KAPPA, univariate.SHAPE, univariate.RATE
    )
    for shape, prior in [
        (Shape(100, 1, 6, 256), vague),
        (Shape(settings.size(10_000), 8, 5, 8), None),
    ]:
        x, k = tools.clusters(shape, settings.seed), shape.n_components
        run = partial(quietly, x, k, prior=prior, n_chains=shape.n_chains)
        ours = (
            steady(lambda n, run=run: run(method="collapsed", n_warmup=0, n_draws=n), settings)
            / shape.n_chains
        )
        others = [np.nan, np.nan]
        if shape.n_columns == 1:
            others[0] = steady(partial(univariate.scipy_sweeps, x[:, 0], k), settings)
            others[1] = (
                steady(partial(univariate.numba_sweeps, x[:, 0], k), settings)
                if found("numba")
                else np.nan
            )
        rates = []
        for method in ("collapsed", "blocked"):
            run(method=method, n_warmup=0, n_draws=1)
            n_draws = 1000 if shape.n_rows <= 100 else 60
            seconds, post = timed(
                partial(run, method=method, n_warmup=n_draws // 4, n_draws=n_draws)
            )
            rates.append(ess(post.log_likelihood) / seconds)
        row(shape, *(1e6 * value for value in (ours, *others)), *rates)


def _numpyro_rate(kernel: Any, n_chains: int, n_steps: int) -> tuple[float, float]:
    """Seconds per chain-iteration, and effective samples a second, once adapted and compiled."""
    import jax
    from numpyro.infer import MCMC

    sizes = {"num_warmup": n_steps, "num_samples": n_steps, "num_chains": n_chains}
    mcmc = MCMC(
        kernel,
        chain_method="vectorized" if n_chains > 1 else "sequential",
        progress_bar=False,
        **sizes,
    )
    mcmc.warmup(jax.random.key(0))
    state, step = mcmc.post_warmup_state, lambda s: mcmc.sampler.sample(s, (), {})
    constrain = mcmc.sampler.postprocess_fn((), {})

    def visit(state: Any, _: None) -> tuple[Any, Any]:
        return step(state), (jax.vmap(constrain) if n_chains > 1 else constrain)(state.z)[
            "weights"
        ].max(-1)

    run = (
        jax.jit(lambda state: jax.lax.scan(visit, state, length=n_steps)[1]).lower(state).compile()
    )
    seconds, largest = timed(lambda: np.asarray(run(state)))
    return seconds / n_steps / n_chains, ess(largest.reshape(n_steps, -1).T) / seconds


def _hmc_prior() -> tuple[Any, Any, Any]:
    weights, means, roots = peers.numpyro_prior(2, 2)
    return weights, means, roots @ roots.mT


def hmc(settings: Settings) -> None:
    """All three sample the same model. Effective samples are of the larger weight."""
    from numpyro.infer import NUTS, DiscreteHMCGibbs

    heading(
        "HMC-within-Gibbs, K=2, D=2, steady",
        "rows",
        "peer",
        "jaxgmm ms/iteration",
        "peer's",
        "jaxgmm ESS/s",
        "peer's",
    )
    cases: list[tuple[int, str, Callable[[np.ndarray], Any], int, int]] = [
        (60, "NUTS, labels summed out", lambda x: NUTS(peers.numpyro_model(x, 2)), 4, 500),
        (6000, "NUTS, labels summed out", lambda x: NUTS(peers.numpyro_model(x, 2)), 4, 200),
        (
            2000,
            "DiscreteHMCGibbs",
            lambda x: DiscreteHMCGibbs(NUTS(peers.numpyro_model(x, 2, labels=True))),
            1,
            12,
        ),
    ]
    for n_rows, name, kernel, n_chains, n_steps in cases[: 1 if settings.tiny else 3]:
        x = gm.Mixture([0.35, 0.65], [[-2, -1], [2, 1]], np.eye(2)).simulate(
            n_rows, seed=settings.seed
        )
        x = (x - x.mean(0)) / x.std(0)
        post = quietly(x, 2, method="hmc", prior=_hmc_prior, n_chains=4, n_draws=1)
        with warnings.catch_warnings(action="ignore", category=gm.ConvergenceWarning):
            seconds, post = timed(partial(post.resume, 2000))
        peer_step, peer_rate = _numpyro_rate(kernel(x), n_chains, n_steps)
        row(
            n_rows,
            name,
            1e3 * seconds / 8000,
            1e3 * peer_step,
            ess(post.weights.max(-1)) / seconds,
            peer_rate if n_steps > 100 else np.nan,
        )
