"""Learning the prior. Given the parameters, its scale, mean precision and factors are Gamma."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln

from jaxgmm.model import conjugate
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.prior import FACTOR_SHAPE, HYPER_SHAPE, Hyper, StandardPrior
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.numerics.special import log
from jaxgmm.shapes import Array, Bool, Float


class Learned(NamedTuple):
    """One value for each part of the prior that is learned, and None for the others."""

    mean_precision: Float[Array, "..."] | None
    scale: Float[Array, " D"] | None
    factors: Float[Array, " K"] | None


class Components(NamedTuple):
    """All that the prior learns from. Components that are not `used` are integrated out, so they
    do not slow a chain, and their entries are zero."""

    used: Bool[Array, " K"]
    groups: Bool[Array, " G"]
    distances: Float[Array, " K"]
    precisions: Float[Array, "G D"]
    log_determinants: Float[Array, " G"]

    @classmethod
    def of(
        cls,
        structure: Structure,
        prior: StandardPrior,
        parameters: Parameters,
        used: Bool[Array, " K"],
        mean_variance: Array = 0,
    ) -> "Components":
        """`mean_variance` is the uncertainty of the means, relative to their covariances."""
        groups, whitener = structure.pool_components(used) > 0, parameters.whitener
        distances = conjugate.squared_offsets(structure, prior, parameters)
        return cls(
            used,
            groups,
            jnp.where(used, distances + prior.mean.shape[1] * mean_variance, 0),
            jnp.where(groups[:, None], structure.precision_diagonal(whitener), 0),
            jnp.where(groups, stored(2 * small_sum(log(structure.diagonal(whitener)))), 0),
        )


def gamma_shapes(
    structure: Structure, prior: StandardPrior, hyper: Hyper, used: Bool[Array, " K"]
) -> Learned:
    n_columns, dtype = prior.mean.shape[1], hyper.dof.dtype
    mean_precision = scale = factors = None
    if prior.mean_precision_rate is not None:
        mean_precision = HYPER_SHAPE + _as_mean_precision(hyper, used.astype(dtype)) * n_columns / 2
    if prior.scale_rate is not None:
        n_groups = (structure.pool_components(used) > 0).sum(dtype=dtype)
        scale = jnp.broadcast_to(HYPER_SHAPE + n_groups * hyper.dof / 2, prior.scale_rate.shape)
    if hyper.factors is not None:
        factors = FACTOR_SHAPE + used * hyper.dof * structure.n_variances(n_columns) / 2
    return Learned(mean_precision, scale, factors)


def given_gammas(
    structure: Structure,
    prior: StandardPrior,
    hyper: Hyper,
    components: Components,
    gammas: Learned,
    uniforms: Float[Array, "2 D"] | None = None,
) -> Hyper:
    """Divide each part's variable by its rate, in turn. Standard Gamma draws give a draw, and the
    shapes give the mode on the log scale."""
    if gammas.mean_precision is not None:
        rate = prior.mean_precision_rate + _as_mean_precision(hyper, components.distances) / 2
        hyper = hyper._replace(mean_precision=gammas.mean_precision / rate)
    if gammas.scale is not None:
        factors = 1 if hyper.factors is None else hyper.factors[:, None]
        rate = prior.scale_rate / hyper.dof + small_sum(factors * components.precisions, 0) / 2
        scale, floor = gammas.scale / rate, prior.scale_floor
        if floor is not None and uniforms is not None:
            shape = gamma_shapes(structure, prior, hyper, components.used).scale
            sliced = _slice_above(floor, structure.diagonal(hyper.scale), shape, rate, uniforms)
            # Whether the free draw clears the floor does not depend on the current value, so this
            # mixture of two moves leaves the truncated Gamma invariant.
            scale = jnp.where(scale >= floor, scale, sliced)
        hyper = hyper._replace(scale=structure.from_diagonal(scale))
    if gammas.factors is not None:
        rate = small_sum(components.precisions * structure.diagonal(hyper.scale))
        hyper = hyper._replace(factors=gammas.factors / (FACTOR_SHAPE + rate / 2))
    return hyper


def _as_mean_precision(hyper: Hyper, values: Float[Array, " K"]) -> Array:
    return values if hyper.mean_precision.ndim else small_sum(values)


def _slice_above(
    floor: Array, current: Array, shape: Array, rate: Array, uniforms: Float[Array, "2 D"]
) -> Array:
    """One slice-sampling move for a Gamma that is truncated below at `floor`."""
    ceiling = current - jnp.log(uniforms[0]) / rate
    below = (floor / ceiling) ** shape
    return ceiling * (below + uniforms[1] * (1 - below)) ** (1 / shape)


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


def draw_dof(
    key: random.Key,
    structure: Structure,
    prior: StandardPrior,
    hyper: Hyper,
    components: Components,
) -> Hyper:
    """A Metropolis step that keeps the expected precisions as they are."""
    if prior.most_spare_dof is None:
        return hyper
    n_columns = prior.mean.shape[1]
    uniforms = stored(random.uniform(key, (2,), random.Stream.DOF))
    # Steps of all sizes, as the right one shrinks with the number of columns.
    spare = spare_dof(structure, prior, hyper) * jnp.exp(3 * (2 * uniforms[0] - 1) ** 3)
    dofs = stored(jnp.stack([hyper.dof, structure.width(n_columns) + 1 + spare]))
    logs = components.groups.sum() * stored(log_peak(structure, dofs, n_columns))
    logs -= dofs / 2 * stored(dispersion(structure, hyper, components))
    is_inside = (spare >= 1) & (spare <= prior.most_spare_dof)
    accepted = is_inside & (jnp.log(uniforms[1]) < logs[1] - logs[0])
    return with_dof(hyper, stored(jnp.where(accepted, dofs[1], dofs[0])))


def spare_dof(structure: Structure, prior: StandardPrior, hyper: Hyper) -> Float[Array, ""]:
    return hyper.dof - structure.width(prior.mean.shape[1]) - 1


def with_dof(hyper: Hyper, dof: Float[Array, ""]) -> Hyper:
    return hyper._replace(dof=dof, scale=hyper.scale * (dof / hyper.dof))


def log_peak(structure: Structure, dof: Float[Array, " G"], n_columns: int) -> Float[Array, " G"]:
    """The Wishart's log density, on the log scale, at its own mean."""
    constant = conjugate.log_wishart_constant(structure, dof, n_columns)
    return constant + structure.n_variances(n_columns) / 2 * dof * (jnp.log(dof) - 1)


