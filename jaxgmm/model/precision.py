"""How precisely the pass over the rows computes, and a bound on what it loses.

Expanded quadratics cancel: their error grows with the square of a component's distance from the
origin, in its own standard deviations. Algorithms use the cheapest arithmetic whose bound is
within `TOLERANCE`, and redo a step in the next one when it is not.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.problem import Problem
from jaxgmm.model.statistics import Statistics
from jaxgmm.numerics.arrays import namespace
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.shapes import Array, Float

TOLERANCE = 1e-3
"""For a log density near the data, and for a variance relative to its value."""


class Arithmetic(NamedTuple):
    dtype: str
    centred: bool
    """Expand about each component's own mean: exact at any distance, and several times slower."""
    quick_odds: bool = False
    """Take exponentials and logarithms in float32. They come after all cancellation."""

    @property
    def odds_dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.quick_odds else self.available_dtype

    @property
    def available_dtype(self) -> np.dtype:
        return np.dtype(jax.dtypes.canonicalize_dtype(self.dtype))


SINGLE = Arithmetic("float32", centred=False)
DOUBLE = Arithmetic("float64", centred=False)
MIXED = Arithmetic("float64", centred=False, quick_odds=True)
CENTRED = Arithmetic("float64", centred=True)

Ladder = tuple[Arithmetic, ...]
LADDERS: dict[str | None, Ladder] = {
    None: (SINGLE, MIXED, CENTRED),
    "float32": (SINGLE, Arithmetic("float32", centred=True)),
    "float64": (DOUBLE, CENTRED),
}
SHORT_LADDER: Ladder = (MIXED, CENTRED)
"""For work that gains less from float32 than one more compilation could cost."""


def exact_arithmetic(structure: Structure, parameters: Parameters) -> Arithmetic:
    """For prediction: float64, and centred unless the expanded form is good to 1e-7."""
    distance = parameters.means**2 * structure.precision_diagonal(parameters.whitener)
    return DOUBLE if distance.sum(-1).max() * np.finfo(np.float64).eps < 1e-7 else CENTRED


def next_rung(ladder: Ladder, rung: int) -> int:
    """Where to redo a step that was too imprecise."""
    if rung + 1 < len(ladder):
        return rung + 1
    dtype = ladder[rung].dtype
    advice = (
        "Leave dtype unset, so that float64 is used where it is needed."
        if dtype == "float32"
        else "Drop columns that copy or nearly copy others, check for wild values, or give a "
        "prior with a larger scale."
    )
    raise FloatingPointError(
        f"A component became too thin, or too nearly singular, for {dtype} to keep "
        f"log densities and variances within {TOLERANCE:g}. {advice}"
    )


def step_down_error(ladder: Ladder, rung: int) -> float:
    """A bound below which the next cheaper arithmetic would do, with room to spare."""
    if rung == 0 or ladder[rung] != MIXED:
        return 0.0
    return TOLERANCE / 2 * float(np.finfo(np.float64).eps / np.finfo(np.float32).eps)


def rounding_error(
    structure: Structure,
    arithmetic: Arithmetic,
    problem: Problem,
    parameters: Parameters,
    statistics: Statistics | None = None,
) -> Float[Array, "..."]:
    """Bound the error of scoring `parameters`, or of deriving them from `statistics`.

    Empty components have no rows to get wrong. Broken parameters give infinity.
    """
    xp, data = namespace(parameters, statistics, problem), problem.data
    precision = structure.precision_diagonal(parameters.whitener)
    if statistics is None:
        weights = xp.exp(parameters.log_weights)[..., None]
        counts = xp.where(weights > 1e-12, weights * data.total_weight, 0)
        distance, spread = parameters.means**2 * precision, 1
    else:
        counts = statistics.counts[..., None]
        variance = abs(structure.diagonal(statistics.scatter)) / xp.maximum(counts, 1e-30)
        distance, spread = statistics.means**2 * precision, variance * precision
    # The factors are the largest measured on rounded and unrounded data, with a margin.
    of_scores = (3 + distance.shape[-1] ** 0.5) * distance + 8 * spread
    if arithmetic.centred:  # only the rounding of the rows themselves grows with distance
        of_scores, distance = 2 * xp.sqrt(distance) + 8 * spread, 0 * distance
    n_blocks, _, block_size = data.blocks.rows.shape
    sharing = counts if precision.shape[-2] > 1 else counts.sum(-2, keepdims=True)
    terms = xp.minimum(sharing * data.rows_per_weight / n_blocks, block_size)
    # Rounding in a block's sum averages out, except where the same values are added repeatedly.
    repeats = xp.sqrt(xp.minimum(100 * problem.columns.tie_rate, 1))
    of_variances = (3 + 1.5 * xp.sqrt(terms / n_blocks) + repeats * terms / 2) * (distance + spread)
    error = xp.where(counts > 0, xp.maximum(small_sum(of_scores)[..., None], of_variances), 0)
    error *= float(np.finfo(arithmetic.available_dtype).eps)
    broken = ~xp.isfinite(error + parameters.means + precision + parameters.log_weights[..., None])
    return xp.where(broken, xp.inf, error).max((-2, -1))
