"""A function of one row, rewritten as scalar operations, which a GPU thread can do in registers."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxgmm.shapes import Array, NDArray, PyTree

_ELEMENTWISE = frozenset(
    """abs add and bitcast_convert_type convert_element_type div eq exp ge gt integer_pow
    le log lt max min mul ne neg not or rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sqrt square sub xor""".split()  # noqa: SIM905
)
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def _broadcast(a: NDArray, *, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> NDArray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(a, tuple(new_axes)), shape)


def _slice(a: NDArray, *, start_indices: tuple, limit_indices: tuple, strides: Any) -> NDArray:
    return a[tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))]


def _pad(a: NDArray, filler: NDArray, *, padding_config: tuple) -> NDArray:
    return np.pad(
        a, [(before, after) for before, after, _ in padding_config], constant_values=filler
    )


_REARRANGEMENTS: dict[str, Callable] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "optimization_barrier": lambda *parts: parts,
    "pad": _pad,
    "reshape": lambda a, new_sizes, **_: a.reshape(new_sizes),
    "slice": _slice,
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "unstack": lambda a, axis: list(np.moveaxis(a, axis, 0)),
}


class Entry(NamedTuple):
    """Of one of the formula's flattened `shared` arrays, or of the row's."""

    is_shared: bool
    array: int
    position: int


class Operation(NamedTuple):
    primitive: core.Primitive
    operands: tuple[int, ...]
    parameters: tuple[tuple[str, Any], ...]


class Constant(NamedTuple):
    dtype: np.dtype
    data: bytes

    @property
    def value(self) -> np.generic:
        return np.frombuffer(self.data, self.dtype)[0]


Term = Entry | Operation | Constant


class _Value(NamedTuple):
    terms: NDArray
    """Their numbers."""
    array: Array | None
    """Unless it depends on the row."""


class Formula:
    """Whatever does not depend on the row is computed here, as usual, and becomes `shared`."""

    def __init__(self, function: Callable[[PyTree], PyTree], row: PyTree) -> None:
        self.terms: list[Term] = []
        self.dtypes: list[np.dtype] = []
        self.shared: list[Array] = []
        self._numbers: dict[Term, int] = {}
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(row)
        inputs = [_Value(self._entries(False, *a), None) for a in enumerate(jax.tree.leaves(row))]
        results = [value.terms for value in self._call(traced, inputs)]
        self.results = jax.tree.unflatten(jax.tree.structure(shapes), results)

    def needed_for(self, results: Sequence[int]) -> list[int]:
        """In an order in which they can be computed."""
        needed = set(results)
        for number in reversed(range(len(self.terms))):
            if number in needed and isinstance(term := self.terms[number], Operation):
                needed.update(term.operands)
        return sorted(needed)

    def before_widening(self, number: int) -> int:
        term = self.terms[number]
        if isinstance(term, Operation) and term.primitive is lax.convert_element_type_p:
            return term.operands[0] if self.dtypes[term.operands[0]] == np.float32 else number
        return number

    def _call(self, traced: core.ClosedJaxpr, inputs: list[_Value]) -> list[_Value]:
        jaxpr = traced.jaxpr
        values = dict(zip(jaxpr.constvars, map(self._known, traced.consts), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> _Value:
            if isinstance(atom, core.Var):
                return values[atom]
            return self._known(np.asarray(atom.val, atom.aval.dtype))

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        primitive, name, parameters = equation.primitive, equation.primitive.name, equation.params
        if name in _CALLS:
            return self._call(parameters[_CALLS[name]], inputs)
        arrays: Sequence = [None] * len(equation.outvars)
        like: Any = equation.outvars[0].aval
        if name == "iota":
            return [self._known(np.indices(like.shape, like.dtype)[parameters["dimension"]])]
        if all(value.array is not None for value in inputs):
            arrays = primitive.bind(*(value.array for value in inputs), **parameters)
            arrays = arrays if primitive.multiple_results else [arrays]
            if name not in _REARRANGEMENTS:
                return [self._known(array) for array in arrays]
        terms = self._rule(primitive, like.dtype)(*(value.terms for value in inputs), **parameters)
        terms = terms if primitive.multiple_results else [terms]
        return [_Value(np.asarray(own), array) for own, array in zip(terms, arrays, strict=True)]

    def _rule(self, primitive: core.Primitive, dtype: np.dtype) -> Callable:
        each = np.vectorize(partial(self._operation, dtype), [int], excluded={0, 1})

        def total(a: NDArray, axes: Sequence[int], **_: Any) -> NDArray:
            parts = np.moveaxis(a, axes, range(len(axes)))
            return reduce(
                partial(each, lax.add_p, ()), parts.reshape(-1, *parts.shape[len(axes) :])
            )

        def product(a: NDArray, b: NDArray, dimension_numbers: tuple, **_: Any) -> NDArray:
            ((left,), (right,)), ((), ()) = dimension_numbers
            a, b = np.moveaxis(a, left, 0), np.moveaxis(b, right, 0)
            pairs = each(lax.mul_p, (), a.reshape(len(a), -1, 1), b.reshape(len(b), 1, -1))
            return total(pairs, [0]).reshape(a.shape[1:] + b.shape[1:])

        if primitive.name in _ELEMENTWISE:
            return lambda *terms, **parameters: each(primitive, tuple(parameters.items()), *terms)
        rules: dict[str, Callable] = {"reduce_sum": total, "dot_general": product}
        return (rules | _REARRANGEMENTS)[primitive.name]

    def _operation(
        self, dtype: np.dtype, primitive: core.Primitive, parameters: tuple, *operands: int
    ) -> int:
        if primitive is lax.add_p:  # the compiler would keep it, as 0 + -0 is not -0
            zero = self._constant(np.zeros((), dtype))
            if zero in operands:
                return sum(operands) - zero
        return self._number(Operation(primitive, tuple(map(int, operands)), parameters), dtype)

    def _known(self, array: Array) -> _Value:
        if isinstance(array, jax.Array):
            self.shared.append(array)
            return _Value(self._entries(True, len(self.shared) - 1, array), array)
        numbers = [self._constant(value) for value in np.ravel(array)]
        return _Value(np.reshape(numbers, np.shape(array)), array)

    def _entries(self, is_shared: bool, index: int, like: Array) -> NDArray:
        numbers = [self._number(Entry(is_shared, index, i), like.dtype) for i in range(like.size)]
        return np.reshape(numbers, like.shape)

    def _constant(self, value: NDArray) -> int:
        return self._number(Constant(value.dtype, value.tobytes()), value.dtype)

    def _number(self, term: Term, dtype: np.dtype) -> int:
        if term not in self._numbers:
            self._numbers[term] = len(self.terms)
            self.terms.append(term)
            self.dtypes.append(np.dtype(dtype))
        return self._numbers[term]
