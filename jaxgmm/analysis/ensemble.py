"""A stack of mixtures: one for a fit, or one for each posterior draw."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from jaxgmm.inference.task import Task
from jaxgmm.model.covariance import STRUCTURES, Structure
from jaxgmm.model.parameters import Parameters, Units, standard_parameters
from jaxgmm.model.precision import CENTRED, DOUBLE, Arithmetic, exact_arithmetic
from jaxgmm.model.redundancy import Redundant
from jaxgmm.numerics.arrays import take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.shapes import Array, Float, Int, NDArray, PyTree


@dataclass(frozen=True)
class Ensemble:
    structure: Structure
    units: Units
    parameters: Parameters
    """NumPy arrays with any leading axes."""

    @classmethod
    def from_values(cls, weights: NDArray, means: NDArray, covariances: NDArray) -> "Ensemble":
        """One mixture in the user's units, held in the cheapest structure that it has."""
        dense = np.count_nonzero(covariances) > means.size
        structure = STRUCTURES["full" if dense else "diag"]
        # The mean nearest zero, as subtracting a larger one could erase that component's digits.
        centre = np.take_along_axis(means, abs(means).argmin(0)[None], 0)[0]
        variances = np.diagonal(covariances, axis1=1, axis2=2) + (means - centre) ** 2
        units = Units(centre, np.sqrt(weights @ variances))
        return cls(
            structure, units, standard_parameters(structure, units, weights, means, covariances)
        )

    @classmethod
    def of_task(cls, task: Task, parameters: Parameters) -> "Ensemble":
        """What an algorithm found, which lacks the redundant columns."""
        return cls(task.kernel.structure, task.problem.columns.units, parameters)

    def widened(self, redundant: Redundant | None) -> "Ensemble":
        if redundant is None:
            return self
        return Ensemble(self.structure, redundant.units, redundant.widen(self.parameters))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parameters.means.shape[:-2]

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def n_components(self) -> int:
        return self.parameters.means.shape[-2]

    @property
    def n_columns(self) -> int:
        return self.parameters.means.shape[-1]

    @cached_property
    def arithmetic(self) -> Arithmetic:
        pieces = np.array_split(np.arange(self.size), self.parameters.whitener.size // 2**20 + 1)
        needs = {
            exact_arithmetic(self.structure, self.pick(piece).parameters)
            for piece in pieces
            if len(piece)
        }
        return CENTRED if CENTRED in needs else DOUBLE

    def gather(self, tree: PyTree, flat_index: Array) -> PyTree:
        """Members of a tree with these leading axes, by row-major position, copying no others."""
        return take(
            tree if self.shape else take(tree, None), np.unravel_index(flat_index, self.shape or 1)
        )

    def pick(self, flat_index: Array) -> "Ensemble":
        return replace(self, parameters=self.gather(self.parameters, flat_index))

    def of_components(self, components: Int[NDArray, " M"]) -> "Ensemble":
        """Of a single mixture."""
        log_weights, means, whitener = self.parameters
        whitener = whitener[components] if len(whitener) > 1 else whitener
        return replace(
            self, parameters=Parameters(log_weights[components], means[components], whitener)
        )

    def thinned(self, most: int) -> "Ensemble":
        """At most `most` members, evenly spread."""
        return self.pick(np.linspace(0, self.size - 1, min(most, self.size)).round().astype(int))

    def weights(self) -> Float[NDArray, "... K"]:
        return np.exp(self.parameters.log_weights)

    def means(self) -> Float[NDArray, "... K D"]:
        return self.units.restore(self.parameters.means)

    def covariances(self) -> Float[NDArray, "... K D D"]:
        n_bytes = 3 * self.parameters.means.nbytes * self.n_columns
        require_memory(n_bytes, "Dense covariances", "Keep fewer draws.")
        return np.array(self.units.restore_covariances(self.structure, self.parameters))

    def simulate(
        self, n: int, generator: np.random.Generator
    ) -> tuple[Float[NDArray, "n D"], Int[NDArray, " n"]]:
        """Rows and their components. Each row comes from its own randomly chosen member."""
        rows, components = np.empty((n, self.n_columns)), np.empty(n, int)
        piece = 2**22 // sum(leaf.size for leaf in jax.tree.leaves(self.pick(0).parameters)) + 1
        if self.size == 1:
            piece = max(piece, 2**18)
        for start in range(0, n, piece):
            count = min(piece, n - start)
            members, member_of_row = np.unique(
                generator.integers(self.size, size=count), return_inverse=True
            )
            log_weights, means, whitener = self.pick(members).parameters
            gumbels = generator.gumbel(size=(count, self.n_components))
            labels = (log_weights[member_of_row] + gumbels).argmax(1)
            components[start : start + count] = labels
            roots = self.structure.root(whitener)
            noise = generator.standard_normal((count, self.n_columns))
            for k in range(self.n_components):
                mine = np.flatnonzero(labels == k)
                member = member_of_row[mine] if self.size > 1 else 0
                offsets = self.structure.whiten(roots[member, k % roots.shape[1]], noise[mine])
                rows[start + mine] = self.units.restore(means[member, k] + offsets)
        return rows, components
