"""A bound on what the pass over the rows loses to rounding.

Expanded quadratics cancel: their error grows with the square of a component's distance from the
origin, in its own standard deviations.
"""

import numpy as np

from jaxgmm.model.parameters import Parameters
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.target import Target
from jaxgmm.numerics.arrays import lift, namespace
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.rows.routes import has_own_origins
from jaxgmm.shapes import Array, Float


def rounding_error(
    target: Target,
    arithmetic: Arithmetic,
    parameters: Parameters,
    statistics: Statistics | None = None,
    scored: Parameters | None = None,
) -> Float[Array, "..."]:
    """Bound the error of scoring `parameters`, or of deriving them from the `statistics` of a pass
    that `scored` others.

    Empty components have no rows to get wrong. Broken parameters give infinity.
    """
    xp, data, structure = (
        namespace(parameters, statistics, target),
        target.data,
        target.model.structure,
    )
    precision = structure.precision_diagonal(parameters.whitener)
    errors = target.model.components.errors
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
    if errors is not None and errors.are_correlated:  # which can make their sum with V singular
        spread += lift(errors.typical**2, precision) * precision
    if has_own_origins(target, arithmetic):
        # Only the rounding of the rows themselves grows with distance.
        of_scores, distance = 2 * xp.sqrt(distance) + 8 * spread, 0 * distance
        if statistics is not None and scored is not None and not arithmetic.centred:
            distance = (statistics.means - scored.means) ** 2 * precision
    n_blocks, _, block_size = data.blocks.rows.shape
    sharing = counts.sum(-2, keepdims=True) if structure.is_tied else counts
    terms = xp.minimum(sharing * data.rows_per_weight / n_blocks, block_size)
    # Rounding in a block's sum averages out, except where the same values are added repeatedly.
    repeats = xp.sqrt(xp.minimum(100 * data.columns.tie_rate, 1))
    of_variances = (3 + 1.5 * xp.sqrt(terms / n_blocks) + lift(repeats, terms) * terms / 2) * (
        distance + spread
    )
    of_scores = small_sum(of_scores)[..., None] * parameters.family.error_growth(distance.shape[-1])
    error = xp.where(counts > 0, xp.maximum(of_scores, of_variances), 0)
    error *= float(np.finfo(arithmetic.available_dtype).eps)
    broken = ~xp.isfinite(error + parameters.means + precision + parameters.log_weights[..., None])
    return xp.where(broken, xp.inf, error).max((-2, -1))
