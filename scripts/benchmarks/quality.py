"""Is the default answer right? Beside scikit-learn and mclust, on rows that no fit has seen."""

import itertools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import jaxgmm as gm
from benchmarks import peers, tools
from benchmarks.tools import Settings, found, heading, row

TYPES = ("full", "tied", "diag", "spherical")
TIES = np.array([0.03, 0.02])
"""Smaller differences in ARI, and in log density a row, are ties."""

# The file, its label if it has one, its columns of numbers, and K.
REAL = [
    ("iris.csv", "Species", slice(0, 4), 3),
    ("penguins.csv", "species", slice(2, 6), 3),
    ("faithful.csv", None, slice(None), 2),
    ("galaxies.csv", None, slice(None), 3),
    ("airquality.csv", None, slice(0, 4), 2),
    ("wine27.csv", "Type", slice(1, None), 3),
    ("olive.csv", "region", slice(2, None), 9),
    ("ais.csv", "sex", slice(2, None), 2),
    ("enzyme.csv", None, slice(None), 3),
    ("pisa_usa15.csv", None, slice(None), 4),
    ("gvhd_pos.csv", None, slice(None), 5),
]


class Split(NamedTuple):
    train: np.ndarray
    test: np.ndarray
    labels: np.ndarray | None
    """Of the held-out rows."""


class Case(NamedTuple):
    name: str
    n_components: int
    splits: list[Split]


def real_cases(settings: Settings) -> Iterator[Case]:
    """Five-fold cross-validation on each table's complete rows, once for each repeat."""
    import pandas as pd

    for file, label, columns, n_components in REAL[: 1 if settings.tiny else None]:
        if (path := tools.public_path(file)) is None:
            continue
        frame = pd.read_csv(path)
        x = frame.iloc[:, columns].dropna()
        labels = label and pd.factorize(frame[label][x.index])[0]
        x = x.to_numpy(float)
        rng = np.random.default_rng(settings.seed)
        splits = [
            Split(x[folds != f], x[folds == f], labels[folds == f] if label else None)
            for folds in (rng.permutation(len(x)) % 5 for _ in range(settings.repeats))
            for f in range(5)
        ]
        yield Case(file.removesuffix(".csv"), n_components, splits)


def simulated_cases(settings: Settings) -> Iterator[Case]:
    """Five tables of each size for each repeat, from random mixtures that overlap a little."""
    sizes = itertools.product((40, 150, 600, 3000), [(1, 2), (2, 3), (2, 5), (5, 4), (12, 3)])
    for n_rows, (n_columns, n_components) in itertools.islice(sizes, 1 if settings.tiny else None):
        shape, splits = (n_rows + 2000, n_columns, n_components), []
        for number in range(5 * settings.repeats):
            seed = [settings.seed, *shape, number]
            x, labels = tools.labelled_clusters(shape, seed, spread=4 / n_columns**0.5)
            splits.append(Split(x[:n_rows], x[n_rows:], labels[n_rows:]))
        yield Case(f"N={n_rows} D={n_columns} K={n_components}", n_components, splits)


def scores(case: Case, covariance_type: str, method: str) -> np.ndarray:
    """Mean ARI and held-out log density. Minus infinity where a peer returns no fit."""
    k, options = case.n_components, {"covariance_type": covariance_type}
    if method == "sample" and covariance_type != "full":  # which keeps the section short
        return np.full(2, np.nan)
    if method == "sample":  # hundreds of runs to convergence would take hours
        options["n_draws"] = 1000
    if method == "mclust":
        answers = peers.mclust([split[:2] for split in case.splits], k, covariance_type)
    elif method == "sklearn":
        fits = [(peers.scikit_learn(train, k, **options), test) for train, test, _ in case.splits]
        answers = [(fit.score(test), fit.predict(test)) for fit, test in fits]
    else:
        with warnings.catch_warnings(action="ignore", category=gm.ConvergenceWarning):
            fits = [(getattr(gm, method)(s.train, k, **options), s.test) for s in case.splits]
        answers = [(fit.log_density(test).mean(), fit.predict(test)) for fit, test in fits]
    return _mean_scores(case, answers)


def _mean_scores(case: Case, answers: list) -> np.ndarray:
    from sklearn.metrics import adjusted_rand_score

    if any(answer is None for answer in answers):
        return np.array([np.nan if case.splits[0].labels is None else -np.inf, -np.inf])
    each = [
        (np.nan if split.labels is None else adjusted_rand_score(split.labels, predicted), density)
        for split, (density, predicted, *_) in zip(case.splits, answers, strict=True)
    ]
    return np.mean(each, 0)


def quality(settings: Settings) -> None:
    if not found("sklearn") or not found("pandas"):
        return
    rivals = ["sklearn"] + ["mclust"] * found("mclust")
    methods = ["fit", "sample", *rivals]
    cases = [*real_cases(settings), *simulated_cases(settings)]
    columns = [f"{method}: {measure}" for measure in ("ARI", "density") for method in methods]
    heading("Default calls on held-out rows: ARI, and log density a row", "table", "type", *columns)
    results = []
    for covariance_type, case in itertools.product(TYPES[: 1 if settings.tiny else None], cases):
        if case.splits[0].train.shape[1] == 1 and covariance_type in ("diag", "spherical"):
            continue  # the same model as full
        results.append([scores(case, covariance_type, method) for method in methods])
        row(
            case.name,
            covariance_type,
            *(f"{value:.3f}" for value in np.transpose(results[-1]).flat),
        )
    heading("Cases won, tied and lost", "call", "peer", "by ARI", "by density", "tied or won")
    by_method = dict(zip(methods, np.swapaxes(results, 0, 1), strict=True))
    for ours, peer in itertools.product(methods[:2], rivals):
        row(ours, peer, *_tally(by_method[ours] - by_method[peer]))


def chosen(settings: Settings) -> None:
    """Each side chooses the covariance type, and K from 1 to 9."""
    if not all(map(found, ("sklearn", "pandas", "mclust"))):
        return
    columns = [
        f"{side}: {measure}" for measure in ("ARI", "density") for side in ("select", "Mclust")
    ]
    heading("Default choices of model, on held-out rows", "table", *columns)
    leads = []
    for case in [*real_cases(settings), *simulated_cases(settings)]:
        fits = [(gm.select(train, range(1, 10)).best, test) for train, test, _ in case.splits]
        ours = _mean_scores(
            case, [(fit.log_density(test).mean(), fit.predict(test)) for fit, test in fits]
        )
        theirs = _mean_scores(case, peers.mclust([split[:2] for split in case.splits]))
        row(case.name, *(f"{value:.3f}" for value in np.transpose([ours, theirs]).flat))
        leads.append(ours - theirs)
    heading("Cases won, tied and lost", "by ARI", "by density", "tied or won")
    row(*_tally(np.array(leads)))


def _tally(differences: np.ndarray) -> list[str]:
    leads = differences / TIES
    counts = np.transpose([(leads > 1).sum(0), (abs(leads) <= 1).sum(0), (leads < -1).sum(0)])
    share = f"{1 - counts[:, 2].sum() / counts.sum():.0%}"
    return [*(", ".join(map(str, each)) for each in counts), share]
