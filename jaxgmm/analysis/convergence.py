"""R-hat, effective sample size and Monte Carlo error of one quantity, as ArviZ defines them.

Written here because ArviZ is optional, and NumPyro's versions are not rank-normalised.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from jaxgmm.shapes import Float, Int, NDArray

FEWEST_DRAWS = 4
_SUPERCHAINS = 4
MANY_CHAINS = 64


class Convergence(NamedTuple):
    rhat: float
    """Rank-normalised split R-hat: the larger of its bulk and folded forms."""
    ess_bulk: float
    ess_tail: float
    mcse: float
    """Of the mean."""
    nested_rhat: float
    """The same comparison between large groups of chains; NaN with under 64 chains."""


UNKNOWN = Convergence(*[np.nan] * 5)


def assess(draws: Float[NDArray, "C S"], start_order: Int[NDArray, " C"]) -> Convergence:
    """`start_order` lists the chains so that those which began alike are neighbours.

    A NaN marks a draw in which the quantity does not exist.
    """
    if np.isnan(draws).any():
        return _assess_existing(draws, start_order)
    if draws.shape[1] < FEWEST_DRAWS or draws.min() == draws.max():
        return UNKNOWN
    halves = _split(draws)
    scores = _normal_scores(halves), _normal_scores(abs(halves - np.median(halves)))
    tails = [_ess(halves <= level) for level in np.quantile(draws, [0.05, 0.95])]
    nested = (
        [_nested_rhat(z, start_order) for z in scores] if len(draws) >= MANY_CHAINS else [np.nan]
    )
    mcse = draws.std(ddof=1) / np.sqrt(_ess(halves))
    values = (
        np.fmax(_rhat(scores[0]), _rhat(scores[1])),
        _ess(scores[0]),
        min(tails),
        mcse,
        np.fmax.reduce(nested),
    )
    return Convergence(*map(float, values))


def _assess_existing(draws: Float[NDArray, "C S"], start_order: Int[NDArray, " C"]) -> Convergence:
    """Each chain's are thinned or repeated to one length. Chains must also agree on how often
    the quantity exists, since one that has none is left out."""
    exists = ~np.isnan(draws)
    chains = start_order[exists.any(1)[start_order]]
    counts = exists.sum(1)[chains, None]
    length = int(np.median(counts)) if len(chains) else 0
    if length < FEWEST_DRAWS:
        return UNKNOWN._replace(ess_bulk=1.0, ess_tail=1.0)
    times = np.argsort(~exists[chains], axis=1, kind="stable")
    times = np.take_along_axis(times, np.arange(length) * counts // length, 1)
    own = assess(draws[chains[:, None], times], np.arange(len(chains)))
    presence = assess(exists.astype(float), start_order)
    return own._replace(
        rhat=float(np.fmax(own.rhat, presence.rhat)),
        nested_rhat=float(np.fmax(own.nested_rhat, presence.nested_rhat)),
    )


def plain_rhat(draws: Float[NDArray, "C S"]) -> float:
    """Split R-hat without the ranks, for a check that must cost next to nothing."""
    return _rhat(_split(draws - draws[0, 0]))


def _split(draws: Float[NDArray, "C S"]) -> Float[NDArray, "2*C S//2"]:
    half = draws.shape[1] // 2
    return np.concatenate([draws[:, :half], draws[:, -half:]])


@lru_cache(maxsize=1)
def _scores_by_rank(size: int) -> NDArray:
    """Indexed by twice the zero-based rank, since ties take half ranks."""
    return special.ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4))


def _normal_scores(values: NDArray) -> NDArray:
    order = np.argsort(values, axis=None)
    ordered = values.ravel()[order]
    edges = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1], True])
    scores = np.empty(values.size)
    scores[order] = np.repeat(
        _scores_by_rank(values.size)[edges[:-1] + edges[1:] - 1], np.diff(edges)
    )
    return scores.reshape(values.shape)


def _rhat(halves: NDArray) -> float:
    length = halves.shape[1]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(
            halves.mean(1).var(ddof=1) / halves.var(1, ddof=1).mean() + (length - 1) / length
        )


def _nested_rhat(halves: NDArray, start_order: Int[NDArray, " C"]) -> float:
    """Margossian et al.'s nested R-hat. Groups are split in time too, so that a drift shows."""
    groups = [
        halves[offset + chains]
        for offset in (0, len(start_order))
        for chains in np.array_split(start_order, _SUPERCHAINS)
    ]
    with np.errstate(divide="ignore", invalid="ignore"):
        between = np.var([group.mean() for group in groups], ddof=1)
        return np.sqrt(1 + between / np.mean([group.var(ddof=1) for group in groups]))


def _ess(halves: NDArray) -> float:
    """By Geyer's initial monotone sequence."""
    length, means = halves.shape[1], halves.mean(1)
    padded = fft.next_fast_len(2 * length, real=True)
    power = np.zeros(padded // 2 + 1)
    for part in np.array_split(np.arange(len(halves)), halves.size // 2**16 + 1):
        spectrum = fft.rfft(halves[part] - means[part, None], padded)
        power += (spectrum.real**2 + spectrum.imag**2).sum(0)
    covariance = fft.irfft(power, padded)[:length] / halves.size
    total = covariance[0] + means.var(ddof=1)
    if total == 0:
        return halves.size
    correlation = 1 - (covariance[0] * length / (length - 1) - covariance) / total
    correlation[0] = 1
    pairs = correlation[: length // 2 * 2].reshape(-1, 2).sum(1)
    last = np.argmax((pairs <= 0) | (2 * np.arange(len(pairs)) + 1 >= length - 3))
    rest = correlation[2 * last] if pairs[last] >= 0 else max(correlation[2 * last], 0)
    time = 2 * np.minimum.accumulate(pairs[:last]).sum() - 1 + rest
    return halves.size / max(time, 1 / np.log10(halves.size))
