"""Helpers for code that runs both on the host and under a JAX trace."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.numerics import hardware
from jaxgmm.shapes import Array, PyTree


def is_traced(*trees: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: PyTree) -> ModuleType:
    """NumPy, which is float64 and compiles nothing, unless a value is being traced."""
    return jnp if is_traced(*trees) else np


def lift(values: Array, like: Array) -> Array:
    """With leading axes of length 1, up to the rank of `like`."""
    return values[(None,) * (np.ndim(like) - values.ndim)]


def select(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def stored(values: PyTree) -> PyTree:
    """The same values, which a CPU computes only once, however often they are read.

    An accelerator does better to repeat the work than to store them.
    """
    return values if hardware.traced().is_accelerator else lax.optimization_barrier(values)


def take(tree: PyTree, index: Array) -> PyTree:
    """Index every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def repeat(tree: PyTree, count: int) -> PyTree:
    """Stack copies of every leaf along a new first axis, on the host."""
    return jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], count, axis=0), tree)


def stack(trees: Sequence[PyTree]) -> PyTree:
    """Stack matching leaves along a new first axis."""
    return jax.tree.map(lambda *leaves: namespace(leaves).array(leaves), *trees)


def concatenate(trees: list[PyTree], axis: int = 0) -> PyTree:
    """Join matching leaves on the host."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *trees)


def pieces(shape: tuple[int, ...], n_values: int = 2**18) -> list[slice]:
    """Of the first axis, each with about so many values, to keep temporaries small."""
    step = max(n_values // max(math.prod(shape[1:]), 1), 1)
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def ceil_div(a: Array, b: int) -> Array:
    return -(-a // b)


def ceil_power_of_two(count: int) -> int:
    return 1 << max(int(count) - 1, 0).bit_length()


@contextmanager
def usual_promotion() -> Iterator[None]:
    """For NumPyro's code and the user's, which strict dtype or rank promotion would stop."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
