"""The conjugate update of means and scales, and draws and modes of its result."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from jaxgmm.model import wishart
from jaxgmm.model.components import Components
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper, StandardPrior
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.shapes import Array, Float


class Conditional(NamedTuple):
    """Their normal-inverse-Wishart distribution, given the labels."""

    mean: Float[Array, "K D"]
    mean_variance: Float[Array, " K"]
    """The reciprocal of the mean precision; zero when the means are fixed."""
    dof: Float[Array, " G"]
    scale: Float[Array, "G ..."]


def update(components: Components, hyper: Hyper, statistics: Statistics) -> Conditional:
    structure, masses = components.structure, statistics.masses
    mean, variance = prior_on_means(components, hyper)
    prior_share = 1 / (1 + masses * variance)
    offsets = statistics.means - mean
    surprise = structure.outer((masses * prior_share)[:, None] * offsets, offsets)
    return Conditional(
        mean=statistics.means - prior_share[:, None] * offsets,
        mean_variance=variance * prior_share,
        dof=hyper.dof + structure.pool_counts(statistics.counts, mean.shape[1]),
        scale=prior_scales(structure, hyper) + structure.pool(statistics.scatter + surprise),
    )


def prior_scales(structure: Structure, hyper: Hyper) -> Float[Array, "G ..."]:
    if hyper.factors is None:
        return hyper.scale[None]
    return hyper.scale[None] * structure.expand(hyper.factors)


def prior_on_means(components: Components, hyper: Hyper) -> tuple[Array, Array]:
    """Their centre and relative variance. Fixed means are the limit of no variance."""
    if components.fixed.means is not None:
        return components.fixed.means, 0
    return components.given_prior.mean, 1 / hyper.mean_precision


def gamma_shapes(
    components: Components, hyper: Hyper, counts: Float[Array, " K"]
) -> Float[Array, "G V"]:
    """Shapes of the gamma variables behind the scales."""
    structure, n_columns = components.structure, components.size.n_columns
    dof = hyper.dof + structure.pool_counts(counts, n_columns)
    return wishart.bartlett_dofs(structure, dof, n_columns) / 2


def draw(
    components: Components,
    conditional: Conditional,
    unit: Float[Array, "G ..."],
    log_gammas: Float[Array, "G V"],
    normals: tuple[Float[Array, "K D"], Float[Array, "G ..."]],
) -> tuple[Float[Array, "K D"], Float[Array, "G ..."]]:
    """Turn standard variables into a draw of the means and the whitener.

    `unit` is the whitener of the conditional's scale.
    """
    structure, whitener = components.structure, components.fixed.whitener
    if whitener is None:
        # A vague prior can give an empty component a variance past the range of floats. Capped
        # here, it stays finite, and is still far too wide ever to claim a row.
        least = max(0.3 * math.log(jnp.finfo(log_gammas.dtype).tiny), -60)
        chi = jnp.exp(jnp.maximum(log_gammas, least) / 2) * 2**0.5
        # Bartlett's decomposition.
        whitener = structure.stretch(unit, chi, normals[1])
    spread = jnp.sqrt(conditional.mean_variance)[:, None] * normals[0]
    return conditional.mean + structure.unwhiten(whitener, spread), whitener


def expected(components: Components, conditional: Conditional, like: Parameters) -> Parameters:
    """`like`, with the expected means and precisions."""
    structure = components.structure
    whitener = structure.whitener(conditional.scale) * structure.expand(jnp.sqrt(conditional.dof))
    return components.held(like._replace(means=conditional.mean, whitener=whitener))


def mode(
    components: Components, conditional: Conditional, like: Parameters, on_log_scale: bool
) -> Parameters:
    """See `log_prior` for `on_log_scale`."""
    structure, (n_components, n_columns) = components.structure, conditional.mean.shape
    divisor = conditional.dof
    if not on_log_scale:
        means_drawn = jnp.full(n_components, components.fixed.means is None, divisor.dtype)
        divisor += structure.width(n_columns) + 1 + structure.pool_counts(means_drawn, n_columns)
    return expected(components, conditional._replace(dof=divisor), like)


def squared_offsets(
    structure: Structure, prior: StandardPrior, parameters: Parameters
) -> Float[Array, " K"]:
    """Squared Mahalanobis distance of each mean from its prior mean."""
    return small_sum(structure.whiten(parameters.whitener, parameters.means - prior.mean) ** 2)


def scaled_traces(structure: Structure, hyper: Hyper, parameters: Parameters) -> Float[Array, " G"]:
    """The trace of each precision times the scale, without the component's factor."""
    products = structure.precision(parameters.whitener) * hyper.scale[None]
    return small_sum(products.reshape(len(products), -1))


def log_prior(
    components: Components,
    hyper: Hyper,
    parameters: Parameters,
    on_log_scale: bool = False,
) -> Float[Array, ""]:
    """Log prior density of the free, living means and scales, without the Wishart's normaliser.

    `on_log_scale` takes the density against the measure that no linear map of the rows changes.
    Otherwise a mode shrinks every covariance, and a learned scale follows it down without end.
    """
    structure, prior, fixed = components.structure, components.given_prior, components.fixed
    n_columns, alive = prior.mean.shape[1], parameters.alive
    log_determinant = structure.log_determinant(parameters.whitener, n_columns)
    each = jnp.zeros_like(parameters.log_weights)
    if fixed.means is None:
        _, variance = prior_on_means(components, hyper)
        distances = squared_offsets(structure, prior, parameters) / variance
        each += 0 if on_log_scale else log_determinant
        each -= (n_columns * jnp.log(variance) + distances) / 2
    total = jnp.where(alive, each, 0).sum()
    if fixed.whitener is None:
        power = hyper.dof + (not on_log_scale) * (structure.width(n_columns) + 1)
        traces = scaled_traces(structure, hyper, parameters)
        traces *= 1 if hyper.factors is None else hyper.factors
        of_scales = power / structure.multiplicity(n_columns) * log_determinant - traces / 2
        total += jnp.where(structure.any_sharing(alive), of_scales, 0).sum()
    return total


def log_marginal(
    components: Components,
    hyper: Hyper,
    statistics: Statistics,
) -> Float[Array, ""]:
    """Log density of the rows given their labels, with the free means and scales integrated out.

    It lacks the prior's normalisers, and other terms that no labelling or learned value changes.
    """
    structure, fixed = components.structure, components.fixed
    counts, n_columns = statistics.counts, components.size.n_columns
    posterior = update(components, hyper, statistics)
    _, variance = prior_on_means(components, hyper)
    total = (
        -n_columns
        / 2
        * (jnp.log(1 + statistics.masses * variance) + counts * math.log(2 * math.pi)).sum()
    )
    if fixed.whitener is None:
        roots = structure.diagonal(structure.whitener(posterior.scale))
        total += (posterior.dof[:, None] * jnp.log(roots)).sum()
        return total - wishart.log_constant(structure, posterior.dof, n_columns).sum()
    total += (counts * structure.log_determinant(fixed.whitener, n_columns)).sum()
    return (
        total
        - (structure.precision(fixed.whitener) * (posterior.scale - hyper.scale[None])).sum() / 2
    )
