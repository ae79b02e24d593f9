"""Rounded values as intervals, in the pass over the rows.

Averaging a log density over an interval of variance H lowers it by ``precision * H / 2``, and
raises the value's square by H. No component can then gain by shrinking onto repeated values, and
the prior stays conjugate. A missing cell has no interval, nor has one with an error of measurement.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp

from jaxgmm.data.blocks import Block
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Rounding
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import small_matmul, small_sum
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.rows.scores import Scored, Scores, each_source, normalise
from jaxgmm.shapes import Array, Float

_LARGEST_REFUND = 80
"""Float32's limit. A component that holds rows has a penalty of about a half for each column at
most, and one far beyond that is too narrow to hold any."""
_LEAST_SHARE = 1e-6
"""Of the usual variance, which float32 can still tell from none."""


class Intervals(NamedTuple):
    """The rounding, as one mixture sees it."""

    rounding: Rounding
    half_precisions: Float[Array, "K D"]
    penalty: Float[Array, " K"]
    """For a row whose cells all have their column's usual variance."""

    @classmethod
    def of(cls, arithmetic: Arithmetic, parameters: Parameters, model: Model) -> "Intervals | None":
        if model.prior is None or (rounding := model.prior.rounding) is None:
            return None
        halves = model.structure.precision_diagonal(parameters.whitener) / 2
        halves = jnp.broadcast_to(halves, parameters.means.shape)
        penalty = small_sum(halves * rounding.variance[None])
        return cls(rounding, halves.astype(arithmetic.available_dtype), penalty)

    @property
    def widest(self) -> Array:
        variances = self.rounding.atom_variance
        return 0.0 if variances is None else jnp.sqrt(12 * variances.max(0))

    def vary(self, block: Block) -> bool:
        """Whether some cells' variances differ from their column's usual one."""
        own = self.rounding
        parts = block.pattern, block.extras.get("errors"), own.relative, own.atoms, own.uneven
        return any(part is not None for part in parts)

    def unusual_penalty(self, block: Block) -> Float[Array, "K _"] | None:
        return (
            small_matmul(self.half_precisions, self._unusual(block)) if self.vary(block) else None
        )

    def plain_scores(self, scored: Scored, unusual: Float[Array, "K _"] | None) -> Scores:
        """Without penalties. Narrow Gaussians reuse the exponentials, most of their cost."""
        odds, _, peak = scored.scores
        penalty = self.penalty.astype(peak.dtype)[:, None]
        is_wide = self.half_precisions.shape[1] > _LARGEST_REFUND / 4
        varies = unusual is not None and unusual.shape[1] > 1
        if is_wide or varies or not scored.scorer.family.has_gaussian_components:
            return normalise(scored.plain_log_joint(scored.linear + penalty), odds.dtype)
        refunds = jnp.minimum(penalty if unusual is None else penalty + unusual, _LARGEST_REFUND)
        refunds = jnp.pad(refunds, ((0, len(odds) - len(refunds)), (0, 0)))  # none for backgrounds
        odds = each_source(jnp.multiply, odds, stored(jnp.exp(refunds.astype(odds.dtype))))
        return Scores(odds, reduce(jnp.add, odds), peak)

    def unusual_sums(
        self, block: Block, shares: Float[Array, "K B"], counts: Float[Array, " K"]
    ) -> Float[Array, "K D"] | None:
        """What the block adds to each component's squares, beyond the usual variance a row."""
        if not self.vary(block):
            return None
        unusual = self._unusual(block)
        is_real = block.rows[:1].astype(shares.dtype)  # padding has shares too
        masses = shares * is_real if unusual.shape[1] > 1 else counts[:, None]
        return small_matmul(masses, unusual.T.astype(masses.dtype))

    def _unusual(self, block: Block) -> Float[Array, "D _"]:
        """With one entry for all rows, unless it depends on their values."""
        variance, relative, atoms, atom_variance, uneven, units = self.rounding
        variance, x = variance[:, None], block.rows[1:].astype(variance.dtype)
        unusual: Array = 0.0 if relative is None else (relative * x) ** 2
        if uneven is not None and units is not None:
            own = (uneven.intervals(units.restore(x.T)).T / units.scale[:, None]) ** 2 / 12
            unusual += jnp.where(own > 0, jnp.maximum(own, _LEAST_SHARE * variance) - variance, 0)
        if atoms is not None and atom_variance is not None:
            is_atom = (x[None] - atoms[..., None]) ** 2 < 3 * variance[None]
            unusual += small_sum(jnp.where(is_atom, atom_variance[..., None], 0), 0)
        unusual = jnp.where(block.is_exact, unusual, -variance)
        return jnp.asarray(unusual, self.half_precisions.dtype)
