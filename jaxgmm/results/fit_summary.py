"""A fit's standard errors, and its table for a paper."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.analysis.criteria import Classification
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.quantities import Quantity
from jaxgmm.analysis.uncertainty import Uncertainty
from jaxgmm.numerics.arrays import take
from jaxgmm.results import text
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.results.result import read_only
from jaxgmm.shapes import Float, NDArray

_SHOWN_ROWS = 120
_LIMITS = {"weight": (0, 1), "noise_weight": (0, 1), "corr": (-1, 1), "mean": (-np.inf, np.inf)}
"""Every other quantity is positive."""


class StandardErrors:
    """Shaped as the parameters of the same names. Those of fixed values are 0.

    Attributes
    ----------
    method : {"information", "bootstrap"}
    weights, means : array
    """

    def __init__(self, uncertainty: Uncertainty) -> None:
        self.method, self._uncertainty = uncertainty.method, uncertainty
        self.weights, self.means = self._of("weights"), self._of("means")

    @cached_property
    def covariances(self) -> Float[NDArray, "K D D"]:
        """Of shape (K, D, D)."""
        return self._of("covariances")

    @cached_property
    def variances(self) -> Float[NDArray, "K D"]:
        """Of shape (K, D)."""
        return self._of("variances")

    @cached_property
    def scales(self) -> Float[NDArray, "K D D"]:
        """Of shape (K, D, D)."""
        return self._of("scales")

    @cached_property
    def degrees_of_freedom(self) -> Float[NDArray, " K"]:
        """Of shape (K,), for Student-t components."""
        return self._of("degrees_of_freedom")

    @cached_property
    def noise_weight(self) -> float:
        """0 without noise."""
        return float(self._of("noise_weight"))

    @cached_property
    def group_weights(self) -> Float[NDArray, "groups K"] | None:
        """Of shape (groups, K), or None without groups."""
        return None if self._uncertainty.members.groups is None else self._of("group_weights")

    def __repr__(self) -> str:
        shown = (f"{name}: {text.vector(getattr(self, name))}" for name in ("weights", "means"))
        return "\n".join([f"Standard errors by {self.method}", *shown])

    def _of(self, name: str) -> NDArray:
        values = getattr(Mixtures(self._uncertainty.members, None), name)
        return read_only(np.asarray(self._uncertainty.errors(values)))


class Estimate(NamedTuple):
    """One quantity in a `FitSummary`, with the ends of its interval."""

    estimate: float
    standard_error: float
    lower: float
    upper: float


@dataclass(frozen=True, repr=False)
class FitSummary(Mapping[str, Estimate]):
    """A fit as a table. Look a row up by name, as in ``summary["weight[0]"].standard_error``."""

    title: str
    rows: dict[str, Estimate]
    level: float
    note: str
    classes: tuple[str, ...] = ()
    classification: Classification | None = None

    def __getitem__(self, name: str) -> Estimate:
        return self.rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def to_frame(self) -> Any:
        """The estimates as a DataFrame, indexed by name. It needs pandas.

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> list(fit.summary().to_frame())
        ['estimate', 'standard_error', 'lower', 'upper']
        """
        import pandas as pd

        return pd.DataFrame(self.rows.values(), list(self.rows), list(Estimate._fields))

    def __repr__(self) -> str:
        parts = self._parts()
        return "\n\n".join(part if isinstance(part, str) else text.table(*part) for part in parts)

    def _repr_html_(self) -> str:
        return text.html_page(self._parts())

    def _parts(self) -> list:
        ends = (f"{50 + side * 50 * self.level:g}%" for side in (-1, 1))
        estimates = [
            [name, *(text.number(value, row.standard_error) for value in row)]
            for name, row in list(self.rows.items())[:_SHOWN_ROWS]
        ]
        hidden = len(self.rows) - len(estimates)
        note = f"{hidden:,} more rows are in .rows. " * (hidden > 0) + self.note
        parts = [self.title, (["", "estimate", "se", *ends], estimates), note]
        if self.classification is None:
            return parts
        counts, probabilities, entropy = self.classification
        classes = [
            [name, f"{count:,.10g}", *("" if np.isnan(p) else f"{p:.3f}" for p in shares)]
            for name, count, shares in zip(self.classes, counts, probabilities, strict=True)
        ]
        return [
            *parts,
            f"Mean memberships of the rows in each likeliest class (entropy {entropy:.3f}):",
            (["class", "rows", *self.classes], classes),
        ]


def estimates(
    fitted: Ensemble,
    uncertainty: Uncertainty,
    quantities: Callable[[Ensemble], Iterator[Quantity]],
    level: float,
) -> dict[str, Estimate]:
    own = replace(fitted, parameters=take(fitted.parameters, (None, None)))
    rows = {}
    for point, spread in zip(quantities(own), quantities(uncertainty.members), strict=True):
        estimate, limits = point.draws.item(), _LIMITS.get(point.name.split("[")[0], (0, np.inf))
        ends = uncertainty.interval(estimate, spread.draws, limits, level).tolist()
        rows[point.name] = Estimate(estimate, float(uncertainty.errors(spread.draws)), *ends)
    return rows