def dispersion(structure: Structure, hyper: Hyper, components: Components) -> Float[Array, ""]:
    """Stein's loss between the precisions and their prior mean, summed."""
    variances = structure.diagonal(hyper.scale) / hyper.dof
    factors = 1.0 if hyper.factors is None else hyper.factors
    losses = factors * small_sum(components.precisions * variances) - components.log_determinants
    losses -= small_sum(jnp.log(variances)) + len(variances) * (1 + stored(log(factors)))
    return jnp.where(components.groups, losses, 0).sum()


def log_normalisers(structure: Structure, prior: StandardPrior, hyper: Hyper) -> Float[Array, " G"]:
    """What each covariance adds to `conjugate`'s densities when the scale is learned: the
    inverse-Wishart's normaliser, and the prior on the logarithm of its factor."""
    scale = structure.diagonal(hyper.scale)
    logs = conjugate.log_wishart_constant(structure, hyper.dof[None], prior.mean.shape[1])
    logs += hyper.dof / 2 * small_sum(jnp.log(scale))
    if hyper.factors is None:
        return logs
    own = _log_gamma_density(FACTOR_SHAPE, FACTOR_SHAPE * hyper.factors)
    return logs + own + hyper.dof / 2 * len(scale) * jnp.log(hyper.factors)


def log_density(structure: Structure, prior: StandardPrior, hyper: Hyper) -> Float[Array, ""]:
    """Log prior density of the logarithms of the scale and the mean precision, if learned."""
    values = (hyper.mean_precision, structure.diagonal(hyper.scale) / hyper.dof)
    rates = (prior.mean_precision_rate, prior.scale_rate)
    return sum(
        _log_gamma_density(HYPER_SHAPE, rate * value).sum()
        for value, rate in zip(values, rates, strict=True)
        if rate is not None
    )


def _log_gamma_density(shape: float, value: Array) -> Array:
    """Of the logarithm of a standard Gamma variable."""
    return shape * jnp.log(value) - value - math.lgamma(shape)
