"""The work of sampling, counted from shapes alone, so that no device or clock changes a run.

A unit is about a nanosecond of one core.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxgmm.data.patterns import arrange, halvings
from jaxgmm.kernels.marginal.coordinates import size
from jaxgmm.model.target import Marginal
from jaxgmm.runtime.run import Run

LIMIT = 7e10
"""Of an automatic run at an effort of 1."""
LEAST_LIMIT = 4
"""In runs of the default length, for tables on which even that is costly."""
WORTH_COMPILING = 1e10
"""Shorter work is left to plain sweeps, and to the programs that tables share."""
LARGE_PASS = 2e4
"""From this on, posteriors are close enough to Gaussian to try HMC in the first warm-up."""
MOST_GROWTH = 10
_MOST_COORDINATES = 2048


class Costs(NamedTuple):
    """For one chain."""

    rows: float
    """A pass over them."""
    algebra: float
    """The rest of a sweep."""
    matching: float
    """The components with one mode's clusters."""
    n_coordinates: int

    @classmethod
    def of(cls, run: Run) -> "Costs":
        model, traits, table = run.model, run.algorithm.traits, run.overview
        structure, count = model.structure, model.n_components
        n_features, n_rows = structure.n_features(model.n_columns), float(run.n_rows)
        if table.has_missing:
            cost = arrange(table.missing, structure.is_dense, halvings(1024), 1024).cost
            n_rows *= cost / len(table.values)
        if table.weights is not None:
            n_rows *= 30  # a binomial draw for each component
        rows = n_rows * (1.2 + n_features / 30) * model.components.family.row_cost
        algebra = 500 + n_features * (60 + 8 * structure.width(model.n_columns))
        return cls(
            traits.row_cost * count * (rows + model.further_cost(run.n_rows)),
            8000 + traits.update_cost * count * algebra,
            count**2 * n_features / 2,
            size(model),
        )

    @property
    def sweep(self) -> float:
        return self.rows + self.algebra

    def move(self, marginal: Marginal, is_jump: bool = False) -> float:
        n_passes = 2 if is_jump else int(marginal.n_leapfrog) + 1
        fixed = self.algebra + 2 * len(marginal.shares) * self.matching
        return n_passes * (0.8 * self.rows + 1.3 * self.algebra) + fixed

    def step(self, marginal: Marginal | None) -> float:
        if marginal is None:
            return self.sweep
        moves = np.array([self.move(marginal), self.move(marginal, is_jump=True)])
        return self.sweep + np.average(moves, weights=marginal.moves_in_cycle) / marginal.interval

    @property
    def approximation(self) -> float:
        """Of one mode."""
        count = self.n_coordinates
        return (2 * count + 128) * self.sweep + count**3 if count <= _MOST_COORDINATES else math.inf


def choose_growth(shortfall: float, affordable: float) -> int:
    """By what whole factor to lengthen a run; under 2 if it must end."""
    wanted = int(np.clip(math.ceil(shortfall), 2, MOST_GROWTH))
    # If no further round would fit, this one takes all that is left.
    return wanted if affordable >= 2.2 * wanted else int(min(affordable, 1.5 * wanted + 1))
