"""`select` and `evidence`: how many components?"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from jaxgmm.api import comparisons
from jaxgmm.api.calls import read_policy, sample
from jaxgmm.inference.blocked_gibbs import BlockedGibbs
from jaxgmm.inference.collapsed_gibbs import CollapsedGibbs
from jaxgmm.inference.kernel import MOST_COMPONENTS
from jaxgmm.inference.momentum import MomentumEM
from jaxgmm.inference.task import Task
from jaxgmm.model.prior import Prior
from jaxgmm.model.reading import read_training_table
from jaxgmm.model.table import Table
from jaxgmm.model.validation import as_choice, as_count, as_key
from jaxgmm.results.selection import CRITERIA, Candidate, Selection
from jaxgmm.runs import evidence as smc


def select(
    x: Any,
    n_components: Iterable[int],
    *,
    criterion: str = "bic",
    covariance_type: str | Sequence[str] = "full",
    prior: Prior | None = None,
    sample_weight: Any = None,
    n_init: int | None = None,
    effort: float = 1,
    seed: Any = 0,
) -> Selection:
    """Compare numbers of components, and covariance types if several are given.

    Parameters
    ----------
    x, prior, sample_weight, effort, seed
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
        sorted({as_count(k, "n_components") for k in islice(n_components, MOST_COMPONENTS + 1)})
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
    plan = read_policy(effort, n_init)
    key, table = as_key(seed), read_training_table(x, sample_weight, None, counts[-1])
    table = _evidence_rows(table) if kind is CollapsedGibbs else table
    # Every model has the largest count's shape, with its spare components switched off.
    widest = [
        Task.create(kind(counts[-1], covariance_type=name, prior=prior), table) for name in types
    ]
    tasks = [task.with_alive(count) for task in widest for count in counts]
    if kind is MomentumEM:
        return comparisons.by_optimum(criterion, tasks, key, plan)
    scores, errors = (
        comparisons.by_leaving_out(tasks, key, plan)
        if kind is BlockedGibbs
        else comparisons.by_evidence(tasks, key)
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
        effort=effort,
        seed=key,
    )
    return Selection(criterion, candidates, choice, best, list(scores.max() - scores))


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
