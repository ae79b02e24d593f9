"""Two components for three clusters, under two non-conjugate priors, by HMC-within-Gibbs."""

import matplotlib.pyplot as plt
import numpy as np
from experiment import Experiment

import jaxgmm as gm

SIZES = [10, 20, 30]
CENTRES = [[-2, -2], [2, 2], [-2, 2]]
VARIANCES = [[1, 3], [3, 1], [1, 1]]
MODELS = {
    "means_only": ("Means only", gm.hmc.means_only([[-2, -2], [2, 2]])),
    "wishart": ("Wishart covariances", gm.hmc.wishart_covariances([[-1, -1], [1, 1]])),
}


def main() -> None:
    run = Experiment(__doc__, "hmc_within_gibbs", n_chains=8, n_draws=2000)
    rng = np.random.default_rng(run.flags.seed)
    parts = [
        rng.normal(c, np.sqrt(v), (n, 2)) for n, c, v in zip(SIZES, CENTRES, VARIANCES, strict=True)
    ]
    x = np.vstack(parts)

    figure, axes = plt.subplots(
        1, 3, sharex=True, sharey=True, figsize=(12, 4.4), layout="constrained"
    )
    for part, marker, colour in zip(parts, "oXD", ("C2", "C4", "C5"), strict=True):
        axes[0].scatter(*part.T, marker=marker, color=colour, s=22, lw=0, label=f"{len(part)} rows")
    axes[0].set(title="Three clusters", xlabel="x0", ylabel="x1")
    axes[0].spines[["top", "right"]].set_visible(False)
    axes[0].legend(frameon=False, loc="lower right")
    for ax, (name, (title, prior)) in zip(axes[1:], MODELS.items(), strict=True):
        post = gm.sample(x, 2, method="hmc", prior=prior, **run.sample_options)
        gm.plot.density(post, x, ax=ax).set(title=f"{title}: posterior predictive", ylabel="")
        run.save(gm.plot.trace(post), f"{name}_traces.png")
        swapped = np.mean(post.means[..., 0, 0] > post.means[..., 1, 0])
        facts = f"Draws with the first mean right of the second: {swapped:.1%}"
        run.report(
            f"{title}\n{post.summary()}\n{facts}\nDivergences: {post.divergences}", f"{name}.txt"
        )
    axes[0].set(xlim=(-7, 8), ylim=(-7.5, 8))
    run.save(figure, "posteriors.png")


if __name__ == "__main__":
    main()
