"""The conjugate update, and draws and modes of the distribution that it gives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import DEAD, Parameters
from jaxgmm.model.prior import Hyper, StandardPrior
from jaxgmm.model.statistics import Statistics
from jaxgmm.numerics.linalg import small_sum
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
        dof=posterior_dof(structure, prior, counts),
        scale=hyper.scale + structure.pool(statistics.scatter + surprise),
    )


def prior_on_means(prior: StandardPrior, hyper: Hyper, fixed: Parameters) -> tuple[Array, Array]:
    """Their centre and relative variance. Fixed means are the limit of no variance."""
    return (prior.mean, 1 / hyper.mean_precision) if fixed.means is None else (fixed.means, 0)


def posterior_dof(structure: Structure, prior: StandardPrior, counts: Array) -> Float[Array, " G"]:
    return prior.dof + structure.pool_counts(counts, prior.mean.shape[1])


def gamma_shapes(
    structure: Structure, prior: StandardPrior, hyper: Hyper, counts: Array
) -> tuple[Array, Array]:
    """Shapes of the gamma variables behind the weights and the covariances."""
    dof = posterior_dof(structure, prior, counts)
    return hyper.concentration + counts, structure.bartlett_dofs(dof, prior.mean.shape[1]) / 2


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


def mode(structure: Structure, conditional: Conditional, fixed: Parameters) -> Parameters:
    n_components, n_columns = conditional.mean.shape
    means_drawn = jnp.full(n_components, fixed.means is None, conditional.dof.dtype)
    divisor = conditional.dof + structure.width(n_columns) + 1
    divisor += structure.pool_counts(means_drawn, n_columns)
    masses = jnp.maximum(conditional.concentration - 1, 1e-30)
    whitener = structure.whitener(conditional.scale / structure.expand(divisor))
    log_weights = jnp.log(masses / masses.sum())
    return Parameters(log_weights, conditional.mean, whitener).replace_fixed(fixed)


def squared_offsets(
    structure: Structure, prior: StandardPrior, parameters: Parameters
) -> Float[Array, " K"]:
    """Squared Mahalanobis distance of each mean from its prior mean."""
    return small_sum(structure.whiten(parameters.whitener, parameters.means - prior.mean) ** 2)


def log_prior(
    structure: Structure,
    prior: StandardPrior,
    hyper: Hyper,
    fixed: Parameters,
    parameters: Parameters,
) -> Float[Array, ""]:
    """Log prior density of the free, living parameters, up to terms free of them and of `hyper`."""
    n_columns, alive = prior.mean.shape[1], parameters.alive
    log_determinant = structure.log_determinant(parameters.whitener, n_columns)
    each = jnp.zeros_like(parameters.log_weights)
    if fixed.log_weights is None:
        each += (hyper.concentration - 1) * parameters.log_weights
    if fixed.means is None:
        distances = hyper.mean_precision * squared_offsets(structure, prior, parameters)
        each += log_determinant + (n_columns * jnp.log(hyper.mean_precision) - distances) / 2
    total = jnp.where(alive, each, 0).sum()
    if fixed.whitener is None:
        power = (prior.dof + structure.width(n_columns) + 1) / structure.multiplicity(n_columns)
        products = structure.precision(parameters.whitener) * hyper.scale
        traces = small_sum(products.reshape(len(log_determinant), -1))
        groups = power * log_determinant - traces / 2
        if prior.scale_rate is not None:
            groups += prior.dof / 2 * small_sum(jnp.log(structure.diagonal(hyper.scale)))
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

    Terms that are the same for every labelling are left out.
    """
    counts, n_columns = statistics.counts, prior.mean.shape[1]
    posterior = update(structure, prior, hyper, fixed, statistics)
    _, variance = prior_on_means(prior, hyper, fixed)
    total = -n_columns / 2 * jnp.log(1 + counts * variance).sum()
    gamma_arguments = []
    if fixed.log_weights is None:
        gamma_arguments.append(posterior.concentration)
    else:
        total += (counts * fixed.log_weights).sum()
    if fixed.whitener is None:
        gamma_arguments.append(structure.bartlett_dofs(posterior.dof, n_columns).ravel() / 2)
        roots = structure.diagonal(structure.whitener(posterior.scale))
        total += (posterior.dof[:, None] * jnp.log(roots)).sum()
    else:
        total += (counts * structure.log_determinant(fixed.whitener, n_columns)).sum()
        total -= (structure.precision(fixed.whitener) * (posterior.scale - hyper.scale)).sum() / 2
    # In one call, as each takes long to compile.
    return total + (gammaln(jnp.concatenate(gamma_arguments)).sum() if gamma_arguments else 0)
