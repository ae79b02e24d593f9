"""The prior: as users state it, and in the standard units that the algorithms use."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.model.columns import Columns
from jaxgmm.model.covariance import Structure
from jaxgmm.model.validation import as_floats, require_positive, require_positive_definite
from jaxgmm.numerics.arrays import namespace
from jaxgmm.shapes import Array, Bool, Float

HYPER_SHAPE = 0.5
NO_CONCENTRATION = 1e-300
"""Keeps a component from ever gaining a row."""
_TYPICAL_MEAN_PRECISION = 0.1
_TYPICAL_TOTAL_CONCENTRATION = 0.1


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
        Learned, if unset.
    dof : float, optional
        D + 2, if unset.
    scale : float or array of shape (D,) or (D, D), optional
        A number or a vector gives a diagonal matrix. Learned, if unset.
    """

    concentration: Any = 1.0
    mean: Any = None
    mean_precision: Any = None
    dof: Any = None
    scale: Any = None

    def __post_init__(self) -> None:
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

    @classmethod
    def normal_gamma(
        cls, m: Any, kappa: float, a: float, b: Any, concentration: Any = 1
    ) -> "Prior":
        """``precision ~ Gamma(a, rate=b)`` and ``mean ~ Normal(m, 1 / (kappa * precision))``."""
        return cls(concentration, m, kappa, 2 * as_floats(a, "a"), 2 * as_floats(b, "b"))


class Hyper(NamedTuple):
    """The parts of the prior that can be learned."""

    concentration: Float[Array, " K"]
    mean_precision: Float[Array, ""]
    scale: Float[Array, "..."]

    @property
    def alive(self) -> Bool[Array, " K"]:
        return self.concentration > 1e-30


class StandardPrior(NamedTuple):
    """A complete prior in standard units. A rate of None means that part is not learned."""

    mean: Float[Array, "K D"]
    dof: Float[Array, ""]
    initial: Hyper
    concentration_rate: Float[Array, ""] | None
    mean_precision_rate: Float[Array, ""] | None
    scale_rate: Float[Array, " D"] | None
    scale_floor: Float[Array, " D"]


def standard_prior(
    prior: Prior, structure: Structure, n_components: int, columns: Columns, fixed: Container[str]
) -> StandardPrior:
    """Fill in the defaults and convert the units."""
    xp, units = namespace(columns), columns.units
    n_columns = len(units.scale)
    _check_shapes(prior, structure, n_components, n_columns)
    mean = units.centre if prior.mean is None else prior.mean
    # The variance of the error made by rounding to the data's resolution.
    floor = xp.maximum(structure.average_columns(columns.resolution**2) / 12, 1e-30)
    variance = structure.average_columns(columns.variance)
    floor = xp.where(variance > 0, floor, 1e-6)  # a constant column has no resolution
    if "covariances" in fixed:
        scale, scale_rate = structure.from_diagonal(floor), None  # never read
    elif prior.scale is None:
        typical = xp.maximum(variance, 1e-12) / n_components ** (2 / n_columns)
        scale = structure.from_diagonal(xp.maximum(typical, floor))
        scale_rate = HYPER_SHAPE / typical
    else:
        dense = prior.scale if np.ndim(prior.scale) == 2 else prior.scale * np.eye(n_columns)
        scale, scale_rate = units.standardise_matrix(structure, dense), None
    learned = prior.mean_precision is None and "means" not in fixed
    learns_concentration = prior.concentration is None and "weights" not in fixed
    concentration = prior.concentration
    if concentration is None:
        concentration = _TYPICAL_TOTAL_CONCENTRATION / n_components
    return StandardPrior(
        mean=xp.broadcast_to(units.standardise(mean), (n_components, n_columns)),
        dof=np.float64(n_columns + 2 if prior.dof is None else prior.dof),
        concentration_rate=np.float64(1 / concentration) if learns_concentration else None,
        initial=Hyper(
            np.full(n_components, concentration),
            np.float64(prior.mean_precision or _TYPICAL_MEAN_PRECISION),
            scale,
        ),
        mean_precision_rate=np.float64(HYPER_SHAPE / _TYPICAL_MEAN_PRECISION) if learned else None,
        scale_rate=scale_rate,
        scale_floor=floor,
    )


def _check_shapes(prior: Prior, structure: Structure, n_components: int, n_columns: int) -> None:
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
