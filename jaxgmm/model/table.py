"""Rows in the user's units, with their column names, weights and known labels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxgmm.numerics.arrays import is_traced, take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

LARGEST_VALUE = 1e100


@dataclass(frozen=True)
class Table:
    values: Float[NDArray, "N D"]
    names: tuple[str, ...] | None = None
    weights: Float[NDArray, " N"] | None = None
    labels: Int[NDArray, " N"] | None = None
    gaps_elsewhere: bool = False
    """Lay the rows out as if they had gaps, to match other tables that share their program."""

    @cached_property
    def total_weight(self) -> np.float64:
        return np.float64(len(self.values)) if self.weights is None else self.weights.sum()

    @cached_property
    def missing(self) -> Bool[NDArray, "N D"]:
        return np.isnan(self.values)

    @cached_property
    def has_gaps(self) -> bool:
        return self.gaps_elsewhere or (
            not is_traced(self.values) and bool(np.isnan(self.values.sum()))
        )

    @property
    def has_repeats(self) -> bool:
        return self.weights is not None or len(np.unique(self.values, axis=0)) < len(self.values)

    def column(self, index: int) -> str:
        """How messages refer to a column."""
        return f"column {self.names[index]!r}" if self.names else f"column {index}"

    def take(self, rows: Array | slice) -> "Table":
        values, weights, labels = take((self.values, self.weights, self.labels), rows)
        return Table(values, self.names, weights, labels)

    def of_columns(self, columns: Int[NDArray, " M"]) -> "Table":
        names = self.names and tuple(self.names[j] for j in columns)
        return replace(self, values=self.values[:, columns], names=names)

    def copy(self) -> "Table":
        return self.take(np.arange(len(self.values)))

    def informative(self) -> "Table":
        """Without rows that are empty or weigh nothing, which must change no result."""
        if not len(self.values):
            raise ValueError("x has no rows.")
        if is_traced(self.values, self.weights) or (self.weights is None and not self.has_gaps):
            return self
        kept = ~self.missing.all(1) & (True if self.weights is None else self.weights > 0)
        table = self if kept.all() else self.take(kept)
        if len(empty := np.flatnonzero(table.missing.all(0))):
            raise ValueError(f"In x, {self.column(empty[0])} has no observed value; drop it.")
        return replace(table, weights=None) if np.all(table.weights == 1) else table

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
        table = replace(self, weights=self.weights / repeats)
        return table.take(np.repeat(np.arange(len(repeats)), repeats.astype(int))).informative()
