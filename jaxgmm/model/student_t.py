"""Student-t components: each row's precision is multiplied by a Gamma(dof / 2, dof / 2) variable.

Given those multipliers, means and scales are conjugate as before. The degrees of freedom are
updated with the multipliers integrated out, since given them they would hardly move.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from jaxgmm.data.columns import Columns
from jaxgmm.data.units import Units
from jaxgmm.data.validation import as_floats
from jaxgmm.model.family import Census, Family, Gammas, Gaussians, OwnRows, Visit
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import namespace, stored
from jaxgmm.numerics.special import digamma, log, log_gamma, plain_log
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

LEAST_DOF, MOST_DOF = 0.5, 1000.0
PRIOR_RATE = 0.1
"""The prior is Gamma(2, rate), cut off at those limits (Juarez and Steel, 2010)."""
_FIRST_DOF = 5.0
_LARGEST_RATIO = 1.5
"""Of one EM step. A longer one could overshoot where outliers wall the likelihood in."""
_N_POINTS = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class StudentT(Family):
    degrees_of_freedom: Array

    is_conjugate = has_gaussian_components = False
    move_interval = 4  # which leaves them mixing about half as well as the scales
    row_cost = 4
    component_fields: ClassVar[tuple[str, ...]] = ("degrees_of_freedom",)
    estimated_fields: ClassVar[tuple[str, ...]] = ("degrees_of_freedom",)

    @classmethod
    def first_values(cls, n_components: int, columns: Columns) -> dict[str, Array]:
        return {"degrees_of_freedom": np.full(n_components, _FIRST_DOF)}

    @classmethod
    def read(cls, values: Mapping[str, Any], n_components: int, units: Units) -> dict[str, NDArray]:
        if values.get("degrees_of_freedom") is None:
            return {}
        dof = as_floats(values["degrees_of_freedom"], "degrees_of_freedom")
        if dof.shape not in ((), (n_components,)) or dof.min() < LEAST_DOF:
            raise ValueError(
                f"degrees_of_freedom must be one number or {n_components}, each at least "
                f"{LEAST_DOF}, not {dof}."
            )
        return {"degrees_of_freedom": np.full(n_components, dof)}

    def n_parameters(self, n_components: int, fixed: Container[str]) -> int:
        return n_components * ("degrees_of_freedom" not in fixed)

    def log_joint(self, gaussians: Gaussians) -> Float[Array, "K B"]:
        dof, size = self.degrees_of_freedom[:, None], gaussians.sizes
        peaks = gaussians.peaks + gaussians.for_rows(_log_peak_ratio(dof, size))
        peaks, inverse, power = _narrowed(gaussians, peaks, 1 / dof, _power(dof, gaussians))
        logs = peaks - power * plain_log(1 + gaussians.distances * inverse)
        # The choice also keeps XLA from handing all this to a library that is slow at it.
        return jnp.where(gaussians.logs > -jnp.inf, logs, -jnp.inf)

    def visit(self, gaussians: Gaussians, shares: Float[Array, "K B"], gammas: Gammas) -> Visit:
        dof, size = self.degrees_of_freedom[:, None], gaussians.sizes
        narrow, inverse, shapes = _narrowed(gaussians, dof, 1 / dof, _power(dof, gaussians))
        distances = gaussians.distances
        parts = distances / (narrow + distances)
        counts, logs, first, second = (
            gaussians.total_by_size(shares * values)
            for values in (1, stored(plain_log(1 + distances * inverse)), parts, parts**2)
        )
        slope, bend = jax.jvp(lambda dof: _peak_slope(dof, size), (dof,), (jnp.ones_like(dof),))
        sums = {
            "slope": counts * slope + ((dof + size) / dof * first - logs) / 2,
            "bend": counts * bend + ((dof + size) * second - 2 * size * first) / (2 * dof**2),
            "cells": counts * size,
        }
        surplus = counts * _log_peak_ratio(dof, size) + (dof + size) / 2 * (first - logs)
        sums = {name: values.sum(1) for name, values in sums.items()}
        return Visit(gammas(shapes, (narrow + distances) / 2), sums, surplus.sum())

    def error_growth(self, n_columns: int) -> Array:
        return 1 + n_columns / self.degrees_of_freedom[..., None]

    def maximise(
        self,
        sums: dict[str, Array],
        counts: Float[Array, " K"],
        has_prior: bool,
        fixed: Container[str],
    ) -> tuple[Self, Array]:
        """One step of Newton's method. Plain EM would take thousands for light tails."""
        if "degrees_of_freedom" in fixed:
            return self, 0.0
        dof, slope, bend = self.degrees_of_freedom, sums["slope"], sums["bend"]
        if has_prior:
            slope, bend = slope + 1 / dof - PRIOR_RATE, bend - 1 / dof**2
        scale = _EvenScale.of(sums["cells"].sum() / (counts.sum() + 1e-30))
        rate = scale.rate(dof)
        bend = bend * rate**2 + slope * rate * (1 + 2 * dof / scale.knee)
        slope, bend = slope * rate, jnp.minimum(bend, -counts / 2 - 1e-30)
        least = jnp.maximum(dof / _LARGEST_RATIO, LEAST_DOF)
        most = jnp.minimum(dof * _LARGEST_RATIO, MOST_DOF)
        here = scale.position(dof)
        new = jnp.clip(scale.dof(jnp.minimum(here - slope / bend, -1e-9)), least, most)
        step = scale.position(new) - here
        return replace(self, degrees_of_freedom=new), (step * (slope + bend * step / 2)).sum()

    def slopes(self, sums: dict[str, Array], counts: Float[Array, " K"]) -> dict[str, Array]:
        return {"degrees_of_freedom": sums["slope"]}

    def log_prior(self, alive: Bool[Array, " K"]) -> Array:
        return jnp.where(alive, _log_prior(self.degrees_of_freedom), 0).sum()

    def move(self, key: random.Key, census: Census, fixed: Container[str]) -> Self:
        """Choose among evenly spaced values by their posterior density, given the labels.

        The current value takes a random place among them, which makes the move reversible.
        """
        if "degrees_of_freedom" in fixed:
            return self
        old, scale = self.degrees_of_freedom[:, None], _EvenScale.of(census.n_columns)
        uniforms = random.uniform(key, (3, len(old)), random.Stream.FAMILY).astype(old.dtype)
        # About a posterior standard deviation, of which the prior gives the second term.
        spacing = (0.5 + uniforms[0]) * lax.rsqrt(census.sizes / 2 + (1 + 20 / scale.knee) ** 2)
        steps = np.arange(_N_POINTS, dtype=old.dtype)[None] - jnp.floor(
            _N_POINTS * uniforms[1, :, None]
        )
        points = scale.dof(scale.position(old) + spacing[:, None] * steps)
        is_inside = (points >= LEAST_DOF) & (points <= MOST_DOF) & (steps != 0)
        points = stored(jnp.where(is_inside, points, old))

        def log_likelihoods(rows: OwnRows) -> Float[Array, "K M"]:
            ratios = _log_peak_ratio(points[..., None], rows.gaussians.sizes[None])
            logs = rows.total(
                lambda inverse, distance, size: (
                    (1 + size * inverse) * plain_log(1 + distance * inverse)
                ),
                1 / points,
            )
            return (rows.counts[:, None] * ratios).sum(2) - points / 2 * logs

        logs = census.total(log_likelihoods) + _log_prior(points) + log(scale.rate(points))
        odds = jax.nn.softmax(jnp.where(is_inside | (steps == 0), logs, -jnp.inf)).cumsum(1)
        chosen = (odds < uniforms[2, :, None] * odds[:, -1:]).sum(1, keepdims=True)
        return replace(self, degrees_of_freedom=jnp.take_along_axis(points, chosen, 1)[:, 0])

    def user_values(self, units: Units) -> dict[str, NDArray]:
        return {"degrees_of_freedom": self.degrees_of_freedom}

    def priors(self) -> dict[str, str]:
        return {"degrees_of_freedom": f"Gamma(shape 2, rate {PRIOR_RATE})"}

    @property
    def tail_dof(self) -> Array:
        return self.degrees_of_freedom

    def given(
        self, peaks: NDArray, distances: NDArray, columns: list[int]
    ) -> tuple[Self, Float[NDArray, "... K"], Float[NDArray, "... K"] | None]:
        dof, size = self.degrees_of_freedom, len(columns)
        logs = peaks + _log_peak_ratio(dof, size) - (dof + size) / 2 * np.log1p(distances / dof)
        return replace(self, degrees_of_freedom=dof + size), logs, (dof + distances) / (dof + size)

    def simulate(
        self, means: NDArray, offsets: NDArray, labels: NDArray, rng: np.random.Generator
    ) -> tuple[Float[NDArray, "n D"], Int[NDArray, " n"]]:
        halves = self.degrees_of_freedom[np.arange(len(labels)), labels] / 2
        return means + offsets / np.sqrt(rng.gamma(halves) / halves)[:, None], labels


