"""Scores for a list of models, by each of `select`'s criteria."""

import warnings
from dataclasses import replace

import numpy as np

from jaxgmm.analysis import criteria
from jaxgmm.analysis.diagnosis import ConvergenceWarning, quick_faults
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.inference.batches import run_alone
from jaxgmm.inference.task import Task
from jaxgmm.numerics import random
from jaxgmm.results.fit import Fit
from jaxgmm.results.selection import Candidate, Selection
from jaxgmm.runs import evidence as smc
from jaxgmm.runs.fitting import Fitted, Fitting
from jaxgmm.runs.sampling import Job, Request
from jaxgmm.search.policy import Policy
from jaxgmm.shapes import Float, NDArray

_MAX_ITER, _TOL = 2000, 1e-8
# A step that gains less than this in total cannot change a ranking. The winner runs to the end.
_RANKING_GAIN = 0.02


def by_optimum(criterion: str, tasks: list[Task], key: random.Key, plan: Policy) -> Selection:
    n_rows = max(tasks[0].n_rows, tasks[0].total_weight)
    possible = [task for task in tasks if task.n_alive <= n_rows or task.problem.prior] or tasks
    for task in possible:
        task.require_enough_weight(criterion.upper())
    tol = _TOL if tasks[0].n_rows < 10_000 else _RANKING_GAIN / tasks[0].total_weight
    fittings = [
        Fitting(task, key, plan, _MAX_ITER, tol, False, needs_bound=True) for task in possible
    ]
    results = [run_alone(fitting.run()) for fitting in fittings]
    entropies = np.zeros(len(possible))
    if criterion == "icl":
        entropies += list(map(_entropy, possible, results))
    lags = _lags(possible, results, entropies)
    winner = int(lags.argmin())
    task, first = possible[winner], results[winner].optima[0]
    if tol > _TOL and not first.regularised:
        final = run_alone(replace(fittings[winner], tol=_TOL).run(first.parameters)).optima[0]
        results[winner].optima[0] = final._replace(n_restarts=first.n_restarts)
    scored = {}
    for own, result, entropy, lag in zip(possible, results, entropies, lags, strict=True):
        fit = Fit.from_optima(own, result.optima[:1])
        score = fit.bic + 2 * entropy, 2 * result.search_error, fit.regularised
        scored[id(own)] = Candidate(fit.covariance_type, own.n_alive, *score), float(lag)
    candidates, all_lags = zip(
        *(
            scored.get(id(t), (Candidate(t.kernel.covariance_type, t.n_alive, np.nan), np.inf))
            for t in tasks
        ),
        strict=True,
    )
    best = Fit.from_optima(task, results[winner].optima)
    return Selection(criterion, list(candidates), scored[id(task)][0], best, list(all_lags))


def _lags(
    tasks: list[Task], results: list[Fitted], entropies: Float[NDArray, " models"]
) -> Float[NDArray, " models"]:
    """How far each lies behind the best, on BIC's scale.

    BIC orders the sound fits, and the bound places the regularised ones beside the best of those.
    """
    best = [result.optima[0] for result in results]
    prices = [task.n_parameters * np.log(task.total_weight) for task in tasks]
    common = 2 * entropies - 2 * np.array([task.log_likelihood_offset for task in tasks])
    scores = prices - 2 * np.array([fit.log_likelihood for fit in best]) + common
    bounds = -2 * np.array([result.bound for result in results]) + common
    is_sound = ~np.array([fit.regularised for fit in best])
    lags = bounds.copy()
    if is_sound.any():
        anchor = np.where(is_sound, scores, np.inf).argmin()
        lags = np.where(is_sound, scores - scores[anchor], bounds - bounds[anchor])
    # With empty components, a fit only repeats a smaller one.
    listed = {(task.kernel.covariance_type, task.n_alive) for task in tasks}
    for position, (task, fit) in enumerate(zip(tasks, best, strict=True)):
        size = (~fit.is_empty).sum()
        if size < task.n_alive and (task.kernel.covariance_type, size) in listed:
            lags[position] = np.inf
    return lags - lags.min()


def _entropy(task: Task, result: Fitted) -> float:
    return criteria.classification_entropy(
        Ensemble.of_task(task, result.optima[0].parameters), task.rows
    )


def by_leaving_out(tasks: list[Task], key: random.Key, plan: Policy) -> tuple[NDArray, NDArray]:
    def pointwise(task: Task) -> NDArray:
        job, request = (
            Job(task, task.rows, n_chains=8, thin=2),
            Request(key, plan, 1000, 500, False),
        )
        trace = job.run(request, may_stop_early=False)
        if faults := quick_faults(trace.draws, task.n_parameters, trace.ancestry):
            warnings.warn(
                f"The score of K={task.n_alive} ({task.kernel.covariance_type}) is in doubt, as "
                f"its run has not converged. Raise effort. For gm.sample: {faults[0]}",
                ConvergenceWarning,
                stacklevel=4,
            )
        return criteria.leave_one_out(Ensemble.of_task(task, trace.draws.parameters), task.rows)

    values = np.array(list(map(pointwise, tasks)))
    weights, total = tasks[0].rows.weights, tasks[0].total_weight
    values += np.array([task.log_likelihood_offset for task in tasks])[:, None] / total
    scores = np.average(values, 1, weights) * total
    # Paired with the best model row by row, which is far tighter than two separate errors.
    differences = values - values[scores.argmax()] - (scores - scores.max())[:, None] / total
    return scores, np.sqrt(np.average(differences**2, 1, weights) * total)


def by_evidence(tasks: list[Task], key: random.Key) -> tuple[np.ndarray, np.ndarray]:
    scores, errors = np.array([smc.estimate(task, key) for task in tasks]).T
    paired = np.hypot(errors, errors[scores.argmax()])
    return scores, np.where(np.arange(len(tasks)) == scores.argmax(), errors, paired)
