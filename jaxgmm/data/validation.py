"""Checks on single values that users supply."""

import operator
from typing import Any

import jax
import numpy as np

from jaxgmm.numerics.forks import require_unforked
from jaxgmm.numerics.random import Key, key_words
from jaxgmm.shapes import Float, NDArray


def as_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    count = operator.index(value)
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}.")
    return count


def as_number(value: Any, name: str, above: float, below: float) -> float:
    number = as_floats(value, name)
    if number.ndim or not above < number < below:
        raise ValueError(f"{name} must be a number between {above:g} and {below:g}, not {value!r}.")
    return float(number)


def as_choice(value: Any, name: str, choices: dict[str, Any]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return choices[value]


def as_key(seed: Any) -> Key:
    """An integer gives the words of ``jax.random.key(seed)``; None gives a fresh key."""
    if seed is None:
        return np.random.SeedSequence().generate_state(2)
    if isinstance(seed, jax.Array | np.ndarray):
        require_unforked()
        typed = jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key)
        if seed.shape == () if typed else (seed.shape, seed.dtype) == ((2,), np.uint32):
            return np.asarray(key_words(seed))
        if seed.ndim:
            raise TypeError(f"seed must be an integer or one JAX key, but has shape {seed.shape}.")
    value = as_count(seed, "seed", least=-(2**63)) % 2**64
    return np.array(divmod(value, 2**32), np.uint32)


def as_floats(value: Any, name: str) -> NDArray:
    """A finite float64 copy."""
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numeric: {error}") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity.")
    return array


def as_chances(value: Any, name: str) -> Float[NDArray, " N"]:
    chances = np.atleast_1d(as_floats(value, name))
    if chances.ndim > 1 or not ((chances >= 0) & (chances <= 1)).all():
        raise ValueError(f"{name} must be a number from 0 to 1, or a vector of them.")
    return chances


def require_positive(value: NDArray, name: str) -> None:
    if not (value > 0).all():
        raise ValueError(f"{name} must be positive, but holds {value.min():g}.")


def require_positive_definite(matrices: Float[NDArray, "... D D"], name: str) -> None:
    if matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"{name} must be square, but has shape {matrices.shape}.")
    if not nearly_equal(matrices, np.swapaxes(matrices, -1, -2)):
        raise ValueError(f"{name} must be symmetric.")
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        raise ValueError(f"{name} must be positive definite.") from None


def as_weights(value: Any, name: str, total: float = 1) -> Float[NDArray, " K"]:
    weights = as_floats(value, name)
    if weights.ndim != 1 or not len(weights):
        raise ValueError(f"{name} must be a vector, but has shape {weights.shape}.")
    if weights.min() < 0 or abs(weights.sum() - total) > 1e-5:
        raise ValueError(f"{name} must be non-negative and sum to {total:g}, but are {weights}.")
    return weights if abs(weights.sum() - total) < 1e-14 else weights / weights.sum() * total


def as_means(value: Any, name: str, n_components: int) -> Float[NDArray, "K D"]:
    means = as_floats(value, name)
    if means.ndim not in (1, 2) or len(means) != n_components or not means.size:
        raise ValueError(f"{name} must have shape ({n_components}, D), not {means.shape}.")
    return means.reshape(n_components, -1)


def as_covariances(value: Any, name: str, n_components: int, n_columns: int) -> NDArray:
    """Dense `[K, D, D]`; one matrix serves every component, and variances serve one column."""
    covariances = as_floats(value, name)
    shape = (n_components, n_columns, n_columns)
    if n_columns == 1 and covariances.shape in ((), (n_components,), (n_components, 1)):
        covariances = covariances.reshape(-1, 1, 1)
    elif covariances.shape not in (shape, shape[1:]):
        raise ValueError(f"{name} must have shape {shape}, not {covariances.shape}.")
    require_positive_definite(covariances, name)
    return np.array(np.broadcast_to(covariances, shape))


def as_variances(value: Any, name: str, n_components: int, n_columns: int) -> Float[NDArray, "K D"]:
    variances = as_means(value, name, n_components)
    if variances.shape[1] != n_columns:
        raise ValueError(
            f"{name} must have shape {n_components, n_columns}, not {variances.shape}."
        )
    require_positive(variances, name)
    return variances


def nearly_equal(a: Float[NDArray, "... D D"], b: Float[NDArray, "... D D"]) -> bool:
    """Compare as correlations, so that the columns' units do not matter."""
    sd = np.sqrt(abs(np.diagonal(a, axis1=-2, axis2=-1)))
    return bool((abs(a - b) <= 1e-5 * sd[..., None] * sd[..., None, :]).all())
