"""The conjugate update, and draws and modes of the distribution that it gives."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import DEAD, Parameters
from jaxgmm.model.prior import Hyper, StandardPrior
from jaxgmm.model.statistics import Statistics
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.numerics.special import digamma, log_gamma
from jaxgmm.shapes import Array, Float


class Conditional(NamedTuple):
    """The Dirichlet and normal-inverse-Wishart distribution of the parameters, given labels."""

    concentration: Float[Array, " K"]
    mean: Float[Array, "K D"]
    mean_variance: Float[Array, " K"]
    """The reciprocal of the mean precision; zero when the means are fixed."""
    dof: Float[Array, " G"]
    scale: Float[Array, "G ..."]


def update(
    structure: Structure,
    prior: StandardPrior,
    hyper: Hyper,
    fixed: Parameters,
    statistics: Statistics,
) -> Conditional:
    counts = statistics.counts
    mean, variance = prior_on_means(prior, hyper, fixed)
    prior_share = 1 / (1 + counts * variance)
    offsets = statistics.means - mean
    surprise = structure.outer((counts * prior_share)[:, None] * offsets, offsets)
    return Conditional(
        concentration=hyper.concentration + counts,
        mean=statistics.means - prior_share[:, None] * offsets,
        mean_variance=variance * prior_share,
        dof=hyper.dof + structure.pool_counts(counts, mean.shape[1]),
        scale=prior_scales(structure, hyper) + structure.pool(statistics.scatter + surprise),
    )


def prior_scales(structure: Structure, hyper: Hyper) -> Float[Array, "G ..."]:
    if hyper.factors is None:
        return hyper.scale[None]
    return hyper.scale * structure.expand(hyper.factors)


def prior_on_means(prior: StandardPrior, hyper: Hyper, fixed: Parameters) -> tuple[Array, Array]:
    """Their centre and relative variance. Fixed means are the limit of no variance."""
    if fixed.means is not None:
        return fixed.means, 0
    return prior.mean, 1 / hyper.mean_precision


def gamma_shapes(
    structure: Structure, prior: StandardPrior, hyper: Hyper, counts: Array
) -> tuple[Array, Array]:
    """Shapes of the gamma variables behind the weights and the covariances."""
    n_columns = prior.mean.shape[1]
    dof = hyper.dof + structure.pool_counts(counts, n_columns)
    return hyper.concentration + counts, structure.bartlett_dofs(dof, n_columns) / 2


def log_wishart_constant(
    structure: Structure, dof: Float[Array, " G"], n_columns: int
) -> Float[Array, " G"]:
    """The inverse-Wishart's log normaliser at an identity scale, up to a constant."""
    halves = structure.bartlett_dofs(dof, n_columns) / 2
    return -small_sum(log_gamma(halves)) - dof * (halves.shape[1] * math.log(2) / 2)


def log_determinant_gap(
    structure: Structure, dof: Float[Array, " G"], n_columns: int
) -> Float[Array, " G"]:
    """How far the expected log determinant of a precision lies below that of its expectation."""
    halves = structure.bartlett_dofs(dof, n_columns) / 2
    return halves.shape[1] * jnp.log(dof / 2) - small_sum(digamma(halves))


def draw(
    structure: Structure,
    conditional: Conditional,
    fixed: Parameters,
    log_gammas: tuple[Array, Array],
    normals: tuple[Float[Array, "K D"], Float[Array, "G ..."]],
) -> Parameters:
    """Turn standard variables into a draw of the parameters."""
    log_masses, log_half_chi_squares = log_gammas
    whitener = fixed.whitener
    if whitener is None:
        # A vague prior can give an empty component a variance past the range of floats. Capped
        # here, it stays finite, and is still far too wide ever to claim a row.
        least = 0.3 * jnp.log(jnp.finfo(log_masses.dtype).tiny.item())
        chi = jnp.exp(jnp.maximum(log_half_chi_squares, jnp.maximum(least, -60)) / 2) * 2**0.5
        # Bartlett's decomposition.
        whitener = structure.stretch(structure.whitener(conditional.scale), chi, normals[1])
    offsets = structure.unwhiten(
        whitener, jnp.sqrt(conditional.mean_variance)[:, None] * normals[0]
    )
    drawn = Parameters(
        jnp.maximum(jax.nn.log_softmax(log_masses), DEAD), conditional.mean + offsets, whitener
    )
    return drawn.replace_fixed(fixed)


