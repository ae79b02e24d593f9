"""Scores for a list of models, by each of `select`'s criteria."""

import warnings
from dataclasses import replace

import numpy as np

from jaxgmm.analysis import criteria
from jaxgmm.analysis.diagnosis import ConvergenceWarning, quick_faults
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.numerics import random
from jaxgmm.results.fit import Fit
from jaxgmm.results.selection import Candidate, Selection
from jaxgmm.runs.evidence import estimate_evidence
from jaxgmm.runs.fitting import Fitted, Fitting
from jaxgmm.runs.sampling import Request, Sampling, sample_alone
from jaxgmm.runtime.driver import Schedule
from jaxgmm.runtime.progress import counted
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import run_alone
from jaxgmm.search.policy import Policy
from jaxgmm.shapes import Float, NDArray

_MAX_ITER, _TOL = 2000, 1e-8
# A step that gains less than this in total cannot change a ranking. The winner runs to the end.
_RANKING_GAIN = 0.02


def by_optimum(criterion: str, runs: list[Run], key: random.Key, plan: Policy) -> Selection:
    n_rows = max(runs[0].n_rows, runs[0].total_weight)
    possible = [run for run in runs if run.n_alive <= n_rows or run.model.prior] or runs
    for run in possible:
        run.require_enough_weight(criterion.upper())
    tol = _TOL if runs[0].n_rows < 10_000 else _RANKING_GAIN / runs[0].total_weight
    fittings = [Fitting(run, key, plan, _MAX_ITER, tol, needs_bound=True) for run in possible]
    results = [run_alone(fitting.work()) for fitting in counted("Models", fittings)]
    entropies = np.zeros(len(possible))
    if criterion == "icl":
        entropies += list(map(_entropy, possible, results))
    lags = _lags(possible, results, entropies)
    winner = int(lags.argmin())
    run, first = possible[winner], results[winner].optima[0]
    if tol > _TOL and not first.regularised:
        final = run_alone(replace(fittings[winner], tol=_TOL).work(first.parameters)).optima[0]
        results[winner].optima[0] = final._replace(n_restarts=first.n_restarts)
    scored = {}
    for own, result, entropy, lag in zip(possible, results, entropies, lags, strict=True):
        fit = Fit.from_optima(own, result.optima[:1])
        score = fit.bic + 2 * entropy, 2 * result.search_error, fit.regularised
        scored[id(own)] = Candidate(fit.covariance_type, own.n_alive, *score), float(lag)
    candidates, all_lags = zip(
        *(
            scored.get(id(t), (Candidate(t.options.covariance_type, t.n_alive, np.nan), np.inf))
            for t in runs
        ),
        strict=True,
    )
    best = Fit.from_optima(run, results[winner].optima)
    return Selection(criterion, list(candidates), scored[id(run)][0], best, list(all_lags))


def _lags(
    runs: list[Run], results: list[Fitted], entropies: Float[NDArray, " models"]
) -> Float[NDArray, " models"]:
    """How far each lies behind the best, on BIC's scale.

    BIC orders the sound fits, and the bound places the regularised ones beside the best of those.
    """
    best = [result.optima[0] for result in results]
    prices = [run.n_parameters * np.log(run.total_weight) for run in runs]
    common = 2 * entropies - 2 * np.array([run.log_likelihood_offset for run in runs])
    scores = prices - 2 * np.array([fit.log_likelihood for fit in best]) + common
    bounds = -2 * np.array([result.bound for result in results]) + common
    is_sound = ~np.array([fit.regularised for fit in best])
    lags = bounds.copy()
    if is_sound.any():
        anchor = np.where(is_sound, scores, np.inf).argmin()
        lags = np.where(is_sound, scores - scores[anchor], bounds - bounds[anchor])
    # With empty components, a fit only repeats a smaller one.
    listed = {(run.options.covariance_type, run.n_alive) for run in runs}
    for position, (run, fit) in enumerate(zip(runs, best, strict=True)):
        size = (~fit.is_empty).sum()
        if size < run.n_alive and (run.options.covariance_type, size) in listed:
            lags[position] = np.inf
    return lags - lags.min()


def _entropy(run: Run, result: Fitted) -> float:
    return criteria.classification_entropy(
        Ensemble.of_run(run, result.optima[0].parameters), run.rows
    )


def by_leaving_out(runs: list[Run], key: random.Key, plan: Policy) -> tuple[NDArray, NDArray]:
    def pointwise(run: Run) -> NDArray:
        trace = sample_alone(Sampling(run, Request(key, plan, 8, Schedule(1000, 500, 2))))
        if faults := quick_faults(trace.draws, run.n_parameters, trace.agreement):
            warnings.warn(
                f"The score of K={run.n_alive} ({run.options.covariance_type}) is in doubt, as "
                f"its run has not converged. Raise effort. For gm.sample: {faults[0]}",
                ConvergenceWarning,
                stacklevel=4,
            )
        return criteria.leave_one_out(Ensemble.of_run(run, trace.draws.parameters), run.rows)

    values = np.array(list(map(pointwise, counted("Models", runs))))
    weights, total = runs[0].rows.weights, runs[0].total_weight
    values += np.array([run.log_likelihood_offset for run in runs])[:, None] / total
    scores = np.average(values, 1, weights) * total
    # Paired with the best model row by row, which is far tighter than two separate errors.
    differences = values - values[scores.argmax()] - (scores - scores.max())[:, None] / total
    return scores, np.sqrt(np.average(differences**2, 1, weights) * total)


def by_evidence(runs: list[Run], key: random.Key) -> tuple[np.ndarray, np.ndarray]:
    scores, errors = np.array([estimate_evidence(run, key) for run in counted("Models", runs)]).T
    paired = np.hypot(errors, errors[scores.argmax()])
    return scores, np.where(np.arange(len(runs)) == scores.argmax(), errors, paired)
