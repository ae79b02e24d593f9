"""Standardised rows, laid out in blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.data.columns import Columns
from jaxgmm.data.errors import rescaled
from jaxgmm.data.patterns import Pattern
from jaxgmm.data.table import Extras
from jaxgmm.data.units import Units
from jaxgmm.numerics.arrays import namespace, take
from jaxgmm.shapes import Array, Bool, Float, Int, PyTree


class Block(NamedTuple):
    """Rows as `[1, x]`, on the fastest axis. Padding rows and missing cells are zero."""

    rows: Float[Array, "... E B"]
    number: Int[Array, "..."]
    extras: Extras = {}  # noqa: RUF012
    """Laid out like the rows, which are on their last axis. Errors are in standard units, and
    groups have one entry for each of some equally long runs of rows."""
    pattern: Pattern | None = None
    length: Int[Array, "..."] | None = None
    """If given, so many rows of each run are real, and `rows` holds only x, as the user gave it.
    That loses none of its digits, where standard units would need a wider type."""

    def standard(self, units: Units) -> "Block":
        """Of one block."""
        if self.length is None:
            return self
        places = lax.iota(jnp.int32, self.rows.shape[1] // len(self.length))
        is_real = (places[None] < self.length[:, None]).reshape(1, -1)
        x = (self.rows.astype(units.centre.dtype) - units.centre[:, None]) / units.scale[:, None]
        x = jnp.where(is_real & self.observed, x, 0)
        return self._replace(rows=jnp.concatenate([is_real.astype(x.dtype), x]), length=None)

    @property
    def n_columns(self) -> int:
        return self.rows.shape[-2] - (self.length is None)

    @property
    def is_complete(self) -> bool:
        """Whether no cell is missing, or has an error of measurement."""
        return self.pattern is None and "errors" not in self.extras

    @property
    def weights(self) -> Float[Array, "... B"] | None:
        return self.extras.get("sample_weight")

    @property
    def labels(self) -> Int[Array, "... B"] | None:
        return self.extras.get("labels")

    @property
    def run_length(self) -> int:
        return self.rows.shape[-1] // self.extras["groups"].shape[-1]

    @property
    def is_exact(self) -> Bool[Array, "D _"]:
        """Of one block: the cells that hold a value, and no error of measurement."""
        if (errors := self.extras.get("errors")) is None:
            return self.observed
        return self.observed & ((errors if errors.ndim == 2 else jnp.diagonal(errors).T) == 0)

    @property
    def observed(self) -> Bool[Array, "D _"]:
        """Of one block."""
        every = np.ones((self.n_columns, 1), bool)
        return every if self.pattern is None else ~self.pattern.is_missing

    @property
    def present(self) -> Float[Array, "#E B"]:
        """Of one block: 1 for the entries of `rows` that hold a value, and otherwise 0."""
        if self.pattern is None:
            return self.rows[:1]
        return jnp.concatenate([self.rows[:1], jnp.where(self.observed, self.rows[:1], 0)])

    def trimmed(self, room: int) -> "Block":
        """With room for only so many missing columns."""
        if self.pattern is None:
            return self
        return self._replace(pattern=self.pattern._replace(columns=self.pattern.columns[:, :room]))

    @property
    def positions(self) -> Int[Array, " B"]:
        """A different number for every row of the table, by which its random draws are found."""
        size = self.rows.shape[-1]
        return self.number * size + lax.iota(jnp.uint32, size)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Spread:
    """Says that the blocks are divided among the devices along a mesh axis."""

    axis: str


@jax.tree_util.register_static
@dataclass(frozen=True)
class Sections:
    """Runs of blocks whose rows lack up to 2, 4, 8, ... columns, for loops of fixed length."""

    ends: tuple[int, ...]
    rooms: tuple[int, ...]


class Data(NamedTuple):
    blocks: Block
    columns: Columns
    total_weight: Float[Array, ""]
    rows_per_weight: Float[Array, ""]
    observed_weight: Float[Array, " D"]
    log_volume: Float[Array, ""]
    """What to subtract from a standard log-likelihood."""
    spread: Spread | None = None
    sections: Sections | None = None
    span: Int[Array, "2"] | None = None
    """If given, only the rows in this range count."""
    moments: Float[Array, "D D"] | None = None
    """Weighted sums of products of the columns, where the pass has a use for them."""

    @property
    def shape(self) -> tuple[int, int]:
        """Rows, with their padding, and columns."""
        *_, n_blocks, _, block_size = self.blocks.rows.shape
        return n_blocks * block_size, self.blocks.n_columns

    @property
    def n_rows(self) -> Int[Array, ""]:
        return jnp.round(self.total_weight * self.rows_per_weight).astype(np.int32)

    @property
    def standard_blocks(self) -> Block:
        if self.blocks.length is None:
            return self.blocks
        return jax.vmap(Block.standard, (0, None))(self.blocks, self.columns.units)

    def with_sections(self) -> "Data":
        if (pattern := self.blocks.pattern) is None or not pattern.columns.size:
            return self
        most = np.maximum.accumulate(np.maximum(pattern.count, 1))
        classes = np.ceil(np.log2(np.maximum(most, 2)))
        lasts = np.flatnonzero(np.diff(classes, append=np.inf))
        sections = Sections(tuple((lasts + 1).tolist()), tuple(most[lasts].tolist()))
        return self._replace(blocks=self.blocks.trimmed(most[-1]), sections=sections)

    def in_sections(self) -> list[Block]:
        if self.sections is None:
            return [self.blocks]
        ends, rooms = self.sections.ends, self.sections.rooms
        each = zip(map(slice, (0, *ends), ends), rooms, strict=True)
        return [take(self.blocks, part).trimmed(room) for part, room in each]

    def before_span(self) -> "Data":
        assert self.span is not None
        return self._replace(span=jnp.pad(self.span[:1], (1, 0)))

    def fold_span(self, visit: Callable[[PyTree, Block], PyTree], first: PyTree) -> PyTree:
        """Visit the standard blocks that `span` meets, with their other rows made padding."""
        assert self.span is not None
        (start, stop), size = self.span.astype(np.uint32), self.blocks.rows.shape[-1]

        def visit_next(number: Int[Array, ""], carry: PyTree) -> PyTree:
            block = take(self.blocks, number).standard(self.columns.units)
            is_inside = (block.positions >= start) & (block.positions < stop)
            return visit(carry, block._replace(rows=jnp.where(is_inside[None], block.rows, 0)))

        return lax.fori_loop(start // size, (stop + size - 1) // size, visit_next, first)

    def without_rows(self) -> "Data":
        return self._replace(blocks=Block(None, None))

    def with_shared_scale(self) -> "Data":
        xp, columns = namespace(self), self.columns.with_shared_scale()
        ratios = xp.pad(self.columns.units.scale / columns.units.scale, (1, 0), constant_values=1)
        extras = dict(self.blocks.extras)
        if "errors" in extras:
            extras["errors"] = rescaled(extras["errors"], ratios[1:])
        rows = self.blocks.rows * ratios[None, :, None]
        return self._replace(
            blocks=self.blocks._replace(rows=rows, extras=extras),
            columns=columns,
            moments=None,
            log_volume=self.observed_weight @ xp.log(columns.units.scale),
        )
