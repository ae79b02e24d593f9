"""The result of EM."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgmm.analysis import criteria
from jaxgmm.analysis.alignment import usual_order
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.merging import merge
from jaxgmm.analysis.quantities import (
    Quantity,
    component_quantities,
    group_differences,
    group_quantities,
    largest_groups,
)
from jaxgmm.analysis.uncertainty import Uncertainty
from jaxgmm.data.table import Table
from jaxgmm.data.validation import as_choice, as_count, as_key, as_number
from jaxgmm.results import schema, text
from jaxgmm.results.distribution import Distribution
from jaxgmm.results.fit_summary import FitSummary, StandardErrors, estimates
from jaxgmm.results.merging import Merging
from jaxgmm.results.mixture import Mixture
from jaxgmm.runs.fitting import Fitting, Optimum
from jaxgmm.runtime.progress import showing
from jaxgmm.runtime.run import too_little_weight
from jaxgmm.shapes import Float, NDArray


class Fit(Mixture):
    """The estimate at the optimum that holds the most posterior mass.

    Attributes
    ----------
    log_likelihood : float
        Total over the rows, at the returned parameters.
    regularised : bool
        True where no sound maximum-likelihood optimum was there to return. The parameters are
        then the posterior mean under the default prior; or, if only constant or dependent columns
        stood in the way, the optimum for the other columns.
    history : array of shape (n_iter + 1,)
        The objective at the start and after each step: the log-likelihood plus, for MAP, the log
        prior density up to a constant.
    n_restarts : int
        How many restarts reached this optimum.
    converged : bool
    n_parameters, n_rows
        As BIC counts them.
    covariance_type : str
    columns : tuple of str, or None
    """

    kind = "fit"
    _source: tuple[Fitting, Optimum] | None = None
    """The rows and options, and the estimate in the components' final order. No file holds them."""

    def __init__(
        self,
        ensemble: Ensemble,
        columns: tuple[str, ...] | None,
        *,
        covariance_type: str,
        log_likelihood: float,
        history: NDArray,
        converged: bool,
        n_parameters: int,
        n_rows: float,
        n_restarts: int,
        regularised: bool,
        weights_are_counts: bool,
        group_term: float | None = None,
        runners_up: tuple["Fit", ...] = (),
    ) -> None:
        Distribution.__init__(self, ensemble, columns)
        self.covariance_type = covariance_type
        self.log_likelihood, self.history = float(log_likelihood), history
        self.converged, self.n_parameters = bool(converged), int(n_parameters)
        self.n_rows, self.n_restarts = float(n_rows), int(n_restarts)
        self.regularised, self._weights_are_counts = bool(regularised), bool(weights_are_counts)
        self._runners_up = runners_up
        self._group_term = group_term
        """What integrating the groups' weights out adds to the log-likelihood."""

    @classmethod
    def from_optima(
        cls, fitting: Fitting, optima: list[Optimum], keeps_order: bool = False
    ) -> "Fit":
        """:meta private:"""
        run, fitting = fitting.run, replace(fitting, needs_bound=False, searches=None, hint=None)
        size, offset = run.n_alive, run.log_likelihood_offset
        exchangeable = np.arange(size) if keeps_order else run.model.exchange_classes[:size]

        def one(optimum: Optimum, runners_up: tuple[Fit, ...] = ()) -> Fit:
            ensemble = Ensemble.of_run(run, optimum.parameters).of_whole_table(run)
            order = usual_order(
                ensemble.parameters.means[:size], optimum.is_empty[:size], exchangeable
            )
            log_likelihood = scored = criteria.scored_log_likelihood(
                run, optimum.parameters, optimum.log_likelihood
            )
            if ensemble.groups is not None:
                log_likelihood = criteria.whole_log_likelihood(run, optimum.parameters)
            fit = cls(
                ensemble.of_components(order),
                run.table.names,
                covariance_type=run.options.covariance_type,
                log_likelihood=log_likelihood,
                history=optimum.history + offset,
                converged=optimum.converged,
                n_parameters=run.n_parameters,
                n_rows=run.total_weight,
                n_restarts=optimum.n_restarts,
                regularised=optimum.regularised or run.redundant is not None,
                weights_are_counts=run.has_enough_weight,
                group_term=None if ensemble.groups is None else float(scored - log_likelihood),
                runners_up=runners_up,
            )
            ordered = optimum.parameters.of_components(order)
            fit._source = fitting, optimum._replace(parameters=ordered)
            return fit

        return one(optima[0], tuple(map(one, optima[1:])))

    @property
    def optima(self) -> list["Fit"]:
        """This fit, then the other sound optima that were found, by their objective."""
        return [self, *self._runners_up]

    @property
    def holds_rows(self) -> bool:
        """Whether it can give standard errors, which one from a file cannot."""
        return self._source is not None

    @property
    def n_iter(self) -> int:
        """The number of EM steps in `history`."""
        return len(self.history) - 1

    @property
    def bic(self) -> float:
        """Bayesian information criterion; lower is better."""
        return self._criterion("BIC", np.log(self.n_rows))

    @property
    def aic(self) -> float:
        """Akaike information criterion; lower is better."""
        return self._criterion("AIC", 2)

    def standard_errors(
        self,
        method: str | None = None,
        *,
        n_replicates: int = 500,
        seed: Any = 0,
        progress: bool | None = None,
    ) -> StandardErrors:
        """Standard errors of the weights, means, covariances and any other parameters.

        Parameters
        ----------
        method : {"information", "bootstrap"}, optional
            By default, the observed information at a plain maximum of the likelihood, and
            otherwise the bootstrap. That resamples the rows, applies the same estimator from this
            fit onwards, and aligns the components with these.
        n_replicates, seed
            For the bootstrap.
        progress : bool, optional

        Returns
        -------
        StandardErrors

        Examples
        --------
        >>> fit.standard_errors().weights.round(2)
        array([0.05, 0.05])
        """
        with showing(progress):
            return StandardErrors(self._uncertainty(method, n_replicates, seed))

    def summary(
        self,
        method: str | None = None,
        *,
        level: float = 0.95,
        n_replicates: int = 500,
        seed: Any = 0,
        progress: bool | None = None,
    ) -> FitSummary:
        """Estimates with standard errors and confidence intervals, and a classification table.

        Parameters
        ----------
        method, n_replicates, seed, progress
            As for `standard_errors`.
        level : float

        Returns
        -------
        FitSummary

        Examples
        --------
        >>> round(fit.summary()["weight[0]"].upper, 1)
        0.6
        """
        largest, every = largest_groups(self._fitting().run.table), list(range(self.n_components))

        def quantities(each: Ensemble) -> Iterator[Quantity]:
            yield from component_quantities(each, each.parameters.alive, self.fitted_labels, every)
            yield from group_quantities(each, largest, every)

        summary = self._summary_of(quantities, method, level, n_replicates, seed, progress)
        with showing(progress):
            table = criteria.Classification.of(*self._memberships(self._fitting().run.table))
        classes = [*map(str, every), "noise"][: len(table.counts)]
        note = summary.note + f" {text.GROUPS_NOTE}" * bool(largest)
        return replace(summary, classes=tuple(classes), classification=table, note=note)

    def group_summary(self, groups: Any = None, **options: Any) -> FitSummary:
        """Each group's weights, with standard errors and intervals by the bootstrap.

        Parameters
        ----------
        groups : label or sequence of labels, optional
            By default, all.
        **options
            `level`, `n_replicates`, `seed` and `progress`, as for `summary`.

        Returns
        -------
        FitSummary

        Examples
        --------
        >>> grouped = gm.fit(x, 2, groups=["u"] * 60 + ["v"] * 40)
        >>> len(grouped.group_summary("u", n_replicates=50))
        2
        """
        numbers, every = self.group_numbers(groups), range(self.n_components)
        return self._summary_of(lambda each: group_quantities(each, numbers, every), **options)

    def group_difference(self, first: Any, second: Any, **options: Any) -> FitSummary:
        """For each component, its weight in the first group less that in the second.

        Parameters
        ----------
        first, second : labels
        **options
            As for `group_summary`.

        Returns
        -------
        FitSummary

        Examples
        --------
        >>> grouped = gm.fit(x, 2, groups=["u"] * 60 + ["v"] * 40)
        >>> gaps = grouped.group_difference("u", "v", n_replicates=50)
        >>> gaps.to_frame().estimate.round(1).tolist()
        [0.8, -0.8]
        """
        numbers, every = self.group_numbers([first, second]), range(self.n_components)
        return self._summary_of(lambda each: group_differences(each, numbers, every), **options)

    def _summary_of(
        self,
        quantities: Callable[[Ensemble], Iterator[Quantity]],
        method: str | None = None,
        level: float = 0.95,
        n_replicates: int = 500,
        seed: Any = 0,
        progress: bool | None = None,
    ) -> FitSummary:
        level = as_number(level, "level", 0, 1)
        with showing(progress):
            uncertainty = self._uncertainty(method, n_replicates, seed)
            rows = estimates(self._ensemble, uncertainty, quantities, level)
        note = "Standard errors are from the observed information."
        if uncertainty.method == "bootstrap":
            note = (
                f"Standard errors and percentiles are from {n_replicates:,} bootstrap replicates."
            )
        return FitSummary(self._title(), rows, level, note)

    def merge_components(self, x: Any = None, *, errors: Any = None, groups: Any = None) -> Merging:
        """Join components into clusters by entropy, for clusters that are not Gaussian.

        Parameters
        ----------
        x : array, list, DataFrame or Series of shape (N, D), optional
            By default, the fitted rows.
        errors, groups : optional
            Of `x`, as for `log_density`.

        Returns
        -------
        Merging

        Examples
        --------
        >>> fit.merge_components().clusters[1]
        ((0, 1),)
        """
        table = self._fitting().run.table if x is None else self._read_table(x, errors, groups)
        with showing():
            return Merging(self, merge(*self._memberships(table), self.n_components))

    def _memberships(
        self, table: Table
    ) -> tuple[Float[NDArray, "N sources"], Float[NDArray, " N"]]:
        """With the rows' weights."""
        table = table.take(~table.missing.all(1))
        return criteria.known_memberships(self._ensemble, table), table.row_weights

    def _fitting(self) -> Fitting:
        if self._source is None:
            raise ValueError(
                "A saved fit holds no rows. Fit them again from it, with the same options: "
                f"gm.fit(x, {self.n_components}, init=fit, ...)."
            )
        return replace(self._source[0], run=self._source[0].run.without_dead())

    def _uncertainty(self, method: str | None, n_replicates: int, seed: Any) -> Uncertainty:
        if method is not None:
            as_choice(method, "method", dict.fromkeys(["information", "bootstrap"]))
        n_replicates, key, fitting = (
            as_count(n_replicates, "n_replicates", 2),
            as_key(seed),
            self._fitting(),
        )
        assert self._source is not None
        run, optimum, found = fitting.run, self._source[1], None
        run.require_enough_weight("standard errors")
        is_plain = not (self.regularised or run.options.prior) and run.options.reg_covar is None
        is_plain &= self.groups is None  # whose weights are drawn towards the common ones
        if is_plain and method != "bootstrap":
            found = Uncertainty.by_information(run, optimum)
        if found is None and method == "information":
            cause = "at no maximum of the likelihood" if is_plain else "regularised"
            cause = cause if self.groups is None else "one of groups that borrow from each other"
            raise ValueError(
                f"This fit is {cause}, so the observed information does not give its errors. "
                'Use method="bootstrap".'
            )
        return found or Uncertainty.by_bootstrap(fitting, optimum, n_replicates, key)

    def _criterion(self, name: str, price: float) -> float:
        if not self._weights_are_counts:
            raise ValueError(too_little_weight(self.n_rows, name))
        return float(
            price * self.n_parameters - 2 * (self.log_likelihood + (self._group_term or 0))
        )

    def _contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        facts = list(map(schema.OPTIMUM.store, self.optima))
        arrays = [Distribution._contents(fit)[1] | {"history": fit.history} for fit in self.optima]
        return {"covariance_type": self.covariance_type, "optima": facts}, {"optima": arrays}

    def _title(self) -> str:
        facts = [f"log-likelihood {self.log_likelihood:.3f}"]
        if self._weights_are_counts:
            facts.append(f"BIC {self.bic:.3f}")
        if self.n_iter or not self.regularised:
            ending = "converged in" if self.converged else "stopped after"
            facts.append(f"{ending} {text.count(self.n_iter, 'step')}")
        found = f"reached by {text.count(self.n_restarts, 'restart')}"
        facts.append(found if self.n_restarts else "reached by splits and merges")
        note = "This fit is regularised, as maximum likelihood has no sound optimum here."
        return (
            f"Fit: {self._size()}, "
            f"{self.covariance_type} covariances, {self.n_rows:,.10g} rows\n"
            + "\n".join([", ".join(facts), *[note] * self.regularised])
        )
