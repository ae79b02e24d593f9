"""`fit` and `sample`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from jaxgmm.analysis.diagnosis import ConvergenceWarning
from jaxgmm.api.supervision import supervise
from jaxgmm.data.reading import read_training_table
from jaxgmm.data.validation import as_choice, as_count, as_key, as_number
from jaxgmm.kernels.em import EMStep
from jaxgmm.kernels.momentum import MomentumEM
from jaxgmm.kernels.seeding import SEEDINGS
from jaxgmm.model.options import Options, read_counts
from jaxgmm.model.prior import Prior
from jaxgmm.results.checkpoints import CheckpointFile, described_call
from jaxgmm.results.fit import Fit
from jaxgmm.results.mixture import Mixture
from jaxgmm.results.posterior import Posterior
from jaxgmm.runs.fitting import Fitting
from jaxgmm.runs.methods import create_run
from jaxgmm.runs.sampling import DEFAULT_SCHEDULE, Request
from jaxgmm.runtime.devices import read_devices
from jaxgmm.runtime.driver import Schedule
from jaxgmm.runtime.progress import showing
from jaxgmm.runtime.refinement import BY_DTYPE
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import run_alone
from jaxgmm.search.policy import MOST_EFFORT, Policy


def fit(
    x: Any,
    n_components: int,
    *,
    covariance_type: str = "full",
    family: str = "gaussian",
    noise: bool = False,
    prior: Prior | None = None,
    init: Mixture | None = None,
    fixed: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    labels: Any = None,
    errors: Any = None,
    groups: Any = None,
    transform: Any = None,
    n_init: int | None = None,
    seeding: str = "varied",
    effort: float = 1,
    max_iter: int = 2000,
    tol: float = 1e-8,
    reg_covar: Any = 0,
    seed: Any = 0,
    dtype: Any = None,
    devices: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a Gaussian mixture by EM, at the optimum that holds the most posterior mass.

    Without a prior, that is the maximum-likelihood estimate if it is sound, and otherwise a
    regularised one. Components are numbered by their first mean, unless something pins them.

    Parameters
    ----------
    x : array, list, DataFrame or Series of shape (N, D) or (N,)
        NaN marks a value that is missing at random.
    n_components : int
    covariance_type : {"full", "tied", "diag", "spherical"}, or one of mclust's 14 names
        Those run from "EII" to "VVV". Only EII, VII, EEI, VVI, EEE and VVV take a prior.
    family : {"gaussian", "t"}
        Student-t components have heavy tails, with degrees of freedom estimated for each.
    noise : bool
        Adds a uniform background, for rows that belong to no cluster.
    prior : Prior, optional
        Gives the MAP estimate, where the default is maximum likelihood.
    init : Mixture, optional
        The one start, used as it is.
    fixed : dict, optional
        Any of ``weights``, ``means`` and ``covariances``, held constant. Student-t components have
        ``scales`` and ``degrees_of_freedom`` instead of the last, and noise adds ``noise_weight``.
    sample_weight : array of shape (N,), optional
        How many times each row counts.
    labels : array of shape (N,), optional
        The known component of each row, or -1.
    errors : array or DataFrame of shape (N, D), or array of shape (N, D, D), optional
        Known standard errors of the values, or each row's error covariance. The mixture is then
        that of the true values. A DataFrame is matched by name.
    groups : array of shape (N,), optional
        The sample that each row comes from. Groups share the components, and each has weights of
        its own, drawn around common ones.
    transform : str, tuple or dict, optional
        The scale on which to fit all columns, or in a dict some: ``"log"``, ``("log", lower)``,
        ``"logit"``, ``("logit", lower, upper)``, ``"asinh"`` or ``("asinh", width)``. Parameters,
        and so `prior`, `fixed` and `reg_covar`, are on that scale; predictions are not.
    n_init : int, optional
        The number of starts that the search tries. By default it takes 32 at a time, fewer for
        costly models, until independent searches agree.
    seeding : {"varied", "k-means++", "rows"}
        How restarts pick their first means: in several ways by turn, spread out, or uniformly.
    effort : float
        Scales the search. A higher one repeats the default search, and then goes on.
    max_iter : int
    tol : float
        Stop when a step would gain less than this per row. With 0, EM takes exactly `max_iter`
        plain steps on all rows, from `n_init` searched starts; otherwise it uses momentum.
    reg_covar : float or array of shape (D,)
        Added to every variance in each EM step, in the data's units.
    seed : int, JAX key or None
    dtype : {"float32", "float64"}, optional
        The arithmetic of the pass over the rows. By default, float32 wherever it is accurate.
    devices : sequence of JAX devices, int or str, optional
        Where to run. Several devices share the chains or, if those are few, the rows.
    progress : bool, optional
        By default, a bar appears on a terminal or in a notebook after two seconds.

    Returns
    -------
    Fit

    Examples
    --------
    >>> gm.fit(x, 2).weights.round(2)
    array([0.5, 0.5])
    """
    max_iter, tol = read_stopping(max_iter, tol)
    # From the user's own start, or for a set number of steps, the steps are the textbook's.
    em = MomentumEM() if init is None and tol > 0 else EMStep()
    options = Options(
        n_components,
        covariance_type=covariance_type,
        family=family,
        noise=noise,
        prior=prior,
        fixed=fixed,
        reg_covar=reg_covar if np.any(reg_covar) else None,
    )
    plan = read_policy(effort, n_init, seeding)
    if init is not None and (n_init not in (None, 1) or seeding != "varied"):
        raise ValueError("init is the one start, so n_init and seeding must be left unset.")
    key = as_key(seed)
    table = read_training_table(
        x, sample_weight, labels, options.n_components, errors, groups, transform
    )
    run = Run.create(em, options, table, read_dtype(dtype), read_devices(devices))
    fitting = Fitting(run, key, plan, max_iter, tol)
    with showing(progress), run.borrowing_rows():
        fitted = run_alone(fitting.work(None if init is None else run.read_start(init)))
        best = Fit.from_optima(fitting, fitted.optima, keeps_order=init is not None)
    if tol > 0 and not best.converged:
        message = f"EM was still improving after max_iter={max_iter} steps; raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return best