def expected(structure: Structure, conditional: Conditional, fixed: Parameters) -> Parameters:
    """The expected weights, means and precisions."""
    log_weights = jnp.log(conditional.concentration / conditional.concentration.sum())
    whitener = structure.whitener(conditional.scale) * structure.expand(jnp.sqrt(conditional.dof))
    return Parameters(log_weights, conditional.mean, whitener).replace_fixed(fixed)


def mode(
    structure: Structure, conditional: Conditional, fixed: Parameters, on_log_scale: bool
) -> Parameters:
    """See `log_prior` for `on_log_scale`."""
    n_components, n_columns = conditional.mean.shape
    divisor = conditional.dof
    if not on_log_scale:
        means_drawn = jnp.full(n_components, fixed.means is None, divisor.dtype)
        divisor += structure.width(n_columns) + 1 + structure.pool_counts(means_drawn, n_columns)
    masses = jnp.maximum(conditional.concentration - 1, 1e-30)
    return expected(structure, conditional._replace(concentration=masses, dof=divisor), fixed)


def squared_offsets(
    structure: Structure, prior: StandardPrior, parameters: Parameters
) -> Float[Array, " K"]:
    """Squared Mahalanobis distance of each mean from its prior mean."""
    return small_sum(structure.whiten(parameters.whitener, parameters.means - prior.mean) ** 2)


def scaled_traces(structure: Structure, hyper: Hyper, parameters: Parameters) -> Float[Array, " G"]:
    """The trace of each precision times the scale, without the component's factor."""
    products = structure.precision(parameters.whitener) * hyper.scale
    return small_sum(products.reshape(len(products), -1))


def log_prior(
    structure: Structure,
    prior: StandardPrior,
    hyper: Hyper,
    fixed: Parameters,
    parameters: Parameters,
    on_log_scale: bool = False,
) -> Float[Array, ""]:
    """Log prior density of the free, living parameters, without the inverse-Wishart's normaliser.

    `on_log_scale` takes the density against the measure that no linear map of the rows changes.
    Otherwise a mode shrinks every covariance, and a learned scale follows it down without end.
    """
    n_columns, alive = prior.mean.shape[1], parameters.alive
    log_determinant = structure.log_determinant(parameters.whitener, n_columns)
    each = jnp.zeros_like(parameters.log_weights)
    if fixed.log_weights is None:
        each += (hyper.concentration - 1) * parameters.log_weights
    if fixed.means is None:
        _, variance = prior_on_means(prior, hyper, fixed)
        distances = squared_offsets(structure, prior, parameters) / variance
        each += (not on_log_scale) * log_determinant
        each -= (n_columns * jnp.log(variance) + distances) / 2
    total = jnp.where(alive, each, 0).sum()
    if fixed.whitener is None:
        power = hyper.dof + (not on_log_scale) * (structure.width(n_columns) + 1)
        traces = scaled_traces(structure, hyper, parameters)
        traces *= 1 if hyper.factors is None else hyper.factors
        groups = power / structure.multiplicity(n_columns) * log_determinant - traces / 2
        total += jnp.where(structure.pool_components(alive) > 0, groups, 0).sum()
    return total


def log_marginal(
    structure: Structure,
    prior: StandardPrior,
    hyper: Hyper,
    fixed: Parameters,
    statistics: Statistics,
) -> Float[Array, ""]:
    """Log density of the rows and their labels, with the free parameters integrated out.

    It lacks the prior's normalisers, and other terms that no labelling or learned value changes.
    """
    counts, n_columns = statistics.counts, prior.mean.shape[1]
    posterior = update(structure, prior, hyper, fixed, statistics)
    _, variance = prior_on_means(prior, hyper, fixed)
    total = -n_columns / 2 * jnp.log(1 + counts * variance).sum()
    if fixed.log_weights is None:
        total += log_gamma(posterior.concentration).sum()
    else:
        total += (counts * fixed.log_weights).sum()
    if fixed.whitener is None:
        roots = structure.diagonal(structure.whitener(posterior.scale))
        total += (posterior.dof[:, None] * jnp.log(roots)).sum()
        return total - log_wishart_constant(structure, posterior.dof, n_columns).sum()
    total += (counts * structure.log_determinant(fixed.whitener, n_columns)).sum()
    return total - (structure.precision(fixed.whitener) * (posterior.scale - hyper.scale)).sum() / 2
