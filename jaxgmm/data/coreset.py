"""A small weighted sample that stands in for a large table."""

import numpy as np

from jaxgmm.data.groups import with_small_groups_joined
from jaxgmm.data.table import Table
from jaxgmm.data.units import Units
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import pieces
from jaxgmm.shapes import Float, NDArray


def coreset_size(n_components: int, width: int, least: int = 4096) -> int:
    return max(least, 8 * n_components * (width + 1))


def draw_coreset(table: Table, size: int, units: Units, key: random.Key) -> Table:
    """Rows whose weights have mean 1; or the table itself, if it is at most twice the size."""
    x = table.values
    if len(x) <= 2 * size:
        return table
    # A lightweight coreset (Bachem, Lucic and Krause, 2018): favouring distant rows keeps the
    # small, far clusters that a uniform sample would miss.
    parts, weights = pieces(x.shape, 2**16), np.ones(1) if table.weights is None else table.weights
    weights = np.broadcast_to(weights, len(x))

    def distances(part: slice) -> Float[NDArray, " n"]:
        return np.nan_to_num(units.standardise(x[part]) ** 2, copy=False) @ np.ones(x.shape[1])

    total = sum(weights[part] @ distances(part) for part in parts)
    mean = max(total / table.total_weight, 1e-300)
    unit = size / (table.total_weight + total / mean)
    known = np.bincount([0] if table.labels is None else table.labels + 1)
    rng, runners, cutoff = np.random.default_rng(key), np.empty((3, 0)), np.inf
    # Drawn by one race, so that the size, and with it the compiled shape, is always the same.
    for part in parts:
        chances = unit * weights[part] * (1 + distances(part) / mean)
        if table.labels is not None:  # a few known rows decide which component is which
            chances += 50 / known[table.labels[part] + 1]
        times = rng.random(len(chances)) / chances
        quick = np.flatnonzero(times < cutoff)
        runners = np.hstack([runners, [times[quick], chances[quick], part.start + quick]])
        if runners.shape[1] > 2 * size:
            runners = runners[:, np.argpartition(runners[0], size)[: size + 1]]
            cutoff = runners[0, size]
    times, chances, rows = runners[:, np.argsort(runners[0])]
    chosen = rows[:size].astype(int)
    weights = weights[chosen] / np.minimum(chances[:size] * times[size], 1)
    sample = with_small_groups_joined(table.take(chosen))
    return sample.with_extras(sample_weight=weights / weights.mean())
