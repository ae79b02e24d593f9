"""Parameters that the user gives, to hold fixed or to start from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgmm.data import validation
from jaxgmm.data.units import Units
from jaxgmm.model.components import Size
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters, standard_parameters
from jaxgmm.model.structures import Structure
from jaxgmm.shapes import Bool, NDArray

PARTS = ("weights", "means", "scales")


def read_parts(
    parts: Mapping[str, Any], option: str, structure: Structure, size: Size, scales_name: str
) -> dict[str, NDArray]:
    """Check any of the `PARTS` against the model's shape."""
    n_components, n_columns, read = size.n_components, size.n_columns, {}
    if "weights" in parts:
        read["weights"] = validation.as_weights(parts["weights"], f"{option} weights")
        if (count := len(read["weights"])) != n_components:
            raise ValueError(f"{option} has {count} weights, but n_components is {n_components}.")
    if "means" in parts:
        read["means"] = validation.as_means(parts["means"], f"{option} means", n_components)
        if (count := read["means"].shape[1]) != n_columns:
            raise ValueError(f"{option} means have {count} columns, but x has {n_columns}.")
    if "scales" in parts:
        name = f"{option} {scales_name}"
        read["scales"] = validation.as_covariances(parts["scales"], name, n_components, n_columns)
        _require_structure(read["scales"], name, structure)
    return read


def read_start(
    start: Any,
    model: Model,
    units: Units,
    names: tuple[str, ...] | None = None,
    is_kept: Bool[NDArray, " _"] | None = None,
) -> Parameters:
    """`start` has all columns of the table, of which the model has those that are kept.

    Parameters of the model's family that it lacks take their usual first values.
    """
    if not hasattr(type(start), "compact_scales"):
        raise TypeError(f"init must be a Mixture, not {type(start).__name__}.")
    if names and (own := start.columns) and own != names:
        if set(own) != set(names):
            raise ValueError(f"init has the columns {list(own)}, but x has {list(names)}.")
        start = start.marginal(list(names))
    kept = np.ones(model.n_columns, bool) if is_kept is None else is_kept
    parts = {"weights": start.weights / start.weights.sum(), "means": start.means}
    size, scales = Size(model.n_components, len(kept)), start.compact_scales
    if model.structure.is_dense or scales.ndim > 2:
        parts["scales"] = start.scales
    parts = read_parts(parts, "init", model.structure, size, "covariances")
    if "scales" in parts:
        scales = parts["scales"][:, kept][:, :, kept]
    else:
        shared = model.structure.average_columns(
            scales[: model.structure.n_covariances(len(scales))]
        )
        _require_form(np.allclose(scales / shared, 1), "init covariances", model.structure)
        scales = scales[:, kept]
    parameters = standard_parameters(
        model.structure, units, parts["weights"], parts["means"][:, kept], scales
    )
    family = model.components.family
    values = {name: start.family_values.get(name) for name in family.estimated_fields}
    family = replace(family, **family.read(values, model.n_components, units))
    return model.with_even_groups(model.held(parameters._replace(family=family)))


def _require_structure(covariances: NDArray, name: str, structure: Structure) -> None:
    kept = structure.from_dense(covariances[: structure.n_covariances(len(covariances))])
    rebuilt = structure.dense_covariance(structure.whitener(kept), covariances.shape[-1])
    _require_form(validation.nearly_equal(covariances, rebuilt), name, structure)


def _require_form(has_form: bool, name: str, structure: Structure) -> None:
    if not has_form:
        raise ValueError(f"{name} do not have the form of covariance_type={structure.name!r}.")
