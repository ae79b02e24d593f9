"""Learning the prior. Given the parameters, its scale, mean precision and factors are Gamma."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from jaxgmm.model import conjugate, wishart
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import FACTOR_SHAPE, HYPER_SHAPE, Hyper, StandardPrior
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.numerics.special import log, log_gamma
from jaxgmm.shapes import Array, Bool, Float


class Learned(NamedTuple):
    """One value for each part of the prior that is learned, and None for the others."""

    mean_precision: Float[Array, "..."] | None
    scale: Float[Array, " D"] | None
    factors: Float[Array, " K"] | None


class Occupied(NamedTuple):
    """All that the prior learns from. Components that are not `used` are integrated out, so they
    do not slow a chain, and their entries are zero."""

    used: Bool[Array, " K"]
    covariances: Bool[Array, " G"]
    """Those of the used components."""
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
    ) -> "Occupied":
        """`mean_variance` is the uncertainty of the means, relative to their covariances."""
        in_use, whitener = structure.any_sharing(used), parameters.whitener
        distances = conjugate.squared_offsets(structure, prior, parameters)
        return cls(
            used,
            in_use,
            jnp.where(used, distances + prior.mean.shape[1] * mean_variance, 0),
            jnp.where(in_use[:, None], structure.precision_diagonal(whitener), 0),
            jnp.where(in_use, stored(2 * small_sum(log(structure.diagonal(whitener)))), 0),
        )


def gamma_shapes(
    structure: Structure, prior: StandardPrior, hyper: Hyper, used: Bool[Array, " K"]
) -> Learned:
    n_columns, dtype = prior.mean.shape[1], hyper.dof.dtype
    mean_precision = scale = factors = None
    if prior.mean_precision_rate is not None:
        mean_precision = HYPER_SHAPE + _as_mean_precision(hyper, used.astype(dtype)) * n_columns / 2
    if prior.scale_rate is not None:
        n_covariances = structure.any_sharing(used).sum(dtype=dtype)
        scale = jnp.broadcast_to(
            prior.shape_of_scale + n_covariances * hyper.dof / 2, prior.scale_rate.shape
        )
    if hyper.factors is not None:
        factors = (
            FACTOR_SHAPE + used.astype(dtype) * hyper.dof * structure.n_variances(n_columns) / 2
        )
    return Learned(mean_precision, scale, factors)


def given_gammas(
    structure: Structure,
    prior: StandardPrior,
    hyper: Hyper,
    occupied: Occupied,
    gammas: Learned,
    uniforms: Float[Array, "2 D"] | None = None,
) -> Hyper:
    """Divide each part's variable by its rate, in turn. Standard Gamma draws give a draw, and the
    shapes give the mode on the log scale."""
    if gammas.mean_precision is not None:
        rate = prior.mean_precision_rate + _as_mean_precision(hyper, occupied.distances) / 2
        hyper = hyper._replace(mean_precision=gammas.mean_precision / rate)
    if gammas.scale is not None:
        factors = 1 if hyper.factors is None else hyper.factors[:, None]
        rate = prior.scale_rate / hyper.dof + small_sum(factors * occupied.precisions, 0) / 2
        scale, floor = gammas.scale / rate, prior.scale_floor
        if floor is not None and uniforms is not None:
            shape = gamma_shapes(structure, prior, hyper, occupied.used).scale
            sliced = _slice_above(floor, structure.diagonal(hyper.scale), shape, rate, uniforms)
            # Whether the free draw clears the floor does not depend on the current value, so this
            # mixture of two moves leaves the truncated Gamma invariant.
            scale = jnp.where(scale >= floor, scale, sliced)
        hyper = hyper._replace(scale=structure.from_diagonal(scale))
    if gammas.factors is not None:
        rate = small_sum(occupied.precisions * structure.diagonal(hyper.scale)[None])
        hyper = hyper._replace(factors=gammas.factors / (FACTOR_SHAPE + rate / 2))
    return hyper


def _as_mean_precision(hyper: Hyper, values: Float[Array, " K"]) -> Array:
    return values if hyper.mean_precision.ndim else small_sum(values)


def _slice_above(
    floor: Array, current: Array, shape: Array, rate: Array, uniforms: Float[Array, "2 D"]
) -> Array:
    """One slice-sampling move for a Gamma that is truncated below at `floor`."""
    uniforms = uniforms.astype(current.dtype)
    ceiling = current - jnp.log(uniforms[0]) / rate
    below = (floor / ceiling) ** shape
    return ceiling * (below + uniforms[1] * (1 - below)) ** (1 / shape)


def draw_dof(
    key: random.Key,
    structure: Structure,
    prior: StandardPrior,
    hyper: Hyper,
    occupied: Occupied,
) -> Hyper:
    """A Metropolis step that keeps the expected precisions as they are."""
    if prior.most_spare_dof is None:
        return hyper
    n_columns, dtype = prior.mean.shape[1], hyper.dof.dtype
    uniforms = stored(random.uniform(key, (2,), random.Stream.DOF))
    # Steps of all sizes, as the right one shrinks with the number of columns.
    spare = spare_dof(structure, prior, hyper) * jnp.exp(3 * (2 * uniforms[0] - 1) ** 3).astype(
        dtype
    )
    dofs = stored(jnp.stack([hyper.dof, structure.width(n_columns) + 1 + spare]))
    logs = occupied.covariances.sum(dtype=dtype) * stored(
        wishart.log_peak(structure, dofs, n_columns)
    )
    logs -= dofs / 2 * stored(dispersion(structure, hyper, occupied))
    is_inside = (spare >= 1) & (spare <= prior.most_spare_dof)
    accepted = is_inside & (jnp.log(uniforms[1]).astype(dtype) < logs[1] - logs[0])
    return with_dof(hyper, stored(jnp.where(accepted, dofs[1], dofs[0])))


def spare_dof(structure: Structure, prior: StandardPrior, hyper: Hyper) -> Float[Array, ""]:
    return hyper.dof - structure.width(prior.mean.shape[1]) - 1


def with_dof(hyper: Hyper, dof: Float[Array, ""]) -> Hyper:
    return hyper._replace(dof=dof, scale=hyper.scale * (dof / hyper.dof))


def dispersion(structure: Structure, hyper: Hyper, occupied: Occupied) -> Float[Array, ""]:
    """Stein's loss between the precisions and their prior mean, summed."""
    variances = structure.diagonal(hyper.scale) / hyper.dof
    factors = 1.0 if hyper.factors is None else hyper.factors
    losses = factors * small_sum(occupied.precisions * variances[None]) - occupied.log_determinants
    losses -= small_sum(jnp.log(variances)) + len(variances) * (1 + stored(log(factors)))
    return jnp.where(occupied.covariances, losses, 0).sum()


