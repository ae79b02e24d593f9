"""`select` and `evidence`: how many components?"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxgmm.api import comparisons, ranking
from jaxgmm.api.calls import read_policy, sample
from jaxgmm.data.reading import read_training_table
from jaxgmm.data.table import Table
from jaxgmm.data.validation import as_choice, as_count, as_key
from jaxgmm.kernels.blocked import BlockedSweep
from jaxgmm.kernels.collapsed import CollapsedSweep
from jaxgmm.kernels.momentum import MomentumEM
from jaxgmm.model.covariance_types import distinct_names, read_type
from jaxgmm.model.families import family_type
from jaxgmm.model.options import Options, read_counts
from jaxgmm.model.prior import Prior
from jaxgmm.results.selection import CRITERIA, Candidate, Selection
from jaxgmm.runs.evidence import Evidence, estimate_evidence
from jaxgmm.runtime.progress import showing
from jaxgmm.runtime.run import Run


def select(
    x: Any,
    n_components: Iterable[int],
    *,
    criterion: str = "bic",
    covariance_type: str | Sequence[str] | None = None,
    family: str = "gaussian",
    noise: bool = False,
    prior: Prior | None = None,
    sample_weight: Any = None,
    errors: Any = None,
    groups: Any = None,
    transform: Any = None,
    n_init: int | None = None,
    effort: float = 1,
    seed: Any = 0,
    progress: bool | None = None,
) -> Selection:
    """Compare numbers of components, and covariance types.

    Parameters
    ----------
    x, family, noise, prior, sample_weight, errors, groups, transform, effort, seed, progress
        As for `fit` and `sample`. The prior must treat all components alike.
    n_components : iterable of int
        Such as ``range(1, 9)``.
    criterion : {"bic", "icl", "loo", "evidence"}
        The first two score EM's optimum, and lower is better. The others are the leave-one-out log
        density and the log marginal likelihood, and higher is better.
    covariance_type : str or sequence of str, optional
        By default, BIC and ICL without a prior screen all 14 types, and search only those models
        that have a chance. Otherwise the default is "full". Types that are named are all searched.
    n_init : int, optional
        For BIC and ICL: restarts for each model.

    Returns
    -------
    Selection

    Examples
    --------
    >>> result = gm.select(x, [1, 2], covariance_type="full")
    >>> result.n_components
    2
    """
    as_choice(criterion, "criterion", CRITERIA)
    if not (counts := read_counts(n_components)[1]):
        raise ValueError("n_components must list the counts to compare, such as range(1, 9).")
    if isinstance(prior, Prior) and (np.ndim(prior.concentration) or np.ndim(prior.mean) > 1):
        raise ValueError("To serve every K, the prior must have one concentration and one mean.")
    sweep = {"loo": BlockedSweep(), "evidence": CollapsedSweep()}.get(criterion)
    if criterion == "evidence" and not family_type(family, noise).is_conjugate:
        raise ValueError('The evidence needs Gaussians without noise; criterion="loo" does not.')
    if n_init is not None and sweep is not None:
        raise ValueError('n_init applies only to criterion="bic" and "icl".')
    plan = read_policy(effort, n_init)
    key, table = (
        as_key(seed),
        read_training_table(x, sample_weight, None, counts[-1], errors, groups, transform),
    )
    table = _evidence_rows(table) if criterion == "evidence" else table.copy()
    # Every model has the largest count's shape, with its spare components switched off.
    own_prior = Prior() if prior is None and sweep else prior
    options = partial(Options, counts[-1], family=family, noise=noise, prior=own_prior)
    screens = covariance_type is None and own_prior is None
    types = distinct_names(*table.values.shape) if screens else _listed(covariance_type)
    by_free_type = {options(covariance_type=name).form.free: name for name in types}
    widest = {
        free: Run.create(sweep or MomentumEM(), options(covariance_type=name), table)
        for free, name in by_free_type.items()
    }
    runs = [widest[read_type(name).free].with_alive(k, name) for name in types for k in counts]
    with showing(progress):
        if sweep is None:
            return ranking.by_optimum(criterion, runs, key, plan, screens)
        scores, sds = (
            comparisons.by_leaving_out(runs, key, plan)
            if criterion == "loo"
            else comparisons.by_evidence(runs, key)
        )
    candidates = [
        Candidate(t.options.covariance_type, t.n_alive, float(s), float(e))
        for t, s, e in zip(runs, scores, sds, strict=True)
    ]
    choice = candidates[np.argmax(scores)]
    best = sample(
        x,
        choice.n_components,
        covariance_type=choice.covariance_type,
        family=family,
        noise=noise,
        prior=prior,
        sample_weight=sample_weight,
        errors=errors,
        groups=groups,
        transform=transform,
        effort=effort,
        seed=key,
        progress=progress,
    )
    return Selection(criterion, candidates, choice, best, list(scores.max() - scores))


def evidence(
    x: Any,
    n_components: int,
    *,
    covariance_type: str = "full",
    prior: Prior | None = None,
    sample_weight: Any = None,
    transform: Any = None,
    n_particles: int | None = None,
    seed: Any = 0,
    progress: bool | None = None,
) -> Evidence:
    """Estimate the log marginal likelihood by sequential Monte Carlo.

    Parameters
    ----------
    x, n_components, covariance_type, prior, sample_weight, transform, seed, progress
        As for `sample`.
    n_particles : int, optional
        By default 4,096, falling to 256 on large tables; a small table is then run up to ten
        times, until the error is under 0.1.

    Returns
    -------
    log_evidence, standard_error : float

    Examples
    --------
    >>> gm.evidence(x, 2).standard_error < 0.5
    True
    """
    options = Options(
        n_components, covariance_type=covariance_type, prior=Prior() if prior is None else prior
    )
    key = as_key(seed)
    table = read_training_table(x, sample_weight, None, options.n_components, transform=transform)
    run = Run.create(CollapsedSweep(), options, _evidence_rows(table))
    n_particles = None if n_particles is None else as_count(n_particles, "n_particles", 16)
    with showing(progress):
        return estimate_evidence(run, key, n_particles)


def _listed(covariance_type: Any) -> list[str]:
    names = "full" if covariance_type is None else covariance_type
    names = names if np.iterable(names) and not isinstance(names, str) else [names]
    if not (by_type := {read_type(name): name for name in names}):
        raise ValueError("covariance_type lists no type.")
    return list(by_type.values())


def _evidence_rows(table: Table) -> Table:
    table = table.informative()
    for feature in ["missing values"] * table.has_missing + sorted(
        {"errors", "groups"} & {*table.extras}
    ):
        raise ValueError(f'The evidence cannot be estimated with {feature}; criterion="loo" can.')
    return table if table.weights is None else table.written_out()
