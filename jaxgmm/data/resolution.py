"""What a column's sorted values show, in ways that a few stray cells cannot move.

Arrays have one row for each column. Shapes never depend on values, so all of it can be traced.
"""

from typing import NamedTuple

import numpy as np

from jaxgmm.numerics.arrays import namespace
from jaxgmm.shapes import Array, Bool, Float, Int, Shaped

_MOST_VARIANTS = 8
_FINEST_STEP = 3e-5
"""Of a cluster's width. It keeps the thinnest covariance within float64's reach."""


class Survey(NamedTuple):
    """In the user's units."""

    median: Float[Array, " D"]
    deviation: Float[Array, " D"]
    """The median distance from the median, among the values that differ from it."""
    width: Float[Array, " D"]
    """Roughly a cluster's standard deviation, however far apart the clusters lie."""
    resolution: Float[Array, " D"]
    """The rounding step; 0 if all values are equal."""
    tie_rate: Float[Array, " D"]


def survey(x: Float[Array, "N D"], weights: Float[Array, " N"] | None) -> Survey:
    xp = namespace(x, weights)
    order = xp.argsort(x.T)
    values = xp.take_along_axis(x.T, order, 1)
    is_seen = ~xp.isnan(values)
    masses = xp.where(is_seen, 1.0 if weights is None else weights[order], 0.0)
    # Missing values sort last, and join the largest one with no weight.
    values = xp.nan_to_num(xp.fmin(values, xp.where(is_seen, values, -xp.inf).max(1)[:, None]))
    low, median, high = (_quantile(values, masses, level) for level in (0.05, 0.5, 0.95))
    first, last = _runs(_differs(values, xp.maximum(abs(low), abs(high))))
    repeats, counts = (_run_totals(each, first, last) for each in (is_seen.astype(float), masses))

    deviations = abs(values - median[:, None])
    is_apart = (_at(values, first) > median[:, None]) | (_at(values, last) < median[:, None])
    deviation = _quantile(*_ranked(deviations, xp.where(is_apart, masses, 0)), 0.5)

    # The step is a typical distance to the nearest value that is at least as common: a stray is
    # never that for a common value. The less that values repeat, the smaller a distance is taken,
    # as unrounded values lie closer together in a tight cluster than in the rest.
    is_commonest = first == _at(first, counts.argmax(1)[:, None])
    steps = _ranked(_to_commoner(values, counts, first, last), xp.where(is_commonest, 0, masses))
    tied = xp.where((repeats > 1) | (counts >= 2), masses, 0).sum(1) / xp.maximum(
        masses.sum(1), 1e-300
    )
    n_distinct = (first == np.arange(len(x))[None]).sum(1, dtype=values.dtype)
    width = xp.minimum(1.5 * deviation, _quantile(*steps, 0.5) * n_distinct)
    step = xp.maximum(_quantile(*steps, xp.maximum(tied / 2, 0.02)), _FINEST_STEP * width)
    deviation, width, step = (xp.where(n_distinct > 1, a, 0) for a in (deviation, width, step))
    return Survey(
        median, deviation, width, step, xp.where(is_seen, repeats - 1, 0).mean(1) / len(x)
    )


def _differs(values: Float[Array, "D N"], size: Float[Array, " D"]) -> Bool[Array, "D N"]:
    """Whether each value exceeds the one before by more than earlier arithmetic could explain.

    A difference of two rounded numbers comes in a few variants, some thousands of last digits
    apart. Many distinct values so close together are real.
    """
    xp = namespace(values)
    gaps = xp.diff(values, axis=1, prepend=-xp.inf)
    clipped = xp.clip(values, -1e38, 1e38)
    was_single = (clipped.astype(np.float32) == values).all(1) & (values * 256 % 1 > 0).any(1)
    noise = xp.where(was_single, 2.0**-13, 2.0**-36)[:, None]
    is_far = gaps > noise * xp.maximum(abs(values), size[:, None])
    n_variants = _run_totals((gaps > 0).astype(float), *_runs(is_far))
    return xp.where(n_variants > _MOST_VARIANTS, gaps > 0, is_far)


def _runs(begins: Bool[Array, "D N"]) -> tuple[Int[Array, "D N"], Int[Array, "D N"]]:
    """For each position, the first and the last one of its run."""
    xp, positions = namespace(begins), np.arange(begins.shape[1])
    ends = xp.where(xp.roll(begins, -1, 1), positions[None], positions[-1])
    first = xp.maximum.accumulate(xp.where(begins, positions[None], 0), axis=1)
    return first, xp.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1]


def _run_totals(masses: Float[Array, "D N"], first: Array, last: Array) -> Float[Array, "D N"]:
    running = masses.cumsum(1)
    return _at(running, last) - _at(running, first) + _at(masses, first)


def _to_commoner(values: Array, counts: Array, first: Array, last: Array) -> Float[Array, "D N"]:
    """Distance to the nearest other value that is at least as common, by pointer jumping."""
    xp, size = namespace(values, counts), values.shape[1]
    padded, walls = (xp.pad(a, ((0, 0), (1, 1)), constant_values=xp.inf) for a in (values, counts))
    nearest = xp.inf
    for neighbours in (first, last + 2):
        pointers = xp.pad(neighbours, ((0, 0), (1, 1)))
        for _ in range(size.bit_length()):
            is_rarer = (_at(walls, pointers) < walls) & (walls < xp.inf)
            if xp is np and not is_rarer.any():
                break
            pointers = xp.where(is_rarer, _at(pointers, pointers), pointers)
        nearest = xp.minimum(nearest, abs(_at(padded, pointers[:, 1:-1]) - values))
    return xp.where(nearest < xp.inf, nearest, 0)


def _ranked(values: Float[Array, "D N"], masses: Float[Array, "D N"]) -> tuple[Array, Array]:
    order = namespace(values).argsort(values)
    return _at(values, order), _at(masses, order)


def _quantile(ascending: Float[Array, "D N"], masses: Array, level: Array) -> Float[Array, " D"]:
    running = masses.cumsum(1)
    return _at(ascending, (running < (level * running[:, -1])[:, None]).sum(1)[:, None])[:, 0]


def _at(values: Shaped[Array, "D N"], positions: Int[Array, "D M"]) -> Shaped[Array, "D M"]:
    return values[np.arange(len(values))[:, None], positions]
