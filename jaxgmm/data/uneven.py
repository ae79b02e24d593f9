"""Values that were rounded to even steps, which a transform then stretched unevenly."""

from typing import NamedTuple

import numpy as np

from jaxgmm.data.resolution import Survey, survey
from jaxgmm.data.table import Table
from jaxgmm.data.transforms import Transform
from jaxgmm.numerics.arrays import lift, namespace
from jaxgmm.shapes import Array, Float

_STEEPEST_SHARE, _LEAST_RATIO = 0.1, 2


class UnevenSteps(NamedTuple):
    transform: Transform
    steps: Float[Array, " D"]
    """In the user's units; 0 where one interval on the fitted scale serves the whole column."""

    def intervals(self, y: Float[Array, "... D"]) -> Float[Array, "... D"]:
        """On the fitted scale: twice the half that faces away from a limit, as the other half can
        be endless."""
        xp, steps = namespace(y), lift(self.steps, y)
        halves = self.transform.each_log_slope(y) + xp.log(xp.where(steps > 0, steps / 2, 1))
        return xp.where(steps > 0, 2 * xp.logaddexp(0, halves), 0)


def find_uneven_steps(transform: Transform, some: Table, fitted: Survey) -> UnevenSteps | None:
    """Values to a few significant digits are not of this kind: where the transform is steepest,
    they lie far closer together than their usual step."""
    x = transform.inverse(some.values)
    has_ties = (fitted.tie_rate > 0) | (some.weights is not None)
    steps = survey(x, some.weights).resolution * ((transform.kinds > 0) & has_ties)
    widths = UnevenSteps(transform, steps).intervals(some.values)
    for j in np.flatnonzero(steps):
        is_seen = ~np.isnan(x[:, j])
        values, places = np.unique(x[is_seen, j], return_index=True)
        own = widths[is_seen, j][places]
        gaps = np.diff(values)[own[1:] >= np.quantile(own[1:], 1 - _STEEPEST_SHARE)]
        steps[j] *= (
            np.median(gaps) > steps[j] / 2 and own.max() > _LEAST_RATIO * fitted.resolution[j]
        )
    return UnevenSteps(transform, steps) if steps.any() else None
