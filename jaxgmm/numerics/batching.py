"""Functions that see the whole batch under `vmap`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgmm.shapes import Array, Bool, Float, PyTree


def batchwise(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Mark a function whose arrays all end in an axis of independent entries.

    Under `vmap` the batch joins that axis, so short per-chain loops still vectorise, and a
    `while_loop` keeps one predicate. The first array has every entry; others may have just one,
    which all entries share.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: list[PyTree], *arguments: PyTree) -> tuple[PyTree, PyTree]:
        leaves, tree = jax.tree.flatten(arguments)
        n_entries = leaves[0].shape[-1]

        def merge(position: int, leaf: Array, is_batched: bool) -> Array:
            if position and not is_batched and leaf.shape[-1] == 1:
                return leaf
            inner = leaf.shape[is_batched:-1]
            full = jnp.broadcast_to(leaf, (size, *inner, n_entries))
            return jnp.moveaxis(full, 0, -2).reshape(*inner, size * n_entries)

        def split(leaf: Array) -> Array:
            return jnp.moveaxis(leaf.reshape(*leaf.shape[:-1], size, n_entries), -2, 0)

        merged = map(merge, range(len(leaves)), leaves, jax.tree.leaves(batched))
        results = jax.tree.map(split, wrapped(*jax.tree.unflatten(tree, merged)))
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Under `vmap`, one flag for the whole batch, so that `cond` still runs only one branch."""
    return flag


@any_in_batch.def_vmap
def _any_in_batch_rule(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_in_batch(flag.any()), False


def rowwise(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Mark a function from `[P, N]` to `[M, N]` that treats each of N rows on its own.

    It is `batchwise`, and so are its derivatives, which `custom_vmap` alone could not reverse.
    """
    marked = jax.custom_jvp(batchwise(function))

    def with_slopes(rows: Float[Array, "P N"]) -> Float[Array, "outputs N"]:
        values, pull_back = jax.vjp(function, rows)
        picks = jnp.eye(len(values), dtype=values.dtype)[..., None] * jnp.ones_like(values)[None]
        return jnp.concatenate([values, *jax.vmap(pull_back)(picks)[0].swapaxes(0, 1)])

    @marked.defjvp
    def rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        (rows,), (steps,) = primals, tangents
        parts = jnp.stack(jnp.split(rowwise(with_slopes)(rows), 1 + len(rows)))
        return parts[0], (parts[1:] * steps[:, None]).sum(0)

    return marked