class _EvenScale(NamedTuple):
    """``log(dof / (dof + knee))``, on which a row's information is about a half everywhere."""

    knee: Array

    @classmethod
    def of(cls, n_columns: Array) -> "_EvenScale":
        return cls(n_columns + 1.5)

    def position(self, dof: Array) -> Array:
        return -jnp.log1p(self.knee / dof)

    def dof(self, position: Array) -> Array:
        return self.knee / jnp.expm1(-position)

    def rate(self, dof: Array) -> Array:
        """At which the degrees of freedom change with the position."""
        return dof * (1 + dof / self.knee)


def _narrowed(gaussians: Gaussians, *values: Array) -> list[Array]:
    return [value.astype(gaussians.logs.dtype) for value in values]


def _power(dof: Float[Array, "K 1"], gaussians: Gaussians) -> Float[Array, "K _"]:
    return (dof + gaussians.n_observed[None].astype(dof.dtype)) / 2


def _log_prior(dof: Array) -> Array:
    return log(PRIOR_RATE * dof) + 1 - PRIOR_RATE * dof


def _log_peak_ratio(dof: Array, size: Array) -> Array:
    """Of a t's density at its centre to that of the Gaussian with its scale."""
    on_host = namespace(dof, size) is np
    gamma, logarithm = (special.gammaln, np.log) if on_host else (log_gamma, log)
    return gamma((dof + size) / 2) - gamma(dof / 2) - size / 2 * logarithm(dof / 2)


def _peak_slope(dof: Array, size: Array) -> Array:
    return (digamma((dof + size) / 2) - digamma(dof / 2) - size / dof) / 2
