"""One model on one table, ready to run on some devices."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgmm.inference.batches import Stage
from jaxgmm.inference.kernel import Kernel
from jaxgmm.inference.placement import gather_from_hosts, spans_hosts
from jaxgmm.model.columns import describe_columns, on_one_host
from jaxgmm.model.coreset import coreset, coreset_size
from jaxgmm.model.covariance import STRUCTURES
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import LADDERS, Ladder
from jaxgmm.model.prior import NO_CONCENTRATION, Prior, check_shapes, standard_prior
from jaxgmm.model.problem import Problem
from jaxgmm.model.redundancy import Redundant, find_redundant
from jaxgmm.model.table import Table
from jaxgmm.numerics.arrays import take


@dataclass(frozen=True)
class Task:
    kernel: Kernel
    problem: Problem
    """Everything but the rows, which are laid out once the number of runs is known."""
    rows: Table
    """This process's rows, without the redundant columns."""
    overview: Table
    """The same on every process: the rows, or a sample from all hosts."""
    n_rows: int
    total_weight: float
    dtype: str | None
    devices: tuple[jax.Device, ...] | None
    names: tuple[str, ...] | None
    """Of all columns."""
    redundant: Redundant | None
    n_dead: int = 0

    @classmethod
    def create(
        cls,
        kernel: Kernel,
        table: Table,
        dtype: str | None = None,
        devices: tuple[jax.Device, ...] | None = None,
    ) -> "Task":
        kernel, rows = kernel.for_columns(table.names), kernel.training_rows(table)
        gather = gather_from_hosts if spans_hosts(devices) else on_one_host
        size = gather(np.array([len(rows.values), rows.total_weight])).sum(0)
        kernel.require_possible(size.max(), rows.values.shape[1])
        overview = rows
        if spans_hosts(devices):
            rows, overview = _join_hosts(kernel, rows)
        columns = describe_columns(kernel.structure, rows, overview, gather)
        redundant = None
        if not kernel.has_own_scale and "means" not in (kernel.fixed or {}):
            redundant = find_redundant(kernel.structure, columns, rows, overview, gather)
        if redundant is not None:
            kept = np.flatnonzero(~redundant.is_dropped)
            kernel, columns = _of_columns(kernel, redundant), take(columns, kept)
            narrow = rows.of_columns(kept)
            rows, overview = narrow, narrow if overview is rows else overview.of_columns(kept)
        problem = kernel.make_problem(overview, columns)
        facts = int(size[0]), float(size[1]), dtype, devices, table.names, redundant
        return cls(kernel, problem, rows, overview, *facts)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"devices": None}  # they belong to this process

    @property
    def n_alive(self) -> int:
        return self.kernel.n_components - self.n_dead

    @property
    def n_columns(self) -> int:
        """Without the redundant ones."""
        return self.rows.values.shape[1]

    @property
    def log_likelihood_offset(self) -> float:
        return 0.0 if self.redundant is None else self.redundant.log_likelihood

    @property
    def step_cost(self) -> float:
        """Rough nanoseconds for one step of one run on all rows."""
        return self.kernel.step_cost(self.n_rows, self.n_columns)

    @property
    def has_enough_weight(self) -> bool:
        """False for weights that were scaled down so far that they cannot be counts."""
        return self.total_weight >= min(self.n_parameters, self.n_rows / 4)

    @property
    def n_parameters(self) -> int:
        """A redundant column has one regression for all components."""
        own = replace(self.kernel, n_components=self.n_alive).n_parameters(self.n_columns)
        return own + (0 if self.redundant is None else self.redundant.n_parameters)

    def require_enough_weight(self, purpose: str) -> None:
        if not self.has_enough_weight:
            raise ValueError(too_little_weight(self.total_weight, purpose))

    def is_small(self, n_runs: int, most_rows: int) -> bool:
        """Whether a step of all runs takes so few rows, and those are not very costly ones."""
        return n_runs * max(self.n_rows, self.step_cost / 100) < most_rows

    def read_start(self, start: Any) -> Parameters:
        return self.kernel.read_start(start, self.problem, self.names, self.redundant)

    def with_alive(self, count: int) -> "Task":
        """The model with `count` components, in this one's shapes, so nothing new compiles."""
        return replace(
            self,
            problem=self.problem_under(self.kernel.complete_prior(), count),
            n_dead=self.kernel.n_components - count,
        )

    def problem_under(self, prior: Prior | None, n_alive: int) -> Problem:
        if prior is None:
            return self.problem
        kernel, spare = self.kernel, (0, self.kernel.n_components - n_alive)
        own = standard_prior(
            prior, kernel.structure, n_alive, self.problem.columns, kernel.fixed or {}
        )
        concentration = np.pad(own.initial.concentration, spare, constant_values=NO_CONCENTRATION)
        initial = own.initial.reordered(np.arange(kernel.n_components) % n_alive)
        initial = initial._replace(concentration=concentration)
        own = own._replace(mean=np.pad(own.mean, (spare, (0, 0)), "edge"), initial=initial)
        return self.problem._replace(prior=own)

    def stage(self, n_runs: int, ladder: Ladder | None = None) -> Stage:
        return Stage(
            self.kernel, self.problem, self.rows, n_runs, self.ladder(n_runs, ladder), self.devices
        )

    def ladder(self, n_runs: int, preferred: Ladder | None = None) -> Ladder:
        """The user's dtype overrides `preferred`, which overrides the kernel's own."""
        if self.dtype is not None:
            return LADDERS[self.dtype]
        is_small = self.is_small(n_runs, 2**14)
        return preferred or (
            self.kernel.small_run_ladder if is_small else self.kernel.large_run_ladder
        )


