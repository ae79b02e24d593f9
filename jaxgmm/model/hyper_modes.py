"""The learned prior at its marginal mode, which MAP estimates and the search climb to."""

import math

import jax.numpy as jnp
from jax import lax

from jaxgmm.model import conjugate, wishart
from jaxgmm.model import hyper as learning
from jaxgmm.model.hyper import Occupied
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import FACTOR_SHAPE, HYPER_SHAPE, Hyper, StandardPrior
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.shapes import Array, Bool, Float

_MOST_HASTE, _LARGEST_LEAP = 8, 0.5
_SLOWEST_FALL = 0.75
"""Of the spare dof in a step of the search. Once it is low, each row holds its own component."""


def climb(
    structure: Structure,
    prior: StandardPrior,
    hyper: Hyper,
    parameters: Parameters,
    used: Bool[Array, " K"],
    counts: Float[Array, " K"] | None,
    hasten: Bool[Array, ""] | None = None,
) -> Hyper:
    """One step that never lowers `log_prior`, unless it is hastened.

    With `counts`, the parameters stand for the posterior that so many rows would give.
    """
    variance = 0 if counts is None else 1 / (hyper.mean_precision + counts)
    occupied = Occupied.of(structure, prior, parameters, used, variance)
    shapes = learning.gamma_shapes(structure, prior, hyper, used)
    new = learning.given_gammas(structure, prior, hyper, occupied, shapes)
    if prior.scale_rate is None or counts is None:
        return new
    n_columns = prior.mean.shape[1]
    sizes = jnp.where(occupied.covariances, structure.pool_counts(counts, n_columns), 0)
    dof = hyper.dof
    if prior.most_spare_dof is not None:
        gaps = wishart.log_determinant_gap(structure, dof + jnp.append(sizes, 0), n_columns)
        expected = jnp.maximum(small_sum(gaps[-1] - gaps[:-1]), 0)
        ratio = expected / jnp.maximum(learning.dispersion(structure, new, occupied), 1e-30)
        # The expected dispersion falls no faster than the square, so the root never overshoots.
        ratio = ratio**0.5 if hasten is None else jnp.clip(ratio, _SLOWEST_FALL, 4)
        spare = learning.spare_dof(structure, prior, hyper) * ratio
        dof = structure.width(n_columns) + 1 + jnp.clip(spare, 1, prior.most_spare_dof)
    if hasten is not None:
        new = _hastened(structure, hyper, new, sizes, occupied.covariances, hasten)
    return _balanced(structure, prior, learning.with_dof(new, dof), used)


def log_prior(
    model: Model,
    hyper: Hyper,
    parameters: Parameters,
    counts: Float[Array, " K"] | None,
) -> Float[Array, ""]:
    """The log density that MAP adds to the log-likelihood, up to a constant.

    With `counts`, it is divided by the height of the posterior that so many rows would give, so
    that the learned values settle where their marginal posterior peaks. At the joint mode they
    would follow any covariance that is thin for want of rows.
    """
    structure, prior, fixed = model.structure, model.components.given_prior, model.components.fixed
    n_columns, alive = model.n_columns, parameters.alive
    total = learning.log_density(structure, prior, hyper)
    total += model.log_prior(hyper, parameters, counts is not None)
    if counts is None:
        return total
    dof = hyper.dof + structure.pool_counts(counts, n_columns)
    each = learning.log_normalisers(structure, prior, hyper)
    each -= wishart.log_peak(structure, dof, n_columns)
    if fixed.means is None:
        heights = n_columns / 2 * jnp.log(hyper.mean_precision + counts)
        total -= jnp.where(alive, heights, 0).sum()
    return total + jnp.where(structure.any_sharing(alive), each, 0).sum()


def log_mass(
    structure: Structure, prior: StandardPrior, hyper: Hyper, counts: Float[Array, " K"]
) -> Array:
    """What integrating the learned values out adds to `conjugate.log_marginal`, at their mode,
    by Laplace's approximation."""
    total = learning.log_density(structure, prior, hyper)
    if prior.scale_rate is None:
        return total
    information = _information(structure, prior, hyper, counts)
    total += len(prior.scale_rate) * _log_width(prior.shape_of_scale + small_sum(information))
    for curvatures in own_curvatures(structure, prior, hyper, counts):
        total += 0 if curvatures is None else _log_width(curvatures).sum()
    return total + learning.log_normalisers(structure, prior, hyper).sum()


