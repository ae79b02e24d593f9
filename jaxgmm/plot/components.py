"""The components side by side."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import special

from jaxgmm.data.validation import as_number
from jaxgmm.plot.canvas import (
    INK,
    add_legend,
    component_keys,
    held_draws,
    lighter,
    mean_weights,
    name_axes,
    new_axes,
    palette,
    shown_components,
    some_rows,
    wrapped,
)
from jaxgmm.results.distribution import Distribution
from jaxgmm.results.fit import Fit
from jaxgmm.shapes import Float, NDArray

_MOST_NAMED_GROUPS = 10


def profiles(
    model: Distribution,
    columns: Any = None,
    *,
    ax: Axes | None = None,
    level: float | None = 0.95,
    standardise: bool = True,
) -> Axes:
    """Each component's mean in each column, with intervals.

    They are credible intervals for a posterior, and come from `standard_errors` for a fit that
    holds its rows. Components that are usually empty are left out.

    Parameters
    ----------
    model : Mixture, Fit or Posterior
    columns : sequence of int or str, optional
        By default, all.
    ax : Axes, optional
    level : float or None
        None draws no intervals.
    standardise : bool
        Measure from the overall mean in overall standard deviations, so that units can differ.

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = gm.plot.profiles(post)
    """
    chosen = model.column_numbers(range(model.n_features) if columns is None else columns)
    level = None if level is None else as_number(level, "level", 0, 1)
    means = np.nanmedian(_held_means(model, shown := shown_components(model)), 0)
    ends = _ends_of_means(model, shown, level) if level else np.stack([means, means])
    if standardise:
        centre, sd = _overall(lighter(model), shown, means)
        means, ends = (means - centre) / sd, (ends - centre) / sd
    ax = ax or new_axes(max(3.2, 1.2 + len(chosen) * (0.25 + 0.04 * len(shown))))
    shifts = np.linspace(-0.3, 0.3, len(shown) + 2)[1:-1]
    for place, colour in enumerate(palette(model)[shown]):
        heights = np.arange(len(chosen)) + shifts[place]
        ax.plot(means[place, chosen], heights, color=colour, lw=0.8, alpha=0.5)
        ax.plot(means[place, chosen], heights, "o", color=colour, ms=4)
        ax.hlines(heights, *ends[:, place, chosen], color=colour, lw=2)
    names = [wrapped(model.fitted_labels[j], 28) for j in chosen]
    ax.set_yticks(range(len(chosen)), names, parse_math=False)
    ax.set_ylim(len(chosen) - 0.5, -0.5)
    marks, keys = component_keys(model, shown)
    add_legend(ax, marks[: len(shown)], keys[: len(shown)], title="component")
    name = "standardised mean" if standardise else "mean"
    if level and np.ptp(ends, 0).any():
        name += f", with {100 * level:g}% interval"
    name_axes(ax, name, "")
    return ax


def _held_means(model: Distribution, shown: list[int]) -> Float[NDArray, "draws shown D"]:
    """NaN where the component is empty."""
    means = np.where(held_draws(model)[..., None], model.means, np.nan)
    return means.reshape(-1, *means.shape[-2:])[:, shown]


def _overall(model: Distribution, shown: list[int], means: NDArray) -> tuple[NDArray, NDArray]:
    """Each column's mean and spread. Scales serve for sds, which heavy tails can lack."""
    weights, scales = mean_weights(model), model.compact_scales
    variances = scales if scales.ndim == model.means.ndim else scales.diagonal(0, -2, -1)
    variances = np.median(variances.reshape(-1, *variances.shape[-2:])[:, shown], 0)
    weights = weights[shown] / weights[shown].sum()
    return weights @ means, np.sqrt(weights @ (variances + (means - weights @ means) ** 2))


