"""Bayesian Gaussian mixtures in JAX: EM and Gibbs sampling, with many chains at once."""

from jaxgmm.api import ConvergenceWarning, fit, sample
from jaxgmm.inference.blocked_gibbs import BlockedGibbs
from jaxgmm.inference.collapsed_gibbs import CollapsedGibbs
from jaxgmm.inference.em import EM
from jaxgmm.model.prior import Prior
from jaxgmm.results.fit import Fit
from jaxgmm.results.mixture import Mixture
from jaxgmm.results.posterior import Posterior

__all__ = [
    "EM",
    "BlockedGibbs",
    "CollapsedGibbs",
    "ConvergenceWarning",
    "Fit",
    "Mixture",
    "Posterior",
    "Prior",
    "fit",
    "sample",
]
