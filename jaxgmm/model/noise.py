"""A background of uniform density beside the components, which takes the rows that none suits.

Its density is 1 / V everywhere, with V the volume of the rows' bounding box (Banfield and Raftery,
1993). Its weight has a uniform prior, and the components' weights share out the rest.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxgmm.data.columns import Columns
from jaxgmm.data.units import Units
from jaxgmm.data.validation import as_floats, as_number
from jaxgmm.model.family import Family, Gammas, Gaussians, Visit
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import namespace, stored
from jaxgmm.numerics.special import log
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

_FIRST_WEIGHT = 0.1
_LEAST_WEIGHT = 1e-12
_COARSE_STEPS = 20.5


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Noisy(Family):
    """Listed before another family among a class's bases, it adds the background to that one."""

    noise_weight: Array
    noise_bounds: Array
    """The box's least and greatest corner, `[..., 2, D]`."""

    is_conjugate = False
    n_backgrounds = 1
    estimated_fields: ClassVar[tuple[str, ...]] = ("noise_weight",)
    plain_type: ClassVar[type[Family]] = Family

    @classmethod
    def first_values(cls, n_components: int, columns: Columns) -> dict[str, Array]:
        xp = namespace(columns)
        # The box holds a coarse column's whole intervals, or would win each flag by a factor of 2.
        margin = xp.where(
            columns.extent > _COARSE_STEPS * columns.intervals, 0, columns.intervals / 2
        )
        bounds = xp.stack([columns.least - margin, columns.least + columns.extent + margin])
        own = {"noise_weight": np.float64(_FIRST_WEIGHT), "noise_bounds": bounds}
        return super().first_values(n_components, columns) | own

    @classmethod
    def read(cls, values: Mapping[str, Any], n_components: int, units: Units) -> dict[str, NDArray]:
        read = super().read(values, n_components, units)
        if values.get("noise_weight") is not None:
            weight = as_number(values["noise_weight"], "noise_weight", 0, 1)
            read["noise_weight"] = np.array(weight)
        if values.get("noise_bounds") is not None:
            bounds, size = as_floats(values["noise_bounds"], "noise_bounds"), len(units.scale)
            bounds = bounds[:, None] if bounds.ndim == 1 else bounds
            if bounds.shape != (2, size) or not (bounds[0] < bounds[1]).all():
                raise ValueError(
                    f"noise_bounds must have shape (2, {size}): least values, then greater ones."
                )
            read["noise_bounds"] = units.standardise(bounds)
        return read

    def for_seed(self, is_alternative: Bool[Array, ""]) -> Self:
        """In many columns, noise would take every row from components that are still rough."""
        weight = jnp.where(is_alternative, 1e-30, self.noise_weight)
        return replace(super().for_seed(is_alternative), noise_weight=weight)

    def n_parameters(self, n_components: int, fixed: Container[str]) -> int:
        """The volume counts too, as in mclust."""
        return super().n_parameters(n_components, fixed) + 1 + ("noise_weight" not in fixed)

    def log_joint(self, gaussians: Gaussians) -> Float[Array, "sources B"]:
        logs = stored(super().log_joint(gaussians))  # or a Student-t's would not vectorise
        rest, own = (value.astype(logs.dtype) for value in self._log_levels(gaussians))
        return jnp.concatenate([logs + rest, jnp.broadcast_to(own, logs[:1].shape)])

    def visit(
        self, gaussians: Gaussians, shares: Float[Array, "sources B"], gammas: Gammas
    ) -> Visit:
        multipliers, sums, surplus = super().visit(gaussians, shares[:-1], gammas)
        counts = shares.sum(1).astype(gaussians.peaks.dtype)
        rest, own = self._log_levels(gaussians)
        own = own * (counts[-1] if len(own) == 1 else shares[-1].astype(own.dtype))
        surplus += counts[:-1].sum() * rest + own.sum()
        return Visit(multipliers, sums | {"noise_count": counts[-1]}, surplus)

    def maximise(
        self,
        sums: dict[str, Array],
        counts: Float[Array, " K"],
        has_prior: bool,
        fixed: Container[str],
    ) -> tuple[Self, Array]:
        family, gain = super().maximise(sums, counts, has_prior, fixed)
        if "noise_weight" in fixed:
            return family, gain
        old, own, rest = self.noise_weight, sums["noise_count"], counts.sum()
        new = _within_limits(own / (own + rest))
        gain += own * jnp.log(new / old) + rest * (jnp.log1p(-new) - jnp.log1p(-old))
        return replace(family, noise_weight=new), gain

    def slopes(self, sums: dict[str, Array], counts: Float[Array, " K"]) -> dict[str, Array]:
        own = sums["noise_count"] / self.noise_weight - counts.sum() / (1 - self.noise_weight)
        return super().slopes(sums, counts) | {"noise_weight": own}

    def draw(self, key: random.Key, sums: dict[str, Array], counts: Float[Array, " K"]) -> Self:
        shapes = 1 + jnp.stack([sums["noise_count"], counts.sum()])
        logs, _, _ = random.variates(random.sibling_key(key, random.Sibling.NOISE), shapes, 0)
        weight = _within_limits(jax.nn.sigmoid(logs[0] - logs[1]))
        return replace(super().draw(key, sums, counts), noise_weight=weight)

    def user_values(self, units: Units) -> dict[str, NDArray]:
        own = {"noise_weight": self.noise_weight, "noise_bounds": units.restore(self.noise_bounds)}
        return super().user_values(units) | own

    def priors(self) -> dict[str, str]:
        return super().priors() | {"noise_weight": "uniform"}

    @property
    def component_share(self) -> Array:
        return 1 - self.noise_weight[..., None]

    def without_backgrounds(self) -> Family:
        names = [field.name for field in fields(self.plain_type)]
        return self.plain_type(**{name: getattr(self, name) for name in names})

    def of_columns(self, columns: list[int]) -> Self:
        return replace(super().of_columns(columns), noise_bounds=self.noise_bounds[..., columns])

    def widened(self, is_new: Bool[NDArray, " D"], means: NDArray, sds: NDArray) -> Self:
        """With sides that give the background the components' density in those columns."""
        bounds = np.empty((*self.noise_bounds.shape[:-1], len(is_new)))
        bounds[..., ~is_new] = self.noise_bounds
        bounds[..., is_new] = means + np.outer([-1, 1], sds) * math.sqrt(math.pi / 2)
        return replace(super().widened(is_new, means, sds), noise_bounds=bounds)

    def given(
        self, peaks: NDArray, distances: NDArray, columns: list[int]
    ) -> tuple[Self, Float[NDArray, "... K"], Float[NDArray, "... K"] | None]:
        family, logs, factors = super().given(peaks, distances, columns)
        log_volume = np.log(np.ptp(self.noise_bounds[..., columns], axis=-2)).sum(-1)
        odds = special.logit(self.noise_weight) - log_volume - special.logsumexp(logs, -1)
        return replace(family, noise_weight=_within_limits(special.expit(odds))), logs, factors

    def simulate(
        self, means: NDArray, offsets: NDArray, labels: NDArray, rng: np.random.Generator
    ) -> tuple[Float[NDArray, "n D"], Int[NDArray, " n"]]:
        rows, labels = super().simulate(means, offsets, labels, rng)
        is_noise = rng.random(len(rows)) < self.noise_weight
        rows[is_noise] = rng.uniform(*self.noise_bounds[is_noise].swapaxes(0, 1))
        return rows, np.where(is_noise, -1, labels)

    def background_rows(self, uniforms: Float[Array, "D B"]) -> Float[Array, "1 D B"]:
        least, greatest = self.noise_bounds[..., None]
        return (least + (greatest - least) * uniforms)[None]

    def _log_levels(self, gaussians: Gaussians) -> tuple[Array, Array]:
        """The components' total weight, and the background's weighted density at each row."""
        sides = self.noise_bounds[1] - self.noise_bounds[0] + gaussians.widest
        log_volume = jnp.where(gaussians.observed, log(sides)[:, None], 0).sum(0)
        return jnp.log1p(-self.noise_weight), log(self.noise_weight) - log_volume


def _within_limits(weight: Array) -> Array:
    xp = namespace(weight)
    return xp.clip(weight, _LEAST_WEIGHT, 1 - max(_LEAST_WEIGHT, float(np.finfo(weight.dtype).eps)))
