"""Estimators for scikit-learn."""

from jaxgmm.sklearn.bayesian import BayesianGaussianMixture
from jaxgmm.sklearn.estimators import GaussianMixture, GibbsGaussianMixture

__all__ = ["BayesianGaussianMixture", "GaussianMixture", "GibbsGaussianMixture"]
