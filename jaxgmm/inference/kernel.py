"""What every algorithm shares: its options, its input, and its `init` and `step`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.inference.seeding import seed_parameters
from jaxgmm.model import precision
from jaxgmm.model.columns import Columns, describe_columns
from jaxgmm.model.covariance import STRUCTURES, Structure
from jaxgmm.model.parameters import Parameters, standard_parameters
from jaxgmm.model.precision import Arithmetic
from jaxgmm.model.prior import Prior, standard_prior
from jaxgmm.model.problem import Problem, find_kinds, read_parts
from jaxgmm.model.reading import in_column_order, read_training_table
from jaxgmm.model.redundancy import Redundant
from jaxgmm.model.student import Students
from jaxgmm.model.table import Table
from jaxgmm.model.tiling import choose_tile
from jaxgmm.model.validation import as_choice, as_count
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import is_traced, repeat, take
from jaxgmm.numerics.lanes import any_in_batch
from jaxgmm.numerics.memory import require_memory
from jaxgmm.numerics.programs import require_unforked
from jaxgmm.shapes import Array, Bool, Float, NDArray, PyTree

MOST_COMPONENTS = 10_000
_BYTES_A_FEATURE = 400  # a run holds some tens of copies of its parameters

MapChains = Callable[[Callable[..., PyTree], Hashable, PyTree], PyTree]
"""Runs ``function(static, per_chain, problem)`` on the devices, group by group."""


class Info(NamedTuple):
    """What a step learned about the parameters that it scored."""

    parameters: Parameters
    log_likelihood: Float[Array, ""]
    counts: Float[Array, " K"]
    """Rows allocated to each component."""
    rounding_error: Float[Array, ""]
    """A bound on the step's error in log densities and relative variances; at most 1e-3 is good."""
    students: Students | None = None
    """The predictive distribution given the step's labels, from the samplers that keep it."""


