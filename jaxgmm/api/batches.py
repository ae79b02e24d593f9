"""`fit_many` and `sample_many`: the same model on many small data sets at once."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jaxgmm.analysis.diagnosis import ConvergenceWarning
from jaxgmm.api.calls import read_dtype, read_stopping
from jaxgmm.inference import many
from jaxgmm.inference.blocked_gibbs import BlockedGibbs
from jaxgmm.inference.em import EM
from jaxgmm.inference.momentum import MomentumEM
from jaxgmm.inference.sampling import Job
from jaxgmm.inference.task import Task
from jaxgmm.model.prior import Prior
from jaxgmm.model.reading import read_table
from jaxgmm.model.table import Table
from jaxgmm.model.validation import as_count, as_key
from jaxgmm.results.fit import Fit
from jaxgmm.results.posterior import Posterior

Result = TypeVar("Result")


def fit_many(
    data_sets: Iterable[Any],
    n_components: int,
    *,
    covariance_type: str = "full",
    prior: Prior | None = None,
    n_init: int = 8,
    max_iter: int = 2000,
    tol: float = 1e-8,
    seed: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
) -> list[Fit]:
    """`fit` for each data set. They may differ in length, but not in their number of columns.

    Each gets its own units, default prior and `n_init` restarts.
    """
    max_iter, tol = read_stopping(max_iter, tol)
    n_init, key = as_count(n_init, "n_init"), as_key(seed)
    em = (MomentumEM if tol > 0 else EM)(n_components, covariance_type=covariance_type, prior=prior)

    def make_task(table: Table) -> Task:
        task = Task.create(em, table, read_dtype(dtype))
        em.require_enough_rows(task.n_rows, table.values.shape[1])
        return task

    tasks = _for_each(make_task, _read_tables(data_sets))
    em.require_possible(len(tasks) * n_init, max_iter, tasks[0].problem)
    fits = _for_each(
        Fit.from_optima, tasks, many.fit_many(tasks, key, n_init, max_iter, tol, progress)
    )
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
    seed: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
) -> list[Posterior]:
    """Blocked Gibbs for each data set, with `n_chains` chains each. See `fit_many`."""
    kernel = BlockedGibbs(n_components, covariance_type=covariance_type, prior=prior)
    n_chains, thin, key = as_count(n_chains, "n_chains"), as_count(thin, "thin"), as_key(seed)
    n_warmup, n_draws = as_count(n_warmup, "n_warmup", least=0), as_count(n_draws, "n_draws")

    def make_job(table: Table) -> Job:
        table = table.copy()
        return Job(
            Task.create(kernel, table, read_dtype(dtype) or "float64"), table, n_chains, thin
        )

    jobs = _for_each(make_job, _read_tables(data_sets))
    posteriors = list(
        map(Posterior, jobs, many.sample_many(jobs, key, n_warmup, n_draws, progress))
    )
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


def _for_each(work: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    results = []
    for position, own in enumerate(zip(*arguments, strict=True)):
        try:
            results.append(work(*own))
        except ValueError as error:
            raise ValueError(f"Data set {position}: {error}") from None
    return results


def _warn_of(positions: list[int], trouble: str) -> None:
    if positions:
        message = f"{trouble} for {len(positions):,} data sets, first {positions[:8]}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
