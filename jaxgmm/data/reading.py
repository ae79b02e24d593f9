"""Read the user's rows into a `Table`, or say what is wrong with them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgmm.data.errors import with_errors
from jaxgmm.data.groups import group_numbers, read_labels, with_groups
from jaxgmm.data.names import StandIn
from jaxgmm.data.table import LARGEST_VALUE, Table
from jaxgmm.data.transforms import read_transform, transformed
from jaxgmm.shapes import Array, Float, NDArray


def read_training_table(
    x: Any,
    sample_weight: Any,
    labels: Any,
    n_components: int,
    errors: Any = None,
    groups: Any = None,
    transform: Any = None,
) -> Table:
    table = read_table(x)
    _require_same_order(x, errors=errors, groups=groups)
    table = _with_errors(table, x, errors)
    if groups is not None:
        table = with_groups(table, groups)
    if sample_weight is not None:
        weights = _per_row(sample_weight, "sample_weight", table)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError("sample_weight must be finite and not negative.")
        if len(weights) and not weights.any():
            raise ValueError("sample_weight is zero for every row.")
        table = table.with_extras(sample_weight=weights)
    if labels is not None:
        known = _per_row(labels, "labels", table)
        if not (valid := np.isin(known, np.arange(-1, n_components))).all():
            raise ValueError(
                f"labels must be whole numbers from 0 to {n_components - 1}, or -1 where unknown, "
                f"but row {valid.argmin()} has {known[valid.argmin()]:g}."
            )
        table = table.with_extras(labels=known.astype(np.int32) if (known >= 0).any() else None)
    return transformed(table, read_transform(transform, table.names, table.values.shape[1]))


def _per_row(values: Any, name: str, table: Table) -> Float[NDArray, " N"]:
    array = _to_float(values, name).astype(np.float64)
    if array.shape != table.values.shape[:1]:
        raise ValueError(f"{name} has shape {array.shape}, but x has {len(table.values)} rows.")
    return array


def read_table(x: Any) -> Table:
    """Accept `[N, D]` or `[N]` as an array, a list, a DataFrame or a Series."""
    if hasattr(x, "toarray"):
        raise TypeError("x is a sparse matrix; pass x.toarray().")
    if isinstance(x, np.ndarray) and x.dtype.names and x.ndim == 1:
        table = _read_columns(x, list(x.dtype.names))
    elif hasattr(x, "columns"):
        table = _read_columns(x, list(x.columns))
    else:
        values = _to_float(x, "x")
        if values.ndim not in (1, 2):
            raise ValueError(f"x must have shape [N, D] or [N], not {values.shape}.")
        values = values[:, None] if values.ndim == 1 else values
        table = Table(values, own_names(x))
    if not table.values.shape[1]:
        raise ValueError("x has no columns.")
    _require_finite(table)
    return table


def read_new_rows(x: Any, n_columns: int, names: tuple[str, ...] | None) -> Float[NDArray, "N D"]:
    """Rows for a fitted model. A DataFrame's columns are matched by name."""
    if isinstance(x, list | tuple):
        x = in_column_order(x, names, "x")
    elif _is_series(x):
        if n_columns == 1 and names and (own := own_names(x)) and own != names:
            raise ValueError(f"x is named {own[0]!r}, but the model's column is {names[0]!r}.")
    elif labels := _matching_labels(x, names):
        x = x[labels]
    values = read_table(x).values
    if values.shape == (0, 1):
        return np.empty((0, n_columns))
    if values.shape[1] != n_columns:
        hint = " Pass a single row as [row]." if np.ndim(x) == 1 else ""
        raise ValueError(f"x has {values.shape[1]} columns, but the model has {n_columns}.{hint}")
    return values


def read_new_table(
    x: Any,
    n_columns: int,
    names: tuple[str, ...] | None,
    known_groups: NDArray | None,
    errors: Any,
    groups: Any,
) -> Table:
    table = Table(read_new_rows(x, n_columns, names), names)
    _require_same_order(x, errors=errors, groups=groups)
    table = _with_errors(table, x, errors)
    if groups is None:
        return table
    if known_groups is None:
        raise ValueError("This model has no weights by group, so groups must be unset.")
    numbers = group_numbers(read_labels(groups, len(table.values)), known_groups)
    return table.with_extras(groups=numbers)


