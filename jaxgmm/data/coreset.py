"""A small weighted sample that stands in for a large table."""

import numpy as np

from jaxgmm.data.table import Table
from jaxgmm.data.units import Units
from jaxgmm.numerics import random


def coreset_size(n_components: int, width: int) -> int:
    return max(4096, 8 * n_components * (width + 1))


def draw_coreset(table: Table, size: int, units: Units, key: random.Key) -> Table:
    """Rows whose weights have mean 1; or the table itself, if it is at most twice the size."""
    x = table.values
    if len(x) <= 2 * size:
        return table
    # A lightweight coreset (Bachem, Lucic and Krause, 2018): favouring distant rows keeps the
    # small, far clusters that a uniform sample would miss.
    pieces = np.array_split(x, x.size // 2**16 + 1)
    distances = np.concatenate(
        [
            np.nan_to_num(units.standardise(piece) ** 2, copy=False) @ np.ones(x.shape[1])
            for piece in pieces
        ]
    )
    weights = np.ones(len(x)) if table.weights is None else table.weights
    chances = weights * (1 + distances / max(np.average(distances, weights=weights), 1e-300))
    chances *= size / chances.sum()
    if table.labels is not None:  # a few known rows decide which component is which
        chances += 50 / np.bincount(table.labels + 1)[table.labels + 1]
    rng = np.random.default_rng(key)
    # Drawn by one race, so that the size, and with it the compiled shape, is always the same.
    times = rng.random(len(x)) / chances
    order = np.argpartition(times, size)
    chosen = order[:size]
    weights = weights[chosen] / np.minimum(chances[chosen] * times[order[size]], 1)
    return table.take(chosen).with_extras(sample_weight=weights / weights.mean())
