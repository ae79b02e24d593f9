"""Everything that a kernel conditions on, as one pytree."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgmm.model import validation
from jaxgmm.model.columns import Columns
from jaxgmm.model.covariance import Structure
from jaxgmm.model.data import NO_DATA, Data, make_data
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.prior import StandardPrior
from jaxgmm.model.table import Table
from jaxgmm.shapes import Array, Float, Int, NDArray


class Modes(NamedTuple):
    """Optima of comparable height, between which a sampler proposes jumps."""

    parameters: Parameters
    log_normalisers: Float[Array, " modes"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Stacked:
    """Says that every leaf has a leading axis, and that each chain has a problem of its own."""


class Problem(NamedTuple):
    """Rows, prior and fixed parameters, all in standard units."""

    columns: Columns
    prior: StandardPrior | None
    fixed: Parameters
    """None in each field that is free."""
    kinds: Int[Array, " K"] | None
    """None if all components are exchangeable. Otherwise only those of equal kind are; each that
    known labels pin down has a negative kind of its own."""
    data: Data = NO_DATA
    ridge: Float[Array, " D"] | None = None
    """What maximum likelihood adds to every variance."""
    modes: Modes | None = None
    stacked: Stacked | None = None

    @property
    def chain_axis(self) -> int | None:
        return None if self.stacked is None else 0

    def with_rows(self, table: Table, block_size: int) -> "Problem":
        return self._replace(data=make_data(table, self.columns.units, block_size))


def read_parts(
    parts: Mapping[str, Any], option: str, structure: Structure, n_components: int, n_columns: int
) -> dict[str, NDArray]:
    """Check any of `weights`, `means` and `covariances` against the model's shape."""
    known = ("weights", "means", "covariances")
    if not isinstance(parts, Mapping) or not set(parts) <= set(known):
        raise ValueError(f"{option} must be a dict with any of {known}, not {parts!r}.")
    read = {}
    if "weights" in parts:
        read["weights"] = validation.as_weights(parts["weights"], f"{option} weights")
        if (count := len(read["weights"])) != n_components:
            raise ValueError(f"{option} has {count} weights, but n_components is {n_components}.")
    if "means" in parts:
        read["means"] = validation.as_means(parts["means"], f"{option} means", n_components)
        if (count := read["means"].shape[1]) != n_columns:
            raise ValueError(f"{option} means have {count} columns, but x has {n_columns}.")
    if "covariances" in parts:
        name = f"{option} covariances"
        covariances = validation.as_covariances(parts["covariances"], name, n_components, n_columns)
        validation.require_structure(covariances, name, structure)
        read["covariances"] = covariances
    return read


def find_kinds(
    table: Table, n_components: int, *per_component: NDArray
) -> Int[NDArray, " K"] | None:
    """Tell components apart by known labels, and by any values that have a row for each."""
    parts = [
        np.broadcast_to(a.reshape(len(a), -1), (n_components, a[0].size)) for a in per_component
    ]
    if table.labels is None and all((part == part[0]).all() for part in parts):
        return None
    traits = np.hstack([np.zeros((n_components, 1)), *parts])
    kinds = np.unique(traits, axis=0, return_inverse=True)[1].ravel()
    components = np.arange(n_components)
    return np.where(
        np.isin(components, [] if table.labels is None else table.labels), -1 - components, kinds
    )
