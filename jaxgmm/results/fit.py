"""The result of EM."""

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.results import text
from jaxgmm.results.mixture import Mixture
from jaxgmm.results.model import Model
from jaxgmm.shapes import NDArray


class Fit(Mixture):
    """The best optimum that EM found.

    Attributes
    ----------
    log_likelihood : float
        Total over the rows, at the returned parameters.
    history : array of shape (n_iter + 1,)
        The objective at the start and after each step: the log-likelihood plus, for MAP, the log
        prior density up to a constant.
    n_restarts : int
        How many restarts reached this optimum.
    optima : list of Fit
        The distinct optima, best first, beginning with this one.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        columns: tuple[str, ...] | None,
        *,
        log_likelihood: float,
        history: NDArray,
        converged: bool,
        n_parameters: int,
        n_rows: float,
        n_restarts: int,
        runners_up: tuple["Fit", ...] = (),
    ) -> None:
        Model.__init__(self, ensemble, columns)
        self.log_likelihood, self.history = float(log_likelihood), history
        self.converged, self.n_parameters = bool(converged), int(n_parameters)
        self.n_rows, self.n_restarts = float(n_rows), int(n_restarts)
        self._runners_up = runners_up

    @property
    def optima(self) -> list["Fit"]:
        return [self, *self._runners_up]

    @property
    def covariance_type(self) -> str:
        return self._ensemble.structure.name

    @property
    def n_iter(self) -> int:
        return len(self.history) - 1

    @property
    def bic(self) -> float:
        """Bayesian information criterion; lower is better."""
        return float(self.n_parameters * np.log(self.n_rows) - 2 * self.log_likelihood)

    @property
    def aic(self) -> float:
        """Akaike information criterion; lower is better."""
        return 2 * self.n_parameters - 2 * self.log_likelihood

    def __repr__(self) -> str:
        ending = "converged in" if self.converged else "stopped after"
        return (
            f"Fit: {self._size()}, {self.covariance_type} covariances, {self.n_rows:,.10g} rows\n"
            f"log-likelihood {self.log_likelihood:.3f}, BIC {self.bic:.3f}, {ending} "
            f"{text.count(self.n_iter, 'step')}, reached by {text.count(self.n_restarts, 'restart')}\n"
            f"{self._table()}"
        )
