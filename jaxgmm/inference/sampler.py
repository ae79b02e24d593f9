"""What the Gibbs samplers share: the draw of the parameters given the labels, and what is kept."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxgmm.inference.kernel import Info, Kernel
from jaxgmm.model import conjugate, hyper
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.prior import Hyper, StandardPrior
from jaxgmm.model.problem import Problem
from jaxgmm.model.statistics import Statistics
from jaxgmm.numerics import random
from jaxgmm.shapes import Array, Float, Int, PyTree


class Draw(NamedTuple):
    """What is kept from one sweep."""

    parameters: Parameters
    log_likelihood: Float[Array, "..."]
    n_occupied: Int[Array, "..."]


class Noise(NamedTuple):
    """The standard random variables behind one draw of the parameters and the learned prior."""

    log_gammas: tuple[Array, Array]
    normals: tuple[Array, Array]
    hyper_log_gammas: hyper.Learned
    hyper_uniforms: Float[Array, "2 D"]


@dataclass(frozen=True)
class Sampler(Kernel):
    def record(self, state: PyTree, info: Info) -> Draw:
        return Draw(info.parameters, info.log_likelihood, (info.counts > 0).sum(dtype=jnp.int32))

    def empty_record(self, problem: Problem) -> Draw:
        return Draw(self.empty_parameters(problem), np.zeros(()), np.zeros((), np.int32))

    def draw_noise(
        self, key: random.Key, prior: StandardPrior, like: Parameters, counts: Float[Array, " K"]
    ) -> Noise:
        """All at once, because each call to the generator costs a loop and its compilation."""
        shapes, split = ravel_pytree(
            (
                conjugate.gamma_shapes(self.structure, prior, counts),
                hyper.gamma_shapes(self.structure, prior, counts > 0),
            )
        )
        flat, split_normals = ravel_pytree((like.means, like.whitener))
        log_gammas, normals, uniforms = random.variates(key, shapes, len(flat))
        log_gammas, hyper_log_gammas = split(log_gammas)
        uniforms = uniforms[: 2 * len(prior.scale_floor)].reshape(2, -1)
        normals = split_normals(normals.astype(flat.dtype))
        return Noise(log_gammas, normals, hyper_log_gammas, uniforms)

    def draw_hyper(
        self, noise: Noise, prior: StandardPrior, old: Hyper, parameters: Parameters, counts: Array
    ) -> Hyper:
        variables = noise.hyper_log_gammas, noise.hyper_uniforms
        return hyper.draw(self.structure, prior, old, counts > 0, parameters, *variables)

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
