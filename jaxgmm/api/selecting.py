"""`select` and `evidence`: how many components?"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxgmm.analysis import criteria
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.api.calls import sample
from jaxgmm.inference import evidence as smc
from jaxgmm.inference.blocked_gibbs import BlockedGibbs
from jaxgmm.inference.collapsed_gibbs import CollapsedGibbs
from jaxgmm.inference.momentum import MomentumEM
from jaxgmm.inference.restarts import Optimum, Restarts, explain_failure
from jaxgmm.inference.sampling import Job
from jaxgmm.inference.task import Task
from jaxgmm.model.prior import Prior
from jaxgmm.model.reading import read_training_table
from jaxgmm.model.table import Table
from jaxgmm.model.validation import as_choice, as_count, as_key
from jaxgmm.numerics import random
from jaxgmm.results.fit import Fit
from jaxgmm.results.selection import CRITERIA, Candidate, Selection

# A step that gains less than this in total cannot change a ranking. The winner runs to the end.
_RANKING_GAIN = 0.02


def select(
    x: Any,
    n_components: Iterable[int],
    *,
    criterion: str = "bic",
    covariance_type: str | Sequence[str] = "full",
    prior: Prior | None = None,
    sample_weight: Any = None,
    n_init: int | None = None,
    seed: Any = 0,
) -> Selection:
    """Compare numbers of components, and covariance types if several are given.

    Parameters
    ----------
    x, prior, sample_weight, seed
        As for `fit` and `sample`. The prior must treat all components alike.
    n_components : iterable of int
        Such as ``range(1, 9)``.
    criterion : {"bic", "icl", "loo", "evidence"}
        The first two score EM's optimum, and lower is better. The others are the leave-one-out log
        density and the log marginal likelihood, and higher is better.
    covariance_type : str or sequence of str
    n_init : int, optional
        For BIC and ICL: restarts for each model.
    """
    as_choice(criterion, "criterion", CRITERIA)
    counts = (
        sorted({as_count(k, "n_components") for k in n_components})
        if isinstance(n_components, Iterable)
        else []
    )
    if not counts:
        raise ValueError("n_components must list the counts to compare, such as range(1, 9).")
    types = (
        [covariance_type]
        if isinstance(covariance_type, str)
        else list(dict.fromkeys(covariance_type))
    )
    if not types:
        raise ValueError("covariance_type lists no type.")
    if isinstance(prior, Prior) and (np.ndim(prior.concentration) or np.ndim(prior.mean) > 1):
        raise ValueError("To serve every K, the prior must have one concentration and one mean.")
    kind = {"loo": BlockedGibbs, "evidence": CollapsedGibbs}.get(criterion, MomentumEM)
    if n_init is not None and kind is not MomentumEM:
        raise ValueError('n_init applies only to criterion="bic" and "icl".')
    n_init = None if n_init is None else as_count(n_init, "n_init")
    key, table = as_key(seed), read_training_table(x, sample_weight, None, counts[-1])
    table = _evidence_rows(table) if kind is CollapsedGibbs else table
    # Every model has the largest count's shape, with its spare components switched off.
    widest = [
        Task.create(kind(counts[-1], covariance_type=name, prior=prior), table) for name in types
    ]
    tasks = [task.with_alive(count) for task in widest for count in counts]
    if kind is MomentumEM:
        return _by_optimum(criterion, tasks, key, n_init)
    scores, errors = (
        _by_leaving_out(tasks, key) if kind is BlockedGibbs else _by_evidence(tasks, key)
    )
    candidates = [
        Candidate(t.kernel.covariance_type, t.n_alive, float(s), float(e))
        for t, s, e in zip(tasks, scores, errors, strict=True)
    ]
    choice = candidates[np.argmax(scores)]
    best = sample(
        x,
        choice.n_components,
        covariance_type=choice.covariance_type,
        prior=prior,
        sample_weight=sample_weight,
        seed=key,
    )
    return Selection(criterion, candidates, choice, best)


def evidence(
    x: Any,
    n_components: int,
    *,
    covariance_type: str = "full",
    prior: Prior | None = None,
    sample_weight: Any = None,
    n_particles: int | None = None,
    seed: Any = 0,
) -> smc.Evidence:
    """Estimate the log marginal likelihood by sequential Monte Carlo.

    Returns `log_evidence` and its `standard_error`. `n_particles` is 8,192 by default, falling to
    256 on large tables; a small table is run up to five times, until the error is under 0.1.
    Other options are as for `sample`.
    """
    kernel = CollapsedGibbs(n_components, covariance_type=covariance_type, prior=prior)
    key, table = as_key(seed), read_training_table(x, sample_weight, None, kernel.n_components)
    task = Task.create(kernel, _evidence_rows(table))
    n_particles = None if n_particles is None else as_count(n_particles, "n_particles", 16)
    return smc.estimate(task, key, n_particles)


def _evidence_rows(table: Table) -> Table:
    table = table.informative()
    if table.has_gaps:
        raise ValueError(
            'The evidence cannot be estimated with missing values; criterion="loo" can.'
        )
    return table if table.weights is None else table.written_out()


def _by_optimum(
    criterion: str, tasks: list[Task], key: random.Key, n_init: int | None
) -> Selection:
    def scored(task: Task, optima: list[Optimum]) -> Candidate:
        score = np.nan
        if optima:
            fit = Fit.from_optima(task, optima[:1])
            score = fit.bic
            if criterion == "icl":
                whole = Ensemble(
                    task.kernel.structure, task.problem.columns.units, optima[0].state.parameters
                )
                score += 2 * criteria.classification_entropy(whole, task.rows)
        return Candidate(task.kernel.covariance_type, task.n_alive, score)

    rough = 1e-8 if tasks[0].n_rows < 10_000 else _RANKING_GAIN / tasks[0].total_weight
    found = [Restarts(task, 2000, rough, False, width=2).from_seeds(key, n_init) for task in tasks]
    if not any(found):
        raise ValueError(explain_failure(tasks[0]))
    candidates = list(map(scored, tasks, found))
    winner = int(np.nanargmin([candidate.score for candidate in candidates]))
    task, optima = tasks[winner], found[winner]
    if rough > 1e-8 and (
        final := Restarts(task, 2000, 1e-8, False, width=2).from_start(optima[0].state.parameters)
    ):
        optima = [final[0]._replace(n_restarts=optima[0].n_restarts), *optima[1:]]
        candidates[winner] = scored(task, optima)
    return Selection(criterion, candidates, candidates[winner], Fit.from_optima(task, optima))


def _by_leaving_out(tasks: list[Task], key: random.Key) -> tuple[np.ndarray, np.ndarray]:
    def pointwise(task: Task) -> np.ndarray:
        draws = Job(task, task.rows, n_chains=8, thin=2).run(key, None, 1000, 500, False).draws
        return criteria.leave_one_out(
            Ensemble(task.kernel.structure, task.problem.columns.units, draws.parameters), task.rows
        )

    values = np.array(list(map(pointwise, tasks)))
    weights, total = tasks[0].rows.weights, tasks[0].total_weight
    scores = np.average(values, 1, weights) * total
    # Paired with the best model row by row, which is far tighter than two separate errors.
    differences = values - values[scores.argmax()] - (scores - scores.max())[:, None] / total
    return scores, np.sqrt(np.average(differences**2, 1, weights) * total)


def _by_evidence(tasks: list[Task], key: random.Key) -> tuple[np.ndarray, np.ndarray]:
    scores, errors = np.array([smc.estimate(task, key) for task in tasks]).T
    paired = np.hypot(errors, errors[scores.argmax()])
    return scores, np.where(np.arange(len(tasks)) == scores.argmax(), errors, paired)
