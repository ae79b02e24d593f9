"""The two products with a block's features, each in the way that suits a shape of model."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.data.blocks import Block
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import lift, stored
from jaxgmm.numerics.hardware import Hardware
from jaxgmm.numerics.linalg import gather, matmul
from jaxgmm.shapes import Array, Float, Int, NDArray

Rows = Float[Array, "E B"]


class Products(NamedTuple):
    evaluate: Callable[[Float[Array, "K F"], Rows], Float[Array, "K B"]]
    """Coefficients times features."""
    accumulate: Callable[[Float[Array, "K B"], Rows], Float[Array, "K F"]]
    """Shares times features, summed over the rows."""
    n_forms: Callable[[int], int] = lambda n_components: 0
    """How many copies of the rows each chain makes. With none, chains share the features."""


@cache
def triangle_pairs(size: int) -> tuple[Int[NDArray, " F"], Int[NDArray, " F"]]:
    """Always the same objects, or XLA would build a block's features once for each product."""
    left, right = np.triu_indices(size)
    return left.astype(np.int32), right.astype(np.int32)


def triangle_positions(size: int) -> Int[NDArray, "size size"]:
    i, j = triangle_pairs(size)
    positions = np.zeros((size, size), np.int32)
    positions[i, j] = positions[j, i] = np.arange(len(i))
    return positions


def from_triangle(features: Float[Array, "K F"]) -> Float[Array, "K E E"]:
    return gather(features, triangle_positions(int(np.sqrt(2 * features.shape[-1]))), 1)


def to_triangle(symmetric: Float[Array, "K E E"]) -> Float[Array, "K F"]:
    i, j = triangle_pairs(size := symmetric.shape[-1])
    return gather(symmetric.reshape(len(symmetric), -1), i * size + j, 1)


def _through(features: Callable[[Rows], Float[Array, "F B"]]) -> Products:
    return Products(
        lambda coefficients, rows: matmul(coefficients, features(rows)),
        lambda shares, rows: matmul(shares, features(rows).T),
    )


def term_by_term(
    left: NDArray, right: NDArray, origin: Float[Array, "K D"], present: Float[Array, "#E B"]
) -> Products:
    """For the products of these entries of `[1, x - origin]`. Unlike matrix products, they fuse
    with the steps around them, and an origin for each component costs them little."""

    def entries(rows: Float[Array, "E ... B"], origins: Array) -> list[Array]:
        shifts = (
            own * lift(present[(1 + j) % len(present)], rows[0]) for j, own in enumerate(origins)
        )
        return [rows[0], *(x - shift for x, shift in zip(rows[1:], shifts, strict=True))]

    def times(factor: Array, z: list[Array], i: int) -> Array:
        """The entry 1 need not multiply a score, nor another entry: padding makes those 0 too."""
        return factor * z[i] if i else factor

    def evaluate_one(coefficients: Float[Array, " F"], z: list[Array]) -> Float[Array, " B"]:
        def cofactor(j: int) -> Array:
            own = np.flatnonzero(right == j).tolist()
            return sum(times(coefficients[f], z, left[f]) for f in own)

        return sum(times(cofactor(j), z, j) for j in range(len(z)))

    def evaluate(coefficients: Float[Array, "K F"], rows: Rows) -> Float[Array, "K B"]:
        each = zip(*lax.optimization_barrier((coefficients, origin)), strict=True)
        return jnp.stack([evaluate_one(own, entries(rows, mean)) for own, mean in each])

    def accumulate(shares: Float[Array, "K B"], rows: Rows) -> Float[Array, "K F"]:
        z = entries(rows[:, None], origin.T[..., None])
        terms = [times(shares, z, i) * z[j] for i, j in zip(left, right, strict=True)]
        return jnp.stack([term.sum(1) for term in terms], 1)

    return Products(evaluate, accumulate)


def is_fused(structure: Structure, n_components: int, n_columns: int) -> bool:
    room = hardware.traced()
    is_narrow = structure.n_features(n_columns) <= room.fused_features
    return is_narrow and n_components <= room.fused_components


def _all_pairs(rows: Rows) -> Float[Array, "F B"]:
    i, j = triangle_pairs(len(rows))
    rows = stored(rows)  # or each pair would convert its two entries again
    return gather(rows, i, 0) * gather(rows, j, 0)


