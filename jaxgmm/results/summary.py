"""A posterior as a table, in text and HTML."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.analysis.convergence import Convergence, assess_each
from jaxgmm.analysis.diagnosis import Diagnosis
from jaxgmm.analysis.quantities import Quantity
from jaxgmm.results import text
from jaxgmm.runtime.progress import task
from jaxgmm.runtime.threads import cpu_count, in_threads
from jaxgmm.shapes import Float, Int, NDArray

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
