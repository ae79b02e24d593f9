"""Logarithms and gamma functions that vectorise on the CPU, where XLA's own float64 ones do not.

The gamma functions take positive numbers, by Stirling's series, and are good to about 1e-10.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.shapes import Array, Float, Int

_SHIFT = 6


def split(x: Float[Array, "..."]) -> tuple[Float[Array, "..."], Int[Array, "..."]]:
    """Positive float64 values as fractions within a factor of root 2 of 1, times powers of 2."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - np.sqrt(0.5).view(np.int64)) >> 52
    return lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64), exponent


def log_of_split(fraction: Float[Array, "..."], exponent: Int[Array, "..."]) -> Float[Array, "..."]:
    """The logarithm of a `split` value."""
    ratio = (fraction - 1) / (fraction + 1)
    series = 2 / 19
    for power in range(17, 0, -2):
        series = series * ratio**2 + 2 / power
    return ratio * series + exponent.astype(jnp.int32).astype(jnp.float64) * math.log(2)


@jax.custom_jvp
def log(x: Array) -> Array:
    if jnp.result_type(x) != jnp.float64:
        return jnp.log(x)
    is_normal = (x >= np.finfo(np.float64).tiny) & (x < jnp.inf)
    return jnp.where(
        is_normal,
        log_of_split(*split(x)),
        jnp.where(x > 1, x, jnp.where(x >= 0, -jnp.inf, jnp.nan)),
    )


log.defjvps(lambda tangent, _, x: tangent / x)


def log_gamma(x: Array) -> Array:
    y = x + _SHIFT
    t = 1 / y
    series = (1 / 12 - t * t * (1 / 360 - t * t * (1 / 1260 - t * t / 1680))) * t
    skipped = math.prod((x + i) * t for i in range(_SHIFT))  # as ratios, which cannot overflow
    return (x - 0.5) * log(y) - y + series - log(skipped) + math.log(2 * math.pi) / 2


def digamma(x: Array) -> Array:
    y = x + _SHIFT
    t = 1 / (y * y)
    series = t * (1 / 12 - t * (1 / 120 - t * (1 / 252 - t / 240)))
    return log(y) - 0.5 / y - series - sum(1 / (x + i) for i in range(_SHIFT))
