"""Ready-made NumPyro priors for ``gm.sample(x, K, method="hmc", prior=...)``.

Each gives every component its own prior mean, and fixes the weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpyro
from numpyro import distributions as dist

from jaxgmm.data import validation
from jaxgmm.shapes import NDArray

PriorFunction = Callable[[], tuple[Any, Any, Any]]


def means_only(
    prior_means: Any, *, prior_variance: float = 10.0, covariances: Any = None, weights: Any = None
) -> PriorFunction:
    """``mu_k ~ Normal(prior_means[k], prior_variance * I)``, with all else known.

    By default the covariances are the identity and the weights are equal.

    Parameters
    ----------
    prior_means : array of shape (K, D)
    prior_variance : float
    covariances : array of shape (K, D, D) or (D, D), optional
    weights : array of shape (K,), optional

    Returns
    -------
    function
        For `prior`.

    Examples
    --------
    >>> prior = gm.hmc.means_only([[0, 0], [4, 4]])  # for gm.sample(..., method="hmc")
    """
    centres, weights, covariances = _read(prior_means, weights, covariances, "covariances")
    validation.require_positive(
        validation.as_floats(prior_variance, "prior_variance"), "prior_variance"
    )

    return partial(_means_only, centres, prior_variance**0.5, weights, covariances)


def _means_only(
    centres: NDArray, sd: float, weights: NDArray, covariances: NDArray
) -> tuple[Any, Any, Any]:
    return weights, numpyro.sample("means", dist.Normal(centres, sd).to_event(2)), covariances


def wishart_covariances(
    prior_means: Any, *, dof: float | None = None, scale: Any = None, weights: Any = None
) -> PriorFunction:
    """``Sigma_k ~ Wishart(dof, scale)`` and ``mu_k ~ Normal(prior_means[k], Sigma_k)``.

    The Wishart is on the covariance itself, so this is not conjugate. By default `dof` is D, the
    scale is the identity and the weights are equal.

    Parameters
    ----------
    prior_means : array of shape (K, D)
    dof : float, optional
    scale : array of shape (K, D, D) or (D, D), optional
    weights : array of shape (K,), optional

    Returns
    -------
    function
        For `prior`.

    Examples
    --------
    >>> prior = gm.hmc.wishart_covariances([[0, 0], [4, 4]], dof=4)
    """
    centres, weights, scale = _read(prior_means, weights, scale, "scale")
    n_columns = centres.shape[1]
    dof = float(n_columns if dof is None else dof)
    if not dof > n_columns - 1:
        raise ValueError(f"dof must exceed {n_columns - 1}, but is {dof:g}.")

    prior = partial(_wishart, centres, dof, np.linalg.cholesky(scale), weights)
    # Nothing in this density holds a variance away from zero; `sample` warns of what follows.
    prior.improper_if_rows_repeat = True  # type: ignore[attr-defined]
    return prior


def _wishart(
    centres: NDArray, dof: float, scale_root: NDArray, weights: NDArray
) -> tuple[Any, Any, Any]:
    # In Cholesky form, which spares each leapfrog step two factorisations.
    roots = numpyro.sample(
        "covariance_roots", dist.WishartCholesky(dof, scale_tril=scale_root).to_event(1)
    )
    means = numpyro.sample("means", dist.MultivariateNormal(centres, scale_tril=roots).to_event(1))
    return weights, means, roots @ roots.mT


def _read(prior_means: Any, weights: Any, matrices: Any, name: str) -> tuple[NDArray, ...]:
    centres = validation.as_means(prior_means, "prior_means", len(prior_means))
    n_components, n_columns = centres.shape
    weights = np.full(n_components, 1 / n_components) if weights is None else weights
    matrices = np.eye(n_columns) if matrices is None else matrices
    return (
        centres,
        validation.as_weights(weights, "weights"),
        validation.as_covariances(matrices, name, n_components, n_columns),
    )
