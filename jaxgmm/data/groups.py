"""Rows that come from several samples: their labels, and how they lie in the blocks."""

from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np

from jaxgmm.data.patterns import Arrangement
from jaxgmm.data.table import Table
from jaxgmm.numerics.arrays import ceil_div
from jaxgmm.shapes import Int, NDArray

_RUN_COST = 8
"""Of finding a run's weights and adding its counts, in rows."""
_FEWEST_SAMPLED = 16


def with_groups(table: Table, groups: Any) -> Table:
    if isinstance(groups, str) or not np.iterable(groups):
        raise TypeError(f"groups needs a label for each row, as in frame[{groups!r}].")
    labels, numbers = np.unique(read_labels(groups, len(table.values)), return_inverse=True)
    return replace(table.with_extras(groups=numbers.astype(np.int32)), groups=labels)


def read_labels(groups: Any, n_rows: int) -> NDArray:
    """As an array of text or of numbers. One label serves all rows."""
    is_plain = isinstance(getattr(groups, "dtype", None), np.dtype)
    labels = np.asarray(groups, None if is_plain else object)  # NumPy would make text of a mix
    if labels.shape not in ((), (n_rows,)):
        raise ValueError(f"groups has shape {labels.shape}, but x has {n_rows} rows.")
    labels = np.broadcast_to(labels, n_rows)
    if labels.dtype.kind in "OT":
        cells = labels.tolist()
        kinds = set(map(type, cells))
        if all(issubclass(kind, str) for kind in kinds):
            return np.array(cells, str)
        _require_present(np.array(list(map(_is_missing, cells)), bool))
        if all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
            labels = np.array(cells)
        elif all(issubclass(kind, date | np.datetime64) for kind in kinds):
            labels = np.array(cells, "datetime64[us]")
    if labels.dtype.kind not in "biufUM":
        raise TypeError("groups must hold only strings or only numbers; convert it with str.")
    _require_present((labels != labels) | np.ma.getmask(groups))
    return labels


def group_numbers(labels: NDArray, known: NDArray) -> Int[NDArray, " N"]:
    """Positions among the known ones, which are sorted; -1 for a new group."""
    kinds = ["numbers" if a.dtype.kind in "biuf" else a.dtype.kind for a in (labels, known)]
    if len(labels) and kinds[0] != kinds[1]:
        raise TypeError(
            f"groups holds labels such as {labels[0].item()!r}, but the model's are of another "
            f"type, such as {known[0].item()!r}."
        )
    labels = labels.astype(known.dtype) if known.dtype.kind == "f" else labels
    places = np.minimum(np.searchsorted(known, labels), len(known) - 1)
    return np.where(known[places] == labels, places, -1).astype(np.int32)


def in_runs(numbers: Int[NDArray, " N"], block_size: int) -> Arrangement | None:
    """Each block as equally long runs of one group's rows, unless padding those costs too much."""
    sizes = np.bincount(numbers)
    counts = 2 ** np.arange(max(block_size // 8, 1).bit_length())
    lengths = [8 * ceil_div(block_size, 8 * count) for count in counts.tolist()]
    costs = [
        ceil_div(ceil_div(sizes, length).sum(), count) * count * (length + _RUN_COST)
        for count, length in zip(counts.tolist(), lengths, strict=True)
    ]
    if min(costs) > len(numbers) * (1 + _RUN_COST):
        return None
    count, length = int(counts[best := int(np.argmin(costs))]), lengths[best]
    spare = -sizes % length
    is_real = np.repeat(np.tile([True, False], len(sizes)), np.c_[sizes, spare].ravel())
    is_real = np.pad(is_real, (0, -len(is_real) % (count * length)))
    places = np.full(len(is_real), -1, np.promote_types(np.min_scalar_type(-len(numbers)), "i4"))
    places[is_real] = np.argsort(numbers, kind="stable")
    return Arrangement(places.reshape(-1, count * length), False, 0, min(costs), length)


def with_small_groups_joined(sample: Table) -> Table:
    """A sampled row stands for several, which would make a small group look purer than it is."""
    if (numbers := sample.extras.get("groups")) is None:
        return sample
    is_small = np.bincount(numbers)[numbers] < _FEWEST_SAMPLED
    return sample.with_extras(groups=np.where(is_small, numbers[is_small.argmax()], numbers))


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or bool(np.any(cell != cell))


def _require_present(is_missing: NDArray) -> None:
    if is_missing.any():
        raise ValueError(
            f"groups is missing in row {is_missing.argmax()}. Drop such rows, or give them a label."
        )
