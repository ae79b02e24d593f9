"""Logarithms and gamma functions that vectorise on the CPU, where XLA's own float64 ones do not.

The gamma functions take positive numbers, by Stirling's series, and are good to about 1e-10.
"""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import Chebyshev, Polynomial

from jaxgmm.shapes import Array, Float, Int

_SHIFT = 6
_ODD_SERIES = [2 / power for power in range(1, 20, 2)]
_LOG_OVER_EXCESS: list = (
    Chebyshev.interpolate(lambda t: np.log1p(t) / t, 8, (0.5**0.5 - 1, 2**0.5 - 1))
    .convert(kind=Polynomial)
    .coef.tolist()
)


@jax.custom_jvp
def split(x: Float[Array, "..."]) -> tuple[Float[Array, "..."], Int[Array, "..."]]:
    """Positive values as fractions within a factor of root 2 of 1, times powers of 2."""
    whole, shift = np.dtype(f"i{x.dtype.itemsize}"), np.finfo(x.dtype).nmant
    bits = lax.bitcast_convert_type(x, whole)
    exponent = (bits - np.sqrt(0.5).astype(x.dtype).view(whole)) >> shift
    return lax.bitcast_convert_type(bits - (exponent << shift), x.dtype), exponent


@split.defjvp
def _split_slope(values: tuple, tangents: tuple) -> tuple:
    fraction, exponent = split(*values)
    slopes = tangents[0] * (fraction / values[0]), np.zeros(exponent.shape, jax.dtypes.float0)
    return (fraction, exponent), slopes


def log_of_split(fraction: Float[Array, "..."], exponent: Int[Array, "..."]) -> Float[Array, "..."]:
    """The logarithm of a `split` value."""
    if fraction.dtype == jnp.float64:
        small = (fraction - 1) / (fraction + 1)
        argument, coefficients = small**2, _ODD_SERIES
    else:  # a division would keep XLA from fusing it with its neighbours
        small = argument = fraction - 1
        coefficients = _LOG_OVER_EXCESS
    series = reduce(lambda total, term: total * argument + term, coefficients[::-1])
    return small * series + exponent.astype(jnp.int32).astype(fraction.dtype) * math.log(2)


def plain_log(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """For positive, finite values. In float32 it is 1.4 to 2 times as quick as XLA's."""
    return log_of_split(*split(x))


@jax.custom_jvp
def log(x: Array) -> Array:
    if jnp.result_type(x) != jnp.float64:
        return jnp.log(x)
    is_normal = (x >= np.finfo(np.float64).tiny) & (x < jnp.inf)
    return jnp.where(
        is_normal,
        plain_log(jnp.asarray(x)),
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
