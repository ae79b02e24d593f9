"""Simulation-based calibration: a true value's rank among its posterior's draws is uniform."""

import argparse
import sys

import numpy as np
from scipy import stats

import jaxgmm as gm

N_COMPONENTS, N_BINS, N_DRAWS = 2, 10, 99
PRIOR = gm.Prior(concentration=2, mean=[0, 0], mean_precision=0.2, dof=6, scale=[[3, 1], [1, 3]])


def draw_mixture(rng: np.random.Generator) -> gm.Mixture:
    covariances = stats.invwishart(PRIOR.dof, PRIOR.scale).rvs(N_COMPONENTS, rng)
    means = [rng.multivariate_normal(PRIOR.mean, c / PRIOR.mean_precision) for c in covariances]
    return gm.Mixture(rng.dirichlet(np.full(N_COMPONENTS, PRIOR.concentration)), means, covariances)


def label_free(mixture: gm.Mixture, x: np.ndarray) -> dict[str, float]:
    offsets = x[:, None] - mixture.means
    distances = np.einsum("nki,kij,nkj->nk", offsets, np.linalg.inv(mixture.covariances), offsets)
    determinants = np.linalg.det(mixture.covariances)
    return {
        "largest weight": mixture.weights.max(),
        "leftmost mean": mixture.means[:, 0].min(),
        "smallest determinant": determinants.min(),
        "mean covariance": mixture.weights @ mixture.covariances[:, 0, 1],
        "log-likelihood": np.log(
            np.exp(-distances / 2) @ (mixture.weights / determinants**0.5)
        ).sum(),
    }


def spaced_draws(post: gm.Posterior, rng: np.random.Generator) -> list[gm.Mixture]:
    """From a random first one: `sample_many` gives all data sets the same random numbers, so the
    same steps of each would make their ranks depend on each other."""
    stride = post.log_likelihood.size // N_DRAWS
    positions = rng.integers(stride) + stride * np.arange(N_DRAWS)
    chosen = np.unravel_index(positions, post.log_likelihood.shape)
    return list(map(gm.Mixture, post.weights[chosen], post.means[chosen], post.covariances[chosen]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=500)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--method", default="blocked", choices=["blocked", "collapsed", "hmc"])
    parser.add_argument("--automatic", action="store_true", help="run until converged")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    rng = np.random.default_rng(flags.seed)
    truths = [draw_mixture(rng) for _ in range(flags.data_sets)]
    sets = [truth.simulate(flags.rows, seed=rng.integers(2**31)) for truth in truths]
    lengths = {} if flags.automatic else {"n_chains": 1, "n_draws": 30 * N_DRAWS}
    options = {"prior": PRIOR, **lengths}
    if flags.method == "blocked":
        posteriors = gm.sample_many(sets, N_COMPONENTS, seed=flags.seed, **options)
    else:
        posteriors = [
            gm.sample(x, N_COMPONENTS, method=flags.method, seed=rng.integers(2**31), **options)
            for x in sets
        ]

    if flags.automatic:
        print(f"Lengthened: {sum(post.thin > 1 for post in posteriors)} of {len(posteriors)} runs.")
    ranks = []
    for truth, x, post in zip(truths, sets, posteriors, strict=True):
        true = label_free(truth, x)
        drawn = [list(label_free(draw, x).values()) for draw in spaced_draws(post, rng)]
        ranks.append((np.array(drawn) < list(true.values())).sum(0))
    p_values = []
    for name, column in zip(true, np.transpose(ranks), strict=True):
        counts = np.bincount(column * N_BINS // (N_DRAWS + 1), minlength=N_BINS)
        p_values.append(stats.chisquare(counts).pvalue)
        print(f"{name:22}{counts}  p = {p_values[-1]:.3f}")
    if min(p_values) < 0.001 / len(p_values):
        sys.exit("The ranks are not uniform.")
    print("The ranks are consistent with uniform.")


if __name__ == "__main__":
    main()
