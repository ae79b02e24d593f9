"""Rows in the user's units, with their column names and whatever else each row has."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxgmm.numerics.arrays import is_traced, take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

LARGEST_VALUE = 1e100

Extras = dict[str, Array]
"""What each row has beside its values, under the name of the option that gave it."""

NEUTRAL_EXTRAS = {
    "sample_weight": np.float64(1),
    "labels": np.int32(-1),
    "errors": np.float64(0),
    "groups": np.int32(-1),
}
"""Every kind, with the value that stands for its absence."""


@dataclass(frozen=True)
class Table:
    values: Float[Array, "N D"]
    """Float32 or float64. Arithmetic on them must be in float64."""
    names: tuple[str, ...] | None = None
    extras: Extras = field(default_factory=dict)
    missing_elsewhere: bool = False
    """Lay the rows out as if cells were missing, to match other tables that share their program."""
    groups: NDArray | None = None
    """The sorted labels, among which each row's extra gives a position."""
    transform: Any = None
    """The `Transform` that gave the values, if they are not the user's own."""

    @property
    def weights(self) -> Float[NDArray, " N"] | None:
        return self.extras.get("sample_weight")

    @property
    def row_weights(self) -> Float[NDArray, " N"]:
        """Ones, if no weights were given."""
        return np.ones(len(self.values)) if self.weights is None else self.weights

    @property
    def labels(self) -> Int[NDArray, " N"] | None:
        return self.extras.get("labels")

    @property
    def n_groups(self) -> int:
        return 0 if self.groups is None else len(self.groups)

    @property
    def labelled(self) -> tuple[int, ...]:
        """The components that have known rows."""
        return (
            () if self.labels is None else tuple(np.unique(self.labels[self.labels >= 0]).tolist())
        )

    def with_extras(self, **extras: NDArray | None) -> "Table":
        """None removes one."""
        merged = self.extras | extras
        return replace(self, extras={name: a for name, a in merged.items() if a is not None})

    @cached_property
    def total_weight(self) -> np.float64:
        return np.float64(len(self.values)) if self.weights is None else self.weights.sum()

    @cached_property
    def missing(self) -> Bool[NDArray, "N D"]:
        return np.isnan(self.values)

    @property
    def is_complete(self) -> bool:
        """See `Block.is_complete`."""
        return not self.has_missing and "errors" not in self.extras

    @cached_property
    def has_missing(self) -> bool:
        return self.missing_elsewhere or (
            not is_traced(self.values) and bool(np.isnan(self.values.min(initial=0)))
        )

    @property
    def has_repeats(self) -> bool:
        return self.weights is not None or len(np.unique(self.values, axis=0)) < len(self.values)

    def column(self, index: int | np.integer) -> str:
        """How messages refer to a column."""
        return f"column {self.names[index]!r}" if self.names else f"column {index}"

    def take(self, rows: Array | slice) -> "Table":
        values, extras = take((self.values, self.extras), rows)
        return replace(self, values=values, extras=extras, missing_elsewhere=False)

    def of_columns(self, columns: Int[NDArray, " M"]) -> "Table":
        names = self.names and tuple(self.names[j] for j in columns)
        if (errors := self.extras.get("errors")) is not None:
            errors = (
                errors[:, columns] if errors.ndim == 2 else errors[:, columns[:, None], columns]
            )
        transform = self.transform and self.transform.of_columns(columns)
        own = self.with_extras(errors=errors)
        return replace(own, values=self.values[:, columns], names=names, transform=transform)

    def copy(self) -> "Table":
        """Of the values and errors, which may be the caller's own arrays."""
        errors = self.extras.get("errors")
        own = self if errors is None else self.with_extras(errors=errors.copy())
        return replace(own, values=self.values.copy())

    def unlabelled(self) -> "Table":
        """As rows for a prediction."""
        return self.with_extras(sample_weight=None, labels=None)

    def informative(self) -> "Table":
        """Without rows that are empty or weigh nothing, which must change no result."""
        if not len(self.values):
            raise ValueError("x has no rows.")
        if is_traced(self.values, self.weights) or (self.weights is None and not self.has_missing):
            return self
        kept = ~self.missing.all(1) & (True if self.weights is None else self.weights > 0)
        table = self if kept.all() else self.take(kept)
        if len(empty := np.flatnonzero(table.missing.all(0))):
            raise ValueError(f"In x, {self.column(empty[0])} has no observed value; drop it.")
        return table.with_extras(sample_weight=None) if np.all(table.weights == 1) else table

    def written_out(self, rows: Bool[Array, " N"] = True) -> "Table":
        """Repeat these rows, or all, as often as their weights say. All weights must be whole."""
        assert self.weights is not None
        if (fractional := self.weights % 1 > 0).any():
            raise ValueError(
                "For sampling, sample_weight counts repeats of a row and must be whole, but one is "
                f"{self.weights[fractional][0]:g}. gm.fit takes any weights."
            )
        repeats = np.where(rows, self.weights, 1)
        require_memory(
            40 * repeats.sum() * self.values.shape[1], "Repeating the weighted rows", "Use gm.fit."
        )
        table = self.with_extras(sample_weight=self.weights / repeats)
        return table.take(np.repeat(np.arange(len(repeats)), repeats.astype(int))).informative()
