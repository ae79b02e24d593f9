"""The scalar quantities of a run that summaries, diagnostics and trace plots report."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.prediction import member_log_densities
from jaxgmm.data.table import Table
from jaxgmm.shapes import Bool, Float, NDArray

_MOST_COLUMNS_CORRELATED = 4
_MOST_GROUPS = 12


class Quantity(NamedTuple):
    """A number in each draw of each chain."""

    name: str
    draws: Float[NDArray, "C S"]
    component: int | None = None
    meaningful: Bool[NDArray, "C S"] | None = None
    """Where the component holds rows; elsewhere its mean and covariance are only the prior's."""


def component_quantities(
    ensemble: Ensemble,
    occupied: Bool[NDArray, "C S K"],
    labels: tuple[str, ...],
    components: list[int],
) -> Iterator[Quantity]:
    """One at a time, so that memory stays near that of one component's draws."""
    structure, (centre, scale) = ensemble.structure, ensemble.units
    weights, means, whitener = (
        ensemble.weights(),
        ensemble.parameters.means,
        ensemble.parameters.whitener,
    )
    family = ensemble.parameters.family
    values = {name: family.user_values(ensemble.units)[name] for name in family.estimated_fields}
    spread = "sd" if np.isinf(family.tail_dof).all() else "scale"
    for k in components:
        used = occupied[..., k]
        yield Quantity(f"weight[{k}]", weights[..., k], k)
        for j, label in enumerate(labels):
            yield Quantity(f"mean[{k}, {label}]", centre[j] + scale[j] * means[:, :, k, j], k, used)
        roots = structure.root(whitener[:, :, k % whitener.shape[2]])
        variances = (roots**2).reshape(*roots.shape[:3], -1).sum(-1)
        sds = np.broadcast_to(np.sqrt(variances), means[:, :, k].shape)
        for j, label in enumerate(labels):
            yield Quantity(f"{spread}[{k}, {label}]", scale[j] * sds[..., j], k, used)
        if structure.is_dense and len(labels) <= _MOST_COLUMNS_CORRELATED:
            for i, j in combinations(range(len(labels)), 2):
                correlation = (roots[:, :, i] * roots[:, :, j]).sum(-1) / sds[..., i] / sds[..., j]
                yield Quantity(f"corr[{k}, {labels[i]}, {labels[j]}]", correlation, k, used)
        for name in family.component_fields:
            yield Quantity(f"{name}[{k}]", values[name][..., k], k, used)
    yield from (Quantity(n, values[n]) for n in values if n not in family.component_fields)


def density_probes(ensemble: Ensemble, x: Float[NDArray, "N D"]) -> list[Quantity]:
    """The mixture's density at a few of the rows, which no labelling affects."""
    rows = x[:: len(x) // 4 + 1]
    rows = np.where(np.isnan(rows), ensemble.units.centre, rows)
    logs = member_log_densities(ensemble, Table(rows)).reshape(*ensemble.shape, -1)
    return [Quantity(f"log_density[probe {i}]", logs[..., i]) for i in range(len(rows))]


def only_where(quantity: Quantity, applies: Bool[NDArray, "C S"]) -> Quantity:
    """With NaN in the other draws."""
    applies = applies if quantity.meaningful is None else applies & quantity.meaningful
    return quantity._replace(draws=np.where(applies, quantity.draws, np.nan), meaningful=None)


def read_quantities(given: Any, shape: tuple[int, ...]) -> list[Quantity]:
    """The user's own: an array `[chain, draw, ...]`, or a dict of them by name."""
    quantities = []
    for name, values in given.items() if isinstance(given, Mapping) else [("value", given)]:
        try:
            values = np.asarray(values, np.float64)
        except (TypeError, ValueError):
            raise TypeError(f"{name!r} must be numbers, such as post.means[..., 0, 0].") from None
        if values.shape[:2] != shape:
            raise ValueError(
                f"{name!r} has shape {values.shape}, but needs a value for each chain and draw: "
                f"a shape that begins with {shape}."
            )
        if np.isinf(values).any() or np.isnan(values).all((0, 1)).any():
            raise ValueError(f"{name!r} is infinite in some draws, or NaN in all of them.")
        for index in np.ndindex(values.shape[2:]):
            quantities.append(Quantity(f"{name}{list(index) or ''}", values[:, :, *index]))
    if not quantities:
        raise ValueError("There are no values to summarise.")
    return quantities


def largest_groups(table: Table) -> list[int]:
    """Those that a summary lists. Theirs are the weights that a chain is slowest to move."""
    if table.groups is None:
        return []
    sizes = np.bincount(table.extras["groups"], table.weights)
    return sorted(np.argsort(-sizes, kind="stable")[:_MOST_GROUPS].tolist())


def group_quantities(
    ensemble: Ensemble, numbers: Iterable[int], components: Iterable[int]
) -> Iterator[Quantity]:
    for number in numbers:
        assert ensemble.groups is not None
        weights, label = ensemble.of_group(number).weights(), ensemble.groups[number]
        yield from (Quantity(f"group_weight[{label}, {k}]", weights[..., k], k) for k in components)


def group_differences(
    ensemble: Ensemble, numbers: Iterable[int], components: Iterable[int]
) -> Iterator[Quantity]:
    """The first group's weights less the second's."""
    first, second = (ensemble.of_group(number).weights() for number in numbers)
    return (Quantity(f"difference[{k}]", (first - second)[..., k], k) for k in components)
