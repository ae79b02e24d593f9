"""Scores for a list of models, by those of `select`'s criteria that need a posterior."""

import warnings

import numpy as np

from jaxgmm.analysis import criteria
from jaxgmm.analysis.diagnosis import ConvergenceWarning, quick_faults
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.numerics import random
from jaxgmm.runs.evidence import estimate_evidence
from jaxgmm.runs.sampling import Request, Sampling, sample_alone
from jaxgmm.runtime.driver import Schedule
from jaxgmm.runtime.progress import counted
from jaxgmm.runtime.run import Run
from jaxgmm.search.policy import Policy
from jaxgmm.shapes import NDArray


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
