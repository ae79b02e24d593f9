"""Mixtures of one column: their distribution functions, quantiles and means.

Small chances of the lower tail keep their relative precision. The upper tail is the lower one of
the mirror image.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.numerics.arrays import pieces, take
from jaxgmm.runtime.threads import cpu_count, in_threads
from jaxgmm.shapes import Float, Int, NDArray

_N_NODES = 48
_FAR = 1e12
"""Beyond so many scales a Student-t tail is a power law to the last digit. Far beyond, SciPy's
quantiles are wrong, and its chances underflow."""


def _student_chances(dof: NDArray, z: NDArray) -> NDArray:
    return special.stdtr(dof, np.maximum(z, -_FAR)) * np.maximum(-z / _FAR, 1) ** -dof


def _student_quantiles(dof: NDArray, levels: NDArray) -> NDArray:
    near = np.maximum(levels, special.stdtr(dof, -_FAR))
    with np.errstate(all="ignore"):
        beyond = np.where(near > levels, (near / levels) ** (1 / dof), 1)
        return special.stdtrit(dof, near) * beyond


class Laws(NamedTuple):
    """R of them, each the average of S mixtures, on the fitted scale. Of several values or levels,
    number i goes with law i modulo R."""

    weights: Float[NDArray, "R S K"]
    centres: Float[NDArray, "R S K"]
    scales: Float[NDArray, "R S K"]
    dof: Float[NDArray, "R S K"] | None
    """None for Gaussians."""
    box: Float[NDArray, "R S 2"] | None
    """Of a background, which has the rest of the weight."""

    @classmethod
    def of(cls, ensemble: Ensemble) -> "Laws":
        """Its parameters must broadcast to the leading axes `[R, S]`."""
        parameters, units = ensemble.parameters, ensemble.units
        weights, centres, scales, dof = np.broadcast_arrays(
            ensemble.weights(),
            ensemble.means()[..., 0],
            units.scale / ensemble.structure.diagonal(parameters.whitener)[..., 0],
            parameters.family.tail_dof,
        )
        box = parameters.family.user_values(units).get("noise_bounds")
        box = None if box is None else np.broadcast_to(box[..., 0], (*weights.shape[:2], 2))
        return cls(weights, centres, scales, dof if np.isfinite(dof).all() else None, box)

    def apart(self) -> "Laws":
        """Each mixture of the one law, as a law of its own."""
        return jax.tree.map(lambda values: values.swapaxes(0, 1), self)

    def mirrored(self) -> "Laws":
        box = None if self.box is None else -self.box[..., ::-1]
        return self._replace(centres=-self.centres, box=box)

    def cdf(self, x: Float[NDArray, " N"], upper: bool) -> Float[NDArray, " N"]:
        own, x = (self.mirrored(), -x) if upper else (self, x)
        return own._in_pieces(Laws._chances, x, np.arange(len(x)))

    def quantiles(self, levels: Float[NDArray, " N"]) -> Float[NDArray, " N"]:
        """Each from the nearer tail."""
        result = np.empty(len(levels))
        lower, upper = np.flatnonzero(levels <= 0.5), np.flatnonzero(levels > 0.5)
        result[lower] = self._in_pieces(Laws._solved, levels[lower], lower)
        result[upper] = -self.mirrored()._in_pieces(Laws._solved, 1 - levels[upper], upper)
        return result

    def means(self, function: Callable[[NDArray], NDArray]) -> Float[NDArray, "R S"]:
        """Of a smooth function under each mixture of Gaussians, by quadrature."""
        nodes, masses = special.roots_hermitenorm(_N_NODES)
        each = zip(nodes, masses / masses.sum(), strict=True)
        own = sum(mass * function(self.centres + self.scales * node) for node, mass in each)
        total = np.multiply(own, self.weights, where=self.weights > 0, out=0 * self.weights).sum(2)
        if self.box is not None:
            nodes, masses = special.roots_sh_legendre(_N_NODES)
            values = function(self.box[..., :1] + np.diff(self.box) * nodes)
            total += (1 - self.weights.sum(2)) * (values @ masses)
        return total

    def _at(self, places: Int[NDArray, " N"]) -> "Laws":
        return self if len(self.weights) == 1 else take(self, places % len(self.weights))

    def _in_pieces(self, function: Callable, values: NDArray, places: NDArray) -> NDArray:
        parts = pieces((len(values), *self.weights.shape[1:]), 2**17)
        each = in_threads(lambda p: function(self._at(places[p]), values[p]), parts, cpu_count())
        return np.concatenate([[], *each])

    def _chances(self, x: Float[NDArray, " N"]) -> Float[NDArray, " N"]:
        z = (x[:, None, None] - self.centres) / self.scales
        each = special.ndtr(z) if self.dof is None else _student_chances(self.dof, z)
        total = (self.weights * each).sum(2)
        if self.box is not None:
            shares = (x[:, None] - self.box[..., 0]) / np.diff(self.box)[..., 0]
            total += (1 - self.weights.sum(2)) * shares.clip(0, 1)
        return np.minimum(total.mean(1), 1)

    def _solved(self, levels: Float[NDArray, " N"]) -> Float[NDArray, " N"]:
        """A mixture's quantile lies among those of its sources. Where only rounding keeps the
        outermost from bracketing it, the nearer one is the answer."""
        from scipy.optimize.elementwise import find_root  # a slow import

        each = levels[:, None, None]
        z = special.ndtri(each) if self.dof is None else _student_quantiles(self.dof, each)
        points = np.where(self.weights > 0, self.centres + self.scales * z, np.nan)
        if self.box is not None:
            points = np.dstack([points, self.box[..., :1] + each * np.diff(self.box)])
        least, most = np.nanmin(points, (1, 2)), np.nanmax(points, (1, 2))

        def excess(x: NDArray, places: NDArray) -> NDArray:
            return np.log(self._at(places)._chances(x) + 5e-324) - np.log(levels[places])

        if len(places := np.flatnonzero((levels > 0) & (least < most))):
            found = find_root(excess, (least[places], most[places]), args=(places,))
            nearer = np.where(abs(found.f_bracket[0]) < abs(found.f_bracket[1]), *found.bracket)
            least[places] = np.where(found.success, found.x, nearer)
        return np.where(levels > 0, least, -np.inf)
