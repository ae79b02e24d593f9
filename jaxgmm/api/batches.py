"""`fit_many` and `sample_many`: the same model on many small data sets at once."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jaxgmm.analysis.diagnosis import ConvergenceWarning
from jaxgmm.api.calls import read_dtype, read_policy, read_stopping
from jaxgmm.inference.batches import run_together
from jaxgmm.inference.blocked_gibbs import BlockedGibbs
from jaxgmm.inference.em import EM
from jaxgmm.inference.momentum import MomentumEM
from jaxgmm.inference.task import Task
from jaxgmm.model.prior import Prior
from jaxgmm.model.reading import read_table
from jaxgmm.model.table import Table
from jaxgmm.model.validation import as_count, as_key
from jaxgmm.results.fit import Fit
from jaxgmm.results.posterior import Posterior
from jaxgmm.runs.fitting import Fitting
from jaxgmm.runs.sampling import Job, Request

Result = TypeVar("Result")


def fit_many(
    data_sets: Iterable[Any],
    n_components: int,
    *,
    covariance_type: str = "full",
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

    Each gets the answer that `fit` would give it alone.
    """
    max_iter, tol = read_stopping(max_iter, tol)
    plan, key = read_policy(effort, n_init), as_key(seed)
    em = (MomentumEM if tol > 0 else EM)(n_components, covariance_type=covariance_type, prior=prior)

    def prepare(table: Table) -> Fitting:
        task = Task.create(em, table, read_dtype(dtype))
        return Fitting(task, key, plan, max_iter, tol, progress)

    fittings = _for_each(prepare, _read_tables(data_sets))
    fittings[0].require_possible(len(fittings))
    results = run_together([fitting.run() for fitting in fittings])
    fits = [Fit.from_optima(f.task, r.optima) for f, r in zip(fittings, results, strict=True)]
    if tol > 0:
        _warn_of(
            [i for i, fit in enumerate(fits) if not fit.converged],
            "EM was still improving at max_iter",
        )
    return fits


def sample_many(
    data_sets: Iterable[Any],
    n_components: int,
    *,
    covariance_type: str = "full",
    prior: Prior | None = None,
    n_chains: int = 4,
    n_warmup: int = 500,
    n_draws: int = 1000,
    thin: int = 1,
    effort: float = 1,
    seed: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
) -> list[Posterior]:
    """`sample` by blocked Gibbs for each data set, with `n_chains` chains each. See `fit_many`."""
    kernel = BlockedGibbs(n_components, covariance_type=covariance_type, prior=prior)
    n_chains, thin, key = as_count(n_chains, "n_chains"), as_count(thin, "thin"), as_key(seed)
    n_warmup, n_draws = as_count(n_warmup, "n_warmup", least=0), as_count(n_draws, "n_draws")

    request = Request(key, read_policy(effort), n_warmup, n_draws, progress)
    jobs = _for_each(
        lambda table: Job.create(kernel, table, n_chains, thin, read_dtype(dtype)),
        _read_tables(data_sets),
    )
    jobs[0].require_possible(n_warmup, n_draws, len(jobs))
    traces = run_together([job.work(request, job.task.stage(n_chains)) for job in jobs])
    posteriors = list(map(Posterior, jobs, traces))
    _warn_of([i for i, post in enumerate(posteriors) if post.plain_faults()], "The chains disagree")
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


def _for_each(work: Callable[..., Result], data_sets: Iterable[Any]) -> list[Result]:
    results = []
    for position, own in enumerate(data_sets):
        try:
            results.append(work(own))
        except ValueError as error:
            raise ValueError(f"Data set {position}: {error}") from None
    return results


def _warn_of(positions: list[int], trouble: str) -> None:
    if positions:
        message = f"{trouble} for {len(positions):,} data sets, first {positions[:8]}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
