"""The prior: as users state it, and in the standard units that the algorithms use."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.model.columns import Columns
from jaxgmm.model.covariance import Structure
from jaxgmm.model.reading import in_column_order
from jaxgmm.model.validation import as_floats, require_positive, require_positive_definite
from jaxgmm.numerics.arrays import namespace, take
from jaxgmm.shapes import Array, Bool, Float, Int

HYPER_SHAPE = 0.5
FACTOR_SHAPE = 2.0
"""Of the Gamma prior, with mean 1, on each component's own factor."""
NO_CONCENTRATION = 1e-300
"""Keeps a component from ever gaining a row."""
_TYPICAL_MEAN_PRECISION = 0.1
_TYPICAL_TOTAL_CONCENTRATION = 0.1
_RELATIVE_ROUNDING = np.float64(1e-11)
"""Float64 cannot hold a component much narrower than this share of its distance from the rest."""


@dataclass(frozen=True, eq=False)
class Prior:
    """A Dirichlet and normal-inverse-Wishart prior, in the data's units.

    ``weights ~ Dirichlet(concentration)``, ``Sigma_k ~ InverseWishart(dof, scale)`` and
    ``mu_k | Sigma_k ~ Normal(mean, Sigma_k / mean_precision)``.

    Parameters
    ----------
    concentration : float, array of shape (K,), or None
        None learns it, from a prior that favours leaving spare components empty.
    mean : float or array of shape (D,) or (K, D), optional
        The column means, if unset.
    mean_precision : float, optional
        Learned, if unset; for each component, if `scale` is unset too.
    dof : float, optional
        If unset: learned when `scale` is unset too, and otherwise D + 2.
    scale : float or array of shape (D,) or (D, D), optional
        A number or a vector gives a diagonal matrix. If unset, it is learned, each component has
        a factor of its own on it, and a rounded value stands for its interval.
    """

    concentration: Any = 1.0
    mean: Any = None
    mean_precision: Any = None
    dof: Any = None
    scale: Any = None

    def __post_init__(self) -> None:
        labelled = {field: getattr(self, field) for field in ("mean", "scale")}
        labelled = {field: v.copy() for field, v in labelled.items() if hasattr(v, "iloc")}
        object.__setattr__(self, "_labelled", labelled)
        most_axes = {"concentration": 1, "mean": 2, "mean_precision": 0, "dof": 0, "scale": 2}
        for field, limit in most_axes.items():
            if getattr(self, field) is None:
                continue
            name = f"The prior's {field}"
            value = as_floats(getattr(self, field), name)
            if value.ndim > limit:
                kind = ("a number", "a number or a vector", "a number, a vector or a matrix")[limit]
                raise ValueError(f"{name} must be {kind}, but has shape {value.shape}.")
            if field == "scale" and value.ndim == 2:
                require_positive_definite(value, name)
            elif field != "mean":
                require_positive(value, name)
            object.__setattr__(self, field, value if value.ndim else float(value))

    def for_columns(self, names: tuple[str, ...] | None) -> "Prior":
        """With a mean or scale that came as a pandas object put in the order of these names."""
        ordered = {
            field: np.asarray(in_column_order(value, names, f"The prior's {field}"))
            for field, value in vars(self)["_labelled"].items()
        }
        return replace(self, **ordered) if ordered else self

    @classmethod
    def normal_gamma(
        cls, m: Any, kappa: float, a: float, b: Any, concentration: Any = 1
    ) -> "Prior":
        """``precision ~ Gamma(a, rate=b)`` and ``mean ~ Normal(m, 1 / (kappa * precision))``."""
        rate = b if hasattr(b, "iloc") else as_floats(b, "b")
        return cls(concentration, m, kappa, 2 * as_floats(a, "a"), 2 * rate)


class Hyper(NamedTuple):
    """The parts of the prior that can be learned."""

    concentration: Float[Array, " K"]
    mean_precision: Float[Array, "..."]
    """One for all components, or one for each."""
    scale: Float[Array, "..."]
    dof: Float[Array, ""]
    factors: Float[Array, " K"] | None = None
    """Each multiplies one component's scale."""

    @property
    def alive(self) -> Bool[Array, " K"]:
        return self.concentration > 1e-30

    def reordered(self, order: Int[Array, " K"]) -> "Hyper":
        """For components that exchange their rows, and take their own values along."""
        return self.with_own(take(self.own, order))

    @property
    def own(self) -> tuple[Float[Array, " K"] | None, Float[Array, " K"] | None]:
        """The mean precisions and the factors, where each component has its own."""
        return self.mean_precision if self.mean_precision.ndim else None, self.factors

    def with_own(self, own: tuple[Array | None, ...]) -> "Hyper":
        mean_precision = self.mean_precision if own[0] is None else own[0]
        return self._replace(mean_precision=mean_precision, factors=own[1])


