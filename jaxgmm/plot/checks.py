"""Whether a model suits the data, and how models compare."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxgmm.data.transforms import Transform, read_transform
from jaxgmm.data.validation import as_count, as_key, as_number
from jaxgmm.numerics.arrays import ceil_div
from jaxgmm.plot.canvas import (
    INK,
    add_legend,
    lighter,
    name_axes,
    new_axes,
)
from jaxgmm.results.distribution import Distribution
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.results.selection import CRITERIA, Selection
from jaxgmm.shapes import Float, NDArray

_MOST_PANELS, _N_BINS = 36, 30


def predictive_check(
    model: Distribution,
    x: Any,
    *,
    fig: Figure | None = None,
    level: float = 0.95,
    n_draws: int = 200,
    seed: Any = 0,
) -> Figure:
    """Each column's histogram, over the band of those in tables that the model simulates.

    Each table has as many values as `x`, and for a posterior comes from one draw. Where the data
    leave the band in many neighbouring bins, the model misses something.

    Parameters
    ----------
    model : Mixture, Fit or Posterior
    x : rows
    fig : Figure, optional
    level : float
        Of the band, in each bin.
    n_draws : int
        The number of simulated tables.
    seed : int, JAX key or None

    Returns
    -------
    Figure

    Examples
    --------
    >>> fig = gm.plot.predictive_check(post, x)
    """
    if (size := model.n_features) > _MOST_PANELS:
        raise ValueError(
            f"predictive_check draws up to {_MOST_PANELS} columns; choose some with "
            "model.marginal(columns)."
        )
    level, n_draws = as_number(level, "level", 0, 1), as_count(n_draws, "n_draws")
    rows, rng = model.read_rows(x, on_fitted_scale=True), np.random.default_rng(as_key(seed))
    transform = read_transform(model.transform, model.column_labels, size)
    model, width = lighter(model, n_draws).on_fitted_scale(), int(np.ceil(np.sqrt(size)))
    height = ceil_div(size, width)
    fig = fig or plt.figure(figsize=(3 * width + 2.6, 2.3 * height + 1), layout="constrained")
    for j, name in enumerate(model.column_labels):
        ax, values = fig.add_subplot(height, width, j + 1), rows[np.isfinite(rows[:, j]), j]
        name_axes(ax, name, "rows" * (j % width == 0), 30)
        if not len(values):
            continue
        edges = _bin_edges(values, transform and transform.of_columns([j]))
        counts = _simulated_counts(model.marginal(name), edges, len(values), n_draws, rng)
        low, middle, high = np.quantile(counts, 0.5 + np.array([-0.5, 0, 0.5]) * level, 0)
        band = f"simulated, {100 * level:g}% band"
        ax.stairs(high, edges, baseline=low, fill=True, color="C0", alpha=0.25, label=band)
        ax.stairs(middle, edges, baseline=None, color="C0", label="simulated, median")
        centres, observed = (edges[1:] + edges[:-1]) / 2, np.histogram(values, edges)[0]
        ax.plot(centres, observed, "o", color=INK, ms=3, clip_on=False, label="observed")
        ax.set_ylim(0, None)
        if hidden := len(values) - observed.sum():
            ax.set_title(f"{hidden:,} beyond the axis", loc="right", fontsize="small")
    entries = max((ax.get_legend_handles_labels() for ax in fig.axes), key=lambda e: len(e[0]))
    fig.legend(*entries, frameon=False, ncols=3, loc="outside upper center")
    return fig


def _bin_edges(values: Float[NDArray, " N"], transform: Transform | None) -> NDArray:
    """On the fitted scale. Among rounded values they lie halfway, in the user's units, or the
    rounding would show as misfit."""
    least, low, high, most = np.quantile(values, [0.002, 0.05, 0.95, 0.998], method="nearest")
    if high > low:  # heavy tails must not squeeze the rest into a few bins
        least, most = max(least, 2 * low - high), min(most, 2 * high - low)
    distinct, counts = np.unique(values, return_counts=True)
    grid = distinct[(counts > 1) & (distinct >= least) & (distinct <= most)]
    width = (most - least) / min(_N_BINS, 2 * len(values) ** 0.5) or max(abs(least), 1) / _N_BINS
    if len(grid) < 2 or 2 * counts[counts > 1].sum() < len(values):
        return least + width * np.arange(-2.5, (most - least) / width + 3)
    step = np.median(np.diff(grid))
    width = step * np.ceil(width / step)
    edges = least - step / 2 + width * np.arange(-1, (most - least) / width + 3)
    given = grid if transform is None else transform.inverse(grid[:, None])[:, 0]
    given = np.pad(given, 1, "reflect", reflect_type="odd")
    halfway = (given[1:] + given[:-1]) / 2
    halfway = halfway if transform is None else transform.forward(halfway[:, None])[:, 0]
    moved = halfway[np.searchsorted(grid, edges)]
    is_near = (abs(moved - edges) < width) | ((edges > halfway[0]) & (edges < halfway[-1]))
    return np.unique(np.where(is_near & np.isfinite(moved), moved, edges))


def _simulated_counts(
    model: Distribution, edges: NDArray, n_rows: int, n_tables: int, rng: np.random.Generator
) -> NDArray:
    """`[table, bin]`, at a cost that does not depend on the number of rows."""
    draws = model.as_mixtures(n_tables) if isinstance(model, Mixtures) else [model]
    chances = np.diff([draw.cdf(edges) for draw in draws], prepend=0, append=1).clip(0)
    return rng.multinomial(n_rows, chances[np.arange(n_tables) % len(draws)])[:, 1:-1]


def selection(result: Selection, *, ax: Axes | None = None) -> Axes:
    """A line of scores against K for each covariance type, with bars of two errors.

    Types that lie far behind all others, as spherical ones can, are left off the scale.

    Parameters
    ----------
    result : Selection
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = gm.plot.selection(gm.select(x, [1, 2], covariance_type="full"))
    """
    ax = ax or new_axes()
    names = list(dict.fromkeys(c.covariance_type for c in result.candidates))
    sign = CRITERIA[result.criterion].sign
    lags = np.array([sign * (result.choice.score - c.score) for c in result.candidates])
    least, usual, most = np.nanquantile(lags, [0, 0.75, 1])
    reach = 1.5 * usual if len(names) > 4 and 0 < 3 * usual < most else np.inf
    for place, name in enumerate(names):
        own = [c[1:4] for c in result.candidates if c.covariance_type == name]
        counts, scores, errors = np.transpose(own)
        # There are ten colours, so many types take them in pairs.
        colour, turn = divmod(place, 1 + (len(names) > 10))
        style = f"C{colour}{('o-', 's--')[turn]}"
        label = name + " (off the scale)" * bool(
            (sign * (result.choice.score - scores) > reach).all()
        )
        ax.errorbar(counts, scores, 2 * np.nan_to_num(errors), fmt=style, ms=4, label=label)
    if reach < np.inf:
        ax.set_ylim(*np.sort(result.choice.score - sign * np.array([least - reach / 20, reach])))
    ax.plot(
        result.n_components, result.choice.score, "o", ms=12, mfc="none", color=INK, label="best"
    )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(ax)
    name_axes(ax, "components", CRITERIA[result.criterion].title)
    return ax
