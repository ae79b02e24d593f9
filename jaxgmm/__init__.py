"""Bayesian Gaussian mixtures in JAX: EM and Gibbs sampling, with many chains at once."""

from importlib import import_module
from types import ModuleType

from jaxgmm.analysis.diagnosis import ConvergenceWarning
from jaxgmm.api.calls import fit, sample
from jaxgmm.api.kernels import EM, BlockedGibbs, CollapsedGibbs
from jaxgmm.api.many import fit_many, sample_many
from jaxgmm.api.ratio_test import likelihood_ratio_test
from jaxgmm.api.selecting import evidence, select
from jaxgmm.model.prior import Prior
from jaxgmm.results.fit import Fit
from jaxgmm.results.loading import load
from jaxgmm.results.mixture import Mixture
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.results.posterior import Posterior
from jaxgmm.results.selection import Selection

__all__ = [
    "EM",
    "BlockedGibbs",
    "CollapsedGibbs",
    "ConvergenceWarning",
    "Fit",
    "Mixture",
    "Mixtures",
    "Posterior",
    "Prior",
    "Selection",
    "evidence",
    "fit",
    "fit_many",
    "likelihood_ratio_test",
    "load",
    "sample",
    "sample_many",
    "select",
]


def __getattr__(name: str) -> ModuleType:
    # These load matplotlib, NumPyro and scikit-learn, so they wait until they are used.
    if name in ("plot", "hmc", "sklearn"):
        return import_module(f"jaxgmm.{name}")
    raise AttributeError(f"module 'jaxgmm' has no attribute {name!r}")
