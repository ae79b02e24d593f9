"""What a single mixture and a posterior have in common."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxgmm.analysis import predictive
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.model.student import Students
from jaxgmm.model.table import read_new_rows
from jaxgmm.model.validation import as_count, as_key
from jaxgmm.numerics.memory import require_memory
from jaxgmm.shapes import Float, Int, NDArray


class Model:
    """A distribution over rows. Its arrays are read-only, as its predictions would not follow."""

    _students: Students | None = None

    def __init__(self, ensemble: Ensemble, columns: tuple[str, ...] | None) -> None:
        self._ensemble = ensemble
        self.columns = columns

    @property
    def _aligned(self) -> Ensemble:
        """The ensemble with component k meaning the same in every member."""
        return self._ensemble

    @property
    def n_components(self) -> int:
        return self._ensemble.n_components

    @property
    def n_features(self) -> int:
        return self._ensemble.n_columns

    @cached_property
    def weights(self) -> Float[NDArray, "... K"]:
        return read_only(self._aligned.weights())

    @cached_property
    def means(self) -> Float[NDArray, "... K D"]:
        return read_only(self._aligned.means())

    @cached_property
    def covariances(self) -> Float[NDArray, "... K D D"]:
        return read_only(self._aligned.covariances())

    def log_density(self, x: Any) -> Float[NDArray, " N"]:
        """Log density of each row; for a posterior, of the posterior predictive."""
        return predictive.log_density(self._ensemble, self._rows(x), self._students)

    def predict_proba(self, x: Any) -> Float[NDArray, "N K"]:
        """Probability that each row belongs to each component."""
        return predictive.memberships(self._aligned, self._rows(x))

    def predict(self, x: Any) -> Int[NDArray, " N"]:
        """The most probable component of each row."""
        return self.predict_proba(x).argmax(1)

    def simulate(self, n: int, *, seed: Any = None) -> Float[NDArray, "n D"]:
        """Draw `n` independent rows. Without a seed, each call gives new ones."""
        n = as_count(n, "n", least=0)
        require_memory(8 * n * self.n_features, f"{n:,} rows", "Simulate fewer at a time.")
        return self._ensemble.simulate(n, np.random.default_rng(as_key(seed)))

    def _rows(self, x: Any) -> Float[NDArray, "N D"]:
        return read_new_rows(x, self.n_features, self.columns)

    def _column_labels(self) -> tuple[str, ...]:
        return self.columns or tuple(f"x{j}" for j in range(self.n_features))


def read_only(array: NDArray) -> NDArray:
    array.flags.writeable = False
    return array
