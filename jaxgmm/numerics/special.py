"""Gamma functions of positive numbers, by Stirling's series; good to about 1e-10.

JAX's own also serve negative numbers, through a sine that does not vectorise on the CPU.
"""

import math

from jaxgmm.numerics.arrays import namespace
from jaxgmm.shapes import Array

_SHIFT = 6


def log_gamma(x: Array) -> Array:
    xp, y = namespace(x), x + _SHIFT
    t = 1 / (y * y)
    series = (1 / 12 - t * (1 / 360 - t * (1 / 1260 - t / 1680))) / y
    # As a product of ratios, which cannot overflow.
    skipped = math.prod((x + i) * (1 / y) for i in range(_SHIFT))
    return (x - 0.5) * xp.log(y) - y + series - xp.log(skipped) + math.log(2 * math.pi) / 2


def digamma(x: Array) -> Array:
    xp, y = namespace(x), x + _SHIFT
    t = 1 / (y * y)
    series = t * (1 / 12 - t * (1 / 120 - t * (1 / 252 - t / 240)))
    return xp.log(y) - 0.5 / y - series - sum(1 / (x + i) for i in range(_SHIFT))
