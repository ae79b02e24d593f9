"""The Student-t mixture that predicts a new row once the parameters are integrated out."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import betaln

from jaxgmm.model import rows
from jaxgmm.model.allocation import Scores, normalise
from jaxgmm.model.conjugate import Conditional
from jaxgmm.model.covariance import Structure
from jaxgmm.model.data import Block
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import Arithmetic
from jaxgmm.model.statistics import log_peaks
from jaxgmm.numerics.arrays import stored
from jaxgmm.numerics.linalg import small_sum
from jaxgmm.numerics.special import log, log_gamma, log_of_split, split
from jaxgmm.shapes import Array, Float

_COLUMNS_AT_ONCE = 16


class Blocks(NamedTuple):
    """The columns as independent inverse-Wishart blocks, each shared by `copies` sets of them."""

    n_blocks: int
    copies: int
    width: int

    @classmethod
    def of(cls, structure: Structure, n_columns: int) -> "Blocks":
        copies, width = structure.multiplicity(n_columns), structure.width(n_columns)
        return cls(n_columns // (copies * width), copies, width)

    def split(self, matrices: Float[Array, "G ..."]) -> Float[Array, "G blocks width width"]:
        return matrices.reshape(len(matrices), self.n_blocks, self.width, self.width)

    def log_normaliser(self, dof: Float[Array, "..."]) -> Float[Array, "..."]:
        """The part of the log density that depends on the degrees of freedom alone."""
        half = self.copies * self.width / 2
        upper = (dof + self.copies) / 2
        # The difference cancels in float32; in float64 it beats betaln, which is good to 1e-6.
        if upper.dtype == jnp.float64:
            ratio = log_gamma(upper) - log_gamma(upper - half)
        else:
            ratio = math.lgamma(half) - betaln(upper - half, half)
        return self.n_blocks * (ratio - half * math.log(math.pi))


class Students(NamedTuple):
    parameters: Parameters
    """The expected weights, the locations, and the whitener of the inverse-Wishart scale."""
    mean_variance: Float[Array, "... K"]
    dof: Float[Array, "... G"]


def predictive(structure: Structure, conditional: Conditional, fixed: Parameters) -> Students:
    log_weights = fixed.log_weights
    if log_weights is None:
        log_weights = log(conditional.concentration / conditional.concentration.sum())
    parameters = Parameters(log_weights, conditional.mean, structure.whitener(conditional.scale))
    return Students(parameters, conditional.mean_variance, conditional.dof)


class Scorer(NamedTuple):
    students: Students
    peaks: Float[Array, " K"]
    """Log of each weighted component's density at its centre, over all the columns."""
    distances: rows.Scorer | None
    """Gives minus half the squared distances. None if each column is a block of its own."""


def degrees_of_freedom(structure: Structure, students: Students) -> Float[Array, "... G"]:
    """Those of each t, which are the same for any subset of its columns."""
    return students.dof - structure.width(students.parameters.means.shape[-1]) + 1


def make_scorer(structure: Structure, arithmetic: Arithmetic, students: Students) -> Scorer:
    log_weights, means, whitener = students.parameters
    n_columns = means.shape[-1]
    blocks = Blocks.of(structure, n_columns)
    peaks = (
        log_weights
        + blocks.log_normaliser(students.dof)
        + structure.log_determinant(whitener, n_columns)
        - n_columns / 2 * jnp.log1p(students.mean_variance)
    )
    if blocks.n_blocks > 1:
        return Scorer(students, peaks, None)
    # Gaussians whose peaks are 1. The mean's variance comes later, so that tied ones stay tied.
    level = Parameters(jnp.zeros_like(log_weights), means, whitener)
    level = level._replace(log_weights=-log_peaks(structure, level))
    return Scorer(students, peaks, rows.make_scorer(structure, arithmetic, level))


def score(structure: Structure, scorer: Scorer, block: Block) -> Scores:
    """Each row's observed columns, under the exact marginal of each t."""
    way = _by_columns if scorer.distances is None else _by_distances
    # Normalising reads the values twice, and would take every logarithm twice.
    return normalise(stored(way(structure, scorer, block)))


def _by_distances(structure: Structure, scorer: Scorer, block: Block) -> Float[Array, "K B"]:
    students, peaks, distances = scorer
    assert distances is not None
    dof, widening = degrees_of_freedom(structure, students), 1 + students.mean_variance
    scored, size = rows.score(structure, distances, block), len(block.rows) - 1
    halves = -scored.log_joint
    if scored.regressions is not None:
        # Integrating a column out raises the Gaussian's peak by its conditional sd.
        gaps, _, sds = scored.regressions
        volume = jnp.log(sds).sum(0)
        halves += (volume + gaps.count * math.log(2 * math.pi) / 2)[:, None]
        peaks += volume + gaps.count * jnp.log(math.pi * widening) / 2
        ends = log_gamma((dof + jnp.stack([size - gaps.count, size])[:, None]) / 2)
        peaks, size = peaks + ends[0] - ends[1], size - gaps.count
    logs = log_of_split(*split(1 + jnp.maximum(halves, 0) * (2 / widening)[:, None]))
    return peaks[:, None] - (dof + size)[:, None] / 2 * logs


def _by_columns(structure: Structure, scorer: Scorer, block: Block) -> Float[Array, "K B"]:
    """A product of t's in one column each, with one logarithm for many of them."""
    students, peaks, _ = scorer
    _, means, whitener = students.parameters
    x, n_columns = block.rows[1:], means.shape[1]
    whitener = whitener / jnp.sqrt(1 + students.mean_variance)[:, None]
    if block.gaps is not None:
        is_gap = np.arange(len(block.gaps.columns)) < block.gaps.count
        missing = jnp.zeros(1 + n_columns, bool).at[block.gaps.columns].set(is_gap)[1:]
        each = jnp.log(whitener) + Blocks(1, 1, 1).log_normaliser(students.dof)[:, None]
        peaks -= small_sum(jnp.where(missing, each, 0))
        whitener = jnp.where(missing, 0, whitener)
    n_steps = -(-n_columns // _COLUMNS_AT_ONCE)
    size = -(-n_columns // n_steps)

    def add_columns(total: Array, columns: tuple[Array, ...]) -> tuple[Array, None]:
        terms = [
            1 + (values * factor[:, None] - shift[:, None]) ** 2
            for values, shift, factor in zip(*columns, strict=True)
        ]
        fraction, exponent = 1.0, 0
        for first in range(0, size, 4):  # four overflow only past 1e38 sd, and count as that far
            fraction, more = split(fraction * math.prod(terms[first : first + 4]))
            exponent += more
        return total + log_of_split(fraction, exponent), None

    steps = tuple(
        jnp.pad(a, ((0, n_steps * size - n_columns), (0, 0))).reshape(n_steps, size, -1)
        for a in (x, (means * whitener).T, whitener.T)
    )
    logs, _ = lax.scan(add_columns, jnp.zeros((len(means), x.shape[1])), steps, unroll=n_steps == 1)
    return peaks[:, None] - (students.dof + 1)[:, None] / 2 * logs
