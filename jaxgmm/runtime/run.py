"""One algorithm with one model on one table, ready to run on some devices."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgmm.data.columns import Columns, describe_columns, on_one_host
from jaxgmm.data.coreset import coreset_size
from jaxgmm.data.table import Table
from jaxgmm.data.transforms import log_jacobian
from jaxgmm.kernels import requirements
from jaxgmm.kernels.algorithm import Algorithm
from jaxgmm.model import given
from jaxgmm.model.model import Model
from jaxgmm.model.options import Options
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.prior import Prior
from jaxgmm.model.redundancy import Redundant, find_redundant
from jaxgmm.numerics.arrays import take
from jaxgmm.rows.arithmetic import Needs
from jaxgmm.runtime.hosts import gather_from_hosts, join_hosts, spans_hosts, with_all_hosts_groups
from jaxgmm.runtime.refinement import choose_arithmetics
from jaxgmm.runtime.sizes import step_cost
from jaxgmm.runtime.stages import Stage
from jaxgmm.shapes import Bool, NDArray


@dataclass(frozen=True)
class Run:
    algorithm: Algorithm
    options: Options
    model: Model
    columns: Columns
    """Like the model and `rows`, without the redundant ones."""
    table: Table
    """As the user gave it."""
    rows: Table
    """Those that this process trains on. They are laid out once the number of chains is known."""
    overview: Table
    """The same on every process: the rows, or a sample from all hosts."""
    n_rows: int
    total_weight: float
    dtype: str | None
    devices: tuple[jax.Device, ...] | None
    redundant: Redundant | None
    log_jacobian: float = 0.0
    n_dead: int = 0

    @classmethod
    def create(
        cls,
        algorithm: Algorithm,
        options: Options,
        table: Table,
        dtype: str | None = None,
        devices: tuple[jax.Device, ...] | None = None,
        keeps_columns: bool = False,
    ) -> "Run":
        method, structure, is_spread = (
            algorithm.traits.method,
            options.structure,
            spans_hosts(devices),
        )
        table = with_all_hosts_groups(table) if is_spread else table
        options = options.for_table(table.names, table.n_groups)
        rows = requirements.training_rows(method, table)
        requirements.require_options(method, options, rows.extras, rows.has_missing, is_spread)
        gather, n_columns = gather_from_hosts if is_spread else on_one_host, rows.values.shape[1]
        size = gather(np.array([len(rows.values), rows.total_weight])).sum(0)
        options.require_possible(size.max(), n_columns)
        overview, redundant = rows, None
        jacobian = float(gather(np.array(log_jacobian(rows))).sum())
        if is_spread:
            rows, overview = join_hosts(
                rows, coreset_size(options.n_components, structure.width(n_columns))
            )
        columns = describe_columns(rows, structure.shares_scale, overview, gather)
        if not (keeps_columns or options.has_own_scale or "means" in options.fixed_parts):
            redundant = find_redundant(structure, columns, rows, overview, gather)
        if redundant is not None:
            kept = np.flatnonzero(~redundant.is_dropped)
            options, columns = options.without_columns(redundant.is_dropped), take(columns, kept)
            narrow = rows.of_columns(kept)
            rows, overview = narrow, narrow if overview is rows else overview.of_columns(kept)
        model = options.build(columns, overview.labelled)
        requirements.require_model(method, model)
        facts = int(size[0]), float(size[1]), dtype, devices, redundant, jacobian
        return cls(algorithm, options, model, columns, table, rows, overview, *facts)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"devices": None}  # they belong to this process

    @contextmanager
    def borrowing_rows(self) -> Iterator[None]:
        """Copy the caller's arrays on the way out, so that later changes to them reach no result.

        By then the blocks are gone, so a large table is never held three times. A file that is
        mapped for reading stays on disk.
        """
        try:
            yield
        finally:
            gc.collect(0)  # JAX lets go of host arrays only at a collection
            tables = self.table, self.rows, self.overview
            _copy_shared("values", list(map(vars, tables)))
            _copy_shared("errors", [table.extras for table in tables])

    @property
    def n_alive(self) -> int:
        return self.model.n_components - self.n_dead

    @property
    def is_kept(self) -> Bool[NDArray, " D"]:
        """Which of the table's columns the model has."""
        every = np.ones(self.table.values.shape[1], bool)
        return every if self.redundant is None else ~self.redundant.is_dropped

    @property
    def log_likelihood_offset(self) -> float:
        """What no parameter changes: from the transform, and from redundant columns."""
        return self.log_jacobian + (
            0.0 if self.redundant is None else self.redundant.log_likelihood
        )

    @property
    def has_enough_weight(self) -> bool:
        """False for weights that were scaled down so far that they cannot be counts."""
        return self.total_weight >= min(self.n_parameters, self.n_rows / 4)

    @property
    def n_parameters(self) -> int:
        """A redundant column has one regression for all components."""
        own = self.model.n_parameters(self.n_alive)
        return own + (0 if self.redundant is None else self.redundant.n_parameters)

    def require_enough_weight(self, purpose: str) -> None:
        if not self.has_enough_weight:
            raise ValueError(too_little_weight(self.total_weight, purpose))

    def read_start(self, start: Any) -> Parameters:
        if len(labels := getattr(start, "column_labels", ())) == self.table.values.shape[1]:
            labels, own = (start.columns and self.table.names) or labels, self.table.transform
            if start.transform != (own and own.described(labels)):
                raise ValueError(
                    f"init is on another scale than x: its transform is {start.transform}. Give "
                    "both the same one."
                )
        units, names = self.columns.units, self.table.names
        return given.read_start(start, self.model, units, names, self.is_kept)

    def with_alive(self, count: int, covariance_type: str | None = None) -> "Run":
        """The model with `count` components, in this one's shapes, so nothing new compiles.

        Another covariance type must have the same `free` one, as it keeps these columns.
        """
        options = replace(
            self.options, covariance_type=covariance_type or self.options.covariance_type
        )
        model = options.build(self.columns, n_alive=count)
        return replace(self, options=options, model=model, n_dead=model.n_components - count)

    def without_dead(self) -> "Run":
        if not self.n_dead:
            return self
        return replace(self, options=replace(self.options, n_components=self.n_alive)).with_alive(
            self.n_alive
        )

    def conjugate_model(self) -> Model:
        """For the search: under the user's `Prior`, or else the default one; and unconstrained."""
        name, prior = self.options.form.conjugate.name, self.options.prior or Prior()
        options = replace(self.options, covariance_type=name, prior=prior, reg_covar=None)
        model = options.build(self.columns, n_alive=self.n_alive)
        return model._replace(
            weights=model.weights.for_search(), exchangeable=self.model.exchangeable
        )

    def stage(self, n_runs: int, needs: Needs | None = None) -> Stage:
        traits = self.algorithm.traits
        cost = step_cost(traits, self.model, self.n_rows)
        arithmetics = choose_arithmetics(
            self.dtype, needs or traits.needs, n_runs, self.n_rows, cost
        )
        return Stage(
            self.algorithm, self.model, self.columns, self.rows, n_runs, arithmetics, self.devices
        )


def _copy_shared(name: str, holders: list[dict[str, Any]]) -> None:
    """The first holder's array, for all that hold it."""
    given = holders[0].get(name)
    if given is not None and (given.flags.writeable or not isinstance(given.base, np.memmap)):
        own = given.copy()
        for holder in holders:
            holder[name] = own if holder[name] is given else holder[name]


def too_little_weight(total_weight: float, purpose: str) -> str:
    return (
        f"sample_weight counts rows, and its total of {total_weight:.3g} is too small for "
        f"{purpose} with this model. Rescale it to sum to the number of observations, as with "
        "sample_weight / sample_weight.mean()."
    )
