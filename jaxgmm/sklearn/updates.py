"""scikit-learn's variational updates, on the host and in the data's units.

They differ from the search's: the prior is fixed, a shared variance takes the mean of what it
pools and not the sum, and diagonal covariances borrow the terms of a full Wishart.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxgmm.data.units import Units
from jaxgmm.model.parameters import Parameters, standard_parameters
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.structures import Structure
from jaxgmm.shapes import Float, NDArray

_SPARE_COUNT = 10 * np.finfo(float).eps
"""So that the ridge reaches an empty component in a constant column."""


class Factors(NamedTuple):
    """The variational posterior."""

    structure: Structure
    concentration: Float[NDArray, "... K"]
    """A Dirichlet's, or two rows with the Beta of each break of the stick."""
    mean_precision: Float[NDArray, " K"]
    means: Float[NDArray, "K D"]
    dof: Float[NDArray, " G"]
    covariances: Float[NDArray, "G ..."]
    """Inverses of the expected precisions: matrices, or whole diagonals."""

    @property
    def weights(self) -> Float[NDArray, " K"]:
        masses = self.concentration
        if masses.ndim == 2:
            taken, left = masses / masses.sum(0)
            masses = taken * np.cumprod([1, *left[:-1]])
        return masses / masses.sum()

    def scoring(self, units: Units) -> Parameters:
        """Gaussians that give each row its expected log joint, so their weights sum to under 1."""
        masses, n_columns = self.concentration, self.means.shape[1]
        logs = special.digamma(masses) - special.digamma(masses.sum(0))
        if masses.ndim == 2:
            logs = logs[0] + np.cumsum([0, *logs[1, :-1]])
        doubts = n_columns * (1 / self.mean_precision + np.log(self.dof / 2))
        doubts -= special.digamma(self._halves).sum(1)
        own = standard_parameters(self.structure, units, None, self.means, self.covariances)
        return own._replace(log_weights=logs - doubts / 2)

    def log_normaliser(self) -> float:
        """With the entropy of the memberships, it is the lower bound, up to a constant."""
        masses, (count, n_columns) = self.concentration, self.means.shape
        of_weights = special.gammaln(masses).sum() - special.gammaln(masses.sum(0)).sum()
        logs = self.structure.diagonal(self.structure.whitener(self.covariances))
        logs = np.log(logs).sum(1) + n_columns / 2 * np.log(2 / self.dof)
        of_precisions = count * np.mean(self.dof * logs + special.gammaln(self._halves).sum(1))
        return float(of_weights + of_precisions - n_columns / 2 * np.log(self.mean_precision).sum())

    @property
    def _halves(self) -> Float[NDArray, "G D"]:
        return (self.dof[:, None] - np.arange(self.means.shape[1])) / 2


class FixedPrior(NamedTuple):
    structure: Structure
    breaks_stick: bool
    concentration: float
    mean_precision: float
    mean: Float[NDArray, " D"]
    dof: float
    scale: Float[NDArray, "..."]
    ridge: float

    def updated(self, statistics: Statistics) -> Factors:
        structure, (count, n_columns) = self.structure, statistics.means.shape
        counts = statistics.counts + _SPARE_COUNT
        offsets = statistics.means * (statistics.counts / counts)[:, None] - self.mean
        precisions = self.mean_precision + counts
        shifts = (counts / precisions)[:, None] * offsets
        ridges = np.outer(counts, np.full(n_columns, self.ridge))
        scatter = statistics.scatter + structure.from_diagonal(ridges)
        scatter += structure.outer(self.mean_precision * shifts, offsets)
        scatter[:] = structure.average_columns(scatter)
        share = structure.n_covariances(count) / count
        dof = self.dof + share * structure.pool_components(counts)
        scales = self.scale + share * structure.pool_components(scatter)
        masses = self.concentration + counts
        if self.breaks_stick:
            later = np.cumsum([0, *counts[:0:-1]])[::-1]
            masses = np.stack([1 + counts, self.concentration + later])
        covariances = scales / structure.expand(dof)
        return Factors(structure, masses, precisions, self.mean + shifts, dof, covariances)
