"""The result of EM."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.inference.em import EM, Status
from jaxgmm.inference.restarts import Optimum, explain_failure
from jaxgmm.inference.task import Task
from jaxgmm.model.problem import SingularError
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

    kind = "fit"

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

    @classmethod
    def from_optima(cls, task: Task, optima: list[Optimum]) -> "Fit":
        if not optima:
            raise SingularError(explain_failure(task))
        em, units = task.kernel, task.problem.columns.units
        assert isinstance(em, EM)
        n_parameters = replace(em, n_components=task.n_alive).n_parameters(len(units.scale))

        def one(optimum: Optimum, runners_up: tuple[Fit, ...] = ()) -> Fit:
            return cls(
                Ensemble(em.structure, units, optimum.state.parameters).first_components(
                    task.n_alive
                ),
                task.rows.names,
                log_likelihood=optimum.state.log_likelihood,
                history=optimum.history,
                converged=optimum.state.status == Status.CONVERGED,
                n_parameters=n_parameters,
                n_rows=task.total_weight,
                n_restarts=optimum.n_restarts,
                runners_up=runners_up,
            )

        return one(optima[0], tuple(map(one, optima[1:])))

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

    def _contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        names = "log_likelihood", "converged", "n_parameters", "n_rows", "n_restarts"
        facts = [{name: getattr(fit, name) for name in names} for fit in self.optima]
        arrays = [Model._contents(fit)[1] | {"history": fit.history} for fit in self.optima]
        return {"covariance_type": self.covariance_type, "optima": facts}, {"optima": arrays}

    def __repr__(self) -> str:
        ending = "converged in" if self.converged else "stopped after"
        return (
            f"Fit: {text.size(self.n_components, self.n_features)}, "
            f"{self.covariance_type} covariances, {self.n_rows:,.10g} rows\n"
            f"log-likelihood {self.log_likelihood:.3f}, BIC {self.bic:.3f}, {ending} "
            f"{text.count(self.n_iter, 'step')}, "
            f"reached by {text.count(self.n_restarts, 'restart')}\n"
            f"{self._table()}"
        )
