"""Which arithmetic a run begins in, and how it moves to a finer one when that is not enough."""

from typing import NamedTuple

import numpy as np

from jaxgmm.rows.arithmetic import CENTRED, DOUBLE, MIXED, SINGLE, TOLERANCE, Arithmetic, Needs


class Arithmetics(NamedTuple):
    """From the cheapest to the finest. A chain's level is its position here."""

    options: tuple[Arithmetic, ...]

    def finer(self, level: int) -> int:
        """Where to redo a step that was too imprecise."""
        if level + 1 < len(self.options):
            return level + 1
        dtype = self.options[level].dtype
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

    def easing_error(self, level: int) -> float:
        """A bound below which the next cheaper arithmetic would do, with room to spare."""
        if level == 0 or self.options[level] != MIXED:
            return 0.0
        return TOLERANCE / 2 * float(np.finfo(np.float64).eps / np.finfo(np.float32).eps)


BY_DTYPE = {
    "float32": Arithmetics((SINGLE, Arithmetic("float32", centred=True))),
    "float64": Arithmetics((DOUBLE, CENTRED)),
}


def choose_arithmetics(
    dtype: str | None, needs: Needs, n_runs: int, n_rows: int, step_cost: float
) -> Arithmetics:
    """Small work gains less from float32 than one more compilation could cost.

    A saved run's levels refer to this choice, so it must not change for the samplers.
    """
    size = n_runs * max(n_rows, step_cost / 100)
    if dtype is not None:
        return BY_DTYPE[dtype]
    if size < needs.float64_size or n_runs * step_cost < needs.float64_cost:
        return BY_DTYPE["float64"]
    is_small = size < needs.mixed_size or n_runs * step_cost < needs.mixed_cost
    return Arithmetics((MIXED, CENTRED) if is_small else (SINGLE, MIXED, CENTRED))
