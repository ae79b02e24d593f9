"""The standard units in which the algorithms hold rows and parameters."""

from typing import NamedTuple

from jaxgmm.numerics.arrays import lift
from jaxgmm.shapes import Array, Float


class Units(NamedTuple):
    """The map from standard units to the user's: ``x = centre + scale * z``."""

    centre: Float[Array, " D"]
    scale: Float[Array, " D"]

    def standardise(self, points: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return (points - lift(self.centre, points)) / lift(self.scale, points)

    def restore(self, points: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return lift(self.centre, points) + lift(self.scale, points) * points
