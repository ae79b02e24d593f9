"""The sampling error of any function of a fit, from its values at some nearby mixtures."""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxgmm.analysis.alignment import find_orders
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.runs.bootstrap import refit_resamples
from jaxgmm.runs.fitting import Fitting, Optimum
from jaxgmm.runs.information import measure_curvature
from jaxgmm.runtime.run import Run
from jaxgmm.shapes import Float, NDArray


class Uncertainty(NamedTuple):
    members: Ensemble
    """One chain: aligned replicates, or the neighbours of a `Curvature`."""
    contrasts: Float[NDArray, "P P"] | None = None

    @classmethod
    def by_information(cls, run: Run, optimum: Optimum) -> "Uncertainty | None":
        found = measure_curvature(run, optimum.parameters)
        return found and cls(Ensemble.of_run(run, take(found.neighbours, None)), found.contrasts)

    @classmethod
    def by_bootstrap(
        cls, fitting: Fitting, optimum: Optimum, count: int, key: random.Key
    ) -> "Uncertainty":
        run, alike = fitting.run, fitting.run.model.exchange_classes
        members = Ensemble.of_run(run, take(refit_resamples(fitting, optimum, count, key), None))
        occupied, heights = members.parameters.alive, np.zeros(members.shape)
        orders = find_orders(
            members.as_measured(run.model), occupied, heights, alike, optimum.parameters
        )
        return cls(members.of_components(orders).of_whole_table(run))

    @property
    def method(self) -> str:
        return "bootstrap" if self.contrasts is None else "information"

    def errors(self, values: Float[NDArray, "1 M ..."]) -> NDArray:
        """Standard errors, from a function's values at the members. NaN where one is infinite."""
        values = np.where(np.isfinite(values[0]), values[0], np.nan)
        if self.contrasts is None:
            return (values - values[:1]).std(0, ddof=1)
        above, below = np.split(values, 2)
        return np.linalg.norm(np.tensordot(self.contrasts, above - below, 1), axis=0)

    def interval(
        self, estimate: float, values: Float[NDArray, "1 M"], limits: tuple, level: float
    ) -> Float[NDArray, "2"]:
        """Percentiles of replicates; or else a normal one, on a scale that has no `limits`."""
        tails, (least, most) = np.array([1 - level, 1 + level]) / 2, limits
        if self.contrasts is None:
            return np.quantile(values, tails)
        steps = special.ndtri(tails) * self.errors(values)
        if least == -np.inf or not least < estimate < most:
            return estimate + steps
        if most == np.inf:
            return least + (estimate - least) * np.exp(steps / (estimate - least))
        share, steps = (estimate - least) / (most - least), steps / (most - least)
        odds = special.logit(share) + steps / (share * (1 - share))
        return least + (most - least) * special.expit(odds)
