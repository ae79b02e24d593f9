"""Covariances whose volume, shape or orientation is the same in all components.

A covariance is its volume, times a shape of determinant 1, along some axes (Celeux and Govaert,
1995). Each part has a best value given the others, so a round through them is a step of
generalised EM.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.model.structures import Diagonal, Structure
from jaxgmm.numerics import rotations
from jaxgmm.numerics.linalg import small_matmul, small_sum
from jaxgmm.numerics.special import log
from jaxgmm.shapes import Array, Bool, Float

_MOST_ROUNDS, _LEAST_GAIN = 200, 1e-7


class Constraint(NamedTuple):
    """Its flags are values, so that several models share one compiled program."""

    shares_volume: Bool[Array, "..."]
    shares_shape: Bool[Array, "..."]
    shares_axes: Bool[Array, "..."]
    axes: Float[Array, "... K D D"] | None
    """As rows, in the data's units. None if they are the columns, or go with the shape."""

    def n_parameters(self, structure: Structure, n_components: int, n_columns: int) -> int:
        sizes = structure.part_sizes(n_columns)
        return sum(n * (1 if s else n_components) for n, s in zip(sizes, self[:3], strict=True))

    def improve(
        self, structure: Structure, free: "Free", whitener: Float[Array, "K ..."]
    ) -> tuple["Constraint", Float[Array, "K ..."]]:
        """One round, which begins from this whitener's volumes."""
        volumes = jnp.exp(-2 * _mean_log(structure, whitener))
        improved, whitener, _ = self._round(structure, free, volumes)
        return improved, improved._whitener(structure, free, whitener)

    def project(
        self, structure: Structure, free: "Free"
    ) -> tuple["Constraint", Float[Array, "K ..."]]:
        """Rounds until they gain nothing. Common axes begin as those of the mean covariance."""
        volumes = jnp.exp(_mean_log(structure, free.covariances))
        if self.axes is None:
            return self._settle(structure, free, (self, free.covariances, volumes))[:2]
        mean = small_sum(structure.expand(free.shares) * free.covariances, 0)[None]
        begin = jnp.where(self.shares_axes, mean, free.covariances)

        def settle(found: tuple, covariances: Array) -> tuple[tuple, None]:
            return self._settle(structure, free._replace(covariances=covariances), found), None

        found = self, structure.diagonal(free.covariances), volumes
        (settled, whitener, _), _ = lax.scan(settle, found, jnp.stack([begin, free.covariances]))
        return settled, settled._whitener(structure, free, whitener)

    def _settle(self, structure: Structure, free: "Free", found: tuple) -> tuple:
        """`found` is like the result of a round, but its whitener is never read."""

        def once_more(carry: tuple) -> tuple:
            (constraint, _, volumes), loss, _, count = carry
            found = constraint._round(structure, free, volumes)
            new = small_sum(free.shares * log(found[2]))
            return found, new, loss - new, count + 1

        vast = jnp.full((), jnp.inf, free.shares.dtype)
        return lax.while_loop(
            lambda carry: (carry[2] > _LEAST_GAIN) & (carry[3] < _MOST_ROUNDS),
            once_more,
            (found, vast, vast, np.int32(0)),
        )[0]

    def _round(
        self, structure: Structure, free: "Free", volumes: Float[Array, " K"]
    ) -> tuple["Constraint", Float[Array, "K ..."], Float[Array, " K"]]:
        """The whitener is along the axes, if there are any."""
        if self.axes is None:
            return self, *self._resize(structure, free.covariances, free.shares, volumes)
        images = small_matmul(self.axes, free.covariances * free.in_units[None])
        along = Diagonal()
        whitener, volumes = self._resize(along, small_sum(self.axes * images), free.shares, volumes)
        costs = jnp.where(self.shares_axes, free.shares[:, None], 1) * whitener**2
        axes, images = rotations.sweep(self.axes, images, costs, self.shares_axes)
        resized = self._resize(along, small_sum(axes * images), free.shares, volumes)
        return self._replace(axes=axes), *resized

    def _resize(
        self, form: Structure, covariances: Array, shares: Array, volumes: Float[Array, " K"]
    ) -> tuple[Float[Array, "K ..."], Float[Array, " K"]]:
        """The best shapes given the volumes, and then the best volumes."""
        pulls = shares / jnp.where(self.shares_volume, 1, volumes)
        common = small_sum(form.expand(pulls) * covariances, 0)[None]
        whitener = form.whitener(jnp.where(self.shares_shape, common, covariances))
        products = (form.precision(whitener) * covariances).reshape(len(shares), -1)
        ratios = jnp.where(self.shares_shape, small_sum(products) / whitener.shape[-1], 1)
        sizes = jnp.exp(-2 * _mean_log(form, whitener))
        volumes = jnp.where(self.shares_volume, small_sum(shares * ratios * sizes), ratios * sizes)
        return whitener * form.expand(jnp.sqrt(sizes / volumes)), volumes

    def _whitener(self, structure: Structure, free: "Free", whitener: Array) -> Array:
        if self.axes is None:
            return whitener
        roots = self.axes / whitener[..., None]
        return structure.whitener(small_matmul(roots.mT, roots) / free.in_units[None])


class Free(NamedTuple):
    """The covariances that the components would have without the constraint."""

    covariances: Float[Array, "K ..."]
    shares: Float[Array, " K"]
    """Of the rows."""
    scales: Float[Array, " D"]
    """The columns' units, whose product is 1."""

    @classmethod
    def of(
        cls, structure: Structure, covariances: Array, counts: Array, alive: Array, scales: Array
    ) -> "Free":
        identity = structure.from_diagonal(jnp.ones_like(structure.diagonal(covariances)))
        counts = jnp.where(alive, jnp.maximum(counts, 1e-30), 0)
        return cls(
            jnp.where(structure.expand(alive), covariances, identity),
            counts / small_sum(counts),
            (scales / jnp.exp(jnp.log(scales).mean())).astype(counts.dtype),
        )

    @property
    def in_units(self) -> Float[Array, "D D"]:
        """Right angles, unlike volumes and common shapes, depend on the units."""
        return self.scales[:, None] * self.scales[None]


def _mean_log(form: Structure, matrices: Float[Array, "K ..."]) -> Float[Array, " K"]:
    return small_sum(log(form.diagonal(matrices))) / matrices.shape[-1]