class Rounding(NamedTuple):
    """Each row's log density is averaged over the intervals that its values stand for."""

    variance: Float[Array, " D"]
    relative: Float[Array, ""] | None = None
    """The standard deviation that a value's own size adds, where some are vast enough."""
    atoms: Float[Array, "A D"] | None = None
    """Much-repeated values. Only the search sets them."""
    atom_variance: Float[Array, "A D"] | None = None
    """What a cell that holds one of them has beyond `variance`."""


class StandardPrior(NamedTuple):
    """A complete prior in standard units. A part without a rate or a limit is not learned."""

    mean: Float[Array, "K D"]
    initial: Hyper
    concentration_rate: Float[Array, ""] | None
    mean_precision_rate: Float[Array, ""] | None
    scale_rate: Float[Array, " D"] | None
    """Of ``scale / dof``, which is the reciprocal of the expected precision."""
    most_spare_dof: Float[Array, ""] | None
    """``dof - width - 1`` is log-uniform between 1 and this."""
    rounding: Rounding | None
    scale_floor: Float[Array, " D"] | None = None
    """Where the prior on the scale is cut off, in runs that were saved in format 1."""


def standard_prior(
    prior: Prior, structure: Structure, n_components: int, columns: Columns, fixed: Container[str]
) -> StandardPrior:
    """Fill in the defaults and convert the units."""
    xp, units = namespace(columns), columns.units
    n_columns = len(units.scale)
    check_shapes(prior, structure, n_components, n_columns)
    learns_scale = prior.scale is None and "covariances" not in fixed
    learns_dof = learns_scale and prior.dof is None
    width = structure.width(n_columns)
    dof = np.float64(prior.dof or (width if learns_dof else n_columns) + 2)
    mean = (0 if learns_scale else 1) * columns.mean
    if prior.mean is not None:
        mean = units.standardise(prior.mean)
    scale_rate = rounding = factors = None
    if learns_scale:
        widths = xp.where(columns.width > 0, columns.width, xp.inf)
        is_vast = xp is np and (columns.extent * _RELATIVE_ROUNDING > 0.1 * widths).any()
        rounding = Rounding(columns.intervals**2 / 12, _RELATIVE_ROUNDING if is_vast else None)
        typical = columns.variance / n_components ** (2 / n_columns) + rounding.variance
        typical = structure.average_columns(typical)
        scale, scale_rate = structure.from_diagonal(dof * typical), HYPER_SHAPE / typical
        if len(structure.pool_components(np.ones(2))) > 1:
            factors = np.ones(n_components)
    else:
        given = units.scale**2 if prior.scale is None else prior.scale  # unread if they are fixed
        dense = given if np.ndim(given) == 2 else given * np.eye(n_columns)
        scale = units.standardise_matrix(structure, dense)
    learned = prior.mean_precision is None and "means" not in fixed
    mean_precision: Array = np.float64(prior.mean_precision or _TYPICAL_MEAN_PRECISION)
    if learned and learns_scale:  # so that one far component does not loosen the rest
        # Its mode then stays under 1. A component that merges clusters lies near the default
        # mean, which came from the rows, and would otherwise gain by that in every column.
        mean_precision = np.full(n_components, HYPER_SHAPE / n_columns)
    learns_concentration = prior.concentration is None and "weights" not in fixed
    concentration = prior.concentration
    if concentration is None:
        concentration = _TYPICAL_TOTAL_CONCENTRATION / n_components
    return StandardPrior(
        mean=xp.broadcast_to(mean, (n_components, n_columns)),
        initial=Hyper(
            np.full(n_components, concentration),
            mean_precision,
            scale,
            dof,
            factors,
        ),
        concentration_rate=np.float64(1 / concentration) if learns_concentration else None,
        mean_precision_rate=HYPER_SHAPE / mean_precision.max() if learned else None,
        scale_rate=scale_rate,
        # Beyond this, covariances are as good as equal in shape, and chains would only crawl.
        most_spare_dof=np.float64(32 + 8 * width) if learns_dof else None,
        rounding=rounding,
    )


def check_shapes(prior: Prior, structure: Structure, n_components: int, n_columns: int) -> None:
    allowed: dict[str, list[tuple[int, ...]]] = {
        "concentration": [(n_components,)],
        "mean": [(n_columns,), (n_components, n_columns)],
        "scale": [(n_columns,), (n_columns, n_columns)],
    }
    for field, shapes in allowed.items():
        shape = np.shape(getattr(prior, field))
        if shape and shape not in shapes:
            raise ValueError(
                f"The prior's {field} has shape {shape}, but {n_components} components and "
                f"{n_columns} columns need a number or shape {' or '.join(map(str, shapes))}."
            )
    least = structure.width(n_columns) - 1
    if prior.dof is not None and prior.dof <= least:
        raise ValueError(
            f"The prior's dof is {prior.dof:g}, but {structure.name} covariances of {n_columns} "
            f"columns need more than {least}."
        )