def _evaluate_forms(coefficients: Float[Array, "K F"], rows: Rows) -> Float[Array, "K B"]:
    size = len(rows)
    forms = from_triangle(coefficients) * ((1 + np.eye(size)[None]) / 2).astype(rows.dtype)
    return (matmul(forms.reshape(-1, size), rows).reshape(len(forms), size, -1) * rows[None]).sum(1)


def _accumulate_forms(shares: Float[Array, "K B"], rows: Rows) -> Float[Array, "K F"]:
    weighted = (shares[:, None] * rows[None]).reshape(-1, rows.shape[1])
    return to_triangle(matmul(weighted, rows.T).reshape(len(shares), len(rows), -1))


def _evaluate_shared(coefficients: Float[Array, "K F"], rows: Rows) -> Float[Array, "K B"]:
    is_quadratic = np.arange(coefficients.shape[1]) >= len(rows)
    common = _evaluate_forms(jnp.where(is_quadratic[None], coefficients[:1], 0), rows)
    return matmul(coefficients[:, : len(rows)], rows) + common


def row_sums(shares: Float[Array, "K B"], rows: Rows) -> Float[Array, "K E"]:
    """For few components. In this order it is the shares that are repacked, and not the rows."""
    return stored(matmul(rows, shares.T)).T


def _accumulate_shared(shares: Float[Array, "K B"], rows: Rows) -> Float[Array, "K F"]:
    second = _accumulate_forms(shares.sum(0, keepdims=True), rows)[:, len(rows) :]
    return jnp.hstack([row_sums(shares, rows), jnp.pad(second, ((0, len(shares) - 1), (0, 0)))])


def _evaluate_squares(coefficients: Float[Array, "K F"], rows: Rows) -> Float[Array, "K B"]:
    linear, quadratic = jnp.split(coefficients, [len(rows)], axis=1)
    return matmul(linear, rows) + matmul(jnp.pad(quadratic, ((0, 0), (1, 0))), stored(rows) ** 2)


def _accumulate_squares(shares: Float[Array, "K B"], rows: Rows) -> Float[Array, "K F"]:
    return jnp.hstack([row_sums(shares, rows), row_sums(shares, stored(rows) ** 2)[:, 1:]])


ALL_PAIRS = _through(_all_pairs)
"""Builds the features once for all components and chains. The least arithmetic."""

FORMS = Products(_evaluate_forms, _accumulate_forms, lambda n_components: n_components)
"""Twice the arithmetic, but no features, which at 256 columns cost as much as 20 components."""

SHARED_FORM = Products(_evaluate_shared, _accumulate_shared, lambda n_components: 1)
"""For one covariance. All second moments go to the first component, as only their sum matters."""

SQUARES = _through(lambda rows: jnp.concatenate([rows, rows[1:] ** 2]))

SQUARES_APART = Products(_evaluate_squares, _accumulate_squares)
"""Spares wide rows a copy, for two more products."""


_NARROW = 8


def quickest_products(structure: Structure, n_components: int, n_columns: int) -> Products:
    """As measured on a CPU."""
    if not structure.is_dense:
        return SQUARES if n_columns <= 4 * n_components else SQUARES_APART
    if n_columns <= _NARROW:
        return ALL_PAIRS
    if structure.is_tied:
        return SHARED_FORM
    return ALL_PAIRS if n_components > 1 and n_columns <= 16 * (n_components + 2) else FORMS


def most_blocks(
    room: Hardware, structure: Structure, count: int, blocks: Block, n_stored: int
) -> int:
    """That an accelerator can visit at once, with `count` components and so many values stored
    for each row."""
    n_columns, size = blocks.n_columns, blocks.rows.shape[-1]
    n_features = structure.n_features(n_columns)
    n_forms = quickest_products(structure, count, n_columns).n_forms(count)
    each = (n_stored + n_columns * n_forms) * size + count * n_features
    if blocks.pattern is not None:  # each pattern has algebra of its own, and fills its rows in
        n_missing, n_patterns = blocks.pattern.columns.shape[-2:]
        each += n_columns * size + count * n_patterns * n_missing * (n_missing + n_columns)
    return max(min(room.scores // each, room.features // (n_features * size)), 1)
