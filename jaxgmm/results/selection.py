"""A comparison of models."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.analysis.criteria import Indices
from jaxgmm.model.covariance_types import read_type
from jaxgmm.results import text
from jaxgmm.results.fit import Fit
from jaxgmm.results.posterior import Posterior

_MOST_SHOWN, _BEST_SHOWN = 40, 10


class Criterion(NamedTuple):
    title: str
    sign: int
    """1 if higher is better, -1 if lower."""
    decisive_gap: float
    """A lead smaller than this, beyond its error, settles nothing."""


# Odds of 20 to 1 are 3 on the log scale, and 6 on BIC's.
CRITERIA = {
    "bic": Criterion("BIC", -1, 6),
    "icl": Criterion("ICL", -1, 6),
    "loo": Criterion("leave-one-out log density", 1, 1),
    "evidence": Criterion("log evidence", 1, 3),
}


class Candidate(NamedTuple):
    """One model in a `Selection`."""

    covariance_type: str
    n_components: int
    score: float
    """NaN if the model could not be fitted."""
    error: float = np.nan
    """The standard error of the score's difference from the best one's. For BIC and ICL, how much
    better a score another search might well find."""
    regularised: bool = False
    """Whether maximum likelihood had no sound optimum, so that BIC says little."""
    indices: Indices | None = None
    """For BIC and ICL."""


@dataclass(frozen=True, repr=False)
class Selection:
    """What `select` found.

    Attributes
    ----------
    criterion : str
    best : Fit or Posterior
        The chosen model: a `Fit` for BIC and ICL, a `Posterior` otherwise.
    candidates : list of Candidate
    choice : Candidate
    """

    criterion: str
    candidates: list[Candidate]
    choice: Candidate
    best: Fit | Posterior
    lags: list[float]
    """How far each candidate is judged to lie behind the choice, in the criterion's units."""

    @property
    def n_components(self) -> int:
        """The chosen K."""
        return self.choice.n_components

    @property
    def covariance_type(self) -> str:
        """The chosen type."""
        return self.choice.covariance_type

    @property
    def conjugate_type(self) -> str:
        """The chosen type if it can be sampled, or else the nearest that contains it and can."""
        form = read_type(self.covariance_type)
        return self.covariance_type if form.is_conjugate else form.conjugate.name

    @property
    def scores(self) -> dict[int, float]:
        """By number of components, for the chosen covariance type."""
        return {
            c.n_components: c.score
            for c in self.candidates
            if c.covariance_type == self.covariance_type
        }

    @property
    def errors(self) -> dict[int, float]:
        """Of each score's difference from the best one, like `scores`."""
        return {
            c.n_components: c.error
            for c in self.candidates
            if c.covariance_type == self.covariance_type
        }

    @property
    def rivals(self) -> list[Candidate]:
        """Other models that the data do not rule out. Those equal to the choice do not count."""
        gap = CRITERIA[self.criterion].decisive_gap
        return [
            c
            for c, lag in zip(self.candidates, self.lags, strict=True)
            if c is not self.choice
            and lag < gap + 2 * np.nan_to_num(c.error)
            and not (
                c.n_components == self.n_components
                and np.isclose(c.score, self.choice.score, rtol=1e-7)
            )
        ]

    @property
    def settled(self) -> bool:
        """Whether the data clearly favour the choice."""
        return not self.rivals

    @property
    def verdict(self) -> str:
        """The conclusion, in words."""
        several_types = len({c.covariance_type for c in self.candidates}) > 1

        def named(c: Candidate) -> str:
            return f"K={c.n_components}" + f" ({c.covariance_type})" * several_types

        verdict = f"The data clearly favour {named(self.choice)}."
        if self.rivals:
            verdict = (
                f"The data do not settle the question: {named(self.choice)} comes first, "
                f"but is not clearly better than {text.listing(list(map(named, self.rivals)), 8)}."
            )
        if len(self.scores) > 1 and self.n_components == max(self.scores):
            verdict += " It is the largest K tried, so a larger one may score better still."
        if any(np.isnan(c.score) for c in self.candidates):
            verdict += " A model without a score has too few rows, or showed no sound optimum."
        if any(c.regularised for c in self.candidates):
            verdict += " A regularised fit's score can mislead, so its posterior mass counts too."
        return verdict

    def to_frame(self) -> Any:
        """A DataFrame with a row for each model. It needs pandas.

        Returns
        -------
        DataFrame
            The columns are `covariance_type`, `n_components`, `score`, `error`, `regularised` and
            `best`. BIC and ICL add `log_likelihood`, `n_parameters`, `aic`, `bic`, `sabic`, `icl`,
            `entropy` (1 where memberships are certain) and `smallest_class` (a share of the rows).

        Examples
        --------
        >>> result = gm.select(x, [1, 2], covariance_type="full")
        >>> result.to_frame().n_parameters.tolist()
        [5, 11]
        """
        import pandas as pd

        def row(c: Candidate) -> dict[str, Any]:
            model = {"covariance_type": c.covariance_type, "n_components": c.n_components}
            scores = {"score": c.score, "error": c.error, "regularised": c.regularised}
            indices = c.indices._asdict() if c.indices else {}
            return {**model, **indices, **scores, "best": c is self.choice}

        return pd.DataFrame(map(row, self.candidates))

    def __repr__(self) -> str:
        return f"{self._title()}\n\n{text.table(*self._cells())}\n\n{self.verdict}"

    def _repr_html_(self) -> str:
        return text.html_page([self._title(), self._cells(), self.verdict])

    def _title(self) -> str:
        title, sign, _ = CRITERIA[self.criterion]
        title = f"Selection by {title} ({'higher' if sign > 0 else 'lower'} is better)"
        if (shown := len(self._shown())) < len(self.candidates):
            title += f": the best {shown} of {len(self.candidates):,} models; to_frame() has all"
        return title

    def _shown(self) -> list[Candidate]:
        if len(self.candidates) <= _MOST_SHOWN:
            return self.candidates
        order = np.lexsort(np.array([self.lags, [c is not self.choice for c in self.candidates]]))
        return [self.candidates[position] for position in order[:_BEST_SHOWN]]

    def _cells(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [c.covariance_type, str(c.n_components)]
            + [
                "" if np.isnan(v) else f"{v:.2f}"
                for v in (c.score, c.score - self.choice.score, c.error)
            ]
            + [", ".join(["best"] * (c is self.choice) + ["regularised"] * c.regularised)]
            for c in self._shown()
        ]
        return ["covariances", "K", "score", "difference", "error", ""], rows
