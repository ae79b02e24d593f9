"""What each way of handling missing cells provides."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from jax import lax

from jaxgmm.data.patterns import Pattern
from jaxgmm.numerics import hardware
from jaxgmm.shapes import Array, Float, Int, PyTree

Noise = Callable[[Int[Array, "..."]], Float[Array, "... B"]]
"""Independent normals for each row and each number from 0 to D, in units of a conditional sd."""


class Sums(NamedTuple):
    """Over a block, for each component."""

    features: Float[Array, "K F"]
    left_out: Float[Array, "2 K D"] | None = None
    """The counts and masses of missing cells that are yet to be added to the features."""


class Conditional(Protocol):
    """A block's missing cells, given its observed ones, under each component."""

    @property
    def log_volumes(self) -> Float[Array, "K _"]:
        """By how much integrating the missing columns out raises each Gaussian's peak."""

    def fill(self, shares: Float[Array, "K B"], noise: Noise | None) -> Float[Array, "E B"]:
        """The rows, with the components' conditional means added up by `shares` in their missing
        cells; or with draws, if each row has one component."""

    def expected_sums(self, shares: Float[Array, "K B"], masses: Float[Array, "K B"]) -> Sums:
        """Conditional variances included."""

    def drawn_sums(
        self, shares: Float[Array, "K B"], masses: Float[Array, "K B"], noise: Noise
    ) -> Sums: ...


def for_each_missing(
    pattern: Pattern, body: Callable[..., PyTree], value: PyTree, reverse: bool = False
) -> PyTree:
    """An accelerator goes on to the end of `pattern.columns`, where `body` must do nothing."""
    if hardware.traced().is_accelerator:
        steps = np.arange(len(pattern.columns), dtype=np.int32)
        return lax.scan(lambda value, t: (body(t, value), None), value, steps, reverse=reverse)[0]
    last = pattern.count - 1
    return lax.fori_loop(
        0, pattern.count, lambda t, value: body(last - t if reverse else t, value), value
    )
