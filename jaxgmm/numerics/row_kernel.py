"""Sum a function of one row over all rows, in one GPU kernel that stores nothing on the way.

XLA would write each row's scores or label to memory, and read them back for the sums.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import ceil_div
from jaxgmm.numerics.batching import batchwise
from jaxgmm.numerics.terms import Constant, Entry, Formula
from jaxgmm.shapes import Array, PyTree

_LANES = 128
"""Threads that Pallas runs as one."""
_FEWEST_STEPS = 8


def pallas_for_gpus() -> ModuleType:
    """It is slow to import, but a stored program that holds a kernel cannot be loaded before."""
    return import_module("jax.experimental.pallas.mosaic_gpu")


def sum_over_rows(function: Callable[[PyTree], PyTree], rows: PyTree, dtype: np.dtype) -> PyTree:
    """Leaves of `rows` end in the axis of rows, and a row of zeros must add nothing.

    A thread's own sums are taken in the function's type, and then added in `dtype`.
    """
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype), rows)
    formula = Formula(function, one)
    wanted = jax.tree.map(np.vectorize(formula.before_widening, [int]), formula.results)
    zeros = [
        n for n, term in enumerate(formula.terms) if isinstance(term, Constant) and not term.value
    ]
    summed = np.setdiff1d(np.concatenate(jax.tree.leaves(wanted), axis=None), zeros)
    results, needed = _by_type(formula, summed), formula.needed_for(summed.tolist())
    entries = {n: term for n in needed if isinstance(term := formula.terms[n], Entry)}
    shared = _by_type(formula, [n for n, entry in entries.items() if entry.is_shared])
    own = {n: entry for n, entry in entries.items() if not entry.is_shared}
    kernel = _Kernel(formula, needed, shared, own, results, dtype, hardware.traced())
    sums = batchwise(kernel.run)(
        [_gather(formula, [entries[n] for n in numbers])[:, None] for numbers in shared],
        [a.reshape(-1, a.shape[-1], 1) for a in jax.tree.leaves(rows)],
    )
    sums, places = jnp.pad(sums[:, 0], (1, 0)), np.zeros(len(formula.terms), np.int32)
    places[np.concatenate(results)] = np.arange(1, len(sums))
    return jax.tree.map(lambda numbers: sums[places[numbers]], wanted)


def _by_type(formula: Formula, numbers: Any) -> list[list[int]]:
    groups: dict[np.dtype, list[int]] = {}
    for number in np.unique(numbers).tolist():
        groups.setdefault(formula.dtypes[number], []).append(number)
    return list(groups.values())


def _gather(formula: Formula, entries: list[Entry]) -> Array:
    positions: dict[int, list[int]] = {}
    for _, array, position in entries:
        positions.setdefault(array, []).append(position)
    return jnp.concatenate([formula.shared[a].ravel()[np.array(p)] for a, p in positions.items()])


class _Kernel(NamedTuple):
    """Its lists hold numbers of terms. Those in one inner list have the same type."""

    formula: Formula
    needed: list[int]
    shared: list[list[int]]
    own: dict[int, Entry]
    results: list[list[int]]
    dtype: np.dtype
    room: hardware.Hardware

    def run(self, shared: list[Array], rows: list[Array]) -> Array:
        """Arrays end in an axis of chains, which has one entry if they all share it."""
        gpu, n_chains, n_rows = pallas_for_gpus(), shared[0].shape[-1], rows[0].shape[1]
        # A thread keeps one chain's sums. Its neighbours take other chains, or else other rows.
        across_chains = n_chains >= n_rows and all(a.shape[-1] == 1 for a in rows)
        chains_each, rows_each = (_LANES, 1) if across_chains else (1, _LANES)
        n_groups, length = ceil_div(n_chains, chains_each), ceil_div(n_rows, rows_each)
        n_parts = max(min(self.room.kernel_programs // n_groups, length // _FEWEST_STEPS), 1)
        n_steps = min(ceil_div(length, n_parts), self.room.block_rows)
        n_parts = ceil_div(length, n_steps)
        shared = [jnp.broadcast_to(a, (len(a), n_chains)) for a in shared]
        shared = [jnp.pad(a, ((0, 0), (0, -n_chains % chains_each)), "edge") for a in shared]
        spare = (0, 0), (0, 0), (0, n_parts * n_steps * rows_each - n_rows)
        rows = [jnp.pad(jnp.moveaxis(a, -1, 0), spare) for a in rows]
        shapes = [
            jax.ShapeDtypeStruct((len(r), n_parts, n_groups * _LANES), self.formula.dtypes[r[0]])
            for r in self.results
        ]
        sums = gpu.kernel(
            partial(self._thread, gpu, across_chains, n_steps),
            out_type=shapes,
            grid=(n_parts, n_groups),
            grid_names=("part", "group"),
            compiler_params=gpu.CompilerParams(
                approx_math=self._can_approximate, lowering_semantics=gpu.LoweringSemantics.Lane
            ),
        )(*shared, *rows)
        sums = [a.astype(self.dtype).reshape(len(a), n_parts, -1, rows_each) for a in sums]
        return jnp.concatenate([a.sum((1, 3))[:, :n_chains] for a in sums])

    @property
    def _can_approximate(self) -> bool:
        """The card's own exponential and logarithm are good to 2e-7, and exist only in float32."""
        terms, dtypes = self.formula.terms, self.formula.dtypes
        special = lax.exp_p, lax.log_p, lax.sqrt_p, lax.rsqrt_p
        return all(dtypes[n] == np.float32 for n in self.needed if terms[n][0] in special)

    def _thread(self, gpu: Any, across_chains: bool, n_steps: int, *memory: Any) -> None:
        from jax.experimental.pallas import ds

        shared, outputs = memory[: len(self.shared)], memory[-len(self.results) :]
        rows, part, group = memory[len(shared) :], lax.axis_index("part"), lax.axis_index("group")
        layout = gpu.Layout.WG_STRIDED((_LANES,), vec_size=1)

        def spread(value: Array) -> Array:
            return gpu.layout_cast(jnp.full(_LANES, value), layout)

        def load(source: Any, index: tuple, last: Array, is_own: bool) -> Array:
            if not is_own:
                return spread(source[(*index, last)])
            own = source.at[(*index, ds(last * _LANES, _LANES))]
            return gpu.load(own, layout=layout, optimized=False)

        known = {
            number: load(source, (i,), group, across_chains)
            for source, numbers in zip(shared, self.shared, strict=True)
            for i, number in enumerate(numbers)
        }

        def row_at(step: Array) -> dict[int, Array]:
            return {
                number: load(
                    rows[array],
                    (group if rows[array].shape[0] > 1 else 0, position),
                    part * n_steps + jnp.minimum(step, n_steps - 1),
                    not across_chains,
                )
                for number, (_, array, position) in self.own.items()
            }

        def add_row(step: Array, carry: tuple) -> tuple:
            totals, row = carry
            following = row_at(step + 1)  # so that no step waits for its row
            values = self._evaluate(known | row, spread)
            return {n: total + values[n] for n, total in totals.items()}, following

        zeros = {n: spread(self.formula.dtypes[n].type(0)) for r in self.results for n in r}
        first = np.int32(0)
        totals, _ = lax.fori_loop(first, np.int32(n_steps), add_row, (zeros, row_at(first)))
        for output, numbers in zip(outputs, self.results, strict=True):
            for i, number in enumerate(numbers):
                output[i, part, ds(group * _LANES, _LANES)] = totals[number]

    def _evaluate(self, values: dict[int, Array], spread: Callable) -> dict[int, Array]:
        for number in self.needed:
            if isinstance(term := self.formula.terms[number], Constant):
                values[number] = spread(term.value)
            elif not isinstance(term, Entry):
                operands = (values[n] for n in term.operands)
                values[number] = term.primitive.bind(*operands, **dict(term.parameters))
        return values
