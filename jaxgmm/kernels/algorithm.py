"""What the driver needs of an algorithm. The model and the rows are arguments of each step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.predictive import Predictive
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.rows.arithmetic import Arithmetic, Needs
from jaxgmm.shapes import Array, Bool, Float, PyTree


class Info(NamedTuple):
    """What a step learned about the parameters that it scored."""

    parameters: Parameters
    log_likelihood: Float[Array, ""]
    counts: Float[Array, " K"]
    """Rows allocated to each component."""
    rounding_error: Float[Array, ""]
    """A bound on the step's error in log densities and relative variances; at most 1e-3 is good."""
    predictive: Predictive | None = None
    """The predictive distribution given the step's labels, from the samplers that keep it."""


class Traits(NamedTuple):
    """How an algorithm can be run."""

    method: str
    needs: Needs
    can_share_rows: bool = True
    can_share_cores: bool = True
    can_jump: bool = False
    can_sum_labels: bool = False
    """Whether it takes the moves that sum the labels out."""
    row_cost: float = 1
    update_cost: float = 1
    """Both relative to EM's."""
    launches: int = 50
    launches_a_row: int = 0
    """Roughly, in one step on an accelerator."""
    brief_rows: int | None = None
    """Up to so many, compiling is most of a run's cost whatever the model."""


@dataclass(frozen=True)
class Algorithm(ABC):
    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    @abstractmethod
    def init(self, key: random.Key, parameters: Parameters, target: Target) -> PyTree: ...

    @abstractmethod
    def step(
        self, key: random.Key, state: PyTree, target: Target, arithmetic: Arithmetic
    ) -> tuple[PyTree, Info]: ...

    @abstractmethod
    def record(self, state: PyTree, info: Info) -> PyTree:
        """What a run keeps from a step, given the state that the step returned."""

    @abstractmethod
    def empty_record(self, model: Model) -> PyTree:
        """NumPy zeros shaped as `record`, which sizes a run before anything is traced."""

    def shares_first_state(self, model: Model) -> bool:
        """Whether first states differ only by their parameters, so that nothing needs compiling."""
        return model.components.constraint is None

    def for_rows(self, states: PyTree, n_rows: int) -> PyTree:
        """Some chains' states, for rows that another device may have padded otherwise."""
        return states

    def finished(self, state: PyTree) -> Bool[Array, ""]:
        return jnp.array(False)
