"""The components of a model: their form, their prior and their fixed values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax

from jaxgmm.data.errors import ErrorSizes
from jaxgmm.model.constraint import Constraint
from jaxgmm.model.family import Family
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import StandardPrior
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import lift
from jaxgmm.shapes import Array, Float


@jax.tree_util.register_static
@dataclass(frozen=True)
class Size:
    n_components: int
    n_columns: int


class Fixed(NamedTuple):
    """None where a part is free."""

    means: Float[Array, "K D"] | None
    whitener: Float[Array, "G ..."] | None
    family: dict[str, Array]


class Components(NamedTuple):
    """In standard units."""

    size: Size
    structure: Structure
    family: Family
    """With the values from which its parameters start."""
    prior: StandardPrior | None
    fixed: Fixed
    ridge: Float[Array, " D"] | None = None
    """What maximum likelihood adds to every variance."""
    constraint: Constraint | None = None
    """For the models that only maximum likelihood fits."""
    errors: ErrorSizes | None = None

    @property
    def given_prior(self) -> StandardPrior:
        assert self.prior is not None
        return self.prior

    @property
    def is_conjugate(self) -> bool:
        """Whether the parameters can be integrated out."""
        return self.family.is_conjugate and not self.has_independent_means

    @property
    def has_independent_means(self) -> bool:
        return self.prior is not None and self.prior.mean_whitener is not None

    def n_parameters(self, n_components: int) -> int:
        fixed, n_columns = self.fixed, self.size.n_columns
        n_scales = self.structure.n_parameters(n_components, n_columns)
        if self.constraint is not None:
            n_scales = self.constraint.n_parameters(self.structure, n_components, n_columns)
        return (
            n_components * n_columns * (fixed.means is None)
            + n_scales * (fixed.whitener is None)
            + self.family.n_parameters(n_components, fixed.family)
        )

    def maximise_family(
        self, parameters: Parameters, sums: dict[str, Array], counts: Float[Array, " K"]
    ) -> tuple[Family, Array]:
        return parameters.family.maximise(sums, counts, self.prior is not None, self.fixed.family)

    def widened(self, whitener: Array, sds: Float[Array, " D"]) -> Array:
        """With the squares of these added to the variances, and a hair that keeps a vast, thin
        covariance from rounding to a singular one."""
        structure, covariances = self.structure, self.structure.covariance(whitener)
        hair = 1e-13 * structure.diagonal(covariances)
        added = hair + lift(structure.average_columns(sds**2), hair)
        return structure.whitener(covariances + structure.from_diagonal(added))

    def as_measured(self, whitener: Array) -> Array:
        """Of a typical row, with its errors. Beside them, a singular covariance can be sound."""
        return whitener if self.errors is None else self.widened(whitener, self.errors.typical)

    def held(self, parameters: Parameters) -> Parameters:
        means, whitener, values = self.fixed
        return parameters._replace(
            means=parameters.means if means is None else means,
            whitener=parameters.whitener if whitener is None else whitener,
            family=replace(parameters.family, **values),
        )
