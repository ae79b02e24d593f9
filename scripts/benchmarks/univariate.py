"""Plain single-chain collapsed Gibbs for one column, as baselines: with SciPy, and with Numba."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy import stats

MEAN, KAPPA, SHAPE, RATE = 0.0, 0.05, 0.05, 0.05


def scipy_sweeps(x: np.ndarray, n_components: int, n_sweeps: int) -> None:
    """Recounts the data, and calls `scipy.stats`, for every row."""
    members = np.eye(n_components)[np.arange(len(x)) % n_components]
    for _ in range(n_sweeps):
        for i, value in enumerate(x):
            members[i] = 0
            counts = members.sum(0)
            kappa, shape = KAPPA + counts, SHAPE + counts / 2
            centre = (KAPPA * MEAN + x @ members) / kappa
            rate = RATE + (x**2 @ members + KAPPA * MEAN**2 - kappa * centre**2) / 2
            width = np.sqrt(rate * (kappa + 1) / (shape * kappa))
            odds = (1 + counts) * stats.t.pdf(value, 2 * shape, centre, width)
            members[i] = stats.multinomial.rvs(1, odds / odds.sum())


def _loop(x: np.ndarray, n_components: int, n_sweeps: int, rng: np.random.Generator) -> None:
    labels = np.arange(len(x)) % n_components
    counts, sums, squares = np.zeros(n_components), np.zeros(n_components), np.zeros(n_components)
    cumulative = np.empty(n_components)
    for i in range(len(x)):
        counts[labels[i]] += 1
        sums[labels[i]] += x[i]
        squares[labels[i]] += x[i] ** 2
    for _ in range(n_sweeps):
        for i in range(len(x)):
            counts[labels[i]] -= 1
            sums[labels[i]] -= x[i]
            squares[labels[i]] -= x[i] ** 2
            total = 0.0
            for k in range(n_components):
                kappa, shape = KAPPA + counts[k], SHAPE + counts[k] / 2
                centre = (KAPPA * MEAN + sums[k]) / kappa
                rate = RATE + (squares[k] + KAPPA * MEAN**2 - kappa * centre**2) / 2
                spread = 2 * rate * (kappa + 1) / kappa
                log_odds = math.lgamma(shape + 0.5) - math.lgamma(shape) - math.log(spread) / 2
                log_odds -= (shape + 0.5) * math.log1p((x[i] - centre) ** 2 / spread)
                total += (1 + counts[k]) * math.exp(log_odds)
                cumulative[k] = total
            labels[i] = np.searchsorted(cumulative, rng.random() * total)
            counts[labels[i]] += 1
            sums[labels[i]] += x[i]
            squares[labels[i]] += x[i] ** 2


@cache
def _compiled_loop() -> Callable[..., None]:
    import numba

    return numba.njit(_loop)


def numba_sweeps(x: np.ndarray, n_components: int, n_sweeps: int) -> None:
    _compiled_loop()(x, n_components, n_sweeps, np.random.default_rng(0))
