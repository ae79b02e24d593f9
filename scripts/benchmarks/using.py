"""What is done with a result, and the variational estimator beside scikit-learn's."""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
from sklearn import mixture

import jaxgmm as gm
from benchmarks import tools
from benchmarks.tools import Settings, Shape, heading, row, timed, warm_seconds


def using(settings: Settings) -> None:
    x = tools.clusters((1000, 4, 5), settings.seed)
    fit, post = gm.fit(x, 5), gm.sample(x, 5, n_draws=settings.size(1000))
    heading("Using a result of D=4, K=5: seconds", "call", "result", "rows", "first", "again")
    for model, n_rows in [(fit, settings.size(10**5)), (post, settings.size(10**3))]:
        rows, one = fit.simulate(n_rows, seed=0), model.marginal(0)
        regression, slopes = model.regress(rows, 0), jax.jit(jax.vmap(jax.grad(model.log_density)))
        calls = {
            "log_density": partial(model.log_density, rows),
            "its gradient": lambda slopes=slopes, rows=rows: slopes(rows).block_until_ready(),
            "cdf": partial(one.cdf, rows[:, 0]),
            "quantile": partial(one.quantile, np.linspace(0, 1, n_rows)),
            "regress, mean": regression.mean,
            "regress, 3 quantiles": partial(regression.quantile, [0.05, 0.5, 0.95]),
            "regress, 10 draws": partial(regression.simulate, 10),
        }
        for name, call in calls.items():
            row(name, type(model).__name__, n_rows, timed(call)[0], warm_seconds(call, settings))


def variational(settings: Settings) -> None:
    columns = "first", "again", "scikit-learn", "ratio", "steps", "held-out density", "theirs"
    heading("A default BayesianGaussianMixture: seconds", "shape", *columns)
    shapes = [Shape(150_000, 1, 10, 1), Shape(20_000, 5, 8, 1), Shape(5000, 30, 6, 1)]
    for shape in [Shape(300, 2, 3, 1), *shapes * (not settings.tiny)]:
        x, held = np.split(tools.clusters((2 * shape[0], *shape[1:]), settings.seed, 1.5), 2)
        ours, theirs = (
            partial(_fitted, module, x, shape.n_components) for module in (gm.sklearn, mixture)
        )
        (first, own), peer = timed(ours), theirs()
        again, other = warm_seconds(ours, settings), warm_seconds(theirs, settings)
        scores = (f"{each.score(held):.5f}" for each in (own, peer))
        row(shape, first, again, other, other / again, own.n_iter_, *scores)


def _fitted(module: Any, x: np.ndarray, count: int) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return module.BayesianGaussianMixture(n_components=count, random_state=0).fit(x)
