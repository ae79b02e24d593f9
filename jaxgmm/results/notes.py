"""The sentences under a posterior's table: its prior, its components and its rows."""

from collections.abc import Iterable
from itertools import compress

import numpy as np

from jaxgmm.data.units import Units
from jaxgmm.model.model import Model
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.unknown_count import UnknownCount
from jaxgmm.results import text
from jaxgmm.runtime.run import Run
from jaxgmm.shapes import Array, Bool, Int, NDArray


def describe_prior(model: Model, units: Units, reached: Hyper) -> str:
    """In the data's units. A learned value is given as its median over the chains' last states."""
    structure, prior, fixed = model.structure, model.components.given_prior, model.components.fixed

    def shown(name: str, values: Array, rate: object = None) -> str:
        return (
            f"{name} {text.vector(values)}"
            if rate is None
            else f"{name} learned (about {text.vector(values, 2)})"
        )

    def collapsed(values: np.ndarray) -> np.ndarray:
        return values[0] if (values == values[0]).all() else values

    def in_units(matrix: np.ndarray) -> np.ndarray:
        if np.count_nonzero(matrix) == len(matrix):
            return structure.diagonal(matrix) * units.scale**2
        return matrix * np.outer(units.scale, units.scale)

    centre = shown("mean", collapsed(units.restore(prior.mean)))
    if reached.factors is not None:  # only its products with the factors mean anything
        usual = np.exp(np.log(reached.factors).mean(1))
        reached = reached._replace(scale=reached.scale * structure.expand(usual))
    concentration, mean_precision, scale, dof = (np.median(part, axis=0) for part in reached[:4])
    parts = ["fixed weights"]
    if model.weights.fixed is None:
        parts = [shown("concentration", collapsed(concentration), model.weights.rate)]
    if isinstance(model.weights, UnknownCount):
        counts = 1 + np.flatnonzero(model.weights.is_possible)
        listed = text.listing(list(map(str, counts)))
        listed = f"{counts[0]} to {counts[-1]}" if np.ptp(counts) == len(counts) - 1 else listed
        parts = [f"K uniform on {listed}", shown("concentration", model.weights.concentration[0])]
    if fixed.means is not None:
        parts.append("fixed means")
    elif prior.mean_whitener is None:
        parts += [
            centre,
            shown("mean_precision", np.median(mean_precision), prior.mean_precision_rate),
        ]
    else:
        spread = structure.of_columns().covariance(prior.mean_whitener)[0]
        parts += [centre, shown("mean_covariance", in_units(spread))]
    if fixed.whitener is None:
        parts += [
            shown("dof", dof, prior.most_spare_dof),
            shown("scale", in_units(scale), prior.scale_rate),
        ]
        parts[-1] += " with a factor for each component" * (reached.factors is not None)
    else:
        parts.append(
            "fixed covariances"
            if model.components.family.has_gaussian_components
            else "fixed scales"
        )
    priors = model.components.family.priors()
    parts += [f"fixed {n}" if n in fixed.family else f"{n} {priors[n]}" for n in priors]
    return f"Prior: {', '.join(parts)}."


def describe_reading(run: Run, labels: tuple[str, ...]) -> list[str]:
    """Notes on how the table was taken."""
    prior, columns, notes = run.model.prior, run.columns, []
    if prior is not None and prior.rounding is not None:
        sizes, uneven = columns.intervals * columns.units.scale, prior.rounding.uneven
        given = np.zeros(len(sizes)) if uneven is None else uneven.steps
        steps: Iterable = (
            f"{label} {own:.3g} before the transform" if own else f"{label} {size:.3g}"
            for label, size, own in zip(compress(labels, run.is_kept), sizes, given, strict=True)
        )
        which = "value" if columns.errors is None else "value without an error"
        if listed := text.listing(list(compress(steps, prior.rounding.variance > 0))):
            notes.append(
                f"Each {which} stands for an interval of its column's resolution: {listed}."
            )
    if columns.errors is not None:
        notes.append("The components describe the true values, without the errors of measurement.")
    if run.table.groups is not None:
        notes.append(text.GROUPS_NOTE)
    if not run.is_kept.all():
        listed = text.listing(list(compress(labels, ~run.is_kept)))
        notes.append(f"Constant or determined by other columns, so not clustered on: {listed}.")
    return notes


def describe_occupancy(occupied: Bool[NDArray, "C S K"]) -> list[str]:
    """A note, unless every component holds rows in every draw."""
    if occupied.all():
        return []
    note = (
        f"Occupied components: {_shares(occupied.sum(-1))} of draws. "
        "Means and sds describe the draws in which their component holds rows."
    )
    if hidden := int((occupied.mean((0, 1)) < 0.5).sum()):
        note += f" Left out as usually empty: {text.count(hidden, 'component')}."
    return [note]


def describe_counts(
    drawn: Int[NDArray, "C S"], n_occupied: Int[NDArray, "C S"], most: int
) -> list[str]:
    """Notes for an unknown K."""
    likeliest = likeliest_count(n_occupied)
    notes = [
        f"K, counting empty components: {_shares(drawn, 1)} of draws.",
        f"Clusters, which hold rows: {_shares(n_occupied, 1)} of draws. The table describes the "
        f"components in the draws with {text.count(likeliest, 'cluster')}.",
    ]
    if (drawn == most).mean() > 0.01:
        notes.append(f"K often reaches its limit of {most}; a wider range may change the answer.")
    return notes


def likeliest_count(n_occupied: Int[NDArray, "C S"]) -> int:
    """Of clusters; 0 only if noise takes every row in every draw."""
    return int(np.bincount(n_occupied[n_occupied > 0], minlength=1).argmax())


def _shares(counts: Int[NDArray, "C S"], digits: int = 0) -> str:
    shares = np.bincount(counts.ravel()) / counts.size
    return ", ".join(f"{n} in {shares[n]:.{digits}%}" for n in np.flatnonzero(shares >= 0.005))
