"""How precisely the pass over the rows computes."""

from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.model.parameters import Parameters
from jaxgmm.model.structures import Structure

TOLERANCE = 1e-3
"""For a log density near the data, and for a variance relative to its value."""


class Arithmetic(NamedTuple):
    dtype: str
    centred: bool
    """Expand about each component's own mean: exact at any distance, and several times slower."""
    quick_odds: bool = False
    """Take exponentials and logarithms in float32. They come after all cancellation."""
    whitens: bool = False
    """Score complete rows by their whitened offsets, which strong correlations harm far less. It
    serves where no finer type is to be had."""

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
WHITENED = CENTRED._replace(whitens=True)


def exact_arithmetic(structure: Structure, parameters: Parameters) -> Arithmetic:
    """For prediction: float64, and centred unless the expanded form is good to 1e-7."""
    distance = parameters.means**2 * structure.precision_diagonal(parameters.whitener)
    return DOUBLE if distance.sum(-1).max() * np.finfo(np.float64).eps < 1e-7 else CENTRED


class Needs(NamedTuple):
    """Work of less than these sizes, in rows, or costs, in nanoseconds, begins in `DOUBLE` or
    in `MIXED`. Both are for one step of all runs."""

    float64_size: float = 0
    float64_cost: float = 0
    mixed_size: float = 0
    mixed_cost: float = 0
