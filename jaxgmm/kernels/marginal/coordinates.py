"""The posterior with the labels summed out, in coordinates in which it is nearly Gaussian.

They are the standard variables from which a Gibbs sweep would draw the parameters, if the labels
had a mode's statistics. Where the labels are certain, they are independent and of unit size,
however few rows a component has. Their density is known, so no Jacobian is needed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.model import conjugate, hyper, independent
from jaxgmm.model.conjugate import Conditional
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import DEAD, Groups, Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics, complete_log_likelihood
from jaxgmm.model.target import Target
from jaxgmm.numerics.arrays import lift
from jaxgmm.numerics.special import log, log_gamma
from jaxgmm.rows.allocation import Expected
from jaxgmm.rows.arithmetic import TOLERANCE, Arithmetic
from jaxgmm.rows.passes import pass_over_rows
from jaxgmm.rows.rounding_bound import rounding_error
from jaxgmm.shapes import Array, Bool, Float, NDArray


class Point(NamedTuple):
    position: Float[Array, " P"]
    parameters: Parameters
    log_density: Float[Array, ""]
    """Comparable between the coordinates of different modes. NaN where it cannot be computed."""
    gradient: Float[Array, " P"]
    rounding_error: Float[Array, ""]


class Coordinates(NamedTuple):
    """A position holds the scaled logs of the gamma variables behind the weights and the scales,
    and then the normal ones behind the means and the scales. Those of fixed parts are idle."""

    learned: Hyper
    statistics: Statistics
    conditional: Conditional
    unit: Float[Array, "G ..."]
    shapes: Float[Array, " gammas"]
    log_constant: Float[Array, ""]

    @classmethod
    def of(
        cls, model: Model, learned: Hyper, statistics: Statistics, groups: Groups | None = None
    ) -> "Coordinates":
        structure, components, counts = model.structure, model.components, statistics.counts
        conditional, prior = (
            conjugate.update(components, learned, statistics),
            components.given_prior,
        )
        of_scales = conjugate.gamma_shapes(components, learned, counts)
        # A component that is switched off has a gamma variable too, which does nothing.
        concentration = jnp.where(learned.alive, learned.concentration, learned.concentration.max())
        shapes = jnp.append(
            model.weights.gamma_shapes(concentration, statistics, groups), of_scales
        )
        constant = model.weights.log_joint(learned, statistics, groups)
        constant += hyper.log_joint(structure, prior, learned)
        constant += conjugate.log_marginal(components, learned, statistics)
        normalisers = (shapes - 0.5) * log(shapes) - shapes - log_gamma(shapes)
        constant += jnp.where(is_free(model)[: len(shapes)], normalisers, 0).sum()
        return cls(
            learned,
            statistics,
            conditional,
            structure.whitener(conditional.scale),
            shapes,
            constant,
        )

    def is_smooth(self, model: Model) -> Bool[Array, " P"]:
        """The log of a gamma variable of small shape has a wall, which would stop HMC."""
        return jnp.pad(self.shapes >= 1, (0, size(model) - len(self.shapes)), constant_values=True)

    def position(
        self, model: Model, parameters: Parameters, log_gammas: Float[Array, "K ..."]
    ) -> Float[Array, " P"]:
        """Fresh draws of the weights' gamma variables supply what the weights do not show."""
        structure, fixed = model.structure, model.components.fixed
        triangle = structure.triangle(self.unit, parameters.whitener)
        alive = lift(self.learned.alive, log_gammas).T
        log_total = jax.nn.logsumexp(log_gammas, 0, keepdims=True, where=alive)
        log_gammas = jnp.where(alive, parameters.own_log_weights + log_total, log_gammas)
        logs = jnp.append(log_gammas, log(structure.diagonal(triangle) ** 2 / 2))
        offsets = structure.whiten(parameters.whitener, parameters.means - self.conditional.mean)
        if fixed.means is None:
            offsets *= lax.rsqrt(self.conditional.mean_variance)[:, None]
        below = triangle.reshape(len(triangle), -1)[:, _below(model)]
        gammas = (logs - log(self.shapes)) * jnp.sqrt(self.shapes)
        return jnp.where(
            is_free(model), jnp.concatenate([gammas, offsets.ravel(), below.ravel()]), 0
        )

    def parameters(
        self, model: Model, position: Float[Array, " P"], like: Parameters
    ) -> Parameters:
        """`like` gives the family, and what groups share."""
        count, unit, means = _n_weights(model), self.unit, self.conditional.mean
        gammas, offsets, below = jnp.split(position, np.cumsum([len(self.shapes), means.size]))
        logs = log(self.shapes) + gammas * lax.rsqrt(self.shapes)
        places = np.zeros(unit[0].size, np.int32)
        places[_below(model)] = 1 + np.arange(len(_below(model)))
        below = jnp.pad(below.reshape(len(unit), -1), ((0, 0), (1, 0)))[:, places]
        normals = offsets.reshape(means.shape), below.reshape(unit.shape)
        means, whitener = conjugate.draw(
            model.components, self.conditional, unit, logs[count:].reshape(len(unit), -1), normals
        )
        own = logs[:count].reshape(like.own_log_weights.shape)
        own = jnp.where(lift(self.learned.alive, own).T, own, 2 * DEAD)
        new = model.weights.draw(own, like._replace(means=means, whitener=whitener))
        return model.components.held(new)

    def evaluate(
        self, target: Target, arithmetic: Arithmetic, position: Float[Array, " P"], like: Parameters
    ) -> Point:
        """By one EM pass: the expected statistics give the gradient too (Fisher's identity)."""
        model, structure = target.model, target.model.structure
        parameters, pull_back = jax.vjp(lambda p: self.parameters(model, p, like), position)
        totals = pass_over_rows(target, arithmetic, parameters, Expected())

        def scores(parameters: Parameters) -> tuple[Array, Array]:
            rest = independent.log_prior_ratio(model.components, self.learned, parameters)
            rest -= complete_log_likelihood(structure, parameters, self.statistics)
            return rest + complete_log_likelihood(structure, parameters, totals.statistics), rest

        slopes, rest = jax.grad(scores, has_aux=True)(parameters)
        standard, own_slopes = jax.value_and_grad(self._log_standard_density)(position)
        # Far from the mode these two cancel, and what rounding leaves could look like a gain.
        is_precise = 16 * np.finfo(rest.dtype).eps * (abs(standard) + abs(rest)) < TOLERANCE
        log_density = self.log_constant + standard + rest + totals.log_normaliser
        return Point(
            position,
            parameters,
            jnp.where(is_precise, log_density, jnp.nan),
            own_slopes + pull_back(slopes)[0],
            rounding_error(target, arithmetic, parameters, totals.statistics, parameters),
        )

    def _log_standard_density(self, position: Float[Array, " P"]) -> Float[Array, ""]:
        gammas, normals = jnp.split(position, [len(self.shapes)])
        logs = gammas * lax.rsqrt(self.shapes)
        return (self.shapes * (logs - jnp.expm1(logs))).sum() - (normals**2).sum() / 2


def is_free(model: Model) -> Bool[NDArray, " P"]:
    structure, fixed, count = model.structure, model.components.fixed, model.n_components
    n_covariances = structure.n_covariances(count)
    parts = [
        (model.weights.fixed, _n_weights(model)),
        (fixed.whitener, n_covariances * structure.n_variances(model.n_columns)),
        (fixed.means, count * model.n_columns),
        (fixed.whitener, n_covariances * len(_below(model))),
    ]
    return np.concatenate([np.full(length, held is None) for held, length in parts])


def size(model: Model) -> int:
    return len(is_free(model))


def _n_weights(model: Model) -> int:
    return model.n_components * max(model.n_groups_of_rows, 1)


def _below(model: Model) -> NDArray:
    """The entries of one flattened whitener that lie below its diagonal."""
    return np.flatnonzero(np.tri(model.structure.width(model.n_columns), k=-1))
