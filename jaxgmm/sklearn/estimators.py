"""scikit-learn estimators over `jaxgmm.fit` and `jaxgmm.sample`."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn import exceptions
from sklearn.utils.validation import check_is_fitted

from jaxgmm.analysis.diagnosis import ConvergenceWarning
from jaxgmm.api import calls
from jaxgmm.data.validation import as_choice, as_count, as_floats, require_positive
from jaxgmm.model.covariance_types import read_type
from jaxgmm.results.distribution import Distribution
from jaxgmm.results.fit import Fit
from jaxgmm.results.mixture import Mixture
from jaxgmm.shapes import Int, NDArray
from jaxgmm.sklearn.base import Estimator

_SEEDING = {
    "varied": "varied",
    "kmeans": "k-means++",
    "k-means++": "k-means++",
    "random": "rows",
    "random_from_data": "rows",
}


class _Estimator(Estimator):
    """These also take missing values and weights."""

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Int[NDArray, " N"]:
        """Fit the rows, and label them.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        array of shape (N,)

        Examples
        --------
        >>> np.bincount(estimator.fit_predict(x))
        array([50, 50])
        """
        return self.fit(X, y, sample_weight).predict(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _set_parameters(self, model: Mixture) -> None:
        self.weights_, self.means_ = np.array(model.weights), np.array(model.means)
        self._set_covariances(model.covariances if self._is_dense else model.variances)


class GaussianMixture(_Estimator):
    """A replacement for `sklearn.mixture.GaussianMixture`, with its arguments and attributes.

    The defaults are those of `jaxgmm.fit`: a thorough search, a tight tolerance and no ridge.
    `regularised_` says whether maximum likelihood had no sound optimum.
    The manual's page on scikit-learn lists all differences.

    Parameters
    ----------
    n_components, covariance_type, tol, reg_covar, max_iter, n_init
        As for `jaxgmm.fit`.
    init_params : {"varied", "kmeans", "k-means++", "random", "random_from_data"}
    weights_init, means_init, precisions_init : array, optional
        The start, or part of it.
    random_state : int, RandomState or None
    warm_start : bool
        Go on from the last fit.
    verbose, verbose_interval : int
        Whether to print the log-likelihood, and every how many steps.

    Attributes
    ----------
    weights_, means_, covariances_, precisions_, precisions_cholesky_ : array
        In scikit-learn's shapes.
    converged_, regularised_, n_iter_, lower_bound_, lower_bounds_

    Examples
    --------
    >>> gm.sklearn.GaussianMixture(2, random_state=0).fit(x).converged_
    True
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-8,
        reg_covar: float | None = None,
        max_iter: int = 2000,
        n_init: int | None = None,
        init_params: str = "varied",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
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
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Estimate the mixture by EM.

        Parameters
        ----------
        X : array or DataFrame of shape (N, D)
            NaN marks a missing value.
        y : ignored
        sample_weight : array of shape (N,), optional

        Returns
        -------
        self

        Examples
        --------
        >>> gm.sklearn.GaussianMixture(2).fit(x).weights_.round(1)
        array([0.5, 0.5])
        """
        start = self._mixture() if self.warm_start and hasattr(self, "converged_") else None
        x = self._read(X, fitting=True, reset=start is None)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = self._fit(x, sample_weight, start)
        self._set_parameters(fit)
        self.converged_, self.n_iter_ = fit.converged, max(fit.n_iter, min(self.max_iter, 1))
        self.lower_bounds_ = (fit.history[-max(self.n_iter_, 1) :] / fit.n_rows).tolist()
        self.regularised_ = fit.regularised
        self.lower_bound_ = self.lower_bounds_[-1]
        if self.verbose:
            for step in range(0, fit.n_iter + 1, self.verbose_interval):
                print(f"Step {step}: mean log-likelihood {fit.history[step] / fit.n_rows:.5f}")
        if not fit.converged and self.max_iter > 0:
            message = "The best restart did not converge; raise max_iter or tol."
            warnings.warn(message, exceptions.ConvergenceWarning, stacklevel=2)
        return self

    def bic(self, X: Any) -> float:
        """Bayesian information criterion on these rows; lower is better.

        Parameters
        ----------
        X : array or DataFrame of shape (N, D)

        Returns
        -------
        float

        Examples
        --------
        >>> round(estimator.bic(x) - fit.bic)
        0
        """
        scores = self.score_samples(X)
        return float(self._n_parameters() * np.log(len(scores)) - 2 * scores.sum())

    def aic(self, X: Any) -> float:
        """Akaike information criterion on these rows; lower is better.

        Parameters
        ----------
        X : array or DataFrame of shape (N, D)

        Returns
        -------
        float

        Examples
        --------
        >>> round(estimator.aic(x) - fit.aic)
        0
        """
        return float(-2 * self.score_samples(X).sum() + 2 * self._n_parameters())

    def _n_parameters(self) -> int:
        count, n_columns = np.shape(self.means_)
        form = read_type(self.covariance_type)
        n_scales = form.constraint(0, 0).n_parameters(form.structure, count, n_columns)
        return count * (1 + n_columns) - 1 + n_scales

    def _fit(self, x: NDArray, sample_weight: Any, start: Mixture | None) -> Fit:
        options = {
            "covariance_type": self.covariance_type,
            "sample_weight": sample_weight,
            "reg_covar": self.reg_covar or 0,
            "seed": self._seed(),
            "progress": bool(self.verbose),
        }
        starts = {
            "n_init": self.n_init,
            "seeding": as_choice(self.init_params, "init_params", _SEEDING),
        }
        given = {"weights": self.weights_init, "means": self.means_init}
        if self.precisions_init is not None:
            precisions = as_floats(self.precisions_init, "precisions_init")
            if not self._is_dense:
                require_positive(precisions, "precisions_init")
            given |= self._spreads(self._inverse(precisions), x.shape[1])
        given = {name: value for name, value in given.items() if value is not None}
        if start is None and len(given) == 3:
            start = Mixture(**given)
        elif start is None and given:  # a short run around the given parts supplies the others
            if "variances" in given:
                given["covariances"] = given.pop("variances")[..., None] * np.eye(x.shape[1])
            start = calls.fit(
                x, self.n_components, fixed=given, tol=0, max_iter=2, **starts, **options
            )
        options |= starts if start is None else {"init": start}
        return calls.fit(x, self.n_components, tol=self.tol, max_iter=self.max_iter, **options)


class GibbsGaussianMixture(_Estimator):
    """The sampling twin of `GaussianMixture`.

    Predictions average over the posterior, which is `posterior_`. `weights_`, `means_` and
    `covariances_` are posterior means, over the draws in which a component holds rows.

    Parameters
    ----------
    n_components, covariance_type, method, prior, n_chains, n_warmup, n_draws, thin, effort
        As for `jaxgmm.sample`.
    random_state : int, RandomState or None
    verbose : int
        Whether to show progress.

    Examples
    --------
    >>> gm.sklearn.GibbsGaussianMixture(2, n_draws=100).fit(x).posterior_.n_draws
    100
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        method: str = "blocked",
        prior: Any = None,
        n_chains: int = 8,
        n_warmup: int | None = None,
        n_draws: int | None = None,
        thin: int | None = None,
        effort: float = 1,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.method = method
        self.prior = prior
        self.n_chains = n_chains
        self.n_warmup = n_warmup
        self.n_draws = n_draws
        self.thin = thin
        self.effort = effort
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Sample the posterior.

        Parameters
        ----------
        X : array or DataFrame of shape (N, D)
            NaN marks a missing value.
        y : ignored
        sample_weight : array of shape (N,), optional

        Returns
        -------
        self

        Examples
        --------
        >>> gm.sklearn.GibbsGaussianMixture(2, n_draws=100).fit(x).weights_.round(1)
        array([0.5, 0.5])
        """
        options = self.get_params(deep=False)
        del options["random_state"]
        as_count(self.n_components, "n_components")  # its attributes could not follow a range
        options |= {"seed": self._seed(), "progress": bool(options.pop("verbose"))}
        x = self._read(X, fitting=True, reset=True)
        self.posterior_ = post = calls.sample(x, sample_weight=sample_weight, **options)
        post.columns = tuple(getattr(self, "feature_names_in_", ())) or None
        self._set_parameters(post.average())
        return self

    def _model(self) -> Distribution:
        check_is_fitted(self, "posterior_")
        return self.posterior_
