"""A quick look at many covariance models and counts, which shows those that deserve a search.

Every model climbs by plain maximum likelihood from a few seeds of its own, and then from the best
clusters that any model has found for its count. Moves are left to the search, since the likelihood
would lead them to spikes. Models of one form of matrix share a compiled program.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.data.coreset import coreset_size, draw_coreset
from jaxgmm.kernels.em import EMState
from jaxgmm.model.constraint import Constraint
from jaxgmm.model.parameters import Parameters, standard_parameters
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stack, take
from jaxgmm.rows.arithmetic import Needs
from jaxgmm.runtime.progress import task
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import run_alone
from jaxgmm.runtime.threads import cpu_count
from jaxgmm.search import climbs, policy
from jaxgmm.search.climbs import Limits, Starts
from jaxgmm.search.policy import Policy, Stopping

_GROUP = 12
"""Runs for each core in one call. The slowest holds the others up."""


class Screened(NamedTuple):
    parameters: Parameters
    log_likelihood: float
    is_sound: bool
    highest: float
    """Log-likelihood that any run reached, perhaps on its way to a collapse."""


def screen(runs: list[Run], key: random.Key, plan: Policy) -> list[Screened]:
    """The runs differ only in their covariance types, and in how many components are alive."""
    (sample_key, key), forms, models = random.subkeys(key, 2), {}, []
    for run in runs:
        own = run.options.form
        if (name := (own.free, own.has_own_axes)) not in forms:
            forms[name] = _Form(run, sample_key)
        models.append(
            _Model(run, forms[name], own.constraint(run.model.n_components, run.model.n_columns))
        )
    rng, n_seeds = np.random.default_rng(key), int(np.ceil(policy.SCREEN_SEEDS * plan.effort))
    with task("Screening"):
        for form in forms.values():
            own_models = [model for model in models if model.form is form] * n_seeds
            form.climb(own_models, form.seeds(own_models, n_seeds, rng), policy.SCREEN_FIRST)
        best = {k: _best_of([m for m in models if m.count == k]) for k in {m.count for m in models}}
        _climb(
            {m: [m.parameters, *map(m.adopted, best[m.count])] for m in models}, policy.SCREEN_FIRST
        )
        _climb(
            {model: model.begin_again() for model in models}, policy.SCREEN_LAST, on_all_rows=True
        )
    return [model.result() for model in models]


class _Form:
    """What the models of one compiled program share."""

    def __init__(self, run: Run, key: random.Key) -> None:
        own, count, n_columns = run.options.form, run.model.n_components, run.model.n_columns
        run = run.with_alive(count, own.free.name)
        components = run.model.components._replace(constraint=own.constraint(count, n_columns))
        self.run = run = replace(run, model=run.model._replace(components=components))
        self.structure, self.width = run.model.structure, run.model.structure.width(n_columns)
        size, needs = coreset_size(count, self.width, policy.SCREEN_ROWS), Needs(mixed_size=np.inf)
        rows = draw_coreset(run.rows, size, run.columns.units, key)
        self.whole = self.sample = replace(run.stage(_GROUP * cpu_count(), needs), most_runs=128)
        if rows is not run.rows:
            self.sample = replace(self.whole, rows=rows, layouts={})

    def seeds(self, models: list["_Model"], n_each: int, rng: np.random.Generator) -> Parameters:
        styles = np.repeat(np.resize(Policy().styles, n_each), len(models) // n_each)
        keys = rng.integers(2**32, size=(len(models), 2), dtype=np.uint32)
        return run_alone(climbs.draw_seeds(self.sample, keys, styles, [m.count for m in models]))

    def climb(
        self,
        models: list["_Model"],
        starts: Parameters,
        stopping: Stopping,
        on_all_rows: bool = False,
    ) -> None:
        """One run for each entry of `models`, which may repeat."""
        stage = self.whole if on_all_rows else self.sample
        weight, order = (
            stage.rows.total_weight,
            np.argsort([m.count for m in models], kind="stable"),
        )
        begin = take(Starts(starts, None, stack([model.constraint for model in models])), order)
        ends = run_alone(
            climbs.climb(stage, begin, Limits(stopping.max_iter, stopping.tol(weight)))
        )
        logs = np.fmax(ends.log_likelihood, -np.inf) * self.run.total_weight / weight
        counts = np.where(ends.parameters.alive, ends.counts, np.inf)
        least = np.where(np.isfinite(climbs.scores_of(ends)), counts.min(1), 0)
        for index, position in enumerate(order):
            models[position].offer(ends, index, logs[index], least[index])


@dataclass(eq=False)
class _Model:
    """One type and count, with the best run so far."""

    run: Run
    form: _Form
    constraint: Constraint
    state: Any = None
    log_likelihood: float = -np.inf
    least_count: float = 0
    highest: float = -np.inf
    collapsing: Parameters | None = None
    """The unsound run that rose highest."""

    @property
    def count(self) -> int:
        return self.run.n_alive

    @property
    def parameters(self) -> Parameters:
        return self.state.parameters

    @cached_property
    def price(self) -> float:
        return self.run.n_parameters * np.log(self.run.total_weight) / 2

    @property
    def is_sound(self) -> bool:
        return self.least_count > self._fewest_rows

    @property
    def _fewest_rows(self) -> float:
        return 0.5 + self.form.width * (not self.run.model.structure.is_tied)

    def rank(self, is_priced: bool = True) -> tuple[bool, float]:
        return (
            self.is_sound,
            self.log_likelihood + self.run.log_likelihood_offset - is_priced * self.price,
        )

    def offer(self, ends: EMState, index: int, log: float, least: float) -> None:
        is_sound = least > self._fewest_rows
        if not is_sound and log > self.highest:
            self.highest, self.collapsing = log, take(ends.parameters, index)
        if self.state is None or (is_sound, log) > (self.is_sound, self.log_likelihood):
            self.state, self.log_likelihood, self.least_count = take(ends, index), log, least
            self.constraint = self.state.constraint

    def begin_again(self) -> list[Parameters]:
        """Its starts for all rows, on which a collapse onto a few sampled ones does not recur."""
        starts = [self.parameters]
        if self.collapsing is not None and self.highest > self.log_likelihood:
            starts.append(self.collapsing)
        self.state, self.highest = None, -np.inf
        return starts

    def adopted(self, other: "_Model") -> Parameters:
        """Across forms of matrix, only the variances carry over."""
        theirs, run, structure = other.parameters, self.run, other.form.structure
        if structure == self.form.structure:
            return theirs
        units, redundant = other.run.columns.units, other.run.redundant
        if redundant is not None:
            units, theirs = redundant.units, redundant.widen(theirs)
        variances = structure.diagonal(structure.covariance(theirs.whitener)) * units.scale**2
        kept = slice(None) if run.redundant is None else ~run.redundant.is_dropped
        parts = units.restore(theirs.means)[:, kept], variances[:, kept]
        ours = standard_parameters(self.form.structure, run.columns.units, None, *parts)
        return ours._replace(log_weights=theirs.log_weights, family=run.model.components.family)

    def result(self) -> Screened:
        n_groups = self.run.model.structure.n_groups(len(self.parameters.means))
        parameters = self.parameters._replace(whitener=self.parameters.whitener[:n_groups])
        highest = max(self.log_likelihood, self.highest)
        return Screened(parameters, float(self.log_likelihood), self.is_sound, highest)


def _climb(
    starts: dict[_Model, list[Parameters]], stopping: Stopping, on_all_rows: bool = False
) -> None:
    by_form: dict[_Form, list[tuple[_Model, Parameters]]] = defaultdict(list)
    for model, some in starts.items():
        by_form[model.form] += [(model, start) for start in some]
    for form, pairs in by_form.items():
        if pairs:
            form.climb([m for m, _ in pairs], stack([s for _, s in pairs]), stopping, on_all_rows)


def _best_of(models: list[_Model]) -> tuple[_Model, _Model]:
    """By BIC, and by likelihood."""
    return max(models, key=_Model.rank), max(models, key=lambda model: model.rank(False))
