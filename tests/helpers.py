"""Data and comparisons that several test files use."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

DATA = Path(__file__).parent / "data"
REFERENCES = json.loads((DATA / "references.json").read_text())
COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]
CONJUGATE_TYPES = [*COVARIANCE_TYPES, "EEI", "EII"]


def path_of(file):
    path = DATA / file
    if not path.exists():
        path = Path(os.environ.get("JAXGMM_DATA", DATA)) / file
    if not path.exists():
        pytest.skip(f"{file} is not distributed; see tests/data/README.md")
    return path


def load(file, columns=None):
    path = path_of(file)
    header = path.read_text().splitlines()[0].replace('"', "").split(",")
    indices = columns and [header.index(column) for column in columns]
    return np.genfromtxt(path, delimiter=",", skip_header=1, usecols=indices, ndmin=2)


def faithful():
    return load("faithful.csv", ["eruptions", "waiting"])


def blobs(centres, size=100, seed=0):
    centres = np.asarray(centres, float).reshape(len(centres), -1)
    rows = np.repeat(centres, size, axis=0)
    return rows + np.random.default_rng(seed).normal(size=rows.shape)


def log_joint(weights, means, covariances, x):
    """[N, K], by SciPy, after scaling each component so that odd units do not trouble it."""
    columns = []
    for weight, mean, covariance in zip(weights, means, covariances, strict=True):
        sd = np.sqrt(np.diag(covariance))
        root = stats.Covariance.from_cholesky(np.linalg.cholesky(covariance / np.outer(sd, sd)))
        density = stats.multivariate_normal(cov=root).logpdf((x - mean) / sd)
        columns.append(np.log(weight) + np.atleast_1d(density) - np.log(sd).sum())
    return np.stack(columns, axis=1)


def observed_log_joint(model, row):
    seen = ~np.isnan(row)
    if not seen.any():
        return np.log(model.weights)
    return log_joint(
        model.weights, model.means[:, seen], model.covariances[:, seen][:, :, seen], row[None, seen]
    )[0]


def log_density(mixture, x):
    joint = log_joint(mixture.weights, mixture.means, mixture.covariances, x)
    return special.logsumexp(joint, axis=1)


def z_scores(per_chain, exact, exact_error=0):
    """Chains are independent, so their spread gives the Monte Carlo error."""
    variance = per_chain.var(0, ddof=1) / len(per_chain) + np.square(exact_error)
    return abs(per_chain.mean(0) - exact) / np.sqrt(variance + 1e-12 * np.square(exact) + 1e-300)


def chain_densities(post, points):
    """[chain, point]: the density of each chain's draws, averaged, computed without the package."""
    offsets = np.asarray(points, float)[:, None, None, None] - post.means
    precisions = np.linalg.inv(post.covariances)
    distances = np.einsum("pcski,cskij,pcskj->pcsk", offsets, precisions, offsets)
    peaks = post.weights * np.sqrt(np.linalg.det(precisions / (2 * np.pi)))
    return (peaks * np.exp(-distances / 2)).sum(-1).mean(-1).T


def slow_except(quick, cases):
    """Cases for `parametrize`, of which only one is in the quick tests."""
    return [pytest.param(case, marks=[pytest.mark.slow] * (case != quick)) for case in cases]
