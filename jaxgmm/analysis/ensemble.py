"""A stack of mixtures: one for a fit, or one for each posterior draw."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxgmm.data.transforms import Transform
from jaxgmm.data.units import Units
from jaxgmm.model.families import type_with_fields
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters, standard_parameters, standard_scales, user_scales
from jaxgmm.model.structures import Diagonal, Full, Structure
from jaxgmm.numerics.arrays import pieces, take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.rows.arithmetic import CENTRED, DOUBLE, Arithmetic, exact_arithmetic
from jaxgmm.runtime.devices import choose_device
from jaxgmm.runtime.hosts import is_local
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.sizes import pass_cost
from jaxgmm.runtime.threads import cpu_count
from jaxgmm.shapes import Array, Float, Int, NDArray, PyTree

_WORTH_AN_ACCELERATOR = 1e8
"""Nanoseconds of all cores."""


@dataclass(frozen=True)
class Ensemble:
    structure: Structure
    units: Units
    parameters: Parameters
    """NumPy arrays with any leading axes."""
    device: jax.Device | None = None
    """Where to evaluate it, if the user said where to run."""
    groups: NDArray | None = None
    """Their labels, if each has weights of its own."""
    transform: Transform | None = None
    """If the mixtures describe a function of the user's values."""

    @classmethod
    def from_values(
        cls, weights: NDArray, means: NDArray, scales: NDArray, **values: Any
    ) -> "Ensemble":
        """One mixture in the user's units, held in the cheapest structure that it has.

        `weights` sum to 1, `scales` may be only diagonals, and `values` are the parameters of its
        family.
        """
        dense = np.count_nonzero(scales) > means.size
        structure, kind = Full() if dense else Diagonal(), type_with_fields(values)
        # The mean nearest zero, as subtracting a larger one could erase that component's digits.
        centre = np.take_along_axis(means, abs(means).argmin(0)[None], 0)[0]
        variances = scales if scales.ndim == 2 else np.diagonal(scales, axis1=1, axis2=2)
        variances = variances + (means - centre) ** 2
        units = Units(centre, np.sqrt(weights @ variances))
        parameters = standard_parameters(structure, units, weights, means, scales)
        family = kind(**kind.read(values, len(weights), units))
        return cls(structure, units, parameters._replace(family=family))

    @classmethod
    def of_run(cls, run: Run, parameters: Parameters) -> "Ensemble":
        """What an algorithm found, which lacks the redundant columns."""
        device = next(filter(is_local, run.devices or ()), None)
        return cls(run.model.structure, run.columns.units, parameters, device, run.table.groups)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"device": None}  # it belongs to this process

    def device_for(self, n_rows: int) -> jax.Device:
        """On which to score so many rows under every member."""
        cost = self.size * pass_cost(self.structure, self.n_components, self.n_columns, n_rows)
        return self.device or choose_device(cost / cpu_count(), _WORTH_AN_ACCELERATOR)

    def of_whole_table(self, run: Run) -> "Ensemble":
        """What `of_run` gave, with the redundant columns and the transform."""
        whole, redundant = replace(self, transform=run.table.transform), run.redundant
        if redundant is None:
            return whole
        return replace(whole, units=redundant.units, parameters=redundant.widen(self.parameters))

    def transform_of(self, columns: list[int] | None) -> Transform | None:
        """Of these columns or all; None if none of them has one."""
        own = self.transform
        return own if own is None or columns is None else own.of_columns(columns)

    def on_fitted_scale(self, values: NDArray, columns: list[int] | None = None) -> NDArray:
        """From the user's units, for these columns or all."""
        own = self.transform_of(columns)
        return values if own is None else own.forward(values)

    def in_users_units(self, values: NDArray, columns: list[int] | None = None) -> NDArray:
        """From the fitted scale, for these columns or all."""
        own = self.transform_of(columns)
        return values if own is None else own.inverse(values)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parameters.means.shape[:-2]

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def n_components(self) -> int:
        return self.parameters.means.shape[-2]

    @property
    def n_sources(self) -> int:
        """The components, and then any background."""
        return self.n_components + self.parameters.family.n_backgrounds

    @property
    def n_columns(self) -> int:
        return self.parameters.means.shape[-1]

    @cached_property
    def arithmetic(self) -> Arithmetic:
        needs = {exact_arithmetic(self.structure, some.parameters) for _, some in self.in_pieces()}
        return CENTRED if CENTRED in needs else DOUBLE

    def in_pieces(self) -> Iterator[tuple[Int[NDArray, " S"], "Ensemble"]]:
        """Members by row-major position, so few at a time that their matrices take little room."""
        each = self.n_components * self.structure.n_features(self.n_columns)
        for part in pieces((self.size, each), 2**20):
            members = np.arange(*part.indices(self.size))
            yield members, self.pick(members)

    def gather(self, tree: PyTree, flat_index: Array) -> PyTree:
        """Members of a tree with these leading axes, by row-major position, copying no others."""
        return take(
            tree if self.shape else take(tree, None), np.unravel_index(flat_index, self.shape or 1)
        )

    def pick(self, flat_index: Array) -> "Ensemble":
        return replace(self, parameters=self.gather(self.parameters, flat_index))

    def of_components(self, order: Int[NDArray, "... M"]) -> "Ensemble":
        return replace(self, parameters=self.parameters.of_components(order))

    def without_backgrounds(self) -> "Ensemble":
        family = self.parameters.family.without_backgrounds()
        return replace(self, parameters=self.parameters._replace(family=family))

    def blurred(self, errors: Float[NDArray, "D ..."]) -> "Ensemble":
        """Of measurements that have these standard errors, or this error covariance."""
        structure, whitener = self.structure, self.parameters.whitener
        form, n_columns = structure.beside_errors(errors.ndim == 2), self.n_columns
        own = standard_scales(
            form, self.units, errors if errors.ndim == 2 else errors**2, errors.ndim == 1
        )
        if form.is_dense:
            covariances = structure.dense_covariance(whitener, n_columns)
        else:
            covariances = structure.covariance(whitener)
        whitener = form.whitener(covariances + own)
        whitener = np.broadcast_to(whitener, (*self.parameters.means.shape[:-1], *own.shape))
        return replace(self, structure=form, parameters=self.parameters._replace(whitener=whitener))

    def as_measured(self, model: Model) -> "Ensemble":
        """With typical errors added, if the model has any: what the rows can tell of it."""
        whitener = model.components.as_measured(self.parameters.whitener)
        return replace(self, parameters=self.parameters._replace(whitener=whitener))

    def without_groups(self) -> "Ensemble":
        return replace(self, parameters=self.parameters._replace(groups=None), groups=None)

    def of_group(self, number: int) -> "Ensemble":
        """With its weights as the mixture's own."""
        assert self.parameters.groups is not None
        log_weights = self.parameters.log_weights + self.parameters.groups.log_ratios[..., number]
        own = replace(self, parameters=self.parameters._replace(log_weights=log_weights))
        return own.without_groups()

    def thinned(self, most: int) -> "Ensemble":
        """At most `most` members, evenly spread."""
        return self.pick(np.linspace(0, self.size - 1, min(most, self.size)).round().astype(int))

    def weights(self) -> Float[NDArray, "... K"]:
        return np.exp(self.parameters.log_weights) * self.parameters.family.component_share

    def group_weights(self) -> Float[NDArray, "... groups K"]:
        share = np.asarray(self.parameters.family.component_share)[..., None]
        return np.exp(self.parameters.own_log_weights).swapaxes(-1, -2) * share

    def means(self) -> Float[NDArray, "... K D"]:
        return self.units.restore(self.parameters.means)

    def scales(self) -> Float[NDArray, "... K D D"]:
        n_bytes = 3 * self.parameters.means.nbytes * self.n_columns
        require_memory(n_bytes, "Dense covariances", "Keep fewer draws.")
        return np.array(user_scales(self.structure, self.units, self.parameters))

    def diagonals(self) -> Float[NDArray, "... K D"]:
        """Of the scales."""
        result = np.empty((self.size, self.n_components, self.n_columns))
        for members, some in self.in_pieces():
            covariances = self.structure.covariance(some.parameters.whitener)
            result[members] = self.structure.diagonal(covariances) * self.units.scale**2
        return result.reshape(self.parameters.means.shape)

    def simulate(
        self, n: int, generator: np.random.Generator
    ) -> tuple[Float[NDArray, "n D"], Int[NDArray, " n"]]:
        """Rows and their components, or -1. Each row comes from a random member of its own."""
        if self.groups is not None:
            return self.without_groups().simulate(n, generator)
        rows, components = np.empty((n, self.n_columns)), np.empty(n, int)
        piece = 2**22 // sum(leaf.size for leaf in jax.tree.leaves(self.pick(0).parameters)) + 1
        if self.size == 1:
            piece = max(piece, 2**18)
        for start in range(0, n, piece):
            count = min(piece, n - start)
            members, member_of_row = np.unique(
                generator.integers(self.size, size=count), return_inverse=True
            )
            drawn = self.pick(members).parameters
            gumbels = generator.gumbel(size=(count, self.n_components))
            labels = (drawn.log_weights[member_of_row] + gumbels).argmax(1)
            roots = self.structure.root(drawn.whitener)
            offsets = generator.standard_normal((count, self.n_columns))
            for k in range(self.n_components):
                mine = np.flatnonzero(labels == k)
                member = member_of_row[mine] if self.size > 1 else 0
                offsets[mine] = self.structure.whiten(
                    roots[member, k % roots.shape[1]], offsets[mine]
                )
            family, part = take(drawn.family, member_of_row), slice(start, start + count)
            z, components[part] = family.simulate(
                drawn.means[member_of_row, labels], offsets, labels, generator
            )
            rows[part] = self.units.restore(z)
        return rows, components
