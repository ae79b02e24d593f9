"""What the estimators share: predictions, and scikit-learn's shapes for covariances."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxgmm.data.validation import as_count
from jaxgmm.model.covariance_types import read_type
from jaxgmm.results.distribution import Distribution
from jaxgmm.results.mixture import Mixture
from jaxgmm.shapes import Float, Int, NDArray


class Estimator(DensityMixin, BaseEstimator):
    covariance_type: str
    random_state: Any
    weights_: Float[NDArray, " K"]
    means_: Float[NDArray, "K D"]

    def fit_predict(self, X: Any, y: Any = None) -> Int[NDArray, " N"]:
        """Fit the rows, and label them.

        Parameters
        ----------
        X : array or DataFrame of shape (N, D)
        y : ignored

        Returns
        -------
        array of shape (N,)

        Examples
        --------
        >>> np.bincount(estimator.fit_predict(x))
        array([50, 50])
        """
        return self.fit(X, y).predict(X)

    def predict(self, X: Any) -> Int[NDArray, " N"]:
        """The most probable component of each row.

        Parameters
        ----------
        X : array or DataFrame of shape (N, D)

        Returns
        -------
        array of shape (N,)

        Examples
        --------
        >>> estimator.predict(estimator.means_)
        array([0, 1])
        """
        return self._scorer().predict(self._read(X))

    def predict_proba(self, X: Any) -> Float[NDArray, "N K"]:
        """The probability that each row belongs to each component.

        Parameters
        ----------
        X : array or DataFrame of shape (N, D)

        Returns
        -------
        array of shape (N, K)

        Examples
        --------
        >>> estimator.predict_proba(estimator.means_[:1]).round(2)
        array([[1., 0.]])
        """
        return self._scorer().predict_proba(self._read(X))

    def score_samples(self, X: Any) -> Float[NDArray, " N"]:
        """The log density of each row.

        Parameters
        ----------
        X : array or DataFrame of shape (N, D)

        Returns
        -------
        array of shape (N,)

        Examples
        --------
        >>> estimator.score_samples(x).shape
        (100,)
        """
        return self._scorer().log_density(self._read(X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density of the rows.

        Parameters
        ----------
        X : array or DataFrame of shape (N, D)
        y : ignored
        sample_weight : array of shape (N,), optional

        Returns
        -------
        float

        Examples
        --------
        >>> estimator.score(x) > estimator.score(x + 2)
        True
        """
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def sample(self, n_samples: int = 1) -> tuple[Float[NDArray, "n D"], Int[NDArray, " n"]]:
        """Simulate rows, in random order.

        Parameters
        ----------
        n_samples : int

        Returns
        -------
        rows : array of shape (n_samples, D)
        labels : array of shape (n_samples,)

        Examples
        --------
        >>> rows, labels = estimator.sample(10)
        >>> rows.shape
        (10, 2)
        """
        return self._model().simulate_labelled(as_count(n_samples, "n_samples"), seed=self._seed())

    def _model(self) -> Distribution:
        return self._mixture()

    def _scorer(self) -> Distribution:
        return self._model()

    def _mixture(self) -> Mixture:
        check_is_fitted(self, "means_")
        n_columns = np.shape(self.means_)[1]
        return Mixture(self.weights_, self.means_, **self._spreads(self._covariances(), n_columns))

    def _covariances(self) -> NDArray:
        # Attributes can be set by hand, and these factors are what scikit-learn predicts from.
        if not hasattr(self, "precisions_cholesky_"):
            return self.covariances_
        roots = self._inverse(self.precisions_cholesky_)
        return roots.mT @ roots if self._is_dense else roots**2

    def _read(self, X: Any, fitting: bool = False, reset: bool = False) -> Float[NDArray, "N D"]:
        return validate_data(
            self,
            np.ma.filled(X.astype(float), np.nan) if np.ma.isMaskedArray(X) else X,
            dtype=[np.float64, np.float32],
            ensure_all_finite="allow-nan" if get_tags(self).input_tags.allow_nan else True,
            ensure_min_samples=1 + fitting,
            reset=reset,
        )

    def _seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31))

    def _set_covariances(self, each: Float[NDArray, "K ..."]) -> None:
        """From each component's matrix, or its diagonal."""
        if self._is_dense:
            covariances = each[0 if self.covariance_type == "tied" else slice(None)]
            roots = np.linalg.inv(np.linalg.cholesky(covariances).mT)
            precisions = roots @ roots.mT
        else:
            covariances = each[:, 0 if self.covariance_type == "spherical" else slice(None)]
            roots, precisions = covariances**-0.5, 1 / covariances
        self.covariances_ = np.array(covariances)
        self.precisions_cholesky_, self.precisions_ = roots, precisions

    @property
    def _is_dense(self) -> bool:
        return read_type(self.covariance_type).structure.is_dense

    def _spreads(self, compact: Any, n_columns: int) -> dict[str, Any]:
        """Covariances in scikit-learn's shapes, as `Mixture` takes them."""
        if self._is_dense:
            return {"covariances": np.asarray(compact)}
        return {"variances": np.reshape(compact, (len(compact), -1)) * np.ones(n_columns)}

    def _inverse(self, compact: Any) -> NDArray:
        return np.linalg.inv(compact) if self._is_dense else 1 / np.asarray(compact)