def _ends_of_means(model: Distribution, shown: list[int], level: float) -> Float[NDArray, "2 K D"]:
    chances = 0.5 + np.array([-0.5, 0.5]) * level
    if isinstance(model, Fit) and model.holds_rows:
        errors = model.standard_errors().means[shown]
        return model.means[shown] + special.ndtri(chances)[:, None, None] * errors
    return np.nanquantile(_held_means(model, shown), chances, 0)


def uncertainty(model: Distribution, x: Any, *, ax: Axes | None = None) -> Axes:
    """Each row's memberships as a stacked bar, by likeliest component and then from the surest.

    A block of one colour is a clear cluster; other colours in it show what it is confused with.

    Parameters
    ----------
    model : Mixture, Fit or Posterior
    x : rows
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = gm.plot.uncertainty(fit, x)
    """
    rows = some_rows(model, x, on_fitted_scale=False)
    if not len(rows := rows[np.isfinite(rows).any(1)]):
        raise ValueError("x has no row with a value.")
    shares = lighter(model).predict_proba(rows)
    shares = shares[np.lexsort([-shares.max(1), shares.argmax(1)])]
    ax, edges, labels = ax or new_axes(3.6), np.linspace(0, 100, len(shares) + 1), shares.argmax(1)
    # A row's own component lies at the bottom, so that its height is read off the axis.
    is_own = labels[:, None] == np.arange(shares.shape[1])
    tops = np.where(is_own, 0, np.cumsum(shares * ~is_own, 1)) + shares.max(1)[:, None]
    for top, own, colour in zip(tops.T, shares.T, palette(model), strict=True):
        ax.stairs(top, edges, baseline=top - own, fill=True, color=colour, lw=0)
    ax.vlines(edges[1:-1][np.diff(labels) > 0], 0, 1, "white", lw=1.5)
    ax.set(xlim=(0, 100), ylim=(0, 1))
    shown = np.flatnonzero(shares[:, : model.n_components].max(0) > 0.05).tolist()
    add_legend(ax, *component_keys(model, shown), title="component")
    name_axes(ax, "% of rows, by likeliest component", "probability of membership")
    return ax


def group_weights(
    model: Distribution, groups: Any = None, *, ax: Axes | None = None, level: float = 0.95
) -> Axes:
    """Each group's weight for each component, beside the common one.

    For a posterior, bars give intervals. More than ten groups are drawn as unnamed dots.

    Parameters
    ----------
    model : Fit or Posterior
    groups : sequence of labels, optional
        By default, all.
    ax : Axes, optional
    level : float

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = gm.plot.group_weights(gm.fit(x, 2, groups=["u"] * 60 + ["v"] * 40))
    """
    numbers, model = model.group_numbers(groups), lighter(model)
    level, ax = as_number(level, "level", 0, 1), ax or new_axes()
    assert model.groups is not None and model.group_weights is not None
    draws = model.group_weights[..., numbers, :].reshape(-1, len(numbers), model.n_components)
    low, middle, high = np.quantile(draws, [(1 - level) / 2, 0.5, (1 + level) / 2], 0)
    components = np.arange(model.n_components)
    places = components + np.linspace(-0.4, 0.4, len(numbers) + 2)[1:-1, None]
    common = mean_weights(model)
    marks: list = [ax.hlines(common, components - 0.42, components + 0.42, INK, lw=1, zorder=3)]
    if len(numbers) > _MOST_NAMED_GROUPS:
        marks += ax.plot(places.ravel(), middle.ravel(), ".", ms=3, alpha=0.4)
        names = [f"{len(numbers):,} groups"]
    else:
        ends = np.stack([middle - low, high - middle], 1)
        marks += [
            ax.errorbar(*each, fmt="o", ms=4) for each in zip(places, middle, ends, strict=True)
        ]
        names = list(map(str, model.groups[numbers]))
    add_legend(ax, marks, ["common", *(wrapped(name, 24) for name in names)])
    ax.xaxis.set_major_locator(MaxNLocator(20, integer=True, min_n_ticks=1))
    ax.set_ylim(0, None)
    name_axes(ax, "component", "weight")
    return ax
