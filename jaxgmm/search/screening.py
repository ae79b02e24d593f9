"""A quick look at many covariance models and counts, which shows those that deserve a search.

Every model climbs by plain maximum likelihood from a few seeds of its own, and then from the best
clusters that any model has found for its count. Moves are left to the search, since the likelihood
would lead them to spikes. Models of one form of matrix share a compiled program.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.data.coreset import coreset_size, draw_coreset
from jaxgmm.kernels.em import EMState
from jaxgmm.model.constraint import Constraint
from jaxgmm.model.parameters import Parameters, standard_parameters
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stack, take
from jaxgmm.rows.arithmetic import Needs
from jaxgmm.runtime.progress import task
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import Stage, run_alone
from jaxgmm.runtime.threads import cpu_count, in_threads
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
    (sample_key, *keys), forms, models = random.subkeys(key, 1 + len(runs)), {}, []
    for run in runs:
        if (name := (run.options.form.free, run.options.form.has_own_axes)) not in forms:
            forms[name] = _Form(run, sample_key, keys.pop())
        models.append(forms[name].add(run))
    n_seeds = int(np.ceil(policy.SCREEN_SEEDS * plan.effort))
    # Side by side, which also compiles them so. The largest go first.
    each_form = partial(in_threads, items=[*forms.values()][::-1], n_workers=cpu_count())
    with task("Screening"):
        each_form(lambda form: form.begin(n_seeds))
        best = {k: _best_of([m for m in models if m.count == k]) for k in {m.count for m in models}}
        starts = {
            m: [m.parameters, *(m.adopted(o) for o in best[m.count] if o is not m)] for m in models
        }
        each_form(lambda form: form.climb(form.sample, starts, policy.SCREEN_FIRST))
        starts = {model: model.begin_again() for model in models}
        for form in forms.values():
            form.climb(form.whole, starts, policy.SCREEN_LAST)
    return [model.result() for model in models]


class _Form:
    """What the models of one compiled program share."""

    def __init__(self, run: Run, sample_key: random.Key, key: random.Key) -> None:
        own, count, n_columns = run.options.form, run.model.n_components, run.model.n_columns
        run = run.with_alive(count, own.free.name)
        components = run.model.components._replace(constraint=own.constraint(count, n_columns))
        self.run = run = replace(run, model=run.model._replace(components=components))
        self.structure, self.key = run.model.structure, key
        size, needs = (
            coreset_size(count, self.structure.width(n_columns), policy.SCREEN_ROWS),
            Needs(mixed_size=np.inf),
        )
        rows = draw_coreset(run.rows, size, run.columns.units, sample_key)
        self.whole = self.sample = replace(run.stage(_GROUP * cpu_count(), needs), most_runs=128)
        if rows is not run.rows:
            self.sample = replace(self.whole, rows=rows, layouts={})
            self.whole = run.stage(self.sample.width, Needs())  # few runs collapse there
        self.models: list[_Model] = []
        self.sample.driver  # noqa: B018  # chosen on the caller's thread, under its settings

    def add(self, run: Run) -> "_Model":
        constraint = run.options.form.constraint(run.model.n_components, run.model.n_columns)
        self.models.append(_Model(run, self.structure, constraint))
        return self.models[-1]

    def begin(self, n_each: int) -> None:
        counts = np.repeat([model.count for model in self.models], n_each)
        styles = np.tile(np.resize(Policy().styles, n_each), len(self.models))
        keys = random.subkeys(self.key, len(counts))
        seeds = run_alone(climbs.draw_seeds(self.sample, keys, styles, counts))
        starts = {
            m: [take(seeds, n_each * i + j) for j in range(n_each)]
            for i, m in enumerate(self.models)
        }
        self.climb(self.sample, starts, policy.SCREEN_FIRST)

    def climb(
        self, stage: Stage, starts: dict["_Model", list[Parameters]], stopping: Stopping
    ) -> None:
        # Like counts go together, as they take about as many steps.
        models = sorted(self.models, key=lambda model: model.count)
        owners = [model for model in models for _ in starts[model]]
        begin = stack([Starts(start, None, m.constraint) for m in models for start in starts[m]])
        weight = stage.rows.total_weight
        ends = run_alone(
            climbs.climb(stage, begin, Limits(stopping.max_iter, stopping.tol(weight)))
        )
        logs = np.fmax(ends.log_likelihood, -np.inf) * self.run.total_weight / weight
        counts = np.where(ends.parameters.alive, ends.counts, np.inf)
        least = np.where(np.isfinite(climbs.scores_of(ends)), counts.min(1), 0)
        for index, model in enumerate(owners):
            model.offer(ends, index, logs[index], least[index])


@dataclass(eq=False)
class _Model:
    """One type and count, with the best run so far."""

    run: Run
    structure: Structure
    """That of its `free` type, in which it climbs."""
    constraint: Constraint
    parameters: Any = None
    log_likelihood: float = -np.inf
    least_count: float = 0
    highest: float = -np.inf
    collapsing: Parameters | None = None
    """The unsound run that rose highest."""

    @property
    def count(self) -> int:
        return self.run.n_alive

    @cached_property
    def price(self) -> float:
        return self.run.n_parameters * np.log(self.run.total_weight) / 2

    @property
    def is_sound(self) -> bool:
        return self.least_count > self._fewest_rows

    @property
    def _fewest_rows(self) -> float:
        return 0.5 + self.structure.width(self.run.model.n_columns) * (
            not self.run.model.structure.is_tied
        )

    def rank(self, is_priced: bool = True) -> tuple[bool, float]:
        return (
            self.is_sound,
            self.log_likelihood + self.run.log_likelihood_offset - is_priced * self.price,
        )

    def offer(self, ends: EMState, index: int, log: float, least: float) -> None:
        is_sound = least > self._fewest_rows
        if not is_sound and log > self.highest:
            self.highest, self.collapsing = log, take(ends.parameters, index)
        if self.parameters is None or (is_sound, log) > (self.is_sound, self.log_likelihood):
            self.parameters, self.constraint = take((ends.parameters, ends.constraint), index)
            self.log_likelihood, self.least_count = log, least

    def begin_again(self) -> list[Parameters]:
        """Its starts for all rows, on which a collapse onto a few sampled ones does not recur."""
        starts = [self.parameters]
        if self.collapsing is not None and self.highest > self.log_likelihood:
            starts.append(self.collapsing)
        self.parameters, self.highest = None, -np.inf
        return starts

    def adopted(self, other: "_Model") -> Parameters:
        """Across forms of matrix, only the variances carry over."""
        theirs, run, structure = other.parameters, self.run, other.structure
        if structure == self.structure:
            return theirs
        units, redundant = other.run.columns.units, other.run.redundant
        if redundant is not None:
            units, theirs = redundant.units, redundant.widen(theirs)
        variances = structure.diagonal(structure.covariance(theirs.whitener)) * units.scale**2
        parts = units.restore(theirs.means)[:, run.is_kept], variances[:, run.is_kept]
        ours = standard_parameters(self.structure, run.columns.units, None, *parts)
        family = run.model.components.family
        return theirs._replace(means=ours.means, whitener=ours.whitener, family=family)

    def result(self) -> Screened:
        n_covariances = self.run.model.structure.n_covariances(len(self.parameters.means))
        parameters = self.parameters._replace(whitener=self.parameters.whitener[:n_covariances])
        highest = max(self.log_likelihood, self.highest)
        return Screened(parameters, float(self.log_likelihood), self.is_sound, highest)


def _best_of(models: list[_Model]) -> list[_Model]:
    """By BIC, and by likelihood."""
    both = max(models, key=_Model.rank), max(models, key=lambda model: model.rank(False))
    return list(dict.fromkeys(both))
