"""Proposals that move whole components, which EM's own steps cannot."""

import numpy as np
from scipy.special import entr

from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import DEAD, Parameters
from jaxgmm.numerics.arrays import stack
from jaxgmm.shapes import Int, NDArray


def merges(structure: Structure, parameters: Parameters, count: int) -> Parameters:
    """The most promising mixtures with one living component fewer."""
    pairs = _ranked_pairs(structure, parameters)[:count]
    return stack([_merged(parameters, *pair) for pair in pairs])


def split_and_merge(
    structure: Structure, parameters: Parameters, count: int, rng: np.random.Generator
) -> Parameters:
    """Each proposal splits the next component in turn, into the place that a merge frees."""
    pairs = _ranked_pairs(structure, parameters)
    n_columns = parameters.means.shape[1]
    roots = np.broadcast_to(
        structure.root(parameters.whitener), (len(parameters.means), *parameters.whitener.shape[1:])
    )
    proposals = []
    for turn, wide in enumerate(
        np.resize(rng.permutation(np.flatnonzero(parameters.alive)), count)
    ):
        allowed = pairs[(pairs != wide).all(1)]
        keep, freed = allowed[min(rng.geometric(0.4 if turn % 2 else 0.7), len(allowed)) - 1]
        log_weights, means, whitener = proposal = _merged(parameters, keep, freed)
        # A few rounds of the power method lean a random direction towards the longest axis.
        direction = rng.normal(size=n_columns)
        for _ in range(rng.integers(1, 6)):
            direction = structure.whiten(roots[wide].T, structure.whiten(roots[wide], direction))
            direction /= np.linalg.norm(direction)
        step = 0.8 * structure.whiten(roots[wide], direction)
        means[[wide, freed]] = means[wide] + [step, -step]
        log_weights[[wide, freed]] = log_weights[wide] - np.log(2)
        whitener[freed % len(whitener)] = whitener[wide % len(whitener)]
        proposals.append(proposal)
    return stack(proposals)


def _ranked_pairs(structure: Structure, parameters: Parameters) -> Int[NDArray, "pairs 2"]:
    """Pairs, the heavier first, alternately by least loss from merging and by greatest overlap."""
    log_weights, means, whitener = parameters
    alive = np.flatnonzero(parameters.alive)
    alive = alive[np.argsort(-log_weights[alive])]
    a, b = (alive[side] for side in np.triu_indices(len(alive), 1))
    one_way = np.array([(structure.whiten(whitener, means - mean) ** 2).sum(1) for mean in means])
    distances = np.sqrt(one_way[a, b] * one_way[b, a])
    total = np.logaddexp(log_weights[a], log_weights[b])
    share = np.exp(log_weights[a] - total)
    mixing = (entr(share) + entr(1 - share)) * -np.expm1(-distances / 8)
    loss = np.exp(total) * (np.log1p(share * (1 - share) * distances) / 2 - mixing)
    interleaved = np.stack([np.argsort(loss), np.argsort(distances)], axis=1).ravel()
    order = interleaved[np.sort(np.unique(interleaved, return_index=True)[1])]
    return np.stack([a[order], b[order]], axis=1)


def _merged(parameters: Parameters, keep: int, freed: int) -> Parameters:
    log_weights, means, _ = merged = Parameters(*map(np.array, parameters))
    total = np.logaddexp(log_weights[keep], log_weights[freed])
    means[keep] = np.exp(log_weights[[keep, freed]] - total) @ means[[keep, freed]]
    log_weights[keep], log_weights[freed] = total, DEAD
    return merged