def log_normalisers(structure: Structure, prior: StandardPrior, hyper: Hyper) -> Float[Array, " G"]:
    """What each covariance adds to `conjugate`'s densities when the scale is learned: the
    inverse-Wishart's normaliser, and the prior on the logarithm of its factor."""
    scale = structure.diagonal(hyper.scale)
    logs = wishart.log_constant(structure, hyper.dof[None], prior.mean.shape[1])
    logs += hyper.dof / 2 * small_sum(jnp.log(scale))
    if hyper.factors is None:
        return logs
    own = _log_gamma_density(FACTOR_SHAPE, FACTOR_SHAPE * hyper.factors)
    return logs + own + hyper.dof / 2 * len(scale) * jnp.log(hyper.factors)


def log_density(structure: Structure, prior: StandardPrior, hyper: Hyper) -> Array:
    """Log prior density of the logarithms of the scale and the mean precision, if learned."""
    values = (hyper.mean_precision, structure.diagonal(hyper.scale) / hyper.dof)
    rates = (prior.mean_precision_rate, prior.scale_rate)
    return sum(
        _log_gamma_density(shape, rate * value).sum()
        for value, rate, shape in zip(
            values, rates, (HYPER_SHAPE, prior.shape_of_scale), strict=True
        )
        if rate is not None
    )


def log_joint(structure: Structure, prior: StandardPrior, hyper: Hyper) -> Array:
    """All that the learned values, as logarithms, add to `conjugate`'s densities."""
    return log_normalisers(structure, prior, hyper).sum() + log_density(structure, prior, hyper)


def _log_gamma_density(shape: Array, value: Array) -> Array:
    """Of the logarithm of a standard Gamma variable."""
    constant = math.lgamma(shape) if isinstance(shape, float) else log_gamma(shape)
    return shape * jnp.log(value) - value - constant
