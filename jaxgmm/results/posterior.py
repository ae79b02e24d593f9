"""The result of sampling."""

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.inference.sampling import Job, Trace
from jaxgmm.results import text
from jaxgmm.results.model import Model
from jaxgmm.shapes import Float, Int, NDArray


class Posterior(Model):
    """Posterior draws. Parameters have axes `[chain, draw, ...]`; predictions average over them."""

    def __init__(self, job: Job, trace: Trace) -> None:
        units = job.problem.columns.units
        super().__init__(
            Ensemble(job.kernel.structure, units, trace.draws.parameters), job.table.names
        )
        self._job, self._trace = job, trace
        self._students = trace.draws.students

    @property
    def covariance_type(self) -> str:
        return self._ensemble.structure.name

    @property
    def n_chains(self) -> int:
        return self._ensemble.shape[0]

    @property
    def n_draws(self) -> int:
        return self._ensemble.shape[1]

    @property
    def log_likelihood(self) -> Float[NDArray, "C S"]:
        """Total over the rows at each draw, with the labels summed out."""
        return self._trace.draws.log_likelihood

    @property
    def n_occupied(self) -> Int[NDArray, "C S"]:
        """How many components hold at least one row in each draw."""
        return self._trace.draws.n_occupied

    def checked(self, n):
        return self

    def __repr__(self) -> str:
        return (
            f"Posterior: {text.count(self.n_components, 'component')}, "
            f"{text.count(self.n_features, 'column')}, {self.covariance_type} covariances, "
            f"{self._job.table.total_weight:,.10g} rows\n"
            f"{text.count(self.n_chains, 'chain')} of {text.count(self.n_draws, 'draw')}, "
            f"log-likelihood {self.log_likelihood.mean():.2f} (sd {self.log_likelihood.std():.2f})"
        )
