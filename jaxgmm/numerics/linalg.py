"""Linear algebra on stacks of small matrices.

On a CPU, JAX's batched LAPACK calls are avoided. They cost 40 to 190 ns for each 2 x 2 matrix, as
much as scoring thirty rows, and they deadlock when one program runs on each core: each call then
waits for a thread of the pool that the others hold. An accelerator uses JAX's routines, since a
loop over a matrix's rows would cost it several launches for each.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import lift, stored
from jaxgmm.shapes import Array, Float, PyTree

_LARGEST_UNROLLED = 4
_PANEL = 16
IN_BOUNDS: PyTree = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def matmul(a: Array, b: Array) -> Array:
    """A product at full precision: a GPU would otherwise round float32 inputs to TF32."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def small_matmul(a: Float[Array, "... I J"], b: Float[Array, "... J L"]) -> Float[Array, "... I L"]:
    if a.shape[-1] > _LARGEST_UNROLLED:
        return matmul(a, b)
    return sum(a[..., :, j, None] * b[..., None, j, :] for j in range(a.shape[-1]))


def small_sum(a: Array, axis: int = -1, most_unrolled: int = 2 * _LARGEST_UNROLLED) -> Array:
    """A sum along a short axis that fuses with its neighbours, where a reduction would not."""
    if isinstance(a, np.ndarray) or a.shape[axis] > most_unrolled:
        return a.sum(axis)
    return sum(lax.index_in_dim(a, i, axis, keepdims=False) for i in range(a.shape[axis]))


def diagonal(a: Float[Array, "... D D"]) -> Float[Array, "... D"]:
    size = a.shape[-1]
    return lax.slice_in_dim(a.reshape(*a.shape[:-2], -1), 0, size * size, size + 1, axis=-1)


def matvec(a: Float[Array, "... I J"], b: Float[Array, "... J"]) -> Float[Array, "... I"]:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.einsum("...ij,...j->...i", a, b)
    return small_sum(lift(a, b[..., None]) * lift(b[..., None, :], a))


def inverse_cholesky(a: Float[Array, "... D D"]) -> Float[Array, "... D D"]:
    """The lower-triangular W with W a W' = I. It holds NaN unless `a` is positive definite."""
    size = a.shape[-1]
    if _suits_library(size):
        identity = jnp.broadcast_to(jnp.eye(size, dtype=a.dtype), a.shape)
        return _solve(lax.linalg.cholesky(a, symmetrize_input=False), identity)
    if size > 2 * _PANEL:
        return _inverse_cholesky_by_panels(a)
    a = stored(a)

    def add_row(j: Array, inverse: Array) -> Array:
        row = entry(a, j, -2)
        factor = matvec(inverse, row)
        pivot = entry(row, j, -1) - small_sum(factor**2)
        new = lift(jnp.arange(size) == j, row).astype(a.dtype) - small_sum(
            factor[..., None] * inverse, -2
        )
        return with_entry(inverse, j, -2, new / jnp.sqrt(pivot)[..., None])

    return for_each_row(size, add_row, jnp.zeros_like(a))


def _inverse_cholesky_by_panels(a: Float[Array, "... D D"]) -> Float[Array, "... D D"]:
    """The same steps for several rows at once, as matrix products: 2 times as quick at 48 columns,
    and 6 times at 128."""
    size, extra = a.shape[-1], -a.shape[-1] % _PANEL
    identity = jnp.eye(size + extra, dtype=a.dtype)
    padding = [(0, 0)] * (a.ndim - 2) + [(0, extra)] * 2
    a = jnp.pad(a, padding) + lift(np.diag(np.arange(size + extra) >= size).astype(a.dtype), a)

    def add_panel(panel: Array, inverse: Array) -> Array:
        def part(values: Array, axis: int) -> Array:
            return lax.dynamic_slice_in_dim(values, panel * _PANEL, _PANEL, values.ndim + axis)

        rows = part(a, -2)
        factor = matmul(rows, inverse.mT)
        pivot = part(rows, -1) - matmul(factor, factor.mT)
        new = matmul(inverse_cholesky(pivot), lift(part(identity, -2), a) - matmul(factor, inverse))
        return lax.dynamic_update_slice_in_dim(inverse, new, panel * _PANEL, a.ndim - 2)

    inverse = lax.fori_loop(0, len(identity) // _PANEL, add_panel, jnp.zeros_like(a))
    return inverse[..., :size, :size]


def solve_lower(lower: Float[Array, "... D D"], b: Float[Array, "... D"]) -> Float[Array, "... D"]:
    def add_entry(j: Array, solution: Array) -> Array:
        row = entry(lower, j, -2)
        new = (entry(b, j, -1) - small_sum(row * solution)) / entry(row, j, -1)
        return with_entry(solution, j, -1, new)

    shape = jnp.broadcast_shapes(lower.shape[:-1], b.shape)
    b = jnp.broadcast_to(b, shape)
    if _suits_library(shape[-1]):
        return _solve(jnp.broadcast_to(lower, (*shape, shape[-1])), b[..., None])[..., 0]
    return for_each_row(shape[-1], add_entry, jnp.zeros(shape, b.dtype))


def invert_lower(lower: Float[Array, "... D D"]) -> Float[Array, "... D D"]:
    identity = np.eye(size := lower.shape[-1], dtype=lower.dtype)
    if _suits_library(size):
        return _solve(lower, jnp.broadcast_to(identity, lower.shape))
    return solve_lower(lower[..., None, :, :], identity).mT


def _suits_library(size: int) -> bool:
    return size > _LARGEST_UNROLLED and hardware.traced().is_accelerator


def _solve(lower: Float[Array, "... D D"], b: Float[Array, "... D M"]) -> Float[Array, "... D M"]:
    return lax.linalg.triangular_solve(lower, b, left_side=True, lower=True)


def for_each_row(size: int, body: Callable[[Array, Array], Array], value: Array) -> Array:
    if size > _LARGEST_UNROLLED:
        return lax.fori_loop(0, size, body, value)
    for j in range(size):
        value = body(j, value)
    return value


def gather(values: Array, index: Array, axis: int) -> Array:
    """`take`, for indices that are known to be valid."""
    where = (slice(None),) * axis + (index,)
    return values.at[where].get(**IN_BOUNDS)


def entry(a: Array, j: Array, axis: int) -> Array:
    index = lax.index_in_dim if isinstance(j, int) else lax.dynamic_index_in_dim
    return index(a, j, a.ndim + axis, keepdims=False)


def with_entry(a: Array, j: Array, axis: int, value: Array) -> Array:
    if isinstance(j, int):
        chosen = (np.arange(a.shape[axis]) == j).reshape(-1, *[1] * (-1 - axis))
        return jnp.where(lift(chosen, a), jnp.expand_dims(value, axis), a)
    return lax.dynamic_update_index_in_dim(a, value, j, a.ndim + axis)
