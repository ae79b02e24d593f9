"""A posterior as a table, in text and HTML."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.analysis.convergence import Convergence, assess_each
from jaxgmm.analysis.diagnosis import Diagnosis
from jaxgmm.analysis.quantities import Quantity
from jaxgmm.data.units import Units
from jaxgmm.model.model import Model
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.unknown_count import UnknownCount
from jaxgmm.results import text
from jaxgmm.runtime.progress import task
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.threads import cpu_count, in_threads
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

QUANTILES = (0.025, 0.25, 0.5, 0.75, 0.975)
_PERCENTS = [f"{100 * q:g}%" for q in QUANTILES]
_SHOWN_ROWS = 120
_BATCH_VALUES = 2**15


class Row(NamedTuple):
    """One quantity in a `Summary`."""

    mean: float
    sd: float
    quantiles: tuple[float, ...]
    """At 2.5, 25, 50, 75 and 97.5%."""
    mcse: float
    ess_bulk: float
    ess_tail: float
    rhat: float


@dataclass(frozen=True, repr=False)
class Summary(Mapping[str, Row]):
    """A posterior as a table. Look a row up by name, as in ``summary["weight[0]"].mean``."""

    title: str
    rows: dict[str, Row]
    notes: list[str]
    diagnosis: Diagnosis

    def __getitem__(self, name: str) -> Row:
        return self.rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def to_frame(self) -> Any:
        """Every row, as a DataFrame that is indexed by name. It needs pandas.

        Returns
        -------
        DataFrame
            The columns are `mean`, `sd`, the quantiles `2.5%` to `97.5%`, `mcse`, `ess_bulk`,
            `ess_tail` and `rhat`.

        Examples
        --------
        >>> post.summary().to_frame().loc["weight[0]", "mean"].round(1)
        np.float64(0.5)
        """
        import pandas as pd

        columns = [*Row._fields[:2], *_PERCENTS, *Row._fields[3:]]
        cells = [[*row[:2], *row.quantiles, *row[3:]] for row in self.rows.values()]
        return pd.DataFrame(cells, list(self.rows), columns)

    def __repr__(self) -> str:
        paragraphs = "\n".join(textwrap.fill(note, 100) for note in self._paragraphs())
        return f"{self.title}\n\n{text.table(*self._cells())}\n\n{paragraphs}"

    def _repr_html_(self) -> str:
        return text.html_page([self.title, self._cells(), *self._paragraphs()])

    def _paragraphs(self) -> list[str]:
        hidden = len(self.rows) - _SHOWN_ROWS
        return [f"{hidden:,} more rows are in .rows."] * (hidden > 0) + [
            *self.notes,
            self.diagnosis.verdict,
        ]

    def _cells(self) -> tuple[list[str], list[list[str]]]:
        header = [
            "",
            "mean",
            "sd",
            *_PERCENTS,
            "mcse",
            "ess",
            "ess tail",
            "r-hat",
        ]
        formats = (".2g", ",.0f", ",.0f", ".3f")
        cells = [
            [
                name,
                text.number(row.mean, row.sd),
                text.number(row.sd, row.sd),
                *(text.number(q, row.sd) for q in row.quantiles),
            ]
            + [
                "" if np.isnan(value) else format(value, spec)
                for value, spec in zip(row[3:], formats, strict=True)
            ]
            for name, row in list(self.rows.items())[:_SHOWN_ROWS]
        ]
        return header, cells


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
            "fixed covariances" if model.components.family.is_conjugate else "fixed scales"
        )
    priors = model.components.family.priors()
    parts += [f"fixed {n}" if n in fixed.family else f"{n} {priors[n]}" for n in priors]
    return f"Prior: {', '.join(parts)}."


def describe_reading(run: Run, labels: tuple[str, ...]) -> list[str]:
    """Notes on how the table was taken."""
    prior, columns, notes = run.model.prior, run.columns, []
    is_dropped = np.zeros(len(labels), bool) if run.redundant is None else run.redundant.is_dropped
    if prior is not None and prior.rounding is not None:
        sizes, uneven = columns.intervals * columns.units.scale, prior.rounding.uneven
        given = np.zeros(len(sizes)) if uneven is None else uneven.steps
        steps: Iterable = (
            f"{label} {own:.3g} before the transform" if own else f"{label} {size:.3g}"
            for label, size, own in zip(compress(labels, ~is_dropped), sizes, given, strict=True)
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
    if is_dropped.any():
        listed = text.listing(list(compress(labels, is_dropped)))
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


def measure(
    quantities: Iterable[Quantity], n_draws: int, start_order: Int[NDArray, " C"]
) -> tuple[dict[str, Convergence], dict[str, Row]]:
    """A few at a time, so that their draws need not all be held. `n_draws` counts all chains."""

    def measure_some(some: list[Quantity]) -> list[tuple[str, Convergence, Row]]:
        draws = np.array([quantity.draws for quantity in some])
        convergences = assess_each(draws, start_order)
        names = (quantity.name for quantity in some)
        return list(zip(names, convergences, _rows(some, draws, convergences), strict=True))

    pending, measured, size = iter(quantities), [], _BATCH_VALUES // n_draws + 1
    batches = iter(lambda: list(islice(pending, size)), [])
    with task("Quantities") as count:
        while several := list(islice(batches, 8 * cpu_count())):
            for results in in_threads(measure_some, several, cpu_count()):
                measured += results
                count(len(results))
    return {name: c for name, c, _ in measured}, {name: row for name, _, row in measured}


def _rows(
    quantities: list[Quantity], draws: Float[NDArray, "Q C S"], convergences: list[Convergence]
) -> list[Row]:
    """Of the draws in which each quantity exists and is meaningful."""
    shares, draws = np.ones(len(draws)), draws.copy()
    for q, quantity in enumerate(quantities):
        if quantity.meaningful is not None:
            draws[q, ~quantity.meaningful], shares[q] = np.nan, quantity.meaningful.mean()
    draws = np.sort(draws.reshape(len(draws), -1))  # with NaN last
    last = (~np.isnan(draws)).sum(1, keepdims=True) - 1
    places = last * np.array(QUANTILES)
    below, above = (
        np.take_along_axis(draws, f(places).astype(int), 1) for f in (np.floor, np.ceil)
    )
    quantiles, offsets = below + places % 1 * (above - below), draws - draws[:, :1]
    means, spreads, last = draws[:, 0] + np.nanmean(offsets, 1), np.nanstd(offsets, 1), last[:, 0]
    rhat, bulk, tail, mcse, _ = np.transpose(convergences)
    mcse = np.where(shares < 1, spreads / np.sqrt(bulk * shares), mcse)
    sds = spreads * np.sqrt(1 + 1 / np.maximum(last, 1))
    columns = (column.tolist() for column in (means, sds, quantiles, mcse, bulk, tail, rhat))
    return [Row(mean, sd, tuple(q), *rest) for mean, sd, q, *rest in zip(*columns, strict=True)]
