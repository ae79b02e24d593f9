"""Products with the features of a block, about one origin or about each component's own."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxgmm.data.blocks import Block
from jaxgmm.model.structures import Structure
from jaxgmm.rows.features import features_of
from jaxgmm.rows.products import Products, is_fused, quickest_products, term_by_term
from jaxgmm.shapes import Array, Float

Origin = Float[Array, "K D"] | None


def evaluate(
    structure: Structure, origin: Origin, block: Block, coefficients: Float[Array, "K F"]
) -> Float[Array, "K B"]:
    return _contract(structure, origin, block, coefficients, lambda way: way.evaluate)


def accumulate(
    structure: Structure, origin: Origin, block: Block, masses: Float[Array, "K B"]
) -> Float[Array, "K F"]:
    return _contract(structure, origin, block, masses, lambda way: way.accumulate)


def offsets(block: Block, origin: Origin) -> Float[Array, "#K E B"]:
    """`[1, x - origin]`, with zeros where the block has them."""
    if origin is None:
        return block.rows[None]
    return block.rows[None] - jnp.pad(origin, ((0, 0), (1, 0)))[..., None] * block.present[None]


def _contract(
    structure: Structure,
    origin: Origin,
    block: Block,
    factors: Float[Array, "K _"],
    choose: Callable[[Products], Callable[[Array, Array], Array]],
) -> Float[Array, "K _"]:
    """Multiply each component's factor with the features that this component sees."""
    rows, n_columns = block.rows, block.n_columns
    if origin is not None and is_fused(structure, *origin.shape):
        pairs = features_of(structure).pairs(n_columns)
        return choose(term_by_term(*pairs, origin, block.present))(factors, rows)
    product = choose(quickest_products(structure, len(factors) if origin is None else 1, n_columns))
    if origin is None:
        return product(factors, rows)

    def centred(component: tuple[Array, Array]) -> Array:
        factor, mean = component
        return product(factor[None], offsets(block, mean[None])[0])[0]

    return lax.map(centred, (factors, origin))
