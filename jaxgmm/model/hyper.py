"""Learning the prior. The conditionals of its scale and mean precision are Gamma."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln

from jaxgmm.model.conjugate import squared_offsets
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.prior import HYPER_SHAPE, Hyper, StandardPrior
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.shapes import Array, Bool, Float


class Learned(NamedTuple):
    """One value for each part of the prior that is learned, and None for the others."""

    mean_precision: Float[Array, ""] | None
    scale: Float[Array, " D"] | None


def gamma_shapes(structure: Structure, prior: StandardPrior, used: Bool[Array, " K"]) -> Learned:
    """Components that are not `used` are integrated out, so they do not slow the chain."""
    mean_precision = scale = None
    if prior.mean_precision_rate is not None:
        mean_precision = HYPER_SHAPE + used.sum(dtype=prior.dof.dtype) * prior.mean.shape[1] / 2
    if prior.scale_rate is not None:
        n_groups = (structure.pool_components(used) > 0).sum(dtype=prior.dof.dtype)
        scale = jnp.broadcast_to(HYPER_SHAPE + n_groups * prior.dof / 2, prior.scale_rate.shape)
    return Learned(mean_precision, scale)


def _gamma_rates(
    structure: Structure, prior: StandardPrior, used: Bool[Array, " K"], parameters: Parameters
) -> Learned:
    mean_precision = scale = None
    if prior.mean_precision_rate is not None:
        distances = jnp.where(used, squared_offsets(structure, prior, parameters), 0)
        mean_precision = prior.mean_precision_rate + small_sum(distances) / 2
    if prior.scale_rate is not None:
        precisions = structure.precision_diagonal(parameters.whitener)
        precisions = jnp.where(structure.pool_components(used)[:, None] > 0, precisions, 0)
        scale = prior.scale_rate + small_sum(precisions, 0) / 2
    return Learned(mean_precision, scale)


def draw(
    structure: Structure,
    prior: StandardPrior,
    hyper: Hyper,
    used: Bool[Array, " K"],
    parameters: Parameters,
    log_gammas: Learned,
    uniforms: Float[Array, "2 D"],
) -> Hyper:
    rates = _gamma_rates(structure, prior, used, parameters)
    if log_gammas.mean_precision is not None and rates.mean_precision is not None:
        hyper = hyper._replace(
            mean_precision=jnp.exp(log_gammas.mean_precision) / rates.mean_precision
        )
    if log_gammas.scale is not None and rates.scale is not None:
        free = jnp.exp(log_gammas.scale) / rates.scale
        shape = gamma_shapes(structure, prior, used).scale
        current = structure.diagonal(hyper.scale)
        sliced = _slice_above_floor(current, shape, rates.scale, prior.scale_floor, uniforms)
        # Whether the free draw clears the floor does not depend on the current value, so this
        # mixture of two moves leaves the truncated Gamma invariant.
        scale = jnp.where(free >= prior.scale_floor, free, sliced)
        hyper = hyper._replace(scale=structure.from_diagonal(scale))
    return hyper


def draw_concentration(
    key: random.Key, prior: StandardPrior, hyper: Hyper, counts: Float[Array, " K"]
) -> Hyper:
    """A Metropolis step on its logarithm, with the weights integrated out."""
    if prior.concentration_rate is None:
        return hyper
    uniforms = stored(random.uniform(key, (2,), random.Stream.CONCENTRATION))
    values = hyper.concentration[0] * jnp.exp(np.array([0, 4], counts.dtype) * (uniforms[0] - 0.5))

    def log_rising(base: Array, count: Array) -> Array:
        count_or_one = jnp.maximum(count, 1)  # terms free of `base` cancel between the two values
        return jnp.where(count > 0, -betaln(base, count_or_one), 0)

    logs = jnp.log(values) - prior.concentration_rate * values
    logs += log_rising(values[:, None], counts).sum(1) - log_rising(
        hyper.alive.sum() * values, counts.sum()
    )
    chosen = jnp.where(jnp.log(uniforms[1]) < logs[1] - logs[0], values[1], values[0])
    return hyper._replace(concentration=jnp.where(hyper.alive, chosen, hyper.concentration))


def _slice_above_floor(
    current: Array, shape: Array, rate: Array, floor: Array, uniforms: Float[Array, "2 D"]
) -> Array:
    """One slice-sampling move for a Gamma that is truncated below at `floor`."""
    ceiling = current - jnp.log(uniforms[0]) / rate
    below = (floor / ceiling) ** shape
    return ceiling * (below + uniforms[1] * (1 - below)) ** (1 / shape)


def mode(structure: Structure, prior: StandardPrior, hyper: Hyper, parameters: Parameters) -> Hyper:
    """The mode on the log scale, where a Gamma of shape 1/2 has one."""
    used = parameters.alive
    shapes = gamma_shapes(structure, prior, used)
    rates = _gamma_rates(structure, prior, used, parameters)
    if rates.mean_precision is not None:
        hyper = hyper._replace(mean_precision=shapes.mean_precision / rates.mean_precision)
    if rates.scale is not None:
        scale = jnp.maximum(shapes.scale / rates.scale, prior.scale_floor)
        hyper = hyper._replace(scale=structure.from_diagonal(scale))
    return hyper


def log_density(structure: Structure, prior: StandardPrior, hyper: Hyper) -> Float[Array, ""]:
    """Log prior density of the logarithms of the learned values, up to a constant."""
    values = (hyper.mean_precision, structure.diagonal(hyper.scale))
    rates = (prior.mean_precision_rate, prior.scale_rate)
    return sum(
        (HYPER_SHAPE * jnp.log(value) - rate * value).sum()
        for value, rate in zip(values, rates, strict=True)
        if rate is not None
    )