@dataclass(frozen=True)
class Kernel(ABC):
    """An algorithm as pure functions, for use under `jit`, `vmap` and `scan`."""

    n_components: int
    _: KW_ONLY
    covariance_type: str = "full"
    prior: Prior | None = None
    fixed: Mapping[str, Any] | None = None

    shares_first_state: ClassVar[bool] = True
    """Whether first states differ only by their parameters, so that nothing needs compiling."""
    can_share_rows: ClassVar[bool] = True
    large_run_ladder: ClassVar[precision.Ladder] = precision.LADDERS[None]
    small_run_ladder: ClassVar[precision.Ladder] = precision.SHORT_LADDER

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_components", as_count(self.n_components, "n_components"))
        as_choice(self.covariance_type, "covariance_type", STRUCTURES)
        self._check_prior()

    @property
    def structure(self) -> Structure:
        return STRUCTURES[self.covariance_type]

    @property
    def can_share_cores(self) -> bool:
        return True

    def prepare(
        self, x: Any, *, sample_weight: Any = None, labels: Any = None, n_chains: int = 1
    ) -> Problem:
        """Standardise rows once, for `init` and `step`; `n_chains` sizes the blocks.

        Call it outside `jit` where you can: it then checks the rows and works in float64.
        """
        require_unforked()
        if isinstance(x, Problem):
            return x
        if not is_traced(x):
            table = self.training_rows(
                read_training_table(x, sample_weight, labels, self.n_components)
            )
        elif sample_weight is None and labels is None:
            table = Table(x.reshape(len(x), -1).astype(float))
        else:
            raise TypeError("With sample_weight or labels, call prepare outside jit and vmap.")
        tile = choose_tile(self.structure, self.n_components, table.values.shape, n_chains)
        return self.for_columns(table.names).make_problem(table).with_rows(table, tile.block_size)

    def init(self, key: Array, data: Any, start: Any = None) -> PyTree:
        """The first state: from `start`, a `Mixture`, or else from greedy k-means++ seeds."""
        problem = jax.tree.map(jnp.asarray, self.prepare(data))
        words = random.key_words(key)
        if start is None:
            parameters = seed_parameters(
                self.structure, self.n_components, problem, words, 0, self.n_components
            )
        else:
            parameters = jax.tree.map(jnp.asarray, self.read_start(start, problem))
        return self.first_state(words, parameters, problem)

    def step(self, key: Array, state: PyTree, data: Any) -> tuple[PyTree, Info]:
        """Advance once. The step is redone in exact arithmetic if float32 would lose accuracy."""
        problem = jax.tree.map(jnp.asarray, self.prepare(data))
        words = random.key_words(key)
        quick = self.advance(words, state, problem, precision.SINGLE)
        error = jnp.maximum(
            quick[1].rounding_error,
            precision.rounding_error(self.structure, precision.SINGLE, problem, state.parameters),
        )
        return lax.cond(
            any_in_batch(error > precision.TOLERANCE),
            lambda: self.advance(words, state, problem, precision.CENTRED),
            lambda: quick,
        )

    def unpack(self, parameters: Parameters, data: Any) -> tuple[Array, Array, Array]:
        """Weights, means and dense covariances in the user's units, for any leading axes."""
        units = self.prepare(data).columns.units
        covariances = units.restore_covariances(self.structure, parameters)
        return jnp.exp(parameters.log_weights), units.restore(parameters.means), covariances

    @abstractmethod
    def first_state(self, key: random.Key, parameters: Parameters, problem: Problem) -> PyTree: ...

    @abstractmethod
    def advance(
        self, key: random.Key, state: PyTree, problem: Problem, arithmetic: Arithmetic
    ) -> tuple[PyTree, Info]:
        """One step in the given arithmetic."""

    @abstractmethod
    def record(self, state: PyTree, info: Info) -> PyTree:
        """What a run keeps from a step, given the state that the step returned."""

    @abstractmethod
    def empty_record(self, problem: Problem) -> PyTree:
        """NumPy zeros shaped as `record`, which sizes a run before anything is traced."""

    def empty_parameters(self, problem: Problem) -> Parameters:
        means = np.zeros((self.n_components, problem.columns.variance.shape[-1]))
        whitener = self.structure.pool(self.structure.from_diagonal(means))
        return Parameters(means[:, 0], means, whitener)

    def first_states(
        self, keys: NDArray, parameters: Parameters, problem: Problem, run: MapChains
    ) -> PyTree:
        """`first_state` for many chains, given the problem as it is on the host."""
        if not self.shares_first_state or problem.stacked is not None:
            return run(_first_states, self.without_values(), (keys, parameters))
        shared = self.first_state(keys[0], take(parameters, 0), problem)
        return repeat(shared, len(keys))._replace(parameters=parameters)

    def step_cost(self, n_rows: int, n_columns: int) -> float:
        """Rough nanoseconds for one step of one chain on one core."""
        n_features = self.structure.n_features(n_columns)
        algebra = 150 + n_features * (20 + self.structure.width(n_columns) / 4)
        return self.n_components * (n_rows * (2 + n_features / 20) + algebra)

    def runs_briefly(self, n_rows: int, n_columns: int, n_chains: int) -> bool:
        """Whether a usual run of one group takes far less time than compiling it."""
        return n_rows * n_chains * self.n_components * (n_columns + 1) < 2**16

    def finished(self, state: PyTree) -> Bool[Array, ""]:
        return jnp.array(False)

    def n_parameters(self, n_columns: int) -> int:
        sizes = {
            "weights": self.n_components - 1,
            "means": self.n_components * n_columns,
            "covariances": self.structure.n_parameters(self.n_components, n_columns),
        }
        return sum(size for part, size in sizes.items() if part not in (self.fixed or {}))

    @property
    def has_own_scale(self) -> bool:
        """Whether the user said how to keep variances above zero, in constant columns too."""
        stated = self.prior is not None and self.prior.scale is not None
        return stated or "covariances" in (self.fixed or {})

    def for_columns(self, names: tuple[str, ...] | None) -> Self:
        """With every option that names its columns put in this order."""
        fixed = self.fixed
        if isinstance(fixed, Mapping):
            fixed = {  # a Series has an entry for each component, not for each column
                part: value
                if getattr(value, "ndim", 0) == 1
                else in_column_order(value, names, f"fixed {part}")
                for part, value in fixed.items()
            }
        return replace(self, prior=self.prior and self.prior.for_columns(names), fixed=fixed)

    def require_possible(self, n_rows: float, n_columns: int) -> None:
        """Refuse at once a model that is past the stated limits."""
        count, most = self.n_components, int(np.clip(n_rows, 256, MOST_COMPONENTS))
        if count > most:
            raise ValueError(
                f"n_components is {count:,}, but the limit for {n_rows:,.0f} rows is {most:,}."
            )
        require_memory(
            _BYTES_A_FEATURE * count * self.structure.n_features(n_columns),
            f"{count:,} components of {n_columns:,} columns ({self.covariance_type})",
            'Use fewer of either, or covariance_type="diag".',
        )

    def complete_prior(self) -> Prior | None:
        return self.prior or Prior()

    def training_rows(self, table: Table) -> Table:
        return table.informative()

    def make_problem(self, table: Table, columns: Columns | None = None) -> Problem:
        """A problem that still lacks its rows."""
        x, structure = table.values, self.structure
        fixed = read_parts(self.fixed or {}, "fixed", structure, self.n_components, x.shape[1])
        prior = self.complete_prior()
        columns = columns or describe_columns(structure, table)
        return Problem(
            columns,
            None
            if prior is None
            else standard_prior(prior, structure, self.n_components, columns, fixed),
            standard_parameters(structure, columns.units, **fixed),
            find_kinds(table, self.n_components, *fixed.values(), *self._prior_by_component()),
        )

    def read_start(
        self,
        start: Any,
        problem: Problem,
        columns: tuple[str, ...] | None = None,
        redundant: Redundant | None = None,
    ) -> Parameters:
        """`columns` names all columns of the table, of which `problem` lacks the redundant."""
        names = ("weights", "means", "covariances")
        if not all(hasattr(start, name) for name in names):
            raise TypeError(f"init must be a Mixture, not {type(start).__name__}.")
        if columns and (own := getattr(start, "columns", None)) and own != columns:
            if set(own) != set(columns):
                raise ValueError(f"init has the columns {list(own)}, but x has {list(columns)}.")
            start = start.marginal(list(columns))
        units = problem.columns.units
        n_columns = len((redundant.units if redundant else units).scale)
        parts = {name: getattr(start, name) for name in names}
        parts = read_parts(parts, "init", self.structure, self.n_components, n_columns)
        if redundant is not None:
            kept = ~redundant.is_dropped
            parts["means"] = parts["means"][:, kept]
            parts["covariances"] = parts["covariances"][:, kept][:, :, kept]
        return standard_parameters(self.structure, units, **parts).replace_fixed(problem.fixed)

    def without_values(self) -> Self:
        """The same compiled code: a `Problem` carries the prior's and the fixed values."""
        return replace(self, prior=None, fixed=None)

    def _prior_by_component(self) -> list[NDArray]:
        if self.prior is None:
            return []
        values = np.atleast_1d(self.prior.concentration), np.atleast_2d(self.prior.mean)
        return [value for value in values if len(value) > 1]

    def _check_prior(self) -> None:
        if not isinstance(self.prior, Prior | None):
            hint = ' A NumPyro function needs method="hmc".' if callable(self.prior) else ""
            raise TypeError(f"prior must be a jaxgmm.Prior, not {self.prior!r}.{hint}")


def _first_states(kernel: Kernel, chains: tuple[Array, Parameters], problem: Problem) -> PyTree:
    return jax.vmap(kernel.first_state, (0, 0, problem.chain_axis))(*chains, problem)