def sample(
    x: Any,
    n_components: int | Iterable[int],
    *,
    method: str = "blocked",
    covariance_type: str = "full",
    family: str = "gaussian",
    noise: bool = False,
    prior: Prior | Callable[[], tuple] | None = None,
    init: Mixture | None = None,
    fixed: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    labels: Any = None,
    errors: Any = None,
    groups: Any = None,
    transform: Any = None,
    n_chains: int = 8,
    n_warmup: int | None = None,
    n_draws: int | None = None,
    thin: int | None = None,
    effort: float = 1,
    step_size: float | None = None,
    n_leapfrog: int | None = None,
    target_accept: float | None = None,
    checkpoint: str | PathLike | None = None,
    seed: Any = 0,
    dtype: Any = None,
    devices: Any = None,
    progress: bool | None = None,
) -> Posterior:
    """Sample the posterior of a Gaussian mixture, with all chains at once.

    Parameters
    ----------
    n_components : int or iterable of int
        With a range, the number of components is unknown, and uniform on it.
    x, covariance_type, family, noise, fixed, sample_weight, labels, errors, groups
        As for `fit`, but weights must be whole numbers.
    transform, seed, dtype, devices, progress
        As for `fit`.
    method : {"blocked", "collapsed", "hmc"}
    prior : Prior or function, optional
        By default ``Prior()``, which follows the data's units and learns its own scale. HMC also
        takes a NumPyro function that returns ``(weights, means, covariances)``.
    init : Mixture, optional
        Where every chain starts. By default, chains share out the best optima of a search.
    n_chains : int
    n_warmup, n_draws, thin : int, optional
        The steps that each chain discards first, the draws that it keeps, and the steps for each
        of those. If none is given, the run goes on until `diagnose` passes, and keeps 1,000 draws
        a chain. Otherwise they are obeyed, and the others are 500, 1,000 and 1.
    effort : float
        Scales the search for starts, and the limit on the work of a run without lengths.
    step_size, n_leapfrog : optional
        For HMC: take exactly these steps, with no adaptation, in place of NUTS.
    target_accept : float, optional
        For NUTS: the acceptance rate to adapt to, 0.8 by default.
    checkpoint : str or path, optional
        A file that is saved as the run goes. If it exists, the same call carries on from it.

    Returns
    -------
    Posterior

    Examples
    --------
    >>> gm.sample(x, 2, n_draws=100).means.shape
    (8, 100, 2, 2)
    """
    n_components, counts = read_counts(n_components)
    if counts and (init is not None or labels is not None):
        raise ValueError("init and labels need one number of components, and not a range.")
    n_chains = as_count(n_chains, "n_chains")
    schedule, is_automatic = read_schedule(n_warmup, n_draws, thin)
    key = as_key(seed)
    table = read_training_table(x, sample_weight, labels, n_components, errors, groups, transform)
    moves = {"step_size": step_size, "n_leapfrog": n_leapfrog, "target_accept": target_accept}
    moves = {name: value for name, value in moves.items() if value is not None}
    run = create_run(
        method,
        table,
        schedule.n_warmup,
        moves,
        read_dtype(dtype),
        read_devices(devices),
        n_components=n_components,
        counts=counts,
        covariance_type=covariance_type,
        family=family,
        noise=noise,
        prior=prior,
        fixed=fixed,
    )
    start = None if init is None else run.read_start(init)
    request = Request(key, read_policy(effort), n_chains, schedule, start)
    if getattr(prior, "improper_if_rows_repeat", False) and run.rows.has_repeats:
        warnings.warn(
            "Some rows of x repeat, so this prior's posterior is improper: a covariance can shrink "
            "onto them without limit. Use gm.Prior instead.",
            ConvergenceWarning,
            stacklevel=2,
        )
    file = None
    if checkpoint is not None:
        call = described_call(run, request, init, moves, is_automatic, seed is None)
        file = CheckpointFile(checkpoint, run, call)
    return supervise(run, request, is_automatic, file, progress)


def read_policy(effort: Any, n_init: Any = None, seeding: Any = "varied") -> Policy:
    return Policy(
        as_number(effort, "effort", 0, MOST_EFFORT),
        None if n_init is None else as_count(n_init, "n_init"),
        as_choice(seeding, "seeding", SEEDINGS),
    )


def read_schedule(n_warmup: Any, n_draws: Any, thin: Any) -> tuple[Schedule, bool]:
    """Also whether the run is automatic, in which case that is only its first round."""
    usual = DEFAULT_SCHEDULE
    schedule = Schedule(
        usual.n_warmup if n_warmup is None else as_count(n_warmup, "n_warmup", least=0),
        usual.n_kept if n_draws is None else as_count(n_draws, "n_draws"),
        usual.thin if thin is None else as_count(thin, "thin"),
    )
    return schedule, n_warmup is None and n_draws is None and thin is None


def read_stopping(max_iter: Any, tol: Any) -> tuple[int, float]:
    if not isinstance(tol, Real) or not 0 <= float(tol) < np.inf:
        raise ValueError(f"tol must be a number of at least 0, not {tol!r}.")
    return as_count(max_iter, "max_iter", least=0), float(tol)


def read_dtype(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    as_choice(name, "dtype", BY_DTYPE)
    return name
