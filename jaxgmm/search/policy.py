"""Every budget and tolerance of the search. None depends on the device, or on the clock."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from jaxgmm.kernels.seeding import N_STYLES, SEEDINGS
from jaxgmm.model.model import Model
from jaxgmm.shapes import Float, NDArray

MOST_EFFORT = 10_000
MARGIN = 15
"""An optimum whose bound is this far below the best holds no posterior mass to speak of."""
MOST_OPTIMA = 8
"""Those that are listed in a fit, or that chains jump between."""
MOST_FINALISTS, N_SURVIVORS = 4, 2
"""Of a sample's optima: those that are ranked on all rows, and those that a fit then finishes."""
SAMPLE_CONCENTRATION = 8
"""The least, on a sample of the rows, unless the prior is sparse."""
SAME_BASIN = 5
"""EM has left a basin if the bound at its optimum lies this far below the basin's own."""
LEAST_STEPS = 8
"""Of EM from a searched start, on a table that is searched whole."""
SPARSE_CONCENTRATION = 0.5
"""Below this, a prior expects empty components, and the search also tries merges alone."""
CHAIN_TEMPERATURE = 3
"""Chains are shared out more evenly than the mass, so that the diagnosis sees rival modes."""
N_SITES, N_NEIGHBOURS = 192, 16
"""Places at which a new, tight component is considered, and the rows that describe each."""

_MOST_SEEDS = 32
_WORK = 8e8
"""Multiplications for one step of all the runs that a wave can afford."""


class Stopping(NamedTuple):
    max_iter: int
    gain: float
    gain_a_row: float

    def tol(self, total_weight: float) -> float:
        return max(self.gain / total_weight, self.gain_a_row)


SHORT = Stopping(30, 0.02, 3e-5)
LONG = Stopping(100, 0.001, 2e-6)

SCREEN_SEEDS, SCREEN_ROWS = 2, 512
"""For each model in a screening, and the size of the sample on which it begins."""
SCREEN_FIRST, SCREEN_LAST = Stopping(15, 0.05, 1e-4), Stopping(20, 0.01, 5e-5)
SCREEN_MARGIN = 10
"""In BIC. A model that the screening leaves farther behind than this is not searched."""


def same_score(total_weight: float) -> float:
    """Runs to one optimum end within about this of each other."""
    return max(0.2, 2e-4 * total_weight)


def least_gain(total_weight: float) -> float:
    """That counts for a move: a little more than a short climb can resolve."""
    return max(0.2, 5e-5 * total_weight)


def sample_noise(n_rows: float) -> float:
    """How far a sample of this size can misjudge one optimum against another."""
    return math.sqrt(n_rows) / 2


def preference(
    counts: Float[NDArray, "... K"], entropy: Float[NDArray, "..."], width: int
) -> Float[NDArray, "..."]:
    """What decides between optima of like mass, as K components were asked for to get K clusters.

    A component pays for having too few rows to estimate its covariance; with many columns, such
    a one could otherwise win by collecting stragglers. Memberships that tell rows apart earn a
    little, which breaks the ties that coarse rounding leaves.
    """
    total, usual = np.maximum(counts.sum(-1), 1), 2 * width + 2
    enough = np.minimum(usual, total / counts.shape[-1] / 2)[..., None]
    information = entr(counts / total[..., None]).sum(-1) - entropy / total
    lacking = np.maximum(1 - counts / enough, 0).sum(-1)
    return 0.05 * np.minimum(total, 600) * information - usual * lacking


class Wave(NamedTuple):
    """One independent search: seeds, and lineages that improve the best of them by moves."""

    n_seeds: int
    n_lineages: int
    n_proposals: int
    """For each lineage and round."""
    n_rounds: int
    patience: int
    """Rounds without a gain, after which a lineage that no other confirms ends."""
    n_optima: int
    """Those that are climbed to the top."""
    n_plain: int
    """Seeds that a fit also gives to plain EM, to list optima that the bound has no basin for."""


@dataclass(frozen=True)
class Policy:
    """A search is a sequence of waves that does not depend on how many of them are run. So a
    higher `effort` or `n_init` repeats the smaller search, and then goes on."""

    effort: float = 1.0
    n_init: int | None = None
    styles: tuple[int, ...] = SEEDINGS["varied"]

    def wave(self, model: Model, n_rows: int) -> Wave:
        n_runs = min(self.effort, 1) * _affordable(model, n_rows)
        most = max(min(self.effort, 1) * _MOST_SEEDS, N_STYLES)
        n_seeds = int(np.clip(n_runs / 2, N_STYLES, most)) // N_STYLES * N_STYLES
        has_one_optimum = model.n_components == 1 and model.components.family.is_conjugate
        n_seeds = 1 if has_one_optimum else min(n_seeds, self.n_init or n_seeds)
        n_lineages = min(4 if n_seeds >= 16 else 2, n_seeds)
        n_proposals = 16 if n_runs > 64 and model.n_components > 6 else 8 if n_runs > 8 else 4
        n_optima = MOST_OPTIMA if n_runs > 16 else N_SURVIVORS
        n_rounds, n_plain = 30 if n_runs > 8 else 12, max(n_seeds - n_optima, 0) * (n_runs > 2000)
        return Wave(n_seeds, n_lineages, n_proposals, n_rounds, 2, n_optima, n_plain)

    def is_enough(self, wave: Wave, n_waves: int, n_agreeing: int) -> bool:
        """Whether to stop, when so many lineages have ended at the best optimum."""
        if n_waves * wave.n_seeds < (self.n_init or 0) or n_waves < self.effort:
            return False
        is_scarce = wave.n_seeds < _MOST_SEEDS
        return n_agreeing >= 2 * self.effort or n_waves >= self.effort * (1 if is_scarce else 3)

    def for_many_optima(self, model: Model, n_rows: int) -> "Policy":
        """Where searches are cheap, up to three times the usual effort."""
        return replace(self, effort=max(self.effort, min(_affordable(model, n_rows) // 400, 3)))

    def on_all_rows(self, model: Model, n_rows: int) -> Stopping:
        """For ranking a sample's optima."""
        n_steps = np.clip(_affordable(model, n_rows) * 3, 12, LONG.max_iter)
        return Stopping(int(max(self.effort, 1) * n_steps), 0.02, 1e-8)


def _affordable(model: Model, n_rows: int) -> float:
    n_features = model.structure.n_features(model.n_columns)
    algebra = n_features * (400 + 5 * model.structure.width(model.n_columns))
    rows = n_rows * (40 + n_features) + 20 * model.further_cost(n_rows)
    return _WORK / (model.n_components * (rows + algebra))