def likeliest_own(
    model: Model,
    hyper: Hyper,
    statistics: Statistics,
) -> Hyper:
    """With the components' own values near their marginal mode given the labels, regardless of
    what they are now."""
    structure, components, prior = model.structure, model.components, model.components.given_prior
    n_columns, scale = model.n_columns, structure.diagonal(hyper.scale)
    sizes = structure.pool_counts(statistics.counts, n_columns)

    def refine(_: Array, hyper: Hyper) -> Hyper:
        """MacKay's fixed-point step, which is nearly exact for one column."""
        posterior = conjugate.update(components, hyper, statistics)
        shrunk = conjugate.expected(components, posterior, model.blank())
        precisions, factors = hyper.own
        if precisions is not None and prior.mean_precision_rate is not None:
            rising = 2 * HYPER_SHAPE + n_columns * statistics.counts * posterior.mean_variance
            distances = conjugate.squared_offsets(structure, prior, shrunk)
            precisions = rising / (2 * prior.mean_precision_rate + distances)
        if factors is not None:
            share = conjugate.scaled_traces(structure, hyper, shrunk) / posterior.dof
            rising = 2 * FACTOR_SHAPE + hyper.dof * jnp.maximum(len(scale) - factors * share, 0)
            factors = rising / (2 * FACTOR_SHAPE + sizes * share)
        return hyper.with_own((precisions, factors))

    spreads = small_sum(structure.diagonal(structure.pool(statistics.scatter)) / scale[None]) / len(
        scale
    )
    # No pull on the means, and scales that match the rows' own variances.
    guesses = (
        jnp.where(statistics.counts > 0, 1e-30, 1),
        jnp.where(sizes > 1, hyper.dof * spreads / sizes, 1),
    )
    own = tuple(None if old is None else new for old, new in zip(hyper.own, guesses, strict=True))
    return lax.fori_loop(0, 2, refine, hyper.with_own(own))


def own_curvatures(
    structure: Structure, prior: StandardPrior, hyper: Hyper, counts: Float[Array, " K"]
) -> tuple[Array | None, Array | None]:
    """Of the marginal log posterior of the logarithms of `hyper.own`."""
    n_columns, (precisions, factors) = prior.mean.shape[1], hyper.own
    if precisions is not None:
        precisions = HYPER_SHAPE + n_columns / 2 * (counts / (counts + precisions)) ** 2
    if factors is not None:
        information = _information(structure, prior, hyper, counts)
        factors = FACTOR_SHAPE + structure.n_variances(n_columns) * information
    return precisions, factors


def _information(structure: Structure, prior: StandardPrior, hyper: Hyper, counts: Array) -> Array:
    """What each covariance's rows say about the logarithm of one entry of its scale."""
    sizes = structure.pool_counts(counts, prior.mean.shape[1])
    return hyper.dof * sizes / (hyper.dof + sizes) / 2


def _log_width(curvature: Array) -> Array:
    return (math.log(2 * math.pi) - jnp.log(curvature)) / 2


def _hastened(
    structure: Structure, old: Hyper, new: Hyper, sizes: Array, in_use: Array, hasten: Array
) -> Hyper:
    """A plain step goes only `n / (dof + n)` of the way, as the parameters lean on the prior."""
    paces = sizes / (old.dof + sizes)

    def onward(before: Array, after: Array, pace: Array) -> Array:
        leap = (1 / jnp.maximum(pace, 1 / _MOST_HASTE) - 1) * jnp.log(after / before)
        return after * jnp.exp(jnp.where(hasten, jnp.clip(leap, -_LARGEST_LEAP, _LARGEST_LEAP), 0))

    scales = structure.diagonal(old.scale), structure.diagonal(new.scale)
    scale = structure.from_diagonal(
        onward(*scales, small_sum(paces) / in_use.sum(dtype=paces.dtype))
    )
    if new.factors is None:
        return new._replace(scale=scale)
    factors = onward(old.factors, new.factors, jnp.where(in_use, paces, 1))
    return new._replace(scale=scale, factors=factors)


def _balanced(structure: Structure, prior: StandardPrior, hyper: Hyper, used: Array) -> Hyper:
    """Trade the factors against the scale, which only their own priors can tell apart."""
    if hyper.factors is None or prior.scale_rate is None:
        return hyper
    shapes = FACTOR_SHAPE * used.sum(dtype=hyper.dof.dtype) - prior.shape_of_scale * len(
        prior.scale_rate
    )
    own = FACTOR_SHAPE * small_sum(jnp.where(used, hyper.factors, 0))
    shared = small_sum(prior.scale_rate * structure.diagonal(hyper.scale)) / hyper.dof
    # The positive root of own t^2 - shapes t - shared, in the form that does not cancel.
    root = abs(shapes) + jnp.sqrt(shapes**2 + 4 * own * shared)
    trade = jnp.where(shapes > 0, root / (2 * own), 2 * shared / root)
    return hyper._replace(
        factors=hyper.factors * jnp.where(used, trade, 1),
        scale=hyper.scale / trade,
    )
