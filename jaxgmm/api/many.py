"""`fit_many` and `sample_many`: the same model on many small data sets at once."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from jaxgmm.analysis.diagnosis import ConvergenceWarning
from jaxgmm.api.calls import read_dtype, read_policy, read_schedule, read_stopping
from jaxgmm.api.supervision import LIMIT_ADVICE, Judge, collapse_explained
from jaxgmm.data.reading import read_table
from jaxgmm.data.table import Table
from jaxgmm.data.validation import as_count, as_key
from jaxgmm.kernels.em import EMStep
from jaxgmm.kernels.momentum import MomentumEM
from jaxgmm.model.options import Options, read_counts
from jaxgmm.model.prior import Prior
from jaxgmm.results.fit import Fit
from jaxgmm.results.posterior import Posterior
from jaxgmm.runs.fitting import Fitting
from jaxgmm.runs.methods import create_run
from jaxgmm.runs.sampling import Request, Sampling, require_room
from jaxgmm.runtime.progress import showing
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import run_together


def fit_many(
    data_sets: Iterable[Any],
    n_components: int,
    *,
    covariance_type: str = "full",
    family: str = "gaussian",
    noise: bool = False,
    prior: Prior | None = None,
    n_init: int | None = None,
    effort: float = 1,
    max_iter: int = 2000,
    tol: float = 1e-8,
    seed: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
) -> list[Fit]:
    """`fit` for each data set. They may differ in length, but not in their number of columns.

    Parameters
    ----------
    data_sets : list of tables, or array of shape (M, N, D)
    n_components, covariance_type, family, noise, prior, n_init, effort, max_iter, tol
        As for `fit`, and so are `seed`, `dtype` and `progress`.

    Returns
    -------
    list of Fit
        Each is the answer that `fit` would give its data set alone.

    Examples
    --------
    >>> [each.n_rows for each in gm.fit_many([x, x[::2]], 2)]
    [100.0, 50.0]
    """
    max_iter, tol = read_stopping(max_iter, tol)
    plan, key = read_policy(effort, n_init), as_key(seed)
    em = MomentumEM() if tol > 0 else EMStep()
    options = Options(
        n_components, covariance_type=covariance_type, family=family, noise=noise, prior=prior
    )

    def prepare(table: Table) -> Fitting:
        run = Run.create(em, options, table.copy(), read_dtype(dtype))
        return Fitting(run, key, plan, max_iter, tol)

    fittings = _for_each(prepare, _read_tables(data_sets))
    fittings[0].require_possible(len(fittings))
    with showing(progress):
        results = run_together([fitting.work() for fitting in fittings])
        fits = [Fit.from_optima(f, r.optima) for f, r in zip(fittings, results, strict=True)]
    if tol > 0:
        _warn_of(
            [i for i, fit in enumerate(fits) if not fit.converged],
            "EM was still improving at max_iter",
        )
    return fits


def sample_many(
    data_sets: Iterable[Any],
    n_components: int | Iterable[int],
    *,
    covariance_type: str = "full",
    family: str = "gaussian",
    noise: bool = False,
    prior: Prior | None = None,
    n_chains: int = 4,
    n_warmup: int | None = None,
    n_draws: int | None = None,
    thin: int | None = None,
    effort: float = 1,
    seed: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
) -> list[Posterior]:
    """`sample` by blocked Gibbs for each data set, with `n_chains` chains each.

    Parameters
    ----------
    data_sets
        As for `fit_many`.
    n_components, covariance_type, family, noise, prior, n_chains, n_warmup, n_draws, thin, effort
        As for `sample`, and so are `seed`, `dtype` and `progress`.

    Returns
    -------
    list of Posterior

    Examples
    --------
    >>> [each.n_draws for each in gm.sample_many([x, x[::2]], 2, n_draws=100)]
    [100, 100]
    """
    most, counts = read_counts(n_components)
    options = Options(
        most,
        covariance_type=covariance_type,
        family=family,
        noise=noise,
        prior=prior,
        counts=counts,
    )
    n_chains = as_count(n_chains, "n_chains")
    schedule, is_automatic = read_schedule(n_warmup, n_draws, thin)
    request = Request(as_key(seed), read_policy(effort), n_chains, schedule)
    create = partial(create_run, "blocked", dtype=read_dtype(dtype), **vars(options))
    runs = _for_each(create, [table.copy() for table in _read_tables(data_sets)])
    require_room(runs[0], schedule, len(runs) * n_chains)
    judges = list(map(Judge, runs))
    works = [
        Sampling(judge.run, request, judge if is_automatic else None).work() for judge in judges
    ]
    with showing(progress), collapse_explained(runs[0]):
        posteriors = list(map(Judge.posterior, judges, run_together(works)))
    doubtful = [not p.diagnose().ok if is_automatic else p.plain_faults() for p in posteriors]
    _warn_of(
        [i for i, flag in enumerate(doubtful) if flag],
        "The chains disagree",
        LIMIT_ADVICE * is_automatic,
    )
    return posteriors


def _read_tables(data_sets: Iterable[Any]) -> list[Table]:
    if hasattr(data_sets, "keys") or not isinstance(data_sets, Iterable):
        raise TypeError("data_sets must be a list of tables, or an array [data set, row, column].")
    tables = _for_each(read_table, data_sets)
    if not tables:
        raise ValueError("data_sets is empty.")
    for position, table in enumerate(tables):
        if table.values.shape[1] != tables[0].values.shape[1]:
            raise ValueError(
                f"Data set {position} has {table.values.shape[1]} columns, "
                f"but the first has {tables[0].values.shape[1]}."
            )
    return tables


def _for_each[Result](work: Callable[..., Result], data_sets: Iterable[Any]) -> list[Result]:
    results = []
    for position, own in enumerate(data_sets):
        try:
            results.append(work(own))
        except ValueError as error:
            raise ValueError(f"Data set {position}: {error}") from None
    return results


def _warn_of(positions: list[int], trouble: str, advice: str = "") -> None:
    if positions:
        message = f"{trouble} for {len(positions):,} data sets, first {positions[:8]}."
        warnings.warn(f"{message} {advice}".strip(), ConvergenceWarning, stacklevel=3)
