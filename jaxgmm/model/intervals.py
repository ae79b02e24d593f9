"""Rounded values as intervals, in the pass over the rows.

Averaging a log density over an interval of variance H lowers it by ``precision * H / 2``, and
raises the value's square by H. No component can then gain by shrinking onto repeated values, and
the prior stays conjugate. A missing cell has no interval.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgmm.model.allocation import Scored, Scores, normalise
from jaxgmm.model.covariance import Structure
from jaxgmm.model.data import Block
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import Arithmetic
from jaxgmm.model.prior import Rounding
from jaxgmm.model.problem import Problem
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import small_matmul, small_sum
from jaxgmm.shapes import Array, Float

_LARGEST_REFUND = 80
"""Float32's limit. A component that holds rows has a penalty of about a half for each column at
most, and one far beyond that is too narrow to hold any."""


class Intervals(NamedTuple):
    """The rounding, as one mixture sees it."""

    rounding: Rounding
    half_precisions: Float[Array, "K D"]
    penalty: Float[Array, " K"]
    """For a row whose cells all have their column's usual variance."""

    @classmethod
    def of(
        cls, structure: Structure, arithmetic: Arithmetic, parameters: Parameters, problem: Problem
    ) -> "Intervals | None":
        if problem.prior is None or (rounding := problem.prior.rounding) is None:
            return None
        halves = structure.precision_diagonal(parameters.whitener) / 2
        halves = jnp.broadcast_to(halves, parameters.means.shape)
        penalty = small_sum(halves * rounding.variance)
        return cls(rounding, halves.astype(arithmetic.available_dtype), penalty)

    def vary(self, block: Block) -> bool:
        """Whether some cells' variances differ from their column's usual one."""
        _, relative, atoms, _ = self.rounding
        return any(part is not None for part in (block.gaps, relative, atoms))

    def unusual_penalty(self, block: Block) -> Float[Array, "K B"] | None:
        return (
            small_matmul(self.half_precisions, self._unusual(block)) if self.vary(block) else None
        )

    def plain_scores(self, scored: Scored, unusual: Float[Array, "K B"] | None) -> Scores:
        """Without penalties. Narrow rows reuse the exponentials, which are most of their cost."""
        odds, _, peak = scored.scores
        penalty = self.penalty.astype(peak.dtype)[:, None]
        is_wide = self.half_precisions.shape[1] > _LARGEST_REFUND / 4
        if is_wide or (unusual is not None and unusual.shape[1] > 1):
            return normalise(scored.log_joint + penalty, odds.dtype)
        refunds = jnp.minimum(penalty if unusual is None else penalty + unusual, _LARGEST_REFUND)
        odds = odds * stored(jnp.exp(refunds.astype(odds.dtype)))
        return Scores(odds, reduce(jnp.add, odds), peak)

    def unusual_sums(
        self, block: Block, shares: Float[Array, "K B"], counts: Float[Array, " K"]
    ) -> Float[Array, "K D"] | None:
        """What the block adds to each component's squares, beyond the usual variance a row."""
        if not self.vary(block):
            return None
        unusual = self._unusual(block)
        return small_matmul(shares if unusual.shape[1] > 1 else counts[:, None], unusual.T)

    def _unusual(self, block: Block) -> Float[Array, "D B"]:
        """With one entry for all rows, unless it depends on their values."""
        variance, relative, atoms, atom_variance = self.rounding
        variance = variance[:, None]
        unusual: Array = 0.0 if relative is None else (relative * block.rows[1:]) ** 2
        if atoms is not None and atom_variance is not None:
            is_atom = (block.rows[1:] - atoms[..., None]) ** 2 < 3 * variance
            unusual += small_sum(is_atom * atom_variance[..., None], 0)
        if block.gaps is not None:
            listed = np.arange(len(block.gaps.columns)) < block.gaps.count
            is_missing = listed & (block.gaps.columns == 1 + np.arange(len(variance))[:, None])
            unusual = jnp.where(is_missing.any(1, keepdims=True), -variance, unusual)
        return jnp.asarray(unusual, self.half_precisions.dtype)
