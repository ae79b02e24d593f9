"""With six components for 100 values, EM overfits, and the posterior predictive does not."""

import matplotlib.pyplot as plt
import numpy as np
from experiment import Experiment

import jaxgmm as gm

TRUTH = gm.Mixture([0.1, 0.4, 0.2, 0.3], [-4, 0, 4, 5], np.square([1, 1.4, 1.2, 1]))
PRIOR = gm.Prior.normal_gamma(m=0, kappa=0.05, a=0.05, b=0.05)


def main() -> None:
    run = Experiment(__doc__, "em_versus_gibbs", n_chains=32, n_draws=2000)
    x = TRUTH.simulate(100, seed=run.flags.seed)
    fit = gm.fit(x, 6, **run.fit_options)
    posteriors = {
        f"{method} Gibbs": gm.sample(x, 6, method=method, prior=PRIOR, **run.sample_options)
        for method in ("blocked", "collapsed")
    }
    grid, step = np.linspace(-9, 10, 1901, retstep=True)
    curves = {
        name: np.exp(model.log_density(grid))
        for name, model in {"truth": TRUTH, "EM": fit, **posteriors}.items()
    }

    figure, axes = plt.subplots(3, sharex=True, sharey=True, figsize=(7.5, 8), layout="constrained")
    gm.plot.density(fit, x, ax=axes[0], color="C3", label="EM")
    for ax, (name, post) in zip(axes[1:], posteriors.items(), strict=True):
        gm.plot.density(post, x, ax=ax, label=f"{name} predictive")
        ax.plot(grid, curves["EM"], color="C3", lw=0.8, label="EM")
    for ax in axes:
        ax.plot(grid, curves["truth"], "k--", lw=1.2, label="truth")
        ax.set(xlim=(-8, 9), ylim=(0, 0.36), xlabel="x" * (ax is axes[-1]))
        ax.legend(frameon=False, loc="upper left")
    figure.suptitle("Six components for 100 values from a mixture of four")
    run.save(figure, "densities.png")

    pairs = [("truth", name) for name in ("EM", *posteriors)] + [tuple(posteriors)]
    lines = [
        f"{a + ' and ' + b:36}{abs(curves[a] - curves[b]).sum() * step / 2:.4f}" for a, b in pairs
    ]
    run.report("\n".join(["Total variation between densities", *lines]), "distances.txt")


if __name__ == "__main__":
    main()
