"""Rank maximum-likelihood fits by BIC or ICL."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgmm.analysis import criteria
from jaxgmm.analysis.criteria import Classes, Indices
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stack
from jaxgmm.results.fit import Fit
from jaxgmm.results.selection import Candidate, Selection
from jaxgmm.runs.fitting import Fitted, Fitting, Optimum
from jaxgmm.runtime.progress import task
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import run_alone
from jaxgmm.search.policy import N_SURVIVORS, SCREEN_MARGIN, Policy
from jaxgmm.search.screening import Screened, screen
from jaxgmm.shapes import Float, NDArray

_MAX_ITER, _TOL = 2000, 1e-8
# A step that gains less than this in total cannot change a ranking. The winner runs to the end.
_RANKING_GAIN = 0.02
_TIE, _SAME_BOUND = 0.05, 0.5
_OWN_SIZES = 3
"""A screening seldom leaves more models, so each gets programs of its own size. Any further ones
share those of the largest count, which take longer to run but are compiled only once."""


class _Entry(NamedTuple):
    """A model, and what is known of it."""

    run: Run
    criterion: str
    screened: Screened | None = None
    fitted: Fitted | None = None
    classes: Classes = Classes(np.nan, np.nan)

    @property
    def best(self) -> Optimum | Screened | None:
        if self.fitted is not None:
            return self.fitted.optima[0]
        return self.screened if self.screened and self.screened.is_sound else None

    @property
    def is_regularised(self) -> bool:
        return self.fitted is not None and self.fitted.optima[0].regularised

    @property
    def score(self) -> float:
        return self._score_at(self.best.log_likelihood) if self.best else np.inf

    @property
    def hope(self) -> float:
        """The best score that the screening saw."""
        return self._score_at(self.screened.highest) if self.screened else -np.inf

    @property
    def can_gain(self) -> bool:
        """Whether a search could improve it. One Gaussian has one optimum."""
        return self.run.n_alive > 1 or not self.run.model.components.family.is_conjugate

    @property
    def has_many_optima(self) -> bool:
        """Whether the searches ended far from each other, or from the screening."""
        if self.fitted is None or self.screened is None:
            return False
        return max(abs(self.score - self.hope), 2 * self.fitted.search_error) > SCREEN_MARGIN

    def is_beside(self, other: "_Entry") -> bool:
        """Within one component of it, and of its type or the one by which that is searched."""
        forms = other.run.options.form, other.run.options.form.conjugate
        return self.run.options.form in forms and abs(self.run.n_alive - other.run.n_alive) <= 1

    def searched(self, fitting: Fitting, has_own_size: bool) -> "_Entry":
        run, hint = self.run, self.best and self.best.parameters
        if has_own_size:
            run, hint = run.without_dead(), hint and hint.of_components(np.arange(run.n_alive))
        fitted = run_alone(replace(fitting, run=run, hint=hint).work())
        return _classified([self._replace(run=run, fitted=fitted)])[0]

    @property
    def bound(self) -> float:
        """On the scale of the score."""
        return self._deviance(self.fitted.bound) if self.fitted else np.nan

    def candidate(self) -> Candidate:
        run, best = self.run, self.best
        log_likelihood = np.nan
        if best is not None:
            log_likelihood = criteria.scored_log_likelihood(
                run, best.parameters, best.log_likelihood
            )
        n_classes = run.n_alive + run.model.components.family.n_backgrounds
        indices = Indices.of(
            log_likelihood, run.n_parameters, run.total_weight, n_classes, self.classes
        )
        return Candidate(
            run.options.covariance_type,
            run.n_alive,
            getattr(indices, self.criterion),
            2 * self.fitted.search_error if self.fitted else np.nan,
            self.is_regularised or bool(best and run.redundant),
            indices,
        )

    def _score_at(self, log_likelihood: float) -> float:
        return self._deviance(log_likelihood) + self.run.n_parameters * np.log(
            self.run.total_weight
        )

    def _deviance(self, log_density: float) -> float:
        entropy = np.nan_to_num(self.classes.entropy) if self.criterion == "icl" else 0
        return -2 * (log_density + self.run.log_likelihood_offset - entropy)


def by_optimum(
    criterion: str, runs: list[Run], key: random.Key, plan: Policy, screens: bool
) -> Selection:
    """With `screens`, only those models are searched that a quick look leaves a chance."""
    n_rows = max(runs[0].n_rows, runs[0].total_weight)
    possible = [run for run in runs if run.n_alive <= n_rows or run.model.prior] or runs
    for run in possible:
        run.require_enough_weight(criterion.upper())
    tol = _TOL if runs[0].n_rows < 10_000 else _RANKING_GAIN / runs[0].total_weight
    fitting = Fitting(possible[0], key, plan, _MAX_ITER, tol, needs_bound=True, searches={})
    entries = [_Entry(run, criterion) for run in possible]
    if screens:
        found = zip(possible, screen(possible, key, plan), strict=True)
        entries = _classified([_Entry(run, criterion, screened) for run, screened in found])
    with task("Models", None if screens else len(entries)) as count:
        entries = _searched(entries, fitting, count)
    lags = _lags(entries)
    winner = entries[place := _in_order(entries, lags)[0]]
    assert winner.fitted is not None
    fitting, optima = replace(fitting, run=winner.run, tol=_TOL), winner.fitted.optima
    if tol > _TOL and not (first := optima[0]).regularised:
        final = run_alone(fitting.work(first.parameters)).optima[0]
        optima[0] = final._replace(n_restarts=first.n_restarts)
    known = {
        id(run): (e.candidate(), float(lag))
        for run, e, lag in zip(possible, entries, lags, strict=True)
    }
    listed = [known.get(id(run)) or (_Entry(run, criterion).candidate(), np.inf) for run in runs]
    candidates, all_lags = map(list, zip(*listed, strict=True))
    best = Fit.from_optima(fitting, optima)
    return Selection(criterion, candidates, known[id(possible[place])][0], best, all_lags)


def _searched(
    entries: list[_Entry], fitting: Fitting, count: Callable[[int], None]
) -> list[_Entry]:
    """In order of hope, until the rest are too far behind.

    Where optima are many, a screening says little. There the neighbours of each type's best are
    searched too, and the leaders once more, with any more effort that the table can afford. That
    can cost a leader its optimum, and so give others a chance again.
    """
    entries, plan = entries.copy(), fitting.plan
    margin = SCREEN_MARGIN * max(plan.effort, 1)
    # Of models that come to the same, as all dense ones do at K=1, one that can be sampled wins.
    hopes = [entry.hope - _TIE * entry.run.options.form.is_conjugate for entry in entries]
    by_hope, confirmed = np.argsort(hopes, kind="stable").tolist(), set[int]()
    jobs = [(by_hope[0], fitting)]
    while jobs:
        position, own = jobs[0]
        entry, n_searched = entries[position], sum(e.fitted is not None for e in entries)
        is_early = entry.screened is not None and entry.fitted is None and n_searched < _OWN_SIZES
        entries[position] = entry.searched(own, is_early)
        count(entry.fitted is None)
        confirmed |= {position} if own is not fitting else set()
        lags = _lags(entries)
        order = _in_order(entries, lags)
        leader, guides = entries[order[0]], []
        if leader.has_many_optima:
            form = leader.run.options.form.conjugate
            alike = [entries[i] for i in order if entries[i].run.options.form == form]
            guides = [leader, *alike[:1]]
        jobs = [
            (i, fitting)
            for i in by_hope
            if entries[i].fitted is None
            and (
                entries[i].hope <= leader.score + margin * entries[i].can_gain - _TIE
                or lags[i] <= lags[order[0]] - _TIE
                or any(map(entries[i].is_beside, guides))
            )
        ]
        harder = plan.for_many_optima(leader.run.without_dead().model, leader.run.n_rows)
        if guides and harder != plan:
            again = replace(fitting, plan=harder, searches=None)
            jobs += [(i, again) for i in order[:N_SURVIVORS] if i not in confirmed]
    return entries


def _in_order(entries: list[_Entry], lags: Float[NDArray, " models"]) -> list[int]:
    """Those that have been searched, from the best."""
    searched = [position for position, entry in enumerate(entries) if entry.fitted]
    return sorted(searched, key=lambda position: (lags[position], entries[position].score))


def _lags(entries: list[_Entry]) -> Float[NDArray, " models"]:
    """How far each lies behind the best that was searched, on BIC's scale.

    The score orders the sound fits, and the bound places the regularised ones beside the best of
    those. But a bound knows nothing of constraints, so among several types a fit must lead by both.
    """
    scores, bounds, is_regularised = np.transpose(
        [(e.score, e.bound, e.is_regularised) for e in entries]
    )
    is_searched = [entry.fitted is not None for entry in entries]
    ranks = np.where(is_regularised, bounds, scores), is_regularised, np.logical_not(is_searched)
    anchor = np.lexsort(ranks)[0]
    by_score, by_bound = scores - scores[anchor], bounds - bounds[anchor]
    by_bound[abs(by_bound) < _SAME_BOUND] = 0  # two searches of one basin; the score then decides
    listed = {(entry.run.options.form, entry.run.n_alive) for entry in entries}
    if {form for form, _ in listed} != {entries[0].run.options.form.conjugate}:
        by_bound = np.maximum(by_bound, by_score)
    lags = np.where(is_regularised, by_bound, by_score)
    # With empty components, a fit only repeats a smaller one.
    for position, entry in enumerate(entries):
        n_empty = entry.fitted.optima[0].is_empty.sum() if entry.fitted else 0
        if n_empty and (entry.run.options.form, entry.run.n_alive - n_empty) in listed:
            lags[position] = np.inf
    return lags - np.min(lags, where=np.isfinite(lags), initial=0)


def _classified(entries: list[_Entry]) -> list[_Entry]:
    """All models of one structure take one pass over the rows."""
    entries = entries.copy()
    for structure in dict.fromkeys(entry.run.model.structure for entry in entries):
        own = {
            position: entry.best.parameters
            for position, entry in enumerate(entries)
            if entry.best and entry.run.model.structure == structure
        }
        if own:
            run = entries[next(iter(own))].run
            ensemble = Ensemble.of_run(run, stack(list(own.values())))
            for position, classes in zip(own, criteria.classes(ensemble, run.rows), strict=True):
                entries[position] = entries[position]._replace(classes=classes)
    return entries
