"""The prior in the standard units that the algorithms use, with its defaults filled in."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from jaxgmm.data.columns import Columns
from jaxgmm.data.uneven import UnevenSteps
from jaxgmm.data.units import Units
from jaxgmm.model.parameters import standard_scales
from jaxgmm.model.prior import Prior, RichardsonGreen, check_shapes
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import namespace, take
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

HYPER_SHAPE = 0.5
FACTOR_SHAPE = 2.0
"""Of the Gamma prior, with mean 1, on each component's own factor."""
NO_CONCENTRATION = 1e-300
"""Keeps a component from ever gaining a row."""
_TYPICAL_MEAN_PRECISION = 0.1
_TYPICAL_TOTAL_CONCENTRATION = 0.1
_RELATIVE_ROUNDING = np.float64(1e-11)
"""Float64 cannot hold a component much narrower than this share of its distance from the rest."""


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
    def alive(self) -> Bool[Array, "... K"]:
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
    uneven: UnevenSteps | None = None
    units: Units | None = None
    """Those in which `uneven` reads a row."""


class StandardPrior(NamedTuple):
    """The prior on means and scales. A part without a rate or a limit is not learned."""

    mean: Float[Array, "K D"]
    initial: Hyper
    """Without the concentration, which belongs to the weights."""
    mean_precision_rate: Float[Array, ""] | None
    scale_rate: Float[Array, " D"] | None
    """Of ``scale / dof``, which is the reciprocal of the expected precision."""
    most_spare_dof: Float[Array, ""] | None
    """``dof - width - 1`` is log-uniform between 1 and this."""
    rounding: Rounding | None
    scale_floor: Float[Array, " D"] | None = None
    """Where the prior on the scale is cut off, in runs that were saved in format 1."""
    scale_shape: Float[Array, ""] | None = None
    """Of the scale's Gamma prior, if it is not the usual one."""
    mean_whitener: Float[Array, "1 ..."] | None = None
    """Of the means' covariance, if they are independent of the scales. The mean precision then
    gives only a conjugate stand-in, for the search and for proposals."""

    @property
    def shape_of_scale(self) -> Array:
        return HYPER_SHAPE if self.scale_shape is None else self.scale_shape


def complete_prior(
    prior: Prior,
    structure: Structure,
    n_components: int,
    counts: tuple[int, ...] | None,
    columns: Columns,
    fixed: Container[str],
) -> StandardPrior:
    """Fill in the defaults, and convert the units. `counts` lists the values of an unknown K."""
    units, n_expected = columns.units, counts[0] if counts else n_components
    check_shapes(prior, structure, n_components, len(units.scale))
    if isinstance(prior, RichardsonGreen):
        standard = _richardson_green(structure, n_components, columns, "scales" not in fixed)
        spread = _ranges(columns) ** 2 * units.scale**2
    else:
        standard = _conjugate(prior, structure, n_components, n_expected, columns, fixed)
        spread = prior.mean_covariance if prior.has_independent_means else None
        # Beside large errors, a conjugate prior would shrink a variance wherever the means agree.
        # And it lets spare components crowd into a cluster at little cost, which hardly bounds K.
        if (columns.errors or counts) and spread is None and prior.mean_precision is None:
            blur = 0 if columns.errors is None else columns.errors.typical
            spread = (_ranges(columns) ** 2 + blur**2) * units.scale**2
    if spread is None or "means" in fixed:
        return standard
    form, initial = structure.of_columns(), standard.initial
    spread = _standard(form, units, spread)[None]
    ratios = structure.diagonal(initial.scale) / initial.dof / form.diagonal(spread[0])
    return standard._replace(
        initial=initial._replace(mean_precision=ratios.min()),
        mean_precision_rate=None,
        mean_whitener=form.whitener(spread),
    )


