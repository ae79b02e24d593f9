"""Rows that each lack columns of their own, under diagonal covariances.

Given its component, a missing cell depends on nothing else. So the pass only counts such cells, and
their sums are supplied once, at its end.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgmm.data.blocks import Block
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.linalg import matmul
from jaxgmm.rows.contraction import Origin, accumulate, evaluate
from jaxgmm.rows.missing.conditional import Noise, Sums
from jaxgmm.shapes import Array, Float


def marginalise(
    structure: Structure, coefficients: Float[Array, "K F"], origin: Origin, block: Block
) -> tuple[Float[Array, "K B"], "Cells"]:
    dtype = block.rows.dtype
    cells = Cells(structure, origin, block, *_moments(coefficients))
    # What a cell of zero took from the log density.
    refunds = (jnp.log(2 * math.pi * cells.variances) + cells.means**2 / cells.variances) / 2
    logs = evaluate(structure, origin, block, coefficients.astype(dtype))
    return logs + matmul(refunds.astype(dtype), cells.mask), cells


class Cells(NamedTuple):
    structure: Structure
    origin: Origin
    block: Block
    means: Float[Array, "K D"]
    """From the origin."""
    variances: Float[Array, "K D"]

    @property
    def mask(self) -> Float[Array, "D B"]:
        assert self.block.pattern is not None
        return self.block.pattern.is_missing.astype(self.block.rows.dtype)

    @property
    def log_volumes(self) -> Float[Array, "K B"]:
        return matmul(
            (jnp.log(2 * math.pi * self.variances) / 2).astype(self.mask.dtype), self.mask
        )

    def fill(self, shares: Float[Array, "K B"], noise: Noise | None) -> Float[Array, "E B"]:
        means = self.means.astype(shares.dtype) + (0 if self.origin is None else self.origin)
        values = matmul(means.T, shares)
        if noise is not None:
            sds = matmul(jnp.sqrt(self.variances).astype(shares.dtype).T, shares)
            values += sds * noise(np.arange(len(values), dtype=np.int32)[:, None])
        return self.block.rows + jnp.pad(self.mask * values, ((1, 0), (0, 0)))

    def expected_sums(self, shares: Float[Array, "K B"], masses: Float[Array, "K B"]) -> Sums:
        counts = matmul(shares, self.mask.T)
        left_out = jnp.stack([counts, counts if masses is shares else matmul(masses, self.mask.T)])
        return Sums(accumulate(self.structure, self.origin, self.block, masses), left_out)

    def drawn_sums(
        self, shares: Float[Array, "K B"], masses: Float[Array, "K B"], noise: Noise
    ) -> Sums:
        return self.expected_sums(shares, masses)


def sums_of_cells(
    coefficients: Float[Array, "K F"],
    masses: Float[Array, "K D"],
    normals: Float[Array, "K D"],
    squares: Float[Array, "K D"],
) -> Float[Array, "K F"]:
    """The summed features of missing cells. In standard deviations, `normals` give the error of
    their mean, and `squares` their scatter about it."""
    means, variances = _moments(coefficients)
    means += normals * jnp.sqrt(variances / jnp.where(masses > 0, masses, 1))
    first = masses * means
    return jnp.hstack([jnp.zeros_like(first[:, :1]), first, first * means + variances * squares])


def _moments(coefficients: Float[Array, "K F"]) -> tuple[Float[Array, "K D"], Float[Array, "K D"]]:
    linear, quadratic = jnp.split(coefficients[:, 1:], 2, axis=1)
    return -0.5 * linear / quadratic, -0.5 / quadratic