def _with_errors(table: Table, x: Any, errors: Any) -> Table:
    """Named errors are matched by name. Others follow the columns of `x`, which `table` holds in
    the order of its names."""
    if errors is None:
        return table
    names, given = table.names or own_names(x) or (), own_names(x) or ()
    is_row = hasattr(errors, "iloc") and errors.shape == (len(names),) and len(names) > 1
    is_row = is_row and _as_names(list(errors.index)) is not None
    if is_row or (isinstance(errors, list | tuple) and any(hasattr(e, "iloc") for e in errors)):
        return with_errors(table, _to_float(in_column_order(errors, names, "errors"), "errors"))
    if hasattr(errors, "columns") and names and (own := own_names(errors)):
        if missing := [name for name in names if name not in own]:
            raise ValueError(
                f"errors lacks the columns {missing}. To match by position, pass errors.to_numpy()."
            )
        labels = _matching_labels(errors, names) or []
        return with_errors(table, _read_columns(errors[labels], labels).values)
    values, order = _to_float(errors, "errors"), [given.index(n) for n in names if n in given]
    if values.ndim and order != sorted(order):
        if len(given) > len(names):
            raise ValueError(
                "x has further columns and another order than the model, so errors must be a "
                "DataFrame with the model's names."
            )
        for axis in range(values.ndim > 1, values.ndim):
            values = values.take(order, axis) if values.shape[axis] == len(order) else values
    return with_errors(table, values)


def _require_same_order(x: Any, **others: Any) -> None:
    """Rows are matched by position, which would be wrong for pandas objects sorted differently."""
    for name, other in others.items():
        is_pair = hasattr(x, "iloc") and hasattr(other, "iloc") and len(x) == len(other)
        if is_pair and not x.index.equals(other.index) and x.index.isin(other.index).all():
            raise ValueError(
                f"{name} has the rows of x in another order. Pass {name}.loc[x.index], or "
                f"{name}.to_numpy() to match by position."
            )


def write_filled(x: Any, filled: Float[NDArray, "N D"], names: tuple[str, ...] | None) -> Any:
    """`filled` in the form of `x`. A pandas table keeps its index and its unchanged columns."""
    if not hasattr(x, "iloc"):
        return filled[:, 0] if np.ndim(x) == 1 and filled.shape[1] == 1 else filled
    if x.ndim == 1:
        return type(x)(filled[:, 0], index=x.index, name=x.name)
    result = x.copy()
    for label, values in zip(_matching_labels(x, names) or x.columns, filled.T, strict=True):
        if not np.array_equal(_to_float(x[label], "x"), values):
            result[label] = values
    return result


def in_column_order(value: Any, names: tuple[str, ...] | None, what: str) -> Any:
    """A labelled pandas object, or each in a list, with its labels in the order of `names`.

    A Series is matched by its index. A DataFrame is matched by its columns, and by its index too
    if that holds the same labels. Anything else is returned as it is.
    """
    if names and isinstance(value, list | tuple) and any(hasattr(v, "iloc") for v in value):
        return [in_column_order(item, names, what) for item in value]
    if not names or not hasattr(value, "iloc") or not (own := _as_names(list(value.axes[-1]))):
        return value
    _require_distinct(own, what)
    if missing := [name for name in names if name not in own]:
        raise ValueError(f"{what} lacks the columns {missing}; it has {list(own)}.")
    if extra := [name for name in own if name not in names]:
        raise ValueError(f"{what} has the columns {extra}, which are not among {list(names)}.")
    for axis, labels in enumerate(value.axes):
        if sorted(along := _as_names(list(labels)) or ()) == sorted(names):
            value = value.take([along.index(name) for name in names], axis=axis)
    return value


def part_in_column_order(value: Any, names: tuple[str, ...] | None, what: str) -> Any:
    """For a mixture's parameters, where a Series has an entry for each component."""
    return value if getattr(value, "ndim", 0) == 1 else in_column_order(value, names, what)


def own_names(x: Any) -> tuple[str, ...] | None:
    """The names that a table gives to its columns, or a Series to its one column."""
    return _as_names(_labels(x))


def read_names(columns: Iterable | None, n_columns: int) -> tuple[str, ...] | None:
    if columns is None:
        return None
    labels = [columns] if isinstance(columns, str) else columns
    names = tuple(label if isinstance(label, StandIn) else str(label) for label in labels)
    if len(names) != n_columns:
        raise ValueError(f"{len(names)} column names were given for {n_columns} columns.")
    _require_distinct(names, "columns")
    return names


def _is_series(x: Any) -> bool:
    return not hasattr(x, "columns") and hasattr(x, "name") and len(getattr(x, "shape", ())) == 1


def _labels(x: Any) -> list:
    if _is_series(x):
        return [] if x.name is None or x.name == "" else [x.name]
    return list(getattr(x, "columns", getattr(getattr(x, "dtype", None), "names", None) or ()))


