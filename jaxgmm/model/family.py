"""The Gaussian family of components, and with it everything that another family can change.

Every family has weights, means and scales. A family object holds its further parameters, and only
its own methods read them. It starts from what Gaussians would make of the rows, so the matrix
products, missing cells, weights and labels of the pass serve it unchanged.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.data.columns import Columns
from jaxgmm.data.units import Units
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import matmul
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray


class Gaussians(NamedTuple):
    """A block of rows under Gaussians with a mixture's weights, means and scales."""

    logs: Float[Array, "K B"]
    """Weighted log densities of the observed cells."""
    peaks: Float[Array, "K _"]
    """The same at each mean."""
    observed: Bool[Array, "D _"]
    widest: Array = 0.0
    """In the search, the widest interval that a much-repeated value of each column stands for."""

    @property
    def distances(self) -> Float[Array, "K B"]:
        """Squared Mahalanobis distances."""
        return jnp.maximum(2 * (self.peaks.astype(self.logs.dtype) - self.logs), 0)

    @property
    def n_observed(self) -> Int[Array, " _"]:
        return self.observed.sum(0, dtype=np.int32)

    @property
    def sizes(self) -> Float[Array, "1 sizes"]:
        """The values that `n_observed` can take, so that costly functions of it are taken once."""
        sizes = self.n_observed if self._has_one_size else np.arange(len(self.observed) + 1)
        return sizes[None].astype(self.peaks.dtype)

    def for_rows(self, by_size: Float[Array, "K sizes"]) -> Float[Array, "K _"]:
        if self._has_one_size:
            return by_size
        return stored(by_size).at[:, self.n_observed].get(mode="promise_in_bounds")

    def total_by_size(self, values: Float[Array, "K B"]) -> Float[Array, "K sizes"]:
        if self._has_one_size:
            return values.sum(1, keepdims=True).astype(self.peaks.dtype)
        has_size = self.n_observed[:, None] == self.sizes.astype(np.int32)
        return matmul(values, has_size.astype(values.dtype)).astype(self.peaks.dtype)

    @property
    def _has_one_size(self) -> bool:
        return self.observed.shape[1] == 1


class Visit(NamedTuple):
    """What a family takes from a block whose rows have been shared out."""

    multipliers: Float[Array, "#K B"] | None
    """Of each component's precision for each row, if they are not all 1."""
    sums: dict[str, Array]
    """Added over the blocks, for `maximise` and `draw`."""
    surplus: Array
    """The rows' log density less that of Gaussians with those precisions, for the bound."""


Gammas = Callable[[Array, Array], Array]
"""From shapes `[K, #B]` and rates `[K, B]`: the means in EM, and draws in Gibbs sampling."""


class OwnRows(Protocol):
    """A block whose labels have been drawn."""

    @property
    def gaussians(self) -> Gaussians: ...

    @property
    def counts(self) -> Float[Array, "K sizes"]: ...

    def total(
        self, function: Callable[[Array, Array, Array], Array], values: Float[Array, "K M"]
    ) -> Float[Array, "K M"]:
        """``function(value, squared distance, observed cells)``, summed by component."""


