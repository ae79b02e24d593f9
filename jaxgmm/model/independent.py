"""Means that are independent of the scales in the prior. Each is conjugate given the other."""

from jaxgmm.model import conjugate
from jaxgmm.model.components import Components
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics
from jaxgmm.shapes import Array, Float


def given_means(components: Components, means: Float[Array, "K D"]) -> Components:
    """The conjugate model that is left when independent means are known."""
    if not components.has_independent_means:
        return components
    return components._replace(fixed=components.fixed._replace(means=means))


def draw_means(
    components: Components,
    statistics: Statistics,
    whitener: Float[Array, "G ..."],
    normals: Float[Array, "K D"],
) -> Float[Array, "K D"]:
    form, prior = components.structure.of_columns(), components.given_prior
    of_rows = form.expand(statistics.masses) * form.precision(whitener)
    # The whitener of a precision is the transposed root of its covariance.
    root = form.whitener(form.precision(prior.mean_whitener) + of_rows)
    pull = form.whiten(root, form.whiten(of_rows, statistics.means - prior.mean))
    return prior.mean + form.whiten(root.mT if form.is_dense else root, pull + normals)


def log_prior(components: Components, means: Float[Array, "K D"]) -> Array:
    """Of independent means, up to a constant; 0 for others."""
    if not components.has_independent_means:
        return 0.0
    form, prior = components.structure.of_columns(), components.given_prior
    return -(form.whiten(prior.mean_whitener, means - prior.mean) ** 2).sum() / 2


def log_prior_ratio(components: Components, hyper: Hyper, parameters: Parameters) -> Array:
    """Of the prior to its conjugate stand-in, up to a constant."""
    if not components.has_independent_means:
        return 0.0
    structure, n_columns = components.structure, components.size.n_columns
    distances = conjugate.squared_offsets(structure, components.given_prior, parameters)
    stand_in = structure.log_determinant(parameters.whitener, n_columns)
    stand_in -= hyper.mean_precision * distances / 2
    return log_prior(components, parameters.means) - stand_in.sum()
