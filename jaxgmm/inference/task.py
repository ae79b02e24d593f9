"""One model on one table, ready to run on some devices."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxgmm.inference.driver import Driver
from jaxgmm.inference.kernel import Kernel
from jaxgmm.inference.placement import gather_from_hosts, place, spans_hosts
from jaxgmm.inference.pool import pool_size, sample_rows
from jaxgmm.inference.search import Search
from jaxgmm.model.columns import Moments, column_moments, describe_columns
from jaxgmm.model.covariance import STRUCTURES
from jaxgmm.model.precision import LADDERS, Ladder
from jaxgmm.model.prior import NO_CONCENTRATION
from jaxgmm.model.problem import Problem
from jaxgmm.model.table import Table
from jaxgmm.numerics import random


@dataclass(frozen=True)
class Task:
    kernel: Kernel
    problem: Problem
    """Everything but the rows, which are laid out once the number of runs is known."""
    rows: Table
    """This process's rows."""
    overview: Table
    """The same on every process: the rows, or a sample from all hosts."""
    n_rows: int
    total_weight: float
    dtype: str | None
    devices: tuple[jax.Device, ...] | None
    n_dead: int = 0

    @classmethod
    def create(
        cls,
        kernel: Kernel,
        table: Table,
        dtype: str | None = None,
        devices: tuple[jax.Device, ...] | None = None,
    ) -> "Task":
        rows = kernel.training_rows(table)
        if not spans_hosts(devices):
            return cls(
                kernel,
                kernel.make_problem(rows),
                rows,
                rows,
                len(rows.values),
                rows.total_weight,
                dtype,
                devices,
            )
        if not kernel.can_share_rows:
            raise ValueError('This method needs all rows on one host; method="blocked" does not.')
        rows, overview, moments, (n_rows, total_weight) = _join_hosts(kernel, rows)
        problem = kernel.make_problem(
            overview, describe_columns(kernel.structure, overview, moments)
        )
        return cls(kernel, problem, rows, overview, int(n_rows), total_weight, dtype, devices)

    @property
    def n_alive(self) -> int:
        return self.kernel.n_components - self.n_dead

    @property
    def step_cost(self) -> float:
        """Rough nanoseconds for one step of one run on all rows."""
        return self.kernel.step_cost(self.n_rows, self.rows.values.shape[1])

    def is_small(self, n_runs: int, most_rows: int) -> bool:
        """Whether a step of all runs takes so few rows, and those are not very costly ones."""
        return n_runs * max(self.n_rows, self.step_cost / 100) < most_rows

    def with_alive(self, count: int) -> "Task":
        """The model with `count` components, in this one's shapes, so nothing new compiles."""
        kernel, n_dead = self.kernel, self.kernel.n_components - count
        prior = (
            replace(kernel, n_components=count)
            .make_problem(self.overview, self.problem.columns)
            .prior
        )
        if prior is not None:
            concentration = np.pad(
                prior.initial.concentration, (0, n_dead), constant_values=NO_CONCENTRATION
            )
            prior = prior._replace(
                mean=np.pad(prior.mean, ((0, n_dead), (0, 0)), "edge"),
                initial=prior.initial._replace(concentration=concentration),
            )
        return replace(self, problem=self.problem._replace(prior=prior), n_dead=n_dead)

    def driver(self, n_runs: int, ladder: Ladder | None = None) -> Driver:
        """The user's dtype overrides `ladder`, which overrides the kernel's own."""
        placement = place(self.kernel, self.rows.values.shape, n_runs, self.devices)
        if self.dtype is not None:
            ladder = LADDERS[self.dtype]
        elif ladder is None:
            is_small = self.is_small(n_runs, 2**14)
            ladder = self.kernel.small_run_ladder if is_small else self.kernel.large_run_ladder
        return Driver(self.kernel, placement.load(self.problem, self.rows), placement, ladder)

    def search(self, key: random.Key) -> Search:
        return Search.create(
            self.kernel, self.problem, self.overview, key, self.devices, self.n_alive
        )


def _join_hosts(kernel: Kernel, rows: Table) -> tuple[Table, Table, Moments, np.ndarray]:
    """Rows of one form on every host, a pooled sample of them, and exact overall totals."""
    count, n_columns = rows.values.shape
    facts = [
        count,
        rows.total_weight,
        n_columns,
        rows.weights is not None,
        rows.labels is not None,
        rows.has_gaps,
    ]
    facts = gather_from_hosts(np.array(facts, float))
    if np.ptp(facts[:, 2]):
        raise ValueError(
            f"The hosts' rows have different numbers of columns: {facts[:, 2].astype(int)}."
        )
    weighted, labelled, gappy = facts[:, 3:].any(0)
    filled = replace(
        rows,
        weights=np.ones(count) if rows.weights is None else rows.weights,
        labels=np.full(count, -1, np.int32) if rows.labels is None else rows.labels,
    )
    size = pool_size(kernel, n_columns) // len(facts) + 1
    units = describe_columns(STRUCTURES["diag"], rows).units
    sample = sample_rows(filled, size, units, np.array([0, jax.process_index()], np.uint32))
    assert sample.weights is not None
    slots = np.arange(2 * size)
    weights = np.where(slots < len(sample.values), rows.total_weight / sample.total_weight, 0)
    padded = sample.take(slots % len(sample.values))
    parts = gather_from_hosts((padded.values, weights * padded.weights, padded.labels))
    values, weights, labels = (
        part.reshape(-1, *part.shape[2:])[parts[1].ravel() > 0] for part in parts
    )
    overview = Table(values, rows.names, weights / weights.mean(), labels if labelled else None)
    observed, means, variances = gather_from_hosts(column_moments(rows))
    mean = means[0] + np.average(means - means[0], 0, observed)
    moments = Moments(
        observed.sum(0), mean, np.average(variances + (means - mean) ** 2, 0, observed)
    )
    rows = Table(
        rows.values,
        rows.names,
        filled.weights if weighted else None,
        filled.labels if labelled else None,
        bool(gappy),
    )
    return rows, overview, moments, facts[:, :2].sum(0)
