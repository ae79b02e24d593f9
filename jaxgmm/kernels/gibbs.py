"""What the Gibbs samplers share: the draw of the parameters given the labels, and what is kept."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxgmm.kernels.algorithm import Algorithm, Info
from jaxgmm.model import conjugate, hyper, independent
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.predictive import Predictive, integrate_out
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics
from jaxgmm.numerics import random
from jaxgmm.shapes import Array, Bool, Float, Int, PyTree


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
    predictive: Predictive | None = None
    transition: Transition | None = None


class Variates(NamedTuple):
    """The standard random variables behind one draw of the parameters and the learned prior."""

    log_gammas: tuple[Array, Array]
    normals: tuple[Array, Array]
    hyper_log_gammas: hyper.Learned
    hyper_uniforms: Float[Array, "2 D"]


@dataclass(frozen=True, kw_only=True)
class Sweep(Algorithm):
    keeps_predictive: bool = False

    state_type: ClassVar[type]

    def record(self, state: PyTree, info: Info) -> Draw:
        return Draw(info.parameters, info.log_likelihood, info.counts > 0, info.predictive)

    def empty_record(self, model: Model) -> Draw:
        blank = model.blank()
        predictive = Predictive(blank, blank.log_weights, np.zeros(len(blank.whitener)))
        return Draw(
            blank,
            np.zeros(()),
            blank.log_weights > 0,
            predictive if self.keeps_predictive else None,
        )

    def predictive(self, model: Model, learned: Hyper, statistics: Statistics) -> Predictive | None:
        if not self.keeps_predictive:
            return None
        conditional = conjugate.update(model.components, learned, statistics)
        return integrate_out(model, learned, statistics.counts, conditional)

    def draw_variates(
        self,
        key: random.Key,
        model: Model,
        learned: Hyper,
        like: Parameters,
        statistics: Statistics,
    ) -> Variates:
        """All at once, because each call to the generator costs a loop and its compilation."""
        components, counts = model.components, statistics.counts
        of_parameters = (
            model.weights.gamma_shapes(learned.concentration, statistics, like.groups),
            conjugate.gamma_shapes(components, learned, counts),
        )
        of_prior = hyper.gamma_shapes(model.structure, components.given_prior, learned, counts > 0)
        shapes, split = ravel_pytree((of_parameters, of_prior))
        flat, split_normals = ravel_pytree((like.means, like.whitener))
        log_gammas, normals, uniforms = random.variates(key, shapes, len(flat))
        log_gammas, hyper_log_gammas = split(log_gammas)
        uniforms = uniforms[: 2 * like.whitener.shape[-1]].reshape(2, -1)
        normals = split_normals(normals.astype(flat.dtype))
        return Variates(log_gammas, normals, hyper_log_gammas, uniforms)

    def draw_dof(
        self, key: random.Key, model: Model, old: Hyper, parameters: Parameters, counts: Array
    ) -> Hyper:
        structure, prior = model.structure, model.components.given_prior
        occupied = hyper.Occupied.of(structure, prior, parameters, counts > 0)
        return hyper.draw_dof(key, structure, prior, old, occupied)

    def draw_hyper(
        self, variates: Variates, model: Model, old: Hyper, parameters: Parameters, counts: Array
    ) -> Hyper:
        structure, prior = model.structure, model.components.given_prior
        occupied = hyper.Occupied.of(structure, prior, parameters, counts > 0)
        gammas = jax.tree.map(jnp.exp, variates.hyper_log_gammas)
        return hyper.given_gammas(structure, prior, old, occupied, gammas, variates.hyper_uniforms)

    def draw_parameters(
        self,
        variates: Variates,
        model: Model,
        learned: Hyper,
        statistics: Statistics,
        old: Parameters,
    ) -> Parameters:
        """`old` gives the family, what groups share, and independent means, on which the scales'
        draw depends."""
        components = independent.given_means(model.components, old.means)
        of_weights, of_scales = variates.log_gammas
        conditional = conjugate.update(components, learned, statistics)
        unit = model.structure.whitener(conditional.scale)
        means, whitener = conjugate.draw(components, conditional, unit, of_scales, variates.normals)
        if components.has_independent_means:
            means = independent.draw_means(components, statistics, whitener, variates.normals[0])
        new = model.weights.draw(of_weights, old._replace(means=means, whitener=whitener))
        return model.components.held(new)
