"""The distribution function of one column, and its inverse, with full relative precision in the
lower tail. The upper one is the lower one of the mirror image."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.sources import sources_of
from jaxgmm.model.predictive import Predictive
from jaxgmm.numerics.arrays import pieces, take
from jaxgmm.shapes import Float, Int, NDArray


class Laws(NamedTuple):
    """Mixtures of one column, in the user's units."""

    weights: Float[NDArray, "S K"]
    centres: Float[NDArray, "S K"]
    scales: Float[NDArray, "S K"]
    dof: Float[NDArray, "S K"] | None
    """None for Gaussians."""
    box: Float[NDArray, "S 2"] | None
    """Of a background, which has the rest of the weight."""

    @classmethod
    def of(cls, ensemble: Ensemble, predictive: Predictive | None = None) -> "Laws":
        """One for each member."""
        members, shape = np.arange(ensemble.size), (ensemble.size, ensemble.n_components)
        log_weights, means, roots, dof = sources_of(ensemble, predictive, members)
        family, units = ensemble.pick(members).parameters.family, ensemble.units
        weights = np.exp(log_weights).reshape(shape) * ensemble.size * family.component_share
        dof = None if dof is None else dof.reshape(shape)
        scales = roots.reshape(shape) * units.scale / (1 if dof is None else np.sqrt(dof))
        box = family.user_values(units).get("noise_bounds")
        centres = units.restore(means).reshape(shape)
        return cls(weights, centres, scales, dof, None if box is None else box[..., 0])

    def mirrored(self) -> "Laws":
        box = None if self.box is None else -self.box[:, ::-1]
        return self._replace(centres=-self.centres, box=box)

    def chances(self, x: Float[NDArray, "N _"]) -> Float[NDArray, "N S"]:
        """Of a value up to `x`, under each."""
        z = (x[..., None] - self.centres) / self.scales
        total = (
            self.weights * (special.ndtr(z) if self.dof is None else special.stdtr(self.dof, z))
        ).sum(2)
        if self.box is not None:
            shares = np.clip((x - self.box[:, 0]) / np.ptp(self.box, axis=1), 0, 1)
            total += (1 - self.weights.sum(1)) * shares
        return np.minimum(total, 1)

    def bracket(self, levels: Float[NDArray, " N"]) -> Float[NDArray, "2 N S"]:
        """A mixture's quantile lies among those of its sources."""
        each = levels[:, None, None]
        z = special.ndtri(each) if self.dof is None else special.stdtrit(self.dof, each)
        points = np.where(self.weights > 0, self.centres + self.scales * z, np.nan)
        if self.box is not None:
            points = np.dstack(
                [points, self.box[:, 0] + levels[:, None] * np.ptp(self.box, axis=1)]
            )
        return np.array([np.nanmin(points, 2), np.nanmax(points, 2)])

    def parts(self, count: int) -> list[slice]:
        """Of so many values, to keep temporaries small."""
        return pieces((count, self.weights.size), 2**20)


def mean_chances(laws: Laws, x: Float[NDArray, " N"]) -> Float[NDArray, " N"]:
    return np.concatenate([[], *(laws.chances(x[p, None]).mean(1) for p in laws.parts(len(x)))])


def mean_quantiles(laws: Laws, levels: Float[NDArray, " N"]) -> Float[NDArray, " N"]:
    """Of the average of the laws."""

    def solve(own: Laws, levels: NDArray) -> NDArray:
        least, most = own.bracket(levels)
        return _root(lambda x, _: mean_chances(own, x), least.min(1), most.max(1), levels)

    return np.concatenate(
        [[], *(_by_nearer_tail(solve, laws, levels[p]) for p in laws.parts(len(levels)))]
    )


def each_quantile(laws: Laws, levels: Float[NDArray, " N"]) -> Float[NDArray, "N S"]:
    def solve(own: Laws, levels: NDArray) -> NDArray:
        def chances(x: NDArray, places: Int[NDArray, " n"]) -> NDArray:
            return take(own, places % len(own.weights)).chances(x[None])[0]

        least, most = own.bracket(levels)
        targets = levels.repeat(len(own.weights))
        return _root(chances, least.ravel(), most.ravel(), targets).reshape(least.shape)

    return _by_nearer_tail(solve, laws, levels)


def _by_nearer_tail(
    solve: Callable[[Laws, NDArray], NDArray], laws: Laws, levels: NDArray
) -> NDArray:
    is_upper = levels > 0.5
    lower, upper = solve(laws, levels[~is_upper]), -solve(laws.mirrored(), 1 - levels[is_upper])
    return np.concatenate([lower, upper])[np.argsort(np.argsort(is_upper, kind="stable"))]


def _root(
    chances: Callable[[NDArray, NDArray], NDArray], least: NDArray, most: NDArray, levels: NDArray
) -> NDArray:
    """`chances` takes some values and their places. Where only rounding keeps the ends from
    bracketing the level, the nearer one is the answer."""
    from scipy.optimize.elementwise import find_root  # a slow import

    def excess(x: NDArray, places: NDArray) -> NDArray:
        return np.log(chances(x, places) + 5e-324) - np.log(levels[places])

    result, places = least.copy(), np.flatnonzero((levels > 0) & (least < most))
    if len(places):
        found = find_root(excess, (least[places], most[places]), args=(places,))
        nearer = np.where(abs(found.f_bracket[0]) < abs(found.f_bracket[1]), *found.bracket)
        result[places] = np.where(found.success, found.x, nearer)
    return result
