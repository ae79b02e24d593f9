"""What the Gibbs samplers share: the draw of the parameters given the labels, and what is kept."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxgmm.inference.kernel import Info, Kernel
from jaxgmm.model import conjugate, hyper, student
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.prior import Hyper, StandardPrior
from jaxgmm.model.problem import Problem
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.student import Students
from jaxgmm.model.table import Table
from jaxgmm.numerics import random
from jaxgmm.shapes import Array, Bool, Float, Int, PyTree

_MOST_REPEATS = 8


class Transition(NamedTuple):
    """How HMC's move after a draw went."""

    diverging: Bool[Array, "..."]
    acceptance: Float[Array, "..."]
    n_leapfrog: Int[Array, "..."]


class Draw(NamedTuple):
    """What is kept from one sweep."""

    parameters: Parameters
    log_likelihood: Float[Array, "..."]
    occupied: Bool[Array, "... K"]
    students: Students | None = None
    transition: Transition | None = None


class Noise(NamedTuple):
    """The standard random variables behind one draw of the parameters and the learned prior."""

    log_gammas: tuple[Array, Array]
    normals: tuple[Array, Array]
    hyper_log_gammas: hyper.Learned
    hyper_uniforms: Float[Array, "2 D"]


@dataclass(frozen=True)
class Sampler(Kernel):
    keep_students: bool = field(default=False, kw_only=True, repr=False)

    method: ClassVar[str]
    state_type: ClassVar[type]
    can_jump: ClassVar[bool] = True

    @classmethod
    def create(
        cls, n_components: int, table: Table, n_warmup: int, moves: dict[str, Any], **options: Any
    ) -> Self:
        """From the options of `sample`; `moves` holds those that only HMC takes."""
        if moves:
            raise ValueError(f'{next(iter(moves))} applies only to method="hmc".')
        return cls(n_components, **options)

    @classmethod
    def restore(
        cls, settings: dict[str, Any], had_function: bool, function: Any, n_columns: int
    ) -> Self:
        return cls(**settings)

    def require_resumable(self) -> None:
        """Raise if something that the run needs was lost in saving it."""

    @property
    def prior_is_function(self) -> bool:
        return False

    def training_rows(self, table: Table) -> Table:
        table = table.informative()
        if table.weights is None:
            return table
        # Splitting a count costs more than a few labels, and each repeat has its own missing cells.
        is_light = table.total_weight <= _MOST_REPEATS * len(table.values)
        return table.written_out(table.missing.any(1) | is_light)

    def search_problem(self, problem: Problem, table: Table) -> Problem:
        """The conjugate model under which starts are searched."""
        return problem

    def arrange_starts(self, starts: Parameters, table: Table) -> Parameters:
        """Put the components of searched starts in an order that the sampler can use."""
        return starts

    def keeping_students(self) -> Self:
        """Keep the Student-t predictive wherever the model has one."""
        has_one = not self.prior_is_function and "covariances" not in (self.fixed or {})
        return replace(self, keep_students=has_one)

    def record(self, state: PyTree, info: Info) -> Draw:
        return Draw(info.parameters, info.log_likelihood, info.counts > 0, info.students)

    def empty_record(self, problem: Problem) -> Draw:
        blank = self.empty_parameters(problem)
        students = Students(blank, blank.log_weights, np.zeros(len(blank.whitener)))
        return Draw(
            blank, np.zeros(()), blank.log_weights > 0, students if self.keep_students else None
        )

    def students(self, problem: Problem, learned: Hyper, statistics: Statistics) -> Students | None:
        if not self.keep_students:
            return None
        conditional = conjugate.update(
            self.structure, prior_of(problem), learned, problem.fixed, statistics
        )
        return student.predictive(self.structure, conditional, problem.fixed)

    def draw_noise(
        self,
        key: random.Key,
        prior: StandardPrior,
        learned: Hyper,
        like: Parameters,
        counts: Float[Array, " K"],
    ) -> Noise:
        """All at once, because each call to the generator costs a loop and its compilation."""
        shapes, split = ravel_pytree(
            (
                conjugate.gamma_shapes(self.structure, prior, learned, counts),
                hyper.gamma_shapes(self.structure, prior, learned, counts > 0),
            )
        )
        flat, split_normals = ravel_pytree((like.means, like.whitener))
        log_gammas, normals, uniforms = random.variates(key, shapes, len(flat))
        log_gammas, hyper_log_gammas = split(log_gammas)
        uniforms = uniforms[: 2 * like.whitener.shape[-1]].reshape(2, -1)
        normals = split_normals(normals.astype(flat.dtype))
        return Noise(log_gammas, normals, hyper_log_gammas, uniforms)

    def draw_dof(
        self,
        key: random.Key,
        prior: StandardPrior,
        old: Hyper,
        parameters: Parameters,
        counts: Array,
    ) -> Hyper:
        components = hyper.Components.of(self.structure, prior, parameters, counts > 0)
        return hyper.draw_dof(key, self.structure, prior, old, components)

    def draw_hyper(
        self, noise: Noise, prior: StandardPrior, old: Hyper, parameters: Parameters, counts: Array
    ) -> Hyper:
        components = hyper.Components.of(self.structure, prior, parameters, counts > 0)
        variables = jax.tree.map(jnp.exp, noise.hyper_log_gammas), noise.hyper_uniforms
        return hyper.given_gammas(self.structure, prior, old, components, *variables)

    def draw_parameters(
        self, noise: Noise, problem: Problem, learned: Hyper, statistics: Statistics
    ) -> Parameters:
        structure, fixed = self.structure, problem.fixed
        conditional = conjugate.update(structure, prior_of(problem), learned, fixed, statistics)
        return conjugate.draw(structure, conditional, fixed, noise.log_gammas, noise.normals)


def prior_of(problem: Problem) -> StandardPrior:
    if problem.prior is None:
        raise ValueError("These data were prepared without a prior; use the sampler's own prepare.")
    return problem.prior
