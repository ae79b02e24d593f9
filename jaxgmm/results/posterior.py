"""The result of sampling."""

import warnings
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, Self

import numpy as np

from jaxgmm.analysis import criteria, partitions
from jaxgmm.analysis.alignment import find_orders, reorder
from jaxgmm.analysis.convergence import assess
from jaxgmm.analysis.diagnosis import ConvergenceWarning, Diagnosis, diagnose, quick_faults
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.quantities import Quantity, component_quantities, density_probes
from jaxgmm.inference.sampler import Transition
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.tiling import cpu_count
from jaxgmm.model.validation import as_choice, as_count
from jaxgmm.numerics.arrays import take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.numerics.programs import in_threads
from jaxgmm.results import arviz_export, schema, text
from jaxgmm.results.mixture import Mixture, mixture_of
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.results.model import read_only
from jaxgmm.results.summary import (
    Row,
    Summary,
    describe_columns,
    describe_occupancy,
    describe_prior,
)
from jaxgmm.runs.sampling import Job, Trace
from jaxgmm.shapes import Bool, Float, Int, NDArray


class Posterior(Mixtures):
    """Posterior draws, with components aligned across draws and chains on first use.

    Components that are pinned by `init`, the prior, `fixed` or `labels` keep their places.
    """

    kind = "posterior"

    def __init__(self, job: Job, trace: Trace) -> None:
        self._narrow = Ensemble.of_task(job.task, trace.draws.parameters)
        super().__init__(self._narrow.widened(job.task.redundant), job.table.names)
        self._job, self._trace, self._students = job, trace, trace.draws.students
        if job.task.redundant is not None and self._students is not None:
            self._students = job.task.redundant.widen_students(job.kernel.structure, self._students)

    @property
    def method(self) -> str:
        return self._job.kernel.method

    @property
    def covariance_type(self) -> str:
        return self._ensemble.structure.name

    @cached_property
    def log_likelihood(self) -> Float[NDArray, "C S"]:
        """Total over the rows at each draw, with unknown labels summed out."""
        return read_only(self._trace.draws.log_likelihood + self._job.task.log_likelihood_offset)

    @cached_property
    def n_occupied(self) -> Int[NDArray, "C S"]:
        """How many components hold at least one row in each draw."""
        return read_only(self._trace.draws.occupied.sum(-1))

    @cached_property
    def occupied(self) -> Bool[NDArray, "C S K"]:
        """Which components hold rows. An empty one's parameters are a draw from the prior."""
        occupied = self._trace.draws.occupied
        return read_only(occupied if self._orders is None else reorder(occupied, self._orders))

    @property
    def divergences(self) -> Int[NDArray, " C"]:
        """For HMC: how many kept moves of each chain diverged."""
        return self._transition.diverging.sum(1)

    @property
    def acceptance(self) -> Float[NDArray, " C"]:
        """For HMC: each chain's mean acceptance probability."""
        return self._transition.acceptance.mean(1)

    def diagnose(self) -> Diagnosis:
        """R-hat, effective sample sizes and trapped chains, with a verdict in plain words."""
        return self.summary().diagnosis

    def summary(self) -> Summary:
        """A table of the occupied components, with intervals, the prior and the verdict."""
        return self._summary

    def quantities(self) -> Any:
        """Iterate over the summary's quantities; each has a `name` and `draws` by chain."""
        shown = np.flatnonzero(self.occupied.mean((0, 1)) >= 0.5).tolist()
        own = component_quantities(self._aligned, self.occupied, self.column_labels, shown)
        return chain([Quantity("log_likelihood", self.log_likelihood)], own)

    def average(self) -> Mixture:
        """The mixture of the mean parameters, over the draws in which each component holds rows."""
        ensemble, used = self._aligned, self.occupied | ~self.occupied.any((0, 1))
        means = self.means.mean((0, 1), where=used[..., None])
        used |= ensemble.parameters.whitener.shape[2] == 1
        n_pieces = ensemble.parameters.means.size * self.n_features // 2**22 + 1
        total = sum(
            ensemble.pick(part)
            .covariances()
            .sum(0, where=ensemble.gather(used, part)[..., None, None])
            for part in np.array_split(np.arange(ensemble.size), n_pieces)
        )
        return Mixture(
            self.weights.mean((0, 1)),
            means,
            total / used.sum((0, 1))[:, None, None],
            columns=self.columns,
        )

    def draw(self, chain: int, index: int) -> Mixture:
        """One draw of one chain."""
        one = replace(self._aligned, parameters=take(self._aligned.parameters, (chain, index)))
        return mixture_of(one, self.column_labels)

    def coclustering(self, rows: Any = None) -> Float[NDArray, "N N"]:
        """Probability that two of the fitted rows share a component. `rows` indexes a subset."""
        table = self._job.table
        if rows is not None:
            table = table.take(np.atleast_1d(np.arange(len(table.values))[rows]))
        return partitions.coclustering(self._ensemble, table)

    def partition(self, *, loss: str = "vi") -> Int[NDArray, " N"]:
        """A cluster for each fitted row, of least expected `"vi"` or `"binder"` loss."""
        term = as_choice(loss, "loss", partitions.LOSSES)
        return partitions.partition(self._aligned, self._job.table, term)

    def to_arviz(self, *, log_likelihood: bool = False) -> Any:
        """For ArviZ. `log_likelihood=True` adds the pointwise values that `az.loo` needs."""
        table, pointwise = self._job.table, None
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
        parameters = self.weights, self.means, self.covariances
        return arviz_export.export(
            parameters,
            self._trace.draws._replace(log_likelihood=self.log_likelihood),
            self.column_labels,
            table.values,
            pointwise,
        )

    def resume(self, n_draws: int, *, progress: bool | None = None) -> "Posterior":
        """A new posterior with `n_draws` more in each chain, as if the run had never stopped."""
        n_draws = as_count(n_draws, "n_draws")
        trace = self._job.resume(self._trace, n_draws, progress)
        return Posterior(self._job, trace).checked(self.n_draws + n_draws)

    def plain_faults(self) -> list[str]:
        """What a cheap look shows to be wrong; `diagnose` looks at everything."""
        return quick_faults(self._trace.draws, self._n_parameters, self._trace.ancestry)

    def checked(self, n_wanted: int) -> Self:
        """Warn of an interruption, and of whatever a cheap look shows to be wrong."""
        if self.n_draws < n_wanted:
            message = (
                f"Interrupted after {self.n_draws:,} of {n_wanted:,} draws. "
                f"resume({n_wanted - self.n_draws}) finishes the run."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        if faults := self.plain_faults():
            warnings.warn(" ".join(faults) + " See diagnose().", ConvergenceWarning, stacklevel=3)
        return self

    def __repr__(self) -> str:
        return (
            f"Posterior: {text.size(self.n_components, self.n_features)}, {self.covariance_type} "
            f"covariances, {self._job.task.total_weight:,.10g} rows\n"
            f"{self._length()} by {self.method} sampling, log-likelihood "
            f"{self.log_likelihood.mean():.2f} (sd {self.log_likelihood.std():.2f})"
        )

    @property
    def _n_parameters(self) -> int:
        return self._job.kernel.n_parameters(self._job.task.n_columns)

    @property
    def _transition(self) -> Transition:
        if self._trace.draws.transition is None:
            raise AttributeError('Only method="hmc" has divergences and acceptance rates.')
        return self._trace.draws.transition

    @cached_property
    def _orders(self) -> Int[NDArray, "C S K"] | None:
        kinds = self._job.task.problem.kinds
        kinds = np.zeros(self.n_components, int) if kinds is None else kinds
        if len(set(kinds)) == self.n_components:
            return None
        occupied = self._trace.draws.occupied
        return find_orders(self._narrow, occupied, self.log_likelihood, kinds, self._trace.init)

    @cached_property
    def _aligned(self) -> Ensemble:
        if (orders := self._orders) is None:
            return self._ensemble
        parameters = Parameters(*(reorder(values, orders) for values in self._ensemble.parameters))
        return replace(self._ensemble, parameters=parameters)

    @cached_property
    def _summary(self) -> Summary:
        job, trace = self._job, self._trace
        order = np.arange(self.n_chains) if trace.ancestry is None else trace.ancestry.order
        probes = density_probes(self._narrow, job.task.overview.values)

        def measure(quantity: Quantity) -> tuple:
            convergence = assess(quantity.draws, order)
            return quantity.name, convergence, Row.of(quantity, convergence)

        pending, measured = chain(probes, self.quantities()), []
        while batch := list(islice(pending, 2 * cpu_count())):
            measured += in_threads(measure, batch, cpu_count())
        label_free = ["log_likelihood", *(probe.name for probe in probes)]
        convergences = {name: convergence for name, convergence, _ in measured}
        diagnosis = diagnose(
            convergences, label_free, trace.draws, self._n_parameters, trace.ancestry
        )
        notes = describe_occupancy(self.occupied)
        if job.kernel.prior_is_function:
            notes.append("Prior: a NumPyro function.")
        else:
            notes.append(
                describe_prior(
                    job.kernel.structure, job.task.problem, trace.checkpoint.states.hyper
                )
            )
        notes += describe_columns(job.task, self.column_labels)
        return Summary(
            repr(self), {name: row for name, _, row in measured[len(probes) :]}, notes, diagnosis
        )

    def _contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        job, task = self._job, self._job.task
        settings = {
            "method": self.method,
            "options": schema.OPTIONS[self.method].store(job.kernel),
            "prior_is_function": job.kernel.prior_is_function,
            "thin": job.thin,
            "dtype": task.dtype,
            "n_rows": task.n_rows,
            "total_weight": float(task.total_weight),
        }
        rows = {
            "x": job.table.values,
            "sample_weight": job.table.weights,
            "labels": job.table.labels,
        }
        model = {
            "model": schema.MODEL.store(task.problem),
            "redundant": task.redundant and schema.REDUNDANT.store(task.redundant),
        }
        run = schema.run_of(self.method, job.kernel.state_type).store(self._trace)
        return settings, rows | model | run
