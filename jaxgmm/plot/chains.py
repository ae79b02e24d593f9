"""What the draws of a posterior show."""

from itertools import islice

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxgmm.numerics.arrays import ceil_div
from jaxgmm.plot.canvas import add_legend, name_axes, new_axes
from jaxgmm.results.posterior import Posterior

_MOST_CHAINS = 10  # each has a colour of its own


def trace(
    post: Posterior, names: str | list[str] | None = None, *, fig: Figure | None = None
) -> Figure:
    """Traces of the first ten chains, beside their marginal densities.

    `names` are rows of the summary; by default, the first twelve that vary.

    Parameters
    ----------
    post : Posterior
    names : str or list of str, optional
    fig : Figure, optional

    Returns
    -------
    Figure

    Examples
    --------
    >>> fig = gm.plot.trace(post, ["weight[0]"])
    """
    if names is None:
        shown = list(
            islice((q for q in post.quantities() if np.nanmax(q.draws) > np.nanmin(q.draws)), 12)
        )
        shown = shown or [next(post.quantities())]
    else:
        names = [names] if isinstance(names, str) else names
        found = {q.name: q for q in post.quantities() if q.name in names}
        if unknown := [name for name in names if name not in found]:
            raise ValueError(f"{unknown} are not rows of the summary, such as 'weight[0]'.")
        shown = [found[name] for name in names]
    fig = fig or plt.figure(figsize=(9, 1.25 * len(shown) + 0.6), layout="constrained")
    axes = fig.subplots(len(shown), 2, squeeze=False, sharey="row", width_ratios=[4, 1])
    for (left, right), (name, draws, _, meaningful) in zip(axes, shown, strict=True):
        draws = draws if meaningful is None else np.where(meaningful, draws, np.nan)
        draws = draws[:_MOST_CHAINS]
        steps = np.arange(0, draws.shape[1], draws.shape[1] // 2000 + 1)
        left.plot(steps, draws[:, steps].T, lw=0.5, alpha=0.7)
        edges = np.histogram_bin_edges(draws[np.isfinite(draws)], 40)
        for k, chain in enumerate(draws):
            right.plot(
                np.histogram(chain, edges)[0] / len(chain),
                (edges[1:] + edges[:-1]) / 2,
                lw=0.8,
                color=f"C{k}",
            )
        left.set_title(name, loc="left", fontsize="medium", parse_math=False)
        left.margins(x=0)
        right.set_xticks([])
        name_axes(left, "draw" * (left is axes[-1, 0]), "")
        name_axes(right, "density" * (left is axes[-1, 0]), "")
    lines = axes[0, 1].lines
    numbers = list(map(str, range(len(lines))))
    fig.legend(lines, numbers, title="chain", frameon=False, loc="outside right upper")
    return fig


def coclustering(post: Posterior, *, ax: Axes | None = None, n_rows: int = 500) -> Axes:
    """The chance that two rows share a component, for up to `n_rows` rows sorted by cluster.

    Parameters
    ----------
    post : Posterior
    ax : Axes, optional
    n_rows : int

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = gm.plot.coclustering(post)
    """
    ax, labels = ax or new_axes(), post.partition()
    order = np.argsort(labels, kind="stable")[:: ceil_div(len(labels), n_rows)]
    matrix = post.coclustering(order)
    # Within a cluster, rows that lean towards later clusters go last.
    within = np.lexsort([matrix @ labels[order] / matrix.sum(1), labels[order]])
    image = ax.imshow(
        matrix[np.ix_(within, within)], vmin=0, vmax=1, cmap="Blues", interpolation="nearest"
    )
    ax.figure.colorbar(image, ax=ax, label="probability of sharing a component")
    ax.set(xlabel="rows, sorted by cluster", ylabel="rows, sorted by cluster")
    return ax


def n_components(post: Posterior, *, ax: Axes | None = None) -> Axes:
    """The posterior of K, and of the number of components that hold rows.

    Parameters
    ----------
    post : Posterior
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = gm.plot.n_components(post)
    """
    ax = ax or new_axes()
    counts = {"components": post.n_components_drawn, "clusters, which hold rows": post.n_occupied}
    for shift, (name, draws) in zip((-0.2, 0.2), counts.items(), strict=True):
        values, totals = np.unique(draws, return_counts=True)
        ax.bar(values + shift, totals / draws.size, 0.4, label=name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(ax, loc="best")
    name_axes(ax, "number", "posterior probability")
    return ax
