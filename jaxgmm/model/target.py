"""What a kernel's step is about: a model, and the rows that it explains."""

from typing import NamedTuple

from jaxgmm.data.blocks import Data
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.shapes import Array, Float


class Modes(NamedTuple):
    """Optima of comparable height, between which a sampler proposes jumps."""

    parameters: Parameters
    log_normalisers: Float[Array, " modes"]


class Target(NamedTuple):
    model: Model
    data: Data
    modes: Modes | None = None
