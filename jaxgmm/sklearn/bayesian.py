"""scikit-learn's variational estimator, on our pass over the rows."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from jaxgmm.data.validation import (
    as_choice,
    as_count,
    as_floats,
    as_number,
    require_positive,
    require_positive_definite,
)
from jaxgmm.model.covariance_types import read_type
from jaxgmm.model.structures import Structure
from jaxgmm.results.mixture import Mixture, mixture_of
from jaxgmm.shapes import Float, NDArray
from jaxgmm.sklearn.base import Estimator
from jaxgmm.sklearn.steps import STARTS, Rows, first_statistics
from jaxgmm.sklearn.updates import Factors, FixedPrior

_TYPES = ("full", "tied", "diag", "spherical")
_BREAKS_STICK = {"dirichlet_process": True, "dirichlet_distribution": False}


class _Climb(NamedTuple):
    factors: Factors
    bound: float
    bounds: list[float]
    converged: bool


class BayesianGaussianMixture(Estimator):
    """A replacement for `sklearn.mixture.BayesianGaussianMixture`.

    It has the same arguments, defaults and attributes. Given the same `random_state` it makes the
    same start and the same steps, in float64.

    Parameters
    ----------
    n_components : int
        The most that may be used; spare ones get weights near zero.
    covariance_type : {"full", "tied", "diag", "spherical"}
    tol : float
        Stop when a step changes the lower bound, a total over the rows, by less.
    reg_covar : float
        Added to each variance.
    max_iter, n_init : int
        The most steps from a start, and the number of starts.
    init_params : {"kmeans", "k-means++", "random", "random_from_data"}
    weight_concentration_prior_type : {"dirichlet_process", "dirichlet_distribution"}
    weight_concentration_prior : float, optional
        By default, ``1 / n_components``.
    mean_precision_prior, mean_prior : optional
        How many rows the prior mean is worth, and where it lies; by default 1, and the data's mean.
    degrees_of_freedom_prior, covariance_prior : optional
        Of the Wishart prior; by default the number of columns, and the data's covariance.
    random_state : int, RandomState or None
    warm_start : bool
        Go on from the last fit.
    verbose, verbose_interval : int
        Whether to print the lower bound, and every how many steps.

    Attributes
    ----------
    weights_, means_, covariances_, precisions_, precisions_cholesky_ : array
        In scikit-learn's shapes.
    weight_concentration_, mean_precision_, degrees_of_freedom_ : array
        The rest of the variational posterior. Each prior's name with an underscore after it holds
        the value that was used.
    converged_, n_iter_, lower_bound_, lower_bounds_
        Of the best start.

    Examples
    --------
    >>> from jaxgmm.sklearn import BayesianGaussianMixture
    >>> fitted = BayesianGaussianMixture(n_components=5, max_iter=500, random_state=0).fit(x)
    >>> int((fitted.weights_ > 0.1).sum())
    2
    """

    def __init__(
        self,
        *,
        n_components: int = 1,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    def fit(self, X: Any, y: Any = None) -> Self:
        """Estimate the variational posterior.

        Parameters
        ----------
        X : array or DataFrame of shape (N, D)
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> gm.sklearn.BayesianGaussianMixture(n_components=2).fit(x).weights_.round(1)
        array([0.5, 0.5])
        """
        goes_on = self.warm_start and hasattr(self, "converged_")
        self._require_options()
        x = np.asarray(self._read(X, fitting=True, reset=not goes_on), float)
        count, state = self.n_components, check_random_state(self.random_state)
        if len(x) < count:
            raise ValueError(f"n_components is {count}, but X has only {len(x)} rows.")
        if goes_on and len(self.means_) != count:
            raise ValueError(f"A warm start needs n_components={len(self.means_)}, as before.")
        rows, prior = Rows(x, count, self.covariance_type), self._prior(x)

        def climb() -> _Climb:
            if goes_on:
                return self._climb(rows, prior, self._factors(), self.lower_bound_)
            first = first_statistics(prior.structure, x, count, self.init_params, state)
            return self._climb(rows, prior, prior.updated(first), -np.inf)

        try:
            climbs = (climb() for _ in range(1 if goes_on else self.n_init))
            # With no steps there is no bound, and scikit-learn then keeps the last start.
            best = max(climbs, key=lambda c: c.bound) if self.max_iter else [*climbs][-1]
            self._keep(best)
        except np.linalg.LinAlgError:
            raise ValueError(
                "A covariance is singular, as with constant or dependent columns. Raise reg_covar, "
                "or give a covariance_prior."
            ) from None
        if self.max_iter and not best.converged:
            message = "The best start did not converge; raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _climb(self, rows: Rows, prior: FixedPrior, factors: Factors, bound: float) -> _Climb:
        bounds: list[float] = []
        for step in range(1, self.max_iter + 1):
            statistics, entropy = rows.expected(factors)
            factors = prior.updated(statistics)
            last, bound = bound, entropy + factors.log_normaliser()
            bounds.append(bound)
            if self.verbose and step % self.verbose_interval == 0:
                print(f"Step {step}: lower bound {bound:.5f}")
            if abs(bound - last) < self.tol:
                return _Climb(factors, bound, bounds, True)
        return _Climb(factors, bound, bounds, False)

    def _require_options(self) -> None:
        for name in ("n_components", "n_init", "verbose_interval"):
            as_count(getattr(self, name), name)
        as_count(self.max_iter, "max_iter", least=0)
        for name in ("tol", "reg_covar"):
            if as_number(getattr(self, name), name, -np.inf, np.inf) < 0:
                raise ValueError(f"{name} must not be negative.")
        as_choice(self.covariance_type, "covariance_type", dict.fromkeys(_TYPES))
        as_choice(self.init_params, "init_params", dict.fromkeys(STARTS))

    def _prior(self, x: Float[NDArray, "N D"]) -> FixedPrior:
        """It also sets the attributes that hold the prior."""

        def read(name: str, default: Any, above: float | None = None) -> Any:
            value = default if (given := getattr(self, name)) is None else as_floats(given, name)
            if np.shape(value) != np.shape(default):
                raise ValueError(f"{name} must have shape {np.shape(default)}, not {value.shape}.")
            value = value if above is None else as_number(value, name, above, np.inf)
            setattr(self, f"{name}_", value[()] if isinstance(value, np.ndarray) else value)
            return value

        structure, n_columns = self._structure, x.shape[1]
        spread = np.atleast_2d(np.cov(x.T)) if structure.is_dense else x.var(0, ddof=1)
        scale = read("covariance_prior", spread.mean() if structure.shares_scale else spread)
        if self.covariance_prior is not None:
            require = require_positive_definite if structure.is_dense else require_positive
            require(scale, "covariance_prior")
        name = "weight_concentration_prior_type"
        return FixedPrior(
            structure,
            as_choice(self.weight_concentration_prior_type, name, _BREAKS_STICK),
            read("weight_concentration_prior", 1 / self.n_components, 0),
            read("mean_precision_prior", 1, 0),
            read("mean_prior", x.mean(0)),
            read("degrees_of_freedom_prior", n_columns, n_columns - 1),
            np.asarray(scale),
            float(self.reg_covar),
        )

    def _keep(self, climb: _Climb) -> None:
        factors = climb.factors
        self._set_covariances(factors.covariances)
        masses = factors.concentration
        self.weight_concentration_ = tuple(masses) if masses.ndim == 2 else masses
        self.weights_, self.means_ = factors.weights, factors.means
        self.mean_precision_ = factors.mean_precision
        self.degrees_of_freedom_ = factors.dof[0] if factors.structure.is_tied else factors.dof
        self.lower_bound_, self.lower_bounds_ = climb.bound, climb.bounds
        self.converged_, self.n_iter_ = climb.converged, len(climb.bounds)

    def _factors(self) -> Factors:
        (covariances,) = self._spreads(self._covariances(), np.shape(self.means_)[1]).values()
        return Factors(
            self._structure,
            np.asarray(self.weight_concentration_),
            self.mean_precision_,
            self.means_,
            np.atleast_1d(self.degrees_of_freedom_),
            covariances[None] if self._structure.is_tied else covariances,
        )

    def _scorer(self) -> Mixture:
        """Like scikit-learn, it scores rows by the expected log joint, a little under the log
        density of the mixture that the attributes describe."""
        ensemble = self._mixture()._ensemble
        logs = self._factors().scoring(ensemble.units).log_weights
        own = replace(ensemble, parameters=ensemble.parameters._replace(log_weights=logs))
        return mixture_of(own, None)

    @property
    def _structure(self) -> Structure:
        return read_type(self.covariance_type).structure