def _richardson_green(
    structure: Structure, n_components: int, columns: Columns, learns_scale: bool
) -> StandardPrior:
    """Their b is half of the scale. Each variance given the other columns has their prior."""
    xp, n_columns = namespace(columns), len(columns.mean)
    dof = np.float64(structure.width(n_columns) + 3)
    squares = structure.average_columns(_ranges(columns) ** 2)
    scale = structure.from_diagonal(squares / 25)
    return StandardPrior(
        mean=xp.broadcast_to(columns.least + columns.extent / 2, (n_components, n_columns)),
        initial=Hyper(None, np.float64(1), scale, dof),
        mean_precision_rate=None,
        scale_rate=5 * dof / squares if learns_scale else None,
        most_spare_dof=None,
        rounding=None,
        scale_shape=np.float64(0.2),
    )


def _ranges(columns: Columns) -> Float[Array, " D"]:
    return namespace(columns).where(columns.extent > 0, columns.extent, 1)


def _standard(structure: Structure, units: Units, given: Array) -> Array:
    """From a number, a diagonal or a matrix."""
    is_diagonal = np.ndim(given) < 2
    given = namespace(given).broadcast_to(given, units.scale.shape) if is_diagonal else given
    return standard_scales(structure, units, given, is_diagonal)


def _conjugate(
    prior: Prior,
    structure: Structure,
    n_components: int,
    n_expected: int,
    columns: Columns,
    fixed: Container[str],
) -> StandardPrior:
    xp, units = namespace(columns), columns.units
    n_columns = len(units.scale)
    learns_scale = prior.scale is None and "scales" not in fixed
    learns_dof = learns_scale and prior.dof is None
    width = structure.width(n_columns)
    dof = np.float64(prior.dof or (width if learns_dof else n_columns) + 2)
    mean = (0 if learns_scale else 1) * columns.mean
    if prior.mean is not None:
        mean = units.standardise(np.atleast_1d(prior.mean))
    scale_rate = rounding = factors = None
    if learns_scale:
        widths = xp.where(columns.width > 0, columns.width, xp.inf)
        is_vast = xp is np and (columns.extent * _RELATIVE_ROUNDING > 0.1 * widths).any()
        rounding = Rounding(columns.intervals**2 / 12, _RELATIVE_ROUNDING if is_vast else None)
        if columns.uneven is not None:
            rounding = rounding._replace(uneven=columns.uneven, units=units)
        typical = columns.variance / n_expected ** (2 / n_columns) + rounding.variance
        typical = structure.average_columns(typical)
        if columns.errors is not None:  # spares the pass from taking every interval out again
            variance = xp.where(columns.errors.least > 0, 0, rounding.variance)
            rounding = rounding._replace(variance=variance)
        scale, scale_rate = structure.from_diagonal(dof * typical), HYPER_SHAPE / typical
        if not structure.is_tied:
            factors = np.ones(n_components)
    else:
        given = units.scale**2 if prior.scale is None else prior.scale  # unread if they are fixed
        scale = _standard(structure, units, given)
    learned = prior.mean_precision is None and "means" not in fixed
    mean_precision: Array = np.float64(prior.mean_precision or _TYPICAL_MEAN_PRECISION)
    if learned and learns_scale:  # so that one far component does not loosen the rest
        # Its mode then stays under 1. A component that merges clusters lies near the default
        # mean, which came from the rows, and would otherwise gain by that in every column.
        mean_precision = np.full(n_components, HYPER_SHAPE / n_columns)
    return StandardPrior(
        mean=xp.broadcast_to(mean, (n_components, n_columns)),
        initial=Hyper(None, mean_precision, scale, dof, factors),
        mean_precision_rate=HYPER_SHAPE / mean_precision.max() if learned else None,
        scale_rate=scale_rate,
        # Beyond this, covariances are as good as equal in shape, and chains would only crawl.
        most_spare_dof=np.float64(32 + 8 * width) if learns_dof else None,
        rounding=rounding,
    )


def first_concentration(prior: Prior, n_components: int) -> Float[NDArray, " K"]:
    is_learned = prior.concentration is None
    return np.full(
        n_components,
        _TYPICAL_TOTAL_CONCENTRATION / n_components if is_learned else prior.concentration,
    )