def too_little_weight(total_weight: float, purpose: str) -> str:
    return (
        f"sample_weight counts rows, and its total of {total_weight:.3g} is too small for "
        f"{purpose} with this model. Rescale it to sum to the number of observations, as with "
        "sample_weight / sample_weight.mean()."
    )


def _of_columns(kernel: Kernel, redundant: Redundant) -> Kernel:
    if (prior := kernel.prior) is None:
        return kernel
    check_shapes(prior, kernel.structure, kernel.n_components, len(redundant.is_dropped))
    mean = prior.mean[..., ~redundant.is_dropped] if np.ndim(prior.mean) else prior.mean
    return replace(kernel, prior=replace(prior, mean=mean))


def _join_hosts(kernel: Kernel, rows: Table) -> tuple[Table, Table]:
    """Rows of one form on every host, and a sample from all of them."""
    if not kernel.can_share_rows:
        raise ValueError('This method needs all rows on one host; method="blocked" does not.')
    count, n_columns = rows.values.shape
    facts = [n_columns, rows.weights is not None, rows.labels is not None, rows.has_gaps]
    facts = gather_from_hosts(np.array(facts, int))
    if np.ptp(facts[:, 0]):
        raise ValueError(f"The hosts' rows have different numbers of columns: {facts[:, 0]}.")
    weighted, labelled, gappy = facts[:, 1:].any(0)
    filled = replace(
        rows,
        weights=np.ones(count) if rows.weights is None else rows.weights,
        labels=np.full(count, -1, np.int32) if rows.labels is None else rows.labels,
    )
    size = coreset_size(kernel.structure, kernel.n_components, n_columns) // len(facts) + 1
    units = describe_columns(STRUCTURES["diag"], rows).units
    sample = coreset(filled, size, units, np.array([0, jax.process_index()], np.uint32))
    assert sample.weights is not None
    slots = np.arange(2 * size)
    weights = np.where(slots < len(sample.values), rows.total_weight / sample.total_weight, 0)
    padded = sample.take(slots % len(sample.values))
    parts = gather_from_hosts((padded.values, weights * padded.weights, padded.labels))
    values, weights, labels = (
        part.reshape(-1, *part.shape[2:])[parts[1].ravel() > 0] for part in parts
    )
    overview = Table(values, rows.names, weights / weights.mean(), labels if labelled else None)
    rows = Table(
        rows.values,
        rows.names,
        filled.weights if weighted else None,
        filled.labels if labelled else None,
        bool(gappy),
    )
    return rows, overview