class Census(NamedTuple):
    """The rows, for a move that needs a pass of its own."""

    n_columns: int
    sizes: Float[Array, " K"]
    """Expected from the weights."""
    total: Callable[[Callable[[OwnRows], Array]], Array]
    """Draws all labels, and adds a function's values up over the blocks."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Family:
    """Gaussian components. Fields are named as in results, and are in standard units."""

    is_conjugate: ClassVar[bool] = True
    """Whether parameters can be integrated out, as collapsed Gibbs and mode jumps need."""
    has_gaussian_components: ClassVar[bool] = True
    n_backgrounds: ClassVar[int] = 0
    """Sources of rows that have no mean or scale. They follow the K components."""
    move_interval: ClassVar[int] = 0
    """Sweeps for each call of `move`; 0 if it has none."""
    row_cost: ClassVar[float] = 1
    """In a sweep, against that of Gaussians."""
    component_fields: ClassVar[tuple[str, ...]] = ()
    """Those that have a value for each component."""
    estimated_fields: ClassVar[tuple[str, ...]] = ()
    """Those that results show, and that `fixed` can hold."""

    # Building

    @classmethod
    def first_values(cls, n_components: int, columns: Columns) -> dict[str, Array]:
        return {}

    @classmethod
    def read(cls, values: Mapping[str, Any], n_components: int, units: Units) -> dict[str, NDArray]:
        """Check those of the user's values that are its own, and standardise them."""
        return {}

    def for_seed(self, is_alternative: Bool[Array, ""]) -> Self:
        """With its first values, or with others that half of the search's seeds try."""
        return self

    def n_parameters(self, n_components: int, fixed: Container[str]) -> int:
        return 0

    def map_components(self, function: Callable[[Array], Array]) -> Self:
        return replace(self, **{f: function(getattr(self, f)) for f in self.component_fields})

    # The pass over the rows, for one mixture

    def log_joint(self, gaussians: Gaussians) -> Float[Array, "sources B"]:
        return gaussians.logs

    def visit(
        self, gaussians: Gaussians, shares: Float[Array, "sources B"], gammas: Gammas
    ) -> Visit:
        return Visit(None, {}, 0.0)

    def error_growth(self, n_columns: int) -> Array:
        """The most by which a log density magnifies the rounding of a Gaussian one."""
        return 1.0

    # Updates, for one mixture

    def maximise(
        self,
        sums: dict[str, Array],
        counts: Float[Array, " K"],
        has_prior: bool,
        fixed: Container[str],
    ) -> tuple[Self, Array]:
        """EM's step, and the rise that it gives to the objective."""
        return self, 0.0

    def slopes(self, sums: dict[str, Array], counts: Float[Array, " K"]) -> dict[str, Array]:
        """Of the log-likelihood, for each of the `estimated_fields`."""
        return {}

    def log_prior(self, alive: Bool[Array, " K"]) -> Array:
        """Up to a constant."""
        return 0.0

    def move(self, key: random.Key, census: Census, fixed: Container[str]) -> Self:
        """A sampler's step before the labels are drawn."""
        return self

    def draw(self, key: random.Key, sums: dict[str, Array], counts: Float[Array, " K"]) -> Self:
        """A sampler's step after them."""
        return self

    # Results, on the host and with any leading axes

    def user_values(self, units: Units) -> dict[str, NDArray]:
        """The inverse of `read`."""
        return {}

    def priors(self) -> dict[str, str]:
        """In words, for each of the `estimated_fields`."""
        return {}

    @property
    def component_share(self) -> Array:
        """Of all rows, to multiply weights by."""
        return 1.0

    @property
    def tail_dof(self) -> Array:
        """The degrees of freedom of each component as a Student-t."""
        return np.inf

    def without_backgrounds(self) -> "Family":
        return self

    def of_columns(self, columns: list[int]) -> Self:
        return self

    def widened(self, is_new: Bool[NDArray, " D"], means: NDArray, sds: NDArray) -> Self:
        """With more columns, which the others determine to within `sds`."""
        return self

    def given(
        self, peaks: NDArray, distances: NDArray, columns: list[int]
    ) -> tuple[Self, Float[NDArray, "... K"], Float[NDArray, "... K"] | None]:
        """From the Gaussians' view of some known columns: the family, the log weights up to a
        constant, and factors on the Gaussians' conditional covariances."""
        return self, peaks - distances / 2, None

    def simulate(
        self, means: NDArray, offsets: NDArray, labels: NDArray, rng: np.random.Generator
    ) -> tuple[Float[NDArray, "n D"], Int[NDArray, " n"]]:
        """Rows and labels from Gaussian ones. Fields have a leading axis of rows."""
        return means + offsets, labels

    def background_rows(self, uniforms: Float[Array, "D B"]) -> Float[Array, "backgrounds D B"]:
        """For one mixture. Uniforms of a half give the expected row."""
        return jnp.zeros((0, *uniforms.shape), uniforms.dtype)
