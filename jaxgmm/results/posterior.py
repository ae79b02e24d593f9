"""The result of sampling."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np

from jaxgmm.analysis import criteria, partitions
from jaxgmm.analysis.alignment import find_cluster_orders, find_orders
from jaxgmm.analysis.convergence import Convergence
from jaxgmm.analysis.diagnosis import ConvergenceWarning, Diagnosis, diagnose, quick_faults
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.least_loss import LOSSES
from jaxgmm.analysis.quantities import (
    Quantity,
    component_quantities,
    density_probes,
    group_differences,
    group_quantities,
    largest_groups,
    only_where,
    read_quantities,
)
from jaxgmm.data.validation import as_choice, as_count
from jaxgmm.kernels.gibbs import Sweep, Transition
from jaxgmm.numerics.arrays import take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.results import arviz_export, schema
from jaxgmm.results.mixture import Mixture, average_of, mixture_of
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.results.notes import (
    describe_counts,
    describe_occupancy,
    describe_prior,
    describe_reading,
    likeliest_count,
)
from jaxgmm.results.result import read_only
from jaxgmm.results.summary import Summary, measure
from jaxgmm.runs.methods import prior_function
from jaxgmm.runs.sampling import resume_sampling
from jaxgmm.runs.trace import Latest, Trace
from jaxgmm.runtime.progress import showing
from jaxgmm.runtime.run import Run
from jaxgmm.shapes import Bool, Float, Int, NDArray


class Posterior(Mixtures):
    """Posterior draws, with components aligned across draws and chains on first use.

    Components that are pinned by `init`, the prior, `fixed` or `labels` keep their places.
    """

    kind = "posterior"

    def __init__(self, run: Run, trace: Trace) -> None:
        self._narrow = Ensemble.of_run(run, trace.draws.parameters)
        super().__init__(self._narrow.of_whole_table(run), run.table.names)
        self._run, self._trace, self._predictive = run, trace, trace.draws.predictive
        if run.redundant is not None and self._predictive is not None:
            self._predictive = run.redundant.widen_predictive(run.model.structure, self._predictive)

    @property
    def method(self) -> str:
        """ "blocked", "collapsed" or "hmc"."""
        return self._run.algorithm.traits.method

    @property
    def covariance_type(self) -> str:
        """As it was given to `gm.sample`."""
        return self._run.options.covariance_type

    @property
    def thin(self) -> int:
        """Steps for each kept draw."""
        return self._trace.thin

    @property
    def n_warmup(self) -> int:
        """Steps that each chain discarded first."""
        return int(self._trace.checkpoint.step) - self.n_draws * self.thin

    @cached_property
    def log_likelihood(self) -> Float[NDArray, "C S"]:
        """Total over the rows at each draw, with unknown labels summed out."""
        return read_only(self._trace.draws.log_likelihood + self._run.log_likelihood_offset)

    @cached_property
    def n_components_drawn(self) -> Int[NDArray, "C S"]:
        """K in each draw, counting empty components. It varies if a range was given."""
        return read_only(self._trace.draws.parameters.alive.sum(-1))

    @cached_property
    def n_occupied(self) -> Int[NDArray, "C S"]:
        """How many components hold at least one row in each draw."""
        return read_only(self._trace.draws.occupied.sum(-1))

    @cached_property
    def occupied(self) -> Bool[NDArray, "C S K"]:
        """Which components hold rows. An empty one's parameters are a draw from the prior."""
        occupied = self._trace.draws.occupied
        return read_only(
            occupied if self._orders is None else np.take_along_axis(occupied, self._orders, 2)
        )

    @property
    def divergences(self) -> Int[NDArray, " C"]:
        """For HMC: how many kept moves of each chain diverged."""
        return self._transition.diverging.sum(1)

    @property
    def acceptance(self) -> Float[NDArray, " C"]:
        """For HMC: each chain's mean acceptance probability."""
        return self._transition.acceptance.mean(1)

    def diagnose(self) -> Diagnosis:
        """R-hat, effective sample sizes and trapped chains, with a verdict in plain words.

        Returns
        -------
        Diagnosis

        Examples
        --------
        >>> post.diagnose().ok
        True
        """
        return self.summary().diagnosis

    def summary(self) -> Summary:
        """A table of the occupied components, with intervals, the prior and the verdict.

        Returns
        -------
        Summary

        Examples
        --------
        >>> round(post.summary()["weight[0]"].mean, 1)
        0.5
        """
        return self._summary

    def summarise(self, values: Any) -> Summary:
        """Intervals, R-hat and effective sample sizes for functions of the parameters.

        Parameters
        ----------
        values : array of shape (chains, draws, ...), or dict of them by name
            Such as ``{"gap": post.means[..., 1, :] - post.means[..., 0, :]}``. NaN marks a draw
            to leave out.

        Returns
        -------
        Summary

        Examples
        --------
        >>> gap = post.means[..., 1, 0] - post.means[..., 0, 0]
        >>> round(post.summarise({"gap": gap})["gap"].mean)
        5
        """
        return self._summary_of(read_quantities(values, self._ensemble.shape))

    def group_summary(self, groups: Any = None) -> Summary:
        """Each group's weights, with intervals and diagnostics.

        Parameters
        ----------
        groups : label or sequence of labels, optional
            By default, all.

        Returns
        -------
        Summary

        Examples
        --------
        >>> grouped = gm.sample(x, 2, groups=["u"] * 60 + ["v"] * 40, n_draws=200)
        >>> len(grouped.group_summary())
        4
        """
        numbers = self.group_numbers(groups)
        return self._summary_of(group_quantities(self._aligned, numbers, self._shown))

    def group_difference(self, first: Any, second: Any) -> Summary:
        """For each component, its weight in the first group less that in the second.

        Parameters
        ----------
        first, second : labels

        Returns
        -------
        Summary

        Examples
        --------
        >>> grouped = gm.sample(x, 2, groups=["u"] * 60 + ["v"] * 40, n_draws=200)
        >>> (grouped.group_difference("u", "v").to_frame()["2.5%"] > 0).tolist()
        [True, False]
        """
        numbers = self.group_numbers([first, second])
        return self._summary_of(group_differences(self._aligned, numbers, self._shown))

    def quantities(self) -> Any:
        """Iterate over the summary's quantities; each has a `name` and `draws` by chain.

        Returns
        -------
        iterator of Quantity

        Examples
        --------
        >>> next(post.quantities()).name
        'log_likelihood'
        """
        shown, largest = self._shown, largest_groups(self._run.table)
        own = component_quantities(self._aligned, self.occupied, self.fitted_labels, shown)
        if self._run.model.learns_count:
            own = (q if q.component is None else only_where(q, self._is_typical) for q in own)
        return chain(self._label_free, own, group_quantities(self._aligned, largest, shown))

    def average(self) -> Mixture:
        """The mixture of the mean parameters, over the draws in which each component holds rows.

        For an unknown K, it has the likeliest number of clusters, and describes those draws.

        Returns
        -------
        Mixture

        Examples
        --------
        >>> post.average().weights.round(1)
        array([0.5, 0.5])
        """
        ensemble, occupied = self._aligned, self.occupied
        if self._run.model.learns_count:
            ensemble, occupied = (
                ensemble.pick(np.flatnonzero(self._is_typical)),
                occupied[self._is_typical],
            )
            clusters = np.arange(max(likeliest_count(self.n_occupied), 1))
            ensemble = ensemble.of_components(np.tile(clusters, (ensemble.size, 1)))
            occupied = occupied[:, clusters]
        return average_of(ensemble, occupied, self.columns)

    def draw(self, chain: int, index: int) -> Mixture:
        """One draw of one chain.

        Parameters
        ----------
        chain, index : int
            Negative ones count from the end.

        Returns
        -------
        Mixture

        Examples
        --------
        >>> post.draw(0, -1).means.shape
        (2, 2)
        """
        one = replace(self._aligned, parameters=take(self._aligned.parameters, (chain, index)))
        return mixture_of(one, self.column_labels)

    def coclustering(self, rows: Any = None) -> Float[NDArray, "N N"]:
        """Probability that two of the fitted rows share a component. `rows` indexes a subset.

        Parameters
        ----------
        rows : indices, slice or mask, optional

        Returns
        -------
        array of shape (N, N)

        Examples
        --------
        >>> post.coclustering([0, 1, 99])[0].round(1)
        array([1., 1., 0.])
        """
        table = self._run.table
        if rows is not None:
            table = table.take(np.atleast_1d(np.arange(len(table.values))[rows]))
        return partitions.coclustering(self._ensemble, table)

    def partition(self, *, loss: str = "vi") -> Int[NDArray, " N"]:
        """A cluster for each fitted row, of least expected `"vi"` or `"binder"` loss.

        Noise is -1.

        Parameters
        ----------
        loss : {"vi", "binder"}

        Returns
        -------
        array of shape (N,)

        Examples
        --------
        >>> np.bincount(post.partition())
        array([50, 50])
        """
        term = as_choice(loss, "loss", LOSSES)
        return partitions.partition(self._aligned, self._run.table, term)

    def to_arviz(self, *, log_likelihood: bool = False) -> Any:
        """For ArviZ. `log_likelihood=True` adds the pointwise values that `az.loo` needs.

        Parameters
        ----------
        log_likelihood : bool

        Returns
        -------
        xarray.DataTree

        Examples
        --------
        >>> post.to_arviz().posterior["weights"].dims
        ('chain', 'draw', 'component')
        """
        table, pointwise = self._run.table, None
        if log_likelihood:
            table = table.informative()
            require_memory(
                8 * self._ensemble.size * table.total_weight,
                "The pointwise log-likelihood",
                "Keep fewer draws.",
            )
            if table.weights is not None:
                table = table.written_out()
            pointwise = criteria.pointwise_log_likelihood(self._ensemble, table)
        family, values = self._ensemble.parameters.family, self.family_values
        name = "covariances" if self.family == "gaussian" else "scales"
        parameters = {"weights": self.weights, "means": self.means, name: self.scales}
        parameters |= {field: values[field] for field in family.estimated_fields}
        if self.groups is not None:
            parameters |= {n: getattr(self, n) for n in ("group_weights", "group_concentration")}
        return arviz_export.export(
            parameters,
            self._trace.draws._replace(log_likelihood=self.log_likelihood),
            self.fitted_labels,
            table.values,
            pointwise,
            self.groups,
        )

    def resume(self, n_draws: int, *, progress: bool | None = None) -> "Posterior":
        """A new posterior with `n_draws` more in each chain, as if the run had never stopped.

        Parameters
        ----------
        n_draws : int
        progress : bool, optional

        Returns
        -------
        Posterior

        Examples
        --------
        >>> post.resume(100).n_draws - post.n_draws
        100
        """
        n_draws, latest = as_count(n_draws, "n_draws"), Latest()
        try:
            with showing(progress):
                trace = resume_sampling(self._run, self._trace, n_draws, latest.report)
        except KeyboardInterrupt:
            trace = latest.with_draws() or self._trace
            if trace.n_draws == self.n_draws:
                raise
        return Posterior(self._run, trace).checked(self.n_draws + n_draws)

    def plain_faults(self) -> list[str]:
        """What a cheap look shows to be wrong; `diagnose` looks at everything.

        :meta private:
        """
        return quick_faults(self._trace.draws, self._n_parameters, self._trace.agreement)

    def checked(self, n_wanted: int, stacklevel: int = 3) -> Self:
        """Warn of an interruption, and of whatever a cheap look shows to be wrong.

        :meta private:
        """
        if self.n_draws < n_wanted:
            message = (
                f"Interrupted after {self.n_draws:,} of {n_wanted:,} draws. "
                f"resume({n_wanted - self.n_draws}) finishes the run."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
        if faults := self.plain_faults():
            warnings.warn(
                " ".join(faults) + " See diagnose().", ConvergenceWarning, stacklevel=stacklevel
            )
        return self

    def _parts(self) -> list:
        return [
            f"Posterior: {self._size()}, {self.covariance_type} "
            f"covariances, {self._run.total_weight:,.10g} rows\n"
            f"{self._length()} by {self.method} sampling, log-likelihood "
            f"{self.log_likelihood.mean():.2f} (sd {self.log_likelihood.std():.2f})"
        ]

    @property
    def _n_parameters(self) -> int:
        run = self._run
        count = self.n_components_drawn.mean().round() if run.model.learns_count else run.n_alive
        return run.model.n_parameters(int(count))

    @property
    def _label_free(self) -> list[Quantity]:
        counts = {"n_components": self.n_components_drawn, "n_occupied": self.n_occupied}
        values = {"log_likelihood": self.log_likelihood} | (
            counts if self._run.model.learns_count else {}
        )
        if self.groups is not None:
            values["group_concentration"] = self.group_concentration
        return [Quantity(name, draws.astype(float)) for name, draws in values.items()]

    @cached_property
    def _is_typical(self) -> Bool[NDArray, "C S"]:
        """The draws whose components are described: for an unknown K, those with the likeliest
        number of clusters."""
        is_likeliest = self.n_occupied == likeliest_count(self.n_occupied)
        return is_likeliest | (not self._run.model.learns_count)

    @property
    def _shown(self) -> list[int]:
        """The components that usually hold rows."""
        return np.flatnonzero(self.occupied[self._is_typical].mean(0) >= 0.5).tolist()

    def _summary_of(self, quantities: Iterable[Quantity]) -> Summary:
        convergences, rows = measure(quantities, self._ensemble.size, self._start_order)
        return Summary(repr(self), rows, [], self._diagnosed(convergences, list(rows)))

    @property
    def _start_order(self) -> Int[NDArray, " C"]:
        agreement = self._trace.agreement
        return np.arange(self.n_chains) if agreement is None else agreement.order

    def _diagnosed(self, convergences: dict[str, Convergence], label_free: list[str]) -> Diagnosis:
        trace = self._trace
        return diagnose(convergences, label_free, trace.draws, self._n_parameters, trace.agreement)

    def _size(self) -> str:
        return "up to " * self._run.model.learns_count + super()._size()

    @property
    def _transition(self) -> Transition:
        if self._trace.draws.transition is None:
            raise AttributeError('Only method="hmc" has divergences and acceptance rates.')
        return self._trace.draws.transition

    @cached_property
    def _orders(self) -> Int[NDArray, "C S K"] | None:
        exchangeable = self._run.model.exchange_classes
        if len(set(exchangeable)) == self.n_components:
            return None
        occupied = self._trace.draws.occupied
        draws = self._narrow.as_measured(self._run.model)
        if self._run.model.learns_count:
            return find_cluster_orders(draws, occupied, self.log_likelihood, self._is_typical)
        return find_orders(draws, occupied, self.log_likelihood, exchangeable, self._trace.init)

    @cached_property
    def _aligned(self) -> Ensemble:
        return (
            self._ensemble if self._orders is None else self._ensemble.of_components(self._orders)
        )

    @cached_property
    def _summary(self) -> Summary:
        run, trace = self._run, self._trace
        probes = density_probes(self._narrow.as_measured(run.model), run.overview.values)
        convergences, rows = measure(
            chain(probes, self.quantities()), self._ensemble.size, self._start_order
        )
        diagnosis = self._diagnosed(convergences, [q.name for q in probes + self._label_free])
        if run.model.learns_count:
            notes = describe_counts(self.n_components_drawn, self.n_occupied, self.n_components)
        else:
            notes = describe_occupancy(self.occupied)
        if prior_function(run) is not None:
            notes.append("Prior: a NumPyro function.")
        else:
            notes.append(
                describe_prior(run.model, run.columns.units, trace.checkpoint.states.hyper)
            )
        notes += describe_reading(run, self.fitted_labels)
        return Summary(repr(self), dict(list(rows.items())[len(probes) :]), notes, diagnosis)

    def _contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        run = self._run
        assert isinstance(run.algorithm, Sweep)
        options = {"n_components": self.n_components, "covariance_type": self.covariance_type}
        settings = {
            "method": self.method,
            "options": options | schema.OPTIONS[self.method].store(run.algorithm),
            "prior_is_function": prior_function(run) is not None,
            "thin": self._trace.thin,
            "dtype": run.dtype,
            "n_rows": run.n_rows,
            "total_weight": float(run.total_weight),
        }
        if (transform := run.table.transform) is not None:
            settings["log_jacobian"] = run.log_jacobian
        return settings, {
            "transform": transform and schema.TRANSFORM.store(transform),
            "x": run.table.values,
            **run.table.extras,
            "group_labels": run.table.groups,
            "model": schema.store_model(run.model, run.columns),
            "redundant": run.redundant and schema.REDUNDANT.store(run.redundant),
            **schema.trace_of(self.method, run.algorithm.state_type, self._trace.thin).store(
                self._trace
            ),
        }
