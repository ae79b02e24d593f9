"""Other software, each behind one small call. Imports are local, as any of it may be missing."""

import os
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# R's matrices here are too small to gain from BLAS threads, which only slow it down.
_ONE_THREAD = os.environ | {"OPENBLAS_NUM_THREADS": "1"}


def bayesm(
    x: np.ndarray, n_components: int, n_sweeps: int, seed: int = 0, traced: str | None = None
) -> tuple[float, np.ndarray | None]:
    """One chain's own time, without R's start-up, and the `traced` values of each sweep:
    "log_likelihood", or "parameters" for each component's weight, means and sds."""
    with tempfile.TemporaryDirectory() as folder:
        rows, trace = Path(folder) / "rows.bin", Path(folder) / "trace.bin"
        x.T.tofile(rows)
        arguments = [
            rows,
            len(x),
            n_components,
            n_sweeps,
            seed,
            *([trace, traced] if traced else []),
        ]
        command = ["Rscript", Path(__file__).with_name("bayesm.R"), *map(str, arguments)]
        seconds = float(
            subprocess.run(command, check=True, capture_output=True, env=_ONE_THREAD).stdout
        )
        return seconds, np.fromfile(trace) if traced else None


def bayesm_steps(x: np.ndarray, n_components: int, n_sweeps: int) -> float:
    return bayesm(x, n_components, n_sweeps)[0]


class Clustering(NamedTuple):
    """The mean log density and the labels of new rows; and the fit's own BIC and time."""

    density: float
    labels: np.ndarray
    bic: float = np.nan
    seconds: float = np.nan


def mclust(
    splits: list[tuple[np.ndarray, np.ndarray]],
    n_components: int = 0,
    covariance_type: str = "full",
) -> list[Clustering | None]:
    """For each pair, from a fit to the first table. With no count, it chooses the model itself."""
    n_columns = splits[0][0].shape[1]
    model = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}[covariance_type]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, (train, test) in enumerate(splits):
            train.tofile(folder / f"{number}.train")
            test.tofile(folder / f"{number}.test")
        line = f"{n_columns} {n_components} {model if n_columns > 1 else model[0]}\n"
        (folder / "cases.txt").write_text("".join(f"{i} {line}" for i in range(len(splits))))
        subprocess.run(
            ["Rscript", Path(__file__).with_name("mclust.R"), folder], check=True, env=_ONE_THREAD
        )
        paths = (folder / f"{number}.result" for number in range(len(splits)))
        results = [np.fromfile(path) if path.exists() else None for path in paths]
    return [
        None if result is None else Clustering(result[0], result[3:], *result[1:3])
        for result in results
    ]


def scikit_learn(x: np.ndarray, n_components: int, **options: Any) -> Any:
    from sklearn.mixture import GaussianMixture

    with warnings.catch_warnings(action="ignore"):
        return GaussianMixture(n_components, random_state=0, **options).fit(x)


def scikit_learn_steps(x: np.ndarray, n_components: int, n_steps: int, **options: Any) -> None:
    steps = {"tol": 0, "max_iter": n_steps, "init_params": "k-means++", "reg_covar": 1e-3}
    scikit_learn(x, n_components, **steps, **options)


def studenttmixture_steps(x: np.ndarray, n_components: int, n_steps: int) -> None:
    from studenttmixture import EMStudentMixture

    peer = EMStudentMixture(n_components, max_iter=n_steps, fixed_df=False, init_type="k++")
    peer.tol = 0  # which its constructor refuses
    peer.fitting_restart(x, 0)


def pygmmis_steps(x: np.ndarray, errors: np.ndarray, start: Any, n_steps: int) -> None:
    import pygmmis

    peer = pygmmis.GMM(K=start.n_components, D=x.shape[1])
    peer.amp[:], peer.mean[:], peer.covar[:] = start.weights, start.means, start.covariances
    pygmmis.fit(peer, x, errors, init_method="none", miniter=n_steps, maxiter=n_steps)


def gmmx_steps(x: np.ndarray, n_components: int, n_steps: int) -> None:
    import jax
    from gmmx import EMFitter, GaussianMixtureModelJax

    n_columns = x.shape[1]
    start = GaussianMixtureModelJax.from_squeezed(
        means=x[:n_components].astype(np.float32),
        covariances=np.tile(np.diag(x.var(0)).astype(np.float32), (n_components, 1, 1)),
        weights=np.full(n_components, 1 / n_components, np.float32),
    )
    assert start.n_features == n_columns
    result = EMFitter(tol=0.0, max_iter=n_steps, reg_covar=1e-3).fit(x.astype(np.float32), start)
    assert int(jax.block_until_ready(result).n_iter) == n_steps, "gmmx stopped early"


def numpyro_model(x: np.ndarray, n_components: int, labels: bool = False) -> Any:
    """A mixture with LKJ correlations on standardised rows; its labels explicit, or summed out."""
    import numpyro
    from numpyro import distributions as dist

    x = (x - x.mean(0)) / x.std(0)

    def model() -> None:
        weights, means, roots = numpyro_prior(n_components, x.shape[1])
        if labels:
            with numpyro.plate("rows", len(x)):
                z = numpyro.sample("z", dist.Categorical(weights))
                numpyro.sample("x", dist.MultivariateNormal(means[z], scale_tril=roots[z]), obs=x)
        else:
            parts = dist.MultivariateNormal(means, scale_tril=roots)
            numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), parts), obs=x)

    return model


def numpyro_prior(n_components: int, n_columns: int) -> tuple[Any, Any, Any]:
    import numpyro
    from numpyro import distributions as dist

    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(n_components)))
    with numpyro.plate("components", n_components):
        means = numpyro.sample("means", dist.Normal(0, 2).expand([n_columns]).to_event())
        sds = numpyro.sample("sds", dist.HalfNormal(1).expand([n_columns]).to_event())
        correlations = numpyro.sample("correlations", dist.LKJCholesky(n_columns))
    return weights, means, sds[..., None] * correlations
