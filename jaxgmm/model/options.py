"""A model as the user states it, and the `Model` that this gives for a table."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import islice
from typing import Any, Self

import numpy as np

from jaxgmm.data.columns import Columns
from jaxgmm.data.reading import in_column_order, part_in_column_order
from jaxgmm.data.units import Units
from jaxgmm.data.validation import as_count, as_floats
from jaxgmm.model.components import Components, Fixed, Size
from jaxgmm.model.covariance_types import CovarianceType, read_type
from jaxgmm.model.families import family_type
from jaxgmm.model.given import PARTS, read_parts
from jaxgmm.model.groups import Grouped
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import standard_parameters
from jaxgmm.model.prior import Prior, check_shapes
from jaxgmm.model.standard_prior import NO_CONCENTRATION, complete_prior, first_concentration
from jaxgmm.model.structures import Structure
from jaxgmm.model.unknown_count import UnknownCount
from jaxgmm.model.weights import Dirichlet
from jaxgmm.numerics.memory import require_memory
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

MOST_COMPONENTS = 10_000
_BYTES_A_FEATURE = 400  # a run holds some tens of copies of its parameters


@dataclass(frozen=True, eq=False)
class Options:
    n_components: int
    _: KW_ONLY
    covariance_type: str = "full"
    family: str = "gaussian"
    noise: bool = False
    prior: Prior | None = None
    fixed: Mapping[str, Any] | None = None
    reg_covar: Any = None
    counts: tuple[int, ...] | None = field(default=None, repr=False)
    """The possible numbers of components, if that is unknown; `n_components` is the largest."""
    n_groups_of_rows: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_components", as_count(self.n_components, "n_components"))
        form, known = self.form, self._fixable
        if not isinstance(self.prior, Prior | None):
            hint = ' A NumPyro function needs method="hmc".' if callable(self.prior) else ""
            raise TypeError(f"prior must be a jaxgmm.Prior, not {self.prior!r}.{hint}")
        if not isinstance(self.fixed, Mapping | None) or not set(self.fixed or {}) <= set(known):
            raise ValueError(f"fixed must be a dict with any of {known}, not {self.fixed!r}.")
        if not form.is_conjugate and (self.prior is not None or "scales" in self.fixed_parts):
            cause = "takes no fixed covariances"
            if self.prior is not None:
                cause = "has no conjugate prior, so it takes no prior and cannot be sampled"
            raise ValueError(
                f"covariance_type={form.name!r} {cause}. Use {form.conjugate.name!r}, the nearest "
                "model that contains it."
            )
        if self.counts and self.fixed:
            raise ValueError("fixed needs one number of components, and not a range.")
        prior = self.prior
        if self.counts and prior and (prior.concentration is None or self._prior_by_component()):
            raise ValueError(
                "To serve every K, the prior must have one concentration and one mean."
            )

    @property
    def form(self) -> CovarianceType:
        return read_type(self.covariance_type)

    @property
    def structure(self) -> Structure:
        return self.form.structure

    @property
    def fixed_parts(self) -> dict[str, Any]:
        """With a Gaussian's covariances under the name that serves every family."""
        return {"scales" if k == "covariances" else k: v for k, v in (self.fixed or {}).items()}

    @property
    def has_own_scale(self) -> bool:
        """Whether the user said how to keep variances above zero, in constant columns too."""
        stated = self.prior is not None and self.prior.scale is not None
        return stated or self.reg_covar is not None or "scales" in self.fixed_parts

    def for_table(self, names: tuple[str, ...] | None, n_groups: int) -> Self:
        """With every option that names its columns put in this order."""
        fixed = {
            part: part_in_column_order(value, names, f"fixed {part}")
            for part, value in (self.fixed or {}).items()
        }
        return replace(
            self,
            prior=self.prior and self.prior.for_columns(names),
            fixed=fixed,
            n_groups_of_rows=n_groups,
            reg_covar=in_column_order(self.reg_covar, names, "reg_covar"),
        )

    def without_columns(self, is_dropped: Bool[NDArray, " D"]) -> Self:
        if (prior := self.prior) is None:
            return self
        check_shapes(prior, self.structure, self.n_components, len(is_dropped))
        kept, spread = np.flatnonzero(~is_dropped), prior.mean_covariance
        mean = prior.mean[..., kept] if np.ndim(prior.mean) else prior.mean
        spread = spread[np.ix_(*[kept] * spread.ndim)] if np.ndim(spread) else spread
        return replace(self, prior=replace(prior, mean=mean, mean_covariance=spread))

    def require_possible(self, n_rows: float, n_columns: int) -> None:
        """Refuse at once a model that is past the stated limits."""
        count, most = self.n_components, int(np.clip(n_rows, 256, MOST_COMPONENTS))
        if count > most:
            raise ValueError(
                f"n_components is {count:,}, but the limit for {n_rows:,.0f} rows is {most:,}."
            )
        require_memory(
            _BYTES_A_FEATURE * count * self.structure.n_features(n_columns),
            f"{count:,} components of {n_columns:,} columns ({self.covariance_type})",
            'Use fewer of either, or covariance_type="diag".',
        )

    def build(
        self, columns: Columns, labelled: Sequence[int] = (), n_alive: int | None = None
    ) -> Model:
        """`labelled` components have known rows. Those from `n_alive` on are switched off, which
        gives a smaller model the shapes of this one, so that nothing new compiles."""
        structure, count, units = self.structure, self.n_components, columns.units
        size, kind = Size(count, len(units.scale)), family_type(self.family, self.noise)
        parts = read_parts(self.fixed_parts, "fixed", structure, size, self._fixable[2])
        held = standard_parameters(structure, units, *map(parts.get, PARTS))
        fixed = Fixed(held.means, held.whitener, kind.read(self.fixed_parts, count, units))
        family = kind(**kind.first_values(count, columns) | fixed.family)
        weights, prior = Dirichlet(None, None, held.log_weights), None
        if self.prior is not None:
            n_alive = n_alive or count
            prior = complete_prior(self.prior, structure, n_alive, self.counts, columns, parts)
            first, spare = first_concentration(self.prior, n_alive), np.arange(count) % n_alive
            prior = prior._replace(mean=prior.mean[spare], initial=prior.initial.reordered(spare))
            is_learned = self.prior.concentration is None and "weights" not in parts
            first = np.pad(first, (0, count - n_alive), constant_values=NO_CONCENTRATION)
            weights = Dirichlet(first, 1 / first[0] if is_learned else None, held.log_weights)
            if self.counts:
                weights = UnknownCount(first, None, None, np.isin(1 + spare, self.counts))
        if self.n_groups_of_rows:
            weights = Grouped(weights.concentration, None, None, self.n_groups_of_rows)
        constraint = None if self.form.is_conjugate else self.form.constraint(count, size.n_columns)
        ridge = self._ridge(units)
        components = Components(
            size, structure, family, prior, fixed, ridge, constraint, columns.errors
        )
        # Components take their family's values along when they change places.
        own = [values for name, values in fixed.family.items() if name in kind.component_fields]
        pinned = range(count) if any(np.ptp(values) for values in own) else labelled
        traits = *parts.values(), *self._prior_by_component()
        return Model(weights, components, find_exchangeable(count, pinned, *traits))

    @property
    def _fixable(self) -> tuple[str, ...]:
        kind = family_type(self.family, self.noise)
        return (
            "weights",
            "means",
            "covariances" if self.family == "gaussian" else "scales",
            *kind.estimated_fields,
        )

    def _ridge(self, units: Units) -> Float[Array, " _"] | None:
        if self.reg_covar is None:
            return None
        ridge = as_floats(self.reg_covar, "reg_covar")
        if self.prior is not None:
            raise ValueError("reg_covar is for maximum likelihood; a prior's scale does its job.")
        if ridge.shape not in ((), units.scale.shape) or ridge.min() <= 0:
            raise ValueError("reg_covar must be 0, a positive number, or one for each column.")
        return self.structure.average_columns(ridge / units.scale**2)

    def _prior_by_component(self) -> list[NDArray]:
        if self.prior is None:
            return []
        values = np.atleast_1d(self.prior.concentration), np.atleast_2d(self.prior.mean)
        return [value for value in values if len(value) > 1]


def read_counts(n_components: Any) -> tuple[int, tuple[int, ...] | None]:
    """The largest number of components, and all of them if several were listed."""
    if isinstance(n_components, str | bytes) or not np.iterable(n_components):
        return as_count(n_components, "n_components"), None
    listed = islice(n_components, MOST_COMPONENTS + 1)
    if not (counts := tuple(sorted({as_count(k, "n_components") for k in listed}))):
        raise ValueError("n_components lists no count; give a range such as range(1, 9).")
    return counts[-1], counts


def find_exchangeable(
    n_components: int, pinned: Sequence[int], *per_component: NDArray
) -> Int[NDArray, " K"] | None:
    """Tell components apart by any values that have a row for each; see `Model.exchangeable`."""
    parts = [
        np.broadcast_to(a.reshape(len(a), -1), (n_components, a[0].size)) for a in per_component
    ]
    if not len(pinned) and all((part == part[0]).all() for part in parts):
        return None
    traits = np.hstack([np.zeros((n_components, 1)), *parts])
    numbers = np.unique(traits, axis=0, return_inverse=True)[1].ravel()
    components = np.arange(n_components)
    return np.where(np.isin(components, pinned), -1 - components, numbers)
