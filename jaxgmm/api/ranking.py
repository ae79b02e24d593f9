"""Rank maximum-likelihood fits by BIC or ICL."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgmm.analysis import criteria
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stack
from jaxgmm.results.fit import Fit
from jaxgmm.results.selection import Candidate, Selection
from jaxgmm.runs.fitting import Fitted, Fitting, Optimum
from jaxgmm.runtime.progress import task
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import run_alone
from jaxgmm.search import policy
from jaxgmm.search.policy import Policy
from jaxgmm.search.screening import Screened, screen
from jaxgmm.shapes import Float, NDArray

_MAX_ITER, _TOL = 2000, 1e-8
# A step that gains less than this in total cannot change a ranking. The winner runs to the end.
_RANKING_GAIN = 0.02


class _Entry(NamedTuple):
    """A model, and what is known of it."""

    run: Run
    screened: Screened | None = None
    fitted: Fitted | None = None
    classes: criteria.Classes = criteria.Classes(np.nan, np.nan)

    @property
    def best(self) -> Optimum | Screened | None:
        if self.fitted is not None:
            return self.fitted.optima[0]
        return self.screened if self.screened and self.screened.is_sound else None

    @property
    def is_regularised(self) -> bool:
        return self.fitted is not None and self.fitted.optima[0].regularised

    def score(self, criterion: str, log_likelihood: float) -> float:
        run, entropy = self.run, np.nan_to_num(self.classes.entropy) * (criterion == "icl")
        price = run.n_parameters * np.log(run.total_weight)
        return price - 2 * (log_likelihood + run.log_likelihood_offset - entropy)


def by_optimum(
    criterion: str, runs: list[Run], key: random.Key, plan: Policy, screens: bool
) -> Selection:
    """With `screens`, only those models are searched that a quick look leaves a chance."""
    n_rows = max(runs[0].n_rows, runs[0].total_weight)
    possible = [run for run in runs if run.n_alive <= n_rows or run.model.prior] or runs
    for run in possible:
        run.require_enough_weight(criterion.upper())
    tol = _TOL if runs[0].n_rows < 10_000 else _RANKING_GAIN / runs[0].total_weight
    searches: dict = {}
    fittings = [Fitting(run, key, plan, _MAX_ITER, tol, True, searches) for run in possible]
    entries = list(map(_Entry, possible))
    if screens:
        entries = _classified(list(map(_Entry, possible, screen(possible, key, plan))))
    with task("Models", None if screens else len(entries)) as count:
        while (position := _next_to_search(criterion, entries, plan)) is not None:
            entry = entries[position]
            hint = entry.best and entry.best.parameters
            fitted = run_alone(replace(fittings[position], hint=hint).work())
            (entries[position],) = _classified([entry._replace(fitted=fitted)])
            count(1)
    lags = _lags(criterion, entries)
    is_odd = np.array([not run.options.form.is_conjugate for run in possible])
    winner = int(np.lexsort([is_odd, _scores(criterion, entries).round(3), lags.round(3)])[0])
    run, _, result, _ = entries[winner]
    assert result is not None
    if tol > _TOL and not (first := result.optima[0]).regularised:
        final = run_alone(replace(fittings[winner], tol=_TOL).work(first.parameters)).optima[0]
        result.optima[0] = final._replace(n_restarts=first.n_restarts)
    known = {id(entry.run): (entry, lag) for entry, lag in zip(entries, lags, strict=True)}
    listed = [known.get(id(own), (_Entry(own), np.inf)) for own in runs]
    candidates = [_candidate(criterion, entry) for entry, _ in listed]
    choice = next(c for c, own in zip(candidates, runs, strict=True) if own is run)
    best = Fit.from_optima(replace(fittings[winner], tol=_TOL), result.optima)
    return Selection(criterion, candidates, choice, best, [float(lag) for _, lag in listed])


def _next_to_search(criterion: str, entries: list[_Entry], plan: Policy) -> int | None:
    """The most promising, unless it is far behind one that has been searched."""
    hopes = {
        position: entry.score(criterion, entry.screened.highest) if entry.screened else -np.inf
        for position, entry in enumerate(entries)
        if entry.fitted is None
    }
    position, bar = min(hopes, key=hopes.__getitem__, default=None), np.inf
    if searched := [entry for entry in entries if entry.fitted is not None]:
        bar = _scores(criterion, searched)[_lags(criterion, searched).argmin()]
    is_worthy = position is not None and hopes[position] <= bar + policy.SCREEN_MARGIN * plan.effort
    return position if is_worthy else None


def _scores(criterion: str, entries: list[_Entry]) -> Float[NDArray, " models"]:
    return np.array(
        [e.score(criterion, e.best.log_likelihood) if e.best else np.inf for e in entries]
    )


def _lags(criterion: str, entries: list[_Entry]) -> Float[NDArray, " models"]:
    """How far each lies behind the best, on BIC's scale.

    The score orders the sound fits, and the bound places the regularised ones beside the best of
    those. But bounds know nothing of constraints, so across types a fit must lead by both.
    """
    scores = _scores(criterion, entries)
    bounds = np.array([e.score(criterion, e.fitted.bound if e.fitted else np.nan) for e in entries])
    bounds -= [e.run.n_parameters * np.log(e.run.total_weight) for e in entries]
    is_regularised = np.array([entry.is_regularised for entry in entries])
    anchor = np.lexsort(
        [np.where(is_regularised, bounds, scores), is_regularised, np.isnan(bounds)]
    )[0]
    forms = [entry.run.options.form for entry in entries]
    by_score, by_bound = scores - scores[anchor], bounds - bounds[anchor]
    is_alike = [form == forms[anchor] for form in forms]
    lags = np.where(is_alike, by_bound, np.maximum(by_bound, by_score))
    lags = np.where(is_regularised, lags, by_score)
    # With empty components, a fit only repeats a smaller one.
    listed = {(entry.run.options.form, entry.run.n_alive) for entry in entries}
    for position, (run, _, fitted, _) in enumerate(entries):
        size = run.n_alive - (0 if fitted is None else fitted.optima[0].is_empty.sum())
        if size < run.n_alive and (run.options.form, size) in listed:
            lags[position] = np.inf
    return lags - lags.min()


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


def _candidate(criterion: str, entry: _Entry) -> Candidate:
    run, best, fitted = entry.run, entry.best, entry.fitted
    log_likelihood = best.log_likelihood + run.log_likelihood_offset if best else np.nan
    is_regularised = entry.is_regularised or (best is not None and run.redundant is not None)
    if best and run.redundant is not None and not best.parameters.family.is_conjugate:
        log_likelihood = criteria.whole_log_likelihood(run, best.parameters)
    indices = criteria.Indices.of(
        log_likelihood,
        run.n_parameters,
        run.total_weight,
        run.n_alive + run.model.components.family.n_backgrounds,
        entry.classes,
    )
    error = np.nan if fitted is None else 2 * fitted.search_error
    names = run.options.covariance_type, run.n_alive
    return Candidate(*names, getattr(indices, criterion), error, is_regularised, indices)
