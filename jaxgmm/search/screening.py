"""A quick look at many covariance models and counts, which shows those that deserve a search.

Every model climbs by plain maximum likelihood from a few seeds of its own, and then from the best
clusters that any model has found for its count. Models of one form of matrix share a program.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxgmm.data.coreset import coreset_size, draw_coreset
from jaxgmm.kernels.em import EMState
from jaxgmm.model.parameters import Parameters, standard_parameters
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stack, take
from jaxgmm.rows.arithmetic import Needs
from jaxgmm.runtime.progress import counted
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import Stage, run_alone
from jaxgmm.search import climbs, policy
from jaxgmm.search.climbs import Limits, Starts
from jaxgmm.search.policy import Policy, Stopping
from jaxgmm.shapes import Float, NDArray


class Screened(NamedTuple):
    parameters: Parameters
    log_likelihood: float
    is_sound: bool
    highest: float
    """Log-likelihood that any run reached, perhaps on its way to a collapse."""


def screen(runs: list[Run], key: random.Key, plan: Policy) -> list[Screened]:
    """The runs differ only in their covariance types, and in how many components are alive."""
    members = defaultdict(list)
    for position, run in enumerate(runs):
        members[run.options.form.free, run.options.form.has_own_axes].append(position)
    sample_key, *keys = random.subkeys(key, 1 + len(members))
    groups = [_Group([runs[i] for i in own], sample_key) for own in members.values()]
    n_seeds = int(np.ceil(policy.SCREEN_SEEDS * plan.effort))
    for group, own_key in counted("Seeds", list(zip(groups, keys, strict=True))):
        group.climb(group.sample, group.seeds(own_key, n_seeds), policy.SCREEN_FIRST)
    for group in counted("Screening", groups):
        group.climb(group.sample, group.borrowed(_leaders(groups)), policy.SCREEN_FIRST)
        group.climb(group.whole, group.best, policy.SCREEN_LAST)
    found = dict(zip(chain(*members.values()), chain(*map(_Group.results, groups)), strict=True))
    return [found[position] for position in range(len(runs))]


class _Group:
    def __init__(self, runs: list[Run], key: random.Key) -> None:
        first, count = runs[0], runs[0].model.n_components
        self.runs, self.counts = runs, np.array([run.n_alive for run in runs])
        forms = [run.options.form for run in runs]
        self.constraints = stack([f.constraint(count, first.model.n_columns) for f in forms])
        self.run = run = first.with_alive(count, forms[0].free.name)
        components = run.model.components._replace(constraint=take(self.constraints, 0))
        run = replace(run, model=run.model._replace(components=components))
        self.structure, width = run.model.structure, run.model.structure.width(run.model.n_columns)
        size = coreset_size(count, width, policy.SCREEN_ROWS)
        rows, needs = (
            draw_coreset(run.rows, size, run.columns.units, key),
            Needs(mixed_size=np.inf),
        )
        self.whole = self.sample = run.stage(len(runs), needs)
        if rows is not run.rows:
            self.sample = replace(run, rows=rows, n_rows=size).stage(len(runs), needs)
        self.least_counts = 0.5 + width * np.array([not f.structure.is_tied for f in forms])
        self.prices = np.array([r.n_parameters for r in runs]) * np.log(run.total_weight) / 2
        self.highest = np.full(len(runs), -np.inf)

    def seeds(self, key: random.Key, n_each: int) -> Parameters:
        counts = np.tile(self.counts, n_each)
        styles = np.repeat(np.resize(Policy().styles, n_each), len(self.runs))
        keys = random.subkeys(key, len(counts))
        return run_alone(climbs.draw_seeds(self.sample, keys, styles, counts))

    def climb(self, stage: Stage, starts: Parameters, stopping: Stopping) -> None:
        """Starts go through the models in turn, and each model keeps its best end."""
        n_models, weight = len(self.runs), stage.rows.total_weight
        owners = np.arange(len(starts.means)) % n_models
        begin = Starts(starts, None, take(self.constraints, owners))
        limits = Limits(stopping.max_iter, stopping.tol(weight))
        ends: EMState = run_alone(climbs.climb(stage, begin, limits))
        logs = np.nan_to_num(ends.log_likelihood, nan=-np.inf, neginf=-np.inf)
        logs = (logs * self.run.total_weight / weight).reshape(-1, n_models)
        least = np.min(ends.counts, 1, where=ends.parameters.alive, initial=np.inf)
        is_sound = np.isfinite(climbs.scores_of(ends)) & (least > self.least_counts[owners])
        is_sound = is_sound.reshape(logs.shape)
        chosen = np.lexsort([logs, is_sound], axis=0)[-1] * n_models + np.arange(n_models)
        self.best, self.constraints = take((ends.parameters, ends.constraint), chosen)
        self.logs, self.is_sound = logs.ravel()[chosen], is_sound.ravel()[chosen]
        self.highest = np.maximum(self.highest, np.max(logs, 0, where=~is_sound, initial=-np.inf))

    def borrowed(self, leaders: dict[int, list[tuple["_Group", int]]]) -> Parameters:
        """Each model's own best, and then its count's leaders."""
        own = [take(self.best, model) for model in range(len(self.runs))]
        offers = {
            count: [self._adopted(group, model) for group, model in some]
            for count, some in leaders.items()
        }
        return stack(
            own + [o for each in zip(*map(offers.get, self.counts), strict=True) for o in each]
        )

    def _adopted(self, other: "_Group", model: int) -> Parameters:
        theirs = take(other.best, model)
        if other.structure == self.structure:
            return theirs
        means, variances = other.in_units(theirs)
        kept = slice(None) if self.run.redundant is None else ~self.run.redundant.is_dropped
        units = self.run.columns.units
        ours = standard_parameters(self.structure, units, None, means[:, kept], variances[:, kept])
        return ours._replace(
            log_weights=theirs.log_weights, family=self.run.model.components.family
        )

    def in_units(
        self, parameters: Parameters
    ) -> tuple[Float[NDArray, "K D"], Float[NDArray, "K D"]]:
        """The means and the variances of all columns."""
        units, redundant = self.run.columns.units, self.run.redundant
        if redundant is not None:
            units, parameters = redundant.units, redundant.widen(parameters)
        variances = self.structure.diagonal(self.structure.covariance(parameters.whitener))
        return units.restore(parameters.means), variances * units.scale**2

    def results(self) -> list[Screened]:
        found = []
        for model, run in enumerate(self.runs):
            own, log = take(self.best, model), float(self.logs[model])
            if run.model.structure.is_tied:
                own = own._replace(whitener=own.whitener[:1])
            found.append(Screened(own, log, self.is_sound[model], max(log, self.highest[model])))
        return found


def _leaders(groups: list[_Group]) -> dict[int, list[tuple[_Group, int]]]:
    """For each count, the model of best BIC, and the one of highest likelihood."""
    models = [(group, model) for group in groups for model in range(len(group.runs))]
    counts, prices, is_sound, logs = np.hstack(
        [[g.counts, g.prices, g.is_sound, g.logs + g.run.log_likelihood_offset] for g in groups]
    )
    return {
        int(count): [
            models[np.lexsort([scores, is_sound, counts == count])[-1]]
            for scores in (logs - prices, logs)
        ]
        for count in np.unique(counts)
    }
