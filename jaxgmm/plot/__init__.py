"""Matplotlib figures. Each function draws on the `ax` or `fig` it is given, and returns it."""

from jaxgmm.plot.chains import coclustering, n_components, trace
from jaxgmm.plot.checks import predictive_check, selection
from jaxgmm.plot.components import group_weights, profiles, uncertainty
from jaxgmm.plot.densities import clusters, density, pairs

__all__ = [
    "clusters",
    "coclustering",
    "density",
    "group_weights",
    "n_components",
    "pairs",
    "predictive_check",
    "profiles",
    "selection",
    "trace",
    "uncertainty",
]