def _as_names(labels: list) -> tuple[str, ...] | None:
    """None for the labels 0, 1, 2, ... that pandas gives to unnamed columns."""
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def _require_distinct(labels: Iterable, what: str) -> None:
    if repeated := [name for name, count in Counter(map(str, labels)).items() if count > 1]:
        raise ValueError(f"{what} has more than one column named {repeated[0]!r}.")


def _matching_labels(x: Any, names: tuple[str, ...] | None) -> list | None:
    by_name = {str(label): label for label in _labels(x)}
    if not names or (not own_names(x) and not set(names) <= set(by_name)):
        return None
    if missing := [name for name in names if name not in by_name]:
        raise ValueError(f"x lacks the columns {missing} that the model was fitted to.")
    return [by_name[name] for name in names]


def _read_columns(frame: Any, labels: list) -> Table:
    _require_distinct(labels, "x")
    if hasattr(frame, "iloc") and set(frame.dtypes) in (
        {np.dtype(np.float32)},
        {np.dtype(np.float64)},
    ):
        return Table(frame.to_numpy(), _as_names(labels))  # usually with no copy
    values = np.empty((len(frame), len(labels)))
    for index, label in enumerate(labels):
        values[:, index] = _to_float(frame[label], f"Column {label!r}")
    return Table(values, _as_names(labels))


def _to_float(values: Any, name: str) -> NDArray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of unequal length.") from None
    kind = array.dtype.kind
    if kind == "V" and any(jnp.issubdtype(array.dtype, t) for t in (jnp.floating, jnp.integer)):
        kind = "f"  # bfloat16 and its relatives, which NumPy does not know as numbers
    if kind in "OSTU" and (text := _describe_text(np.asarray(values, object))):
        raise ValueError(f"{name} holds text, {text}; only real numbers can be modelled.")
    if kind not in "biufO":
        kinds = {"c": "complex numbers", "M": "dates", "m": "durations", "V": "records"}
        raise ValueError(
            f"{name} holds {kinds.get(kind, 'text')}; only real numbers can be modelled."
        )
    if kind == "O":  # pandas' own missing value has no float form
        cells = [np.nan if type(cell).__name__ == "NAType" else cell for cell in array.flat]
        array = np.fromiter(cells, object, array.size).reshape(array.shape)
    # Float32 wherever that holds every value exactly, which spares a large table a wider copy.
    dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    try:
        array = array.astype(dtype, copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} holds values that are not numbers: {error}") from None
    return np.where(values.mask, np.nan, array) if np.ma.isMaskedArray(values) else array


def _describe_text(cells: NDArray) -> str | None:
    """The cell to blame, if any is text. One typo makes a CSV reader keep its column as text."""
    blamed = None
    for index, cell in enumerate(cells.flat):
        if isinstance(cell, str | bytes):
            blamed = index if blamed is None else blamed
            try:
                float(cell)
            except ValueError:
                blamed = index
                break
    if blamed is None:
        return None
    place = zip(("row", "column"), np.unravel_index(blamed, cells.shape or 1), strict=False)
    where = ", ".join(f"{axis} {position}" for axis, position in place)
    return f"such as {cells.flat[blamed]!r:.60} in {where}"


def _require_finite(table: Table) -> None:
    values = table.values
    if not values.size or not (
        float(np.fmax.reduce(values, None)) > LARGEST_VALUE
        or float(np.fmin.reduce(values, None)) < -LARGEST_VALUE
    ):
        return
    row, column = np.argwhere(abs(values) > np.float64(LARGEST_VALUE))[0]
    value, place = values[row, column], f"row {row}, {table.column(column)}"
    if np.isinf(value):
        raise ValueError(f"x holds an infinite value in {place}. Use NaN for a missing value.")
    raise ValueError(f"x holds {value:g} in {place}; rescale it to within {LARGEST_VALUE:g}.")


def read_traced_rows(x: Any, n_columns: int, errors: Any) -> tuple[Array, dict, tuple[int, ...]]:
    """Rows with any leading axes, or none, as a table; its extras; and those axes. Values that
    JAX traces cannot be checked."""
    x = jnp.asarray(x, float)
    is_bare = n_columns == 1 and (x.ndim < 2 or x.shape[-1] != 1)
    if not is_bare and x.shape[-1:] != (n_columns,):
        raise ValueError(f"x has shape {x.shape}, but the model has {n_columns} columns.")
    rows, extras = x.reshape(-1, n_columns), {}
    if errors is not None:
        errors = jnp.asarray(errors, float)
        own = (n_columns,) * (1 + (errors.ndim > x.ndim and not is_bare))
        extras["errors"] = jnp.broadcast_to(errors, x.shape + own[1:]).reshape(-1, *own)
    return rows, extras, x.shape if is_bare else x.shape[:-1]
