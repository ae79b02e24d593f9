"""The compiled loop that advances one group of chains."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as Spec

from jaxgmm.kernels.algorithm import Algorithm
from jaxgmm.model.target import Target
from jaxgmm.numerics import hardware, random
from jaxgmm.numerics.arrays import select, take
from jaxgmm.rows.arithmetic import TOLERANCE, Arithmetic
from jaxgmm.shapes import Array, Float, Int, PyTree

_EASE_EVERY = 16  # steps between chances to return to cheaper arithmetic


class _Carry(NamedTuple):
    states: PyTree
    buffer: PyTree
    step: Int[Array, ""]
    imprecise: Array
    overprecise: Array
    finished: Array


def loop_outputs(axis: str | None) -> _Carry:
    return _Carry(Spec(axis), Spec(None, axis), Spec(), Spec(), Spec(), Spec())


def run_steps(
    algorithm: Algorithm,
    arithmetic: Arithmetic,
    capacity: int,
    axis: str | None,
    target_axis: int | None,
    chains: tuple[PyTree, Int[Array, "group 2"]],
    target: Target,
    span: Int[Array, "4"],
    ease_below: Float[Array, ""],
) -> _Carry:
    """Run until `stop`, or until the arithmetic should change.

    A step that was too imprecise is undone. Changes depend only on the chains' own history, so
    the draws are the same however a run is cut into calls.
    """
    states, keys = chains
    start, stop, origin, thin = span
    # Among an accelerator's many chains, one that needs float64 is usually a passing outlier.
    ease_every = np.int32(2 if hardware.traced().is_accelerator else _EASE_EVERY)

    def one_chain(
        key: random.Key, state: PyTree, step: Array, target: Target
    ) -> tuple[PyTree, ...]:
        state, info = algorithm.step(random.offset_key(key, step), state, target, arithmetic)
        return state, algorithm.record(state, info), info.rounding_error, algorithm.finished(state)

    def everywhere(flags: Array) -> Array:
        return flags.all() if axis is None else lax.pmin(flags.all().astype(jnp.int32), axis) > 0

    def body(carry: _Carry) -> _Carry:
        stepped = jax.vmap(one_chain, (0, 0, None, target_axis))(
            keys, carry.states, carry.step, target
        )
        states, record, error, finished = stepped
        imprecise = ~everywhere(error <= TOLERANCE)
        # A step that is not kept writes to the slot that the next kept step overwrites.
        slot = lax.div(jnp.maximum(carry.step - origin, 0), thin)
        write = partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return _Carry(
            select(imprecise, carry.states, states),
            jax.tree.map(write, carry.buffer, record),
            jnp.where(imprecise, carry.step, carry.step + 1),
            imprecise,
            everywhere(error < ease_below) & (lax.rem(carry.step, ease_every) == 0),
            everywhere(finished) & ~imprecise,
        )

    buffer = jax.tree.map(
        lambda leaf: jnp.empty((capacity, len(keys), *leaf.shape), leaf.dtype),
        algorithm.empty_record(target.model if target_axis is None else take(target.model, 0)),
    )
    return lax.while_loop(
        lambda carry: (carry.step < stop) & ~(carry.imprecise | carry.overprecise | carry.finished),
        body,
        _Carry(states, buffer, start, np.False_, np.False_, np.False_),
    )
