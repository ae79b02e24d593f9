"""The result of EM."""

from typing import Any

import numpy as np

from jaxgmm.analysis import criteria
from jaxgmm.analysis.alignment import usual_order
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.results import schema, text
from jaxgmm.results.distribution import Distribution
from jaxgmm.results.mixture import Mixture
from jaxgmm.runs.fitting import Optimum
from jaxgmm.runtime.run import Run, too_little_weight
from jaxgmm.shapes import NDArray


class Fit(Mixture):
    """The estimate at the optimum that holds the most posterior mass.

    Attributes
    ----------
    log_likelihood : float
        Total over the rows, at the returned parameters.
    regularised : bool
        True where no sound maximum-likelihood optimum was there to return. The parameters are
        then the posterior mean under the default prior; or, if only constant or dependent columns
        stood in the way, the optimum for the other columns.
    history : array of shape (n_iter + 1,)
        The objective at the start and after each step: the log-likelihood plus, for MAP, the log
        prior density up to a constant.
    n_restarts : int
        How many restarts reached this optimum.
    optima : list of Fit
        This one, then the other sound optima that were found, by their objective.
    """

    kind = "fit"

    def __init__(
        self,
        ensemble: Ensemble,
        columns: tuple[str, ...] | None,
        *,
        covariance_type: str,
        log_likelihood: float,
        history: NDArray,
        converged: bool,
        n_parameters: int,
        n_rows: float,
        n_restarts: int,
        regularised: bool,
        weights_are_counts: bool,
        runners_up: tuple["Fit", ...] = (),
    ) -> None:
        Distribution.__init__(self, ensemble, columns)
        self.covariance_type = covariance_type
        self.log_likelihood, self.history = float(log_likelihood), history
        self.converged, self.n_parameters = bool(converged), int(n_parameters)
        self.n_rows, self.n_restarts = float(n_rows), int(n_restarts)
        self.regularised, self._weights_are_counts = bool(regularised), bool(weights_are_counts)
        self._runners_up = runners_up

    @classmethod
    def from_optima(cls, run: Run, optima: list[Optimum], keeps_order: bool = False) -> "Fit":
        size, offset, exchangeable = run.n_alive, run.log_likelihood_offset, run.model.exchangeable
        exchangeable = (
            np.arange(size)
            if keeps_order
            else np.zeros(size)
            if exchangeable is None
            else exchangeable
        )

        def one(optimum: Optimum, runners_up: tuple[Fit, ...] = ()) -> Fit:
            ensemble = Ensemble.of_run(run, optimum.parameters).widened(run.redundant)
            order = usual_order(
                ensemble.parameters.means[:size], optimum.is_empty[:size], exchangeable
            )
            log_likelihood = optimum.log_likelihood + offset
            if run.redundant is not None and not ensemble.parameters.family.is_conjugate:
                # Only for Gaussians is the density of the redundant columns a factor of its own.
                log_likelihood = criteria.total_log_likelihood(
                    ensemble.of_components(order), run.table.informative()
                )
            return cls(
                ensemble.of_components(order),
                run.table.names,
                covariance_type=run.options.covariance_type,
                log_likelihood=log_likelihood,
                history=optimum.history + offset,
                converged=optimum.converged,
                n_parameters=run.n_parameters,
                n_rows=run.total_weight,
                n_restarts=optimum.n_restarts,
                regularised=optimum.regularised or run.redundant is not None,
                weights_are_counts=run.has_enough_weight,
                runners_up=runners_up,
            )

        return one(optima[0], tuple(map(one, optima[1:])))

    @property
    def optima(self) -> list["Fit"]:
        return [self, *self._runners_up]

    @property
    def n_iter(self) -> int:
        return len(self.history) - 1

    @property
    def bic(self) -> float:
        """Bayesian information criterion; lower is better."""
        return self._criterion("BIC", np.log(self.n_rows))

    @property
    def aic(self) -> float:
        """Akaike information criterion; lower is better."""
        return self._criterion("AIC", 2)

    def _criterion(self, name: str, price: float) -> float:
        if not self._weights_are_counts:
            raise ValueError(too_little_weight(self.n_rows, name))
        return float(price * self.n_parameters - 2 * self.log_likelihood)

    def _contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        facts = list(map(schema.OPTIMUM.store, self.optima))
        arrays = [Distribution._contents(fit)[1] | {"history": fit.history} for fit in self.optima]
        return {"covariance_type": self.covariance_type, "optima": facts}, {"optima": arrays}

    def __repr__(self) -> str:
        facts = [f"log-likelihood {self.log_likelihood:.3f}"]
        if self._weights_are_counts:
            facts.append(f"BIC {self.bic:.3f}")
        if self.n_iter or not self.regularised:
            ending = "converged in" if self.converged else "stopped after"
            facts.append(f"{ending} {text.count(self.n_iter, 'step')}")
        found = f"reached by {text.count(self.n_restarts, 'restart')}"
        facts.append(found if self.n_restarts else "reached by splits and merges")
        note = "This fit is regularised, as maximum likelihood has no sound optimum here."
        return (
            f"Fit: {self._size()}, "
            f"{self.covariance_type} covariances, {self.n_rows:,.10g} rows\n"
            + "\n".join([", ".join(facts), *[note] * self.regularised, self._table()])
        )
