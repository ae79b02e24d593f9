"""`fit` and `sample`: check the options, run the algorithm, and wrap the result."""

import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from jaxgmm.analysis.diagnosis import ConvergenceWarning
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.inference.blocked_gibbs import BlockedGibbs
from jaxgmm.inference.collapsed_gibbs import CollapsedGibbs
from jaxgmm.inference.driver import Schedule
from jaxgmm.inference.em import EM, Status
from jaxgmm.inference.restarts import MOST_RESTARTS, Optimum, Restarts
from jaxgmm.inference.sampling import Job
from jaxgmm.model.precision import LADDERS
from jaxgmm.model.prior import Prior
from jaxgmm.model.problem import Problem
from jaxgmm.model.table import Table, read_training_table
from jaxgmm.model.validation import as_choice, as_count, as_key
from jaxgmm.results.fit import Fit
from jaxgmm.results.mixture import Mixture
from jaxgmm.results.posterior import Posterior

METHODS = {"blocked": BlockedGibbs, "collapsed": CollapsedGibbs, "hmc": None}


def fit(
    x: Any,
    n_components: int,
    *,
    covariance_type: str = "full",
    prior: Prior | None = None,
    init: Mixture | None = None,
    fixed: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    labels: Any = None,
    n_init: int | None = None,
    max_iter: int = 2000,
    tol: float = 1e-8,
    seed: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a Gaussian mixture by EM, from many starts at once.

    Parameters
    ----------
    x : array, list, DataFrame or Series of shape (N, D) or (N,)
        NaN marks a value that is missing at random.
    n_components : int
    covariance_type : {"full", "tied", "diag", "spherical"}
    prior : Prior, optional
        Gives the MAP estimate, where the default is maximum likelihood.
    init : Mixture, optional
        The one start, used as it is.
    fixed : dict, optional
        Any of ``weights``, ``means`` and ``covariances``, held constant.
    sample_weight : array of shape (N,), optional
        How many times each row counts.
    labels : array of shape (N,), optional
        The known component of each row, or -1.
    n_init : int, optional
        Number of restarts: by default 128, falling to 4 as they get costly. On a large table they
        run on a sample of the rows, and the best distinct ones continue on all rows.
    max_iter : int
    tol : float
        Stop when a step would gain less than this per row. With 0, every restart takes exactly
        `max_iter` steps on all rows.
    seed : int, JAX key or None
    dtype : {"float32", "float64"}, optional
        The arithmetic of the pass over the rows. By default, float32 wherever it is accurate.
    progress : bool, optional
        By default, a bar appears on a terminal or in a notebook after two seconds.
    """
    em = EM(n_components, covariance_type=covariance_type, prior=prior, fixed=fixed)
    max_iter = as_count(max_iter, "max_iter", least=0)
    n_init = None if n_init is None else as_count(n_init, "n_init")
    if not isinstance(tol, Real) or not 0 <= float(tol) < np.inf:
        raise ValueError(f"tol must be a number of at least 0, not {tol!r}.")
    if init is not None and n_init not in (None, 1):
        raise ValueError(f"init is a single start, so n_init cannot be {n_init}.")
    key = as_key(seed)
    table = em.training_rows(read_training_table(x, sample_weight, labels, em.n_components))
    problem = em.make_problem(table)
    em.require_enough_rows(table)
    Schedule(0, max_iter + 1).require_possible(
        n_init or MOST_RESTARTS, em.empty_record(problem), "Lower n_init or max_iter."
    )
    restarts = Restarts(em, problem, table, max_iter, tol, _read_dtype(dtype), progress)
    if init is None:
        optima = restarts.from_seeds(key, n_init)
    else:
        optima = restarts.from_start(em.read_start(init, problem))
    if not optima:
        raise ValueError(restarts.explain_failure())
    runners_up = tuple(_as_fit(em, problem, table, optimum) for optimum in optima[1:])
    best = _as_fit(em, problem, table, optima[0], runners_up)
    if tol > 0 and not best.converged:
        message = f"EM was still improving after max_iter={max_iter} steps; raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return best


def sample(
    x: Any,
    n_components: int,
    *,
    method: str = "blocked",
    covariance_type: str = "full",
    prior: Prior | Callable[[], tuple] | None = None,
    init: Mixture | None = None,
    fixed: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    labels: Any = None,
    n_chains: int = 8,
    n_warmup: int = 500,
    n_draws: int = 1000,
    thin: int = 1,
    step_size: float | None = None,
    n_leapfrog: int | None = None,
    target_accept: float | None = None,
    seed: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
) -> Posterior:
    """Sample the posterior of a Gaussian mixture, with all chains at once.

    Parameters
    ----------
    x, n_components, covariance_type, fixed, sample_weight, labels, seed, dtype, progress
        As for `fit`, but weights must be whole numbers.
    method : {"blocked", "collapsed", "hmc"}
    prior : Prior or function, optional
        By default ``Prior()``, which follows the data's units and learns its own scale. HMC also
        takes a NumPyro function that returns ``(weights, means, covariances)``.
    init : Mixture, optional
        Where every chain starts. By default each chain searches for a start of its own.
    n_chains : int
    n_warmup : int
        Sweeps that each chain discards first.
    n_draws : int
        Draws that each chain keeps.
    thin : int
        Sweeps for each kept draw.
    step_size, n_leapfrog : optional
        For HMC: take exactly these steps, with no adaptation, in place of NUTS.
    target_accept : float, optional
        For NUTS: the acceptance rate to adapt to, 0.8 by default.
    """
    sampler = as_choice(method, "method", METHODS)
    n_components = as_count(n_components, "n_components")
    n_chains, thin = as_count(n_chains, "n_chains"), as_count(thin, "thin")
    n_warmup, n_draws = as_count(n_warmup, "n_warmup", least=0), as_count(n_draws, "n_draws")
    key, table = as_key(seed), read_training_table(x, sample_weight, labels, n_components)
    options = {"covariance_type": covariance_type, "prior": prior, "fixed": fixed}
    moves = {"step_size": step_size, "n_leapfrog": n_leapfrog, "target_accept": target_accept}
    moves = {name: value for name, value in moves.items() if value is not None}
    if sampler is None:
        from jaxgmm.inference.hmc_gibbs import HMCGibbs  # loads NumPyro

        kernel = HMCGibbs.create(n_components, table, n_warmup=n_warmup, **options, **moves)
    elif moves:
        raise ValueError(f'{next(iter(moves))} applies only to method="hmc".')
    else:
        kernel = sampler(n_components, **options)
    job = Job.create(kernel, table, n_chains, thin, _read_dtype(dtype))
    start = None if init is None else kernel.read_start(init, job.problem)
    if getattr(prior, "improper_if_rows_repeat", False) and job.rows.has_repeats:
        warnings.warn(
            "Some rows of x repeat, so this prior's posterior is improper: a covariance can shrink "
            "onto them without limit. Use gm.Prior instead.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Posterior(job, job.run(key, start, n_warmup, n_draws, progress)).checked(n_draws)


def _read_dtype(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    as_choice(name, "dtype", {key: value for key, value in LADDERS.items() if key})
    return name


def _as_fit(
    em: EM, problem: Problem, table: Table, optimum: Optimum, runners_up: tuple[Fit, ...] = ()
) -> Fit:
    return Fit(
        Ensemble(em.structure, problem.columns.units, optimum.state.parameters),
        table.names,
        log_likelihood=optimum.state.log_likelihood,
        history=optimum.history,
        converged=optimum.state.status == Status.CONVERGED,
        n_parameters=em.n_parameters(table.values.shape[1]),
        n_rows=table.total_weight,
        n_restarts=optimum.n_restarts,
        runners_up=runners_up,
    )
