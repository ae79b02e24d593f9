"""R-hat, effective sample size and Monte Carlo error of quantities, as ArviZ defines them.

Written here because ArviZ is optional, and NumPyro's versions are not rank-normalised.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from jaxgmm.numerics.arrays import pieces
from jaxgmm.shapes import Float, Int, NDArray, Shaped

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
    return assess_each(draws[None], start_order)[0]


def assess_each(
    draws: Float[NDArray, "Q C S"], start_order: Int[NDArray, " C"]
) -> list[Convergence]:
    """Together, since for short runs NumPy's calls cost more than their work."""
    ranges = np.ptp(draws, axis=(1, 2))
    results = [UNKNOWN] * len(draws)
    for q in np.flatnonzero(np.isnan(ranges)):
        results[q] = _assess_existing(draws[q], start_order)
    if len(varying := np.flatnonzero(ranges > 0)) and draws.shape[2] >= FEWEST_DRAWS:
        for q, values in zip(varying, _assess_varying(draws[varying], start_order), strict=True):
            results[q] = Convergence(*values.tolist())
    return results


def _assess_varying(
    draws: Float[NDArray, "Q C S"], start_order: Int[NDArray, " C"]
) -> Float[NDArray, "Q 5"]:
    halves = _split(draws)
    low, high = np.quantile(draws, [0.05, 0.95], axis=(1, 2), keepdims=True)
    folded = abs(halves - np.median(halves, axis=(1, 2), keepdims=True))
    scores, nested = (_normal_scores(halves), _normal_scores(folded)), np.full(len(draws), np.nan)
    if draws.shape[1] >= MANY_CHAINS:
        nested = np.fmax(*(_nested_rhat(z, start_order) for z in scores))
    tails = np.minimum(_ess(halves <= low), _ess(halves <= high))
    mcse = draws.std((1, 2), ddof=1) / np.sqrt(_ess(halves))
    return np.column_stack([np.fmax(*map(_rhat, scores)), _ess(scores[0]), tails, mcse, nested])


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
    return _rhat(_split((draws - draws[0, 0])[None]))[0]


def _split(draws: Float[NDArray, "Q C S"]) -> Float[NDArray, "Q 2*C S//2"]:
    half = draws.shape[2] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


@lru_cache(maxsize=1)
def _scores_by_rank(size: int) -> NDArray:
    """Indexed by twice the zero-based rank, since ties take half ranks."""
    return special.ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4))


def _normal_scores(values: Float[NDArray, "Q H L"]) -> Float[NDArray, "Q H L"]:
    size = values[0].size
    firsts = size * np.arange(len(values))
    order = (np.argsort(values.reshape(-1, size)) + firsts[:, None]).ravel()
    ordered = values.ravel()[order]
    is_edge = np.r_[True, ordered[1:] != ordered[:-1], True]
    is_edge[firsts] = True
    edges, scores = np.flatnonzero(is_edge), np.empty(values.size)
    doubled_ranks = edges[:-1] + edges[1:] - 1
    scores[order] = np.repeat(
        _scores_by_rank(size).take(doubled_ranks % (2 * size)), np.diff(edges)
    )
    return scores.reshape(values.shape)


def _rhat(halves: Float[NDArray, "Q H L"]) -> Float[NDArray, " Q"]:
    between, within = halves.mean(2).var(1, ddof=1), halves.var(2, ddof=1).mean(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(between / within + 1 - 1 / halves.shape[2])


def _nested_rhat(
    halves: Float[NDArray, "Q H L"], start_order: Int[NDArray, " C"]
) -> Float[NDArray, " Q"]:
    """Margossian et al.'s nested R-hat. Groups are split in time too, so that a drift shows."""
    groups = [
        halves[:, offset + chains]
        for offset in (0, len(start_order))
        for chains in np.array_split(start_order, _SUPERCHAINS)
    ]
    with np.errstate(divide="ignore", invalid="ignore"):
        between = np.var([group.mean((1, 2)) for group in groups], 0, ddof=1)
        return np.sqrt(1 + between / np.mean([group.var((1, 2), ddof=1) for group in groups], 0))


def _ess(halves: Shaped[NDArray, "Q H L"]) -> Float[NDArray, " Q"]:
    """By Geyer's initial monotone sequence."""
    length, size, means = halves.shape[2], halves[0].size, halves.mean(2, keepdims=True)
    padded = fft.next_fast_len(2 * length, real=True)
    power = np.zeros((len(halves), padded // 2 + 1))
    for part in pieces((halves.shape[1], len(halves), length), 2**16):
        spectrum = fft.rfft(halves[:, part] - means[:, part], padded)
        power += (spectrum.real**2 + spectrum.imag**2).sum(1)
    covariance = fft.irfft(power, padded)[:, :length] / size
    total = covariance[:, :1] + means.var(1, ddof=1)
    losses = covariance[:, :1] * length / (length - 1) - covariance
    correlation = 1 - losses / np.where(total > 0, total, 1)
    correlation[:, 0] = 1
    pairs, lags = correlation[:, : length - 1 : 2] + correlation[:, 1::2], np.arange(length // 2)
    last = np.argmax((pairs <= 0) | (2 * lags + 1 >= length - 3)[None], 1)[:, None]
    rest = np.take_along_axis(correlation, 2 * last, 1)
    rest = np.where(np.take_along_axis(pairs, last, 1) >= 0, rest, np.maximum(rest, 0))
    time = 2 * np.minimum.accumulate(pairs, 1).sum(1, where=lags < last) - 1 + rest[:, 0]
    return size / np.where(total[:, 0] > 0, np.maximum(time, 1 / np.log10(size)), 1)
