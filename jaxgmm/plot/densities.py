"""The model over the rows, in one column or in pairs."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxgmm.plot.canvas import (
    INK,
    MOST_DRAWS,
    add_legend,
    component_keys,
    is_heavy,
    lighter,
    name_axes,
    new_axes,
    palette,
    shown_components,
    some_rows,
)
from jaxgmm.results.distribution import Distribution
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.shapes import Float, NDArray

_MOST_PAIRS = 10
_MASSES = (0.99, 0.9, 0.7, 0.4)


def density(
    model: Distribution,
    x: Any = None,
    *,
    ax: Axes | None = None,
    level: float | None = 0.95,
    n_curves: int = 20,
    color: str = "C0",
    label: str | None = None,
) -> Axes:
    """The density in one column, or its contours in two, over the rows `x`.

    For a posterior in one column, also `n_curves` single draws and the pointwise band at `level`.
    Contours enclose 40, 70, 90 and 99% of the components' mass, which leaves out any noise.

    Parameters
    ----------
    model : Mixture, Fit or Posterior
    x : rows, optional
    ax : Axes, optional
    level : float or None
    n_curves : int
    color, label : str
        Of the curve, in one column.

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = gm.plot.density(post.marginal(0), x[:, 0])
    """
    if model.n_features > 2:
        raise ValueError(
            "density draws one or two columns; use plot.pairs, or model.marginal(columns)."
        )
    ax, rows = ax or new_axes(), some_rows(model, x, on_fitted_scale=model.n_features == 2)
    if model.n_features == 2:
        model = lighter(model).on_fitted_scale()
        _scatter(ax, rows, _colours(model, rows))
        _contours(ax, model, rows)
        marks, keys = component_keys(model, shown_components(model) if len(rows) else [])
        masses = ", ".join(f"{100 * mass:g}" for mass in _MASSES[::-1])
        add_legend(
            ax, [*marks, Line2D([], [], color=INK, lw=1)], [*keys, f"{masses}%\nof the mass"]
        )
        name_axes(ax, *model.column_labels)
        return ax
    low, high = np.clip(_limits(model, rows)[:, 0], *model.quantile([0, 1]))
    grid = np.linspace(low, high, 400)
    # Narrow components could fall between evenly spaced points.
    grid = np.unique(np.r_[grid, np.clip(model.simulate(200, seed=0)[:, 0], grid[0], grid[-1])])
    if isinstance(model, Mixtures):
        if level is not None:
            band = model.thinned(4 * MOST_DRAWS).density_band(grid, level=level)
            ax.fill_between(
                grid, *band, color=color, alpha=0.18, lw=0, label=f"{100 * level:g}% band"
            )
        for draw in model.as_mixtures(n_curves) if n_curves else []:
            ax.plot(
                grid, np.exp(draw.log_density(grid)), color=color, alpha=0.25, lw=0.6, scaley=False
            )
    name = label or ("posterior predictive" if isinstance(model, Mixtures) else "density")
    ax.plot(
        grid,
        np.exp(lighter(model, 40 * MOST_DRAWS).log_density(grid)),
        color=color,
        lw=2,
        label=name,
    )
    ax.plot(
        rows[:, 0],
        np.full(len(rows), 0.015),
        "|",
        color=INK,
        alpha=0.6,
        ms=8,
        transform=ax.get_xaxis_transform(),
    )
    ax.set_ylim(0, None, auto=None)
    ax.margins(x=0)
    name_axes(ax, model.column_labels[0], "density")
    add_legend(ax, loc="best")
    return ax


def clusters(
    model: Distribution, x: Any = None, *, ax: Axes | None = None, n_draws: int = 20
) -> Axes:
    """Two columns coloured by membership, with each component's 90% ellipse.

    For a posterior, the ellipses of `n_draws` single draws show the uncertainty.

    Parameters
    ----------
    model : Mixture, Fit or Posterior
    x : rows, optional
    ax : Axes, optional
    n_draws : int

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = gm.plot.clusters(post, x)
    """
    if model.n_features != 2:
        raise ValueError("clusters draws two columns; use plot.pairs, or model.marginal(columns).")
    ax, rows, model = ax or new_axes(), some_rows(model, x), lighter(model).on_fitted_scale()
    _scatter(ax, rows, _colours(model, rows))
    _ellipses(ax, model, n_draws)
    add_legend(ax, *component_keys(model, shown_components(model)), title="component")
    low, high = _limits(model, rows)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    name_axes(ax, *model.column_labels)
    return ax


def pairs(model: Distribution, x: Any = None, *, fig: Figure | None = None) -> Figure:
    """Each column's density, and below them each pair's rows and ellipses.

    Parameters
    ----------
    model : Mixture, Fit or Posterior
    x : rows, optional
    fig : Figure, optional

    Returns
    -------
    Figure

    Examples
    --------
    >>> fig = gm.plot.pairs(fit, x)
    """
    size = model.n_features
    if size > _MOST_PAIRS:
        raise ValueError(
            f"pairs draws up to {_MOST_PAIRS} columns; choose some with model.marginal(columns)."
        )
    rows, model = some_rows(model, x), lighter(model).on_fitted_scale()
    fig = fig or plt.figure(figsize=(2.2 * size + 0.6, 2.1 * size + 0.4), layout="constrained")
    axes = fig.subplots(size, size, squeeze=False)
    colours, (low, high), labels = _colours(model, rows), _limits(model, rows), model.column_labels
    for (i, j), ax in np.ndenumerate(axes):
        if j > i:
            ax.remove()
            continue
        if i == j:
            density(model.marginal(labels[j]), rows[:, j], ax=ax, n_curves=0, color=INK)
            ax.legend().remove()
            ax.set_yticks([])
        else:
            _scatter(ax, rows[:, [j, i]], colours)
            _ellipses(ax, model.marginal([labels[j], labels[i]]), 8)
            ax.set_ylim(low[i], high[i])
        ax.set_xlim(low[j], high[j])
        ax.tick_params(labelbottom=i == size - 1, labelleft=j == 0)
        name_axes(ax, labels[j] * (i == size - 1), labels[i] * (j == 0 and i > 0), 22)
    keys = component_keys(model, shown_components(model))
    fig.legend(*keys, title="component", frameon=False, ncols=1 + len(keys[0]) // 7)
    return fig


def _limits(model: Distribution, rows: NDArray) -> Float[NDArray, "2 D"]:
    """Around the rows if there are any: a vague prior's empty components reach absurdly far."""
    if not np.isfinite(rows).any(0).all() or not (np.nanmax(rows, 0) > np.nanmin(rows, 0)).all():
        ends = np.quantile(model.simulate(4000, seed=0), [0.005, 0.1, 0.9, 0.995], axis=0)
        rows = np.clip(ends, 2 * ends[1] - ends[2], 2 * ends[2] - ends[1])
    low, high = np.nanmin(rows, 0), np.nanmax(rows, 0)
    return np.array([low - 0.13 * (high - low), high + 0.13 * (high - low)])


def _colours(model: Distribution, rows: NDArray) -> Float[NDArray, "N 3"]:
    return np.clip(model.predict_proba(rows) @ palette(model), 0, 1)


def _scatter(ax: Axes, rows: Float[NDArray, "N 2"], colours: NDArray) -> None:
    ax.scatter(
        rows[:, 0],
        rows[:, 1],
        c=colours,
        s=np.clip(4000 / max(len(rows), 1), 3, 20),
        lw=0,
        alpha=0.85,
    )


def _contours(ax: Axes, model: Distribution, rows: NDArray) -> None:
    simulated, labels = model.simulate_labelled(4000, seed=0)
    # Noise is flat, so the mass of the components alone sets the levels.
    simulated = simulated[labels >= 0]
    if not len(simulated):
        return
    scores = model.log_density(simulated)
    levels = np.unique(np.quantile(scores, 1 - np.array(_MASSES)))
    # Make room for the outermost contour, within reason.
    low, high = _limits(model, rows)
    inside = np.clip(simulated[scores >= levels[0]], 1.3 * low - 0.3 * high, 1.3 * high - 0.3 * low)
    padding = 0.05 * (high - low)
    low, high = np.minimum(low, inside.min(0) - padding), np.maximum(high, inside.max(0) + padding)
    grid = np.meshgrid(*np.linspace(low, high, 120).T)
    heights = model.log_density(np.reshape(grid, (2, -1)).T).reshape(grid[0].shape)
    ax.contour(
        *grid,
        heights,
        levels,
        colors=INK,
        linewidths=np.linspace(0.5, 1.2, len(levels)),
        linestyles="solid",
    )


def _ellipses(ax: Axes, model: Distribution, n_draws: int) -> None:
    draws = model.as_mixtures(n_draws) if isinstance(model, Mixtures) else [model]
    angles, colours = np.linspace(0, 2 * np.pi, 100), palette(model)
    circle = np.array([np.cos(angles), np.sin(angles)])
    style: dict[str, Any] = {"lw": 0.7, "alpha": 0.4} if len(draws) > 1 else {"lw": 1.8}
    for draw in draws:
        for k in np.flatnonzero(is_heavy(draw)):
            variances, directions = np.linalg.eigh(draw.scales[k])
            variances *= _squared_radius(draw.degrees_of_freedom[k])
            outline = draw.means[k, :, None] + directions * np.sqrt(abs(variances)) @ circle
            ax.plot(*outline, color=colours[k], **style)


def _squared_radius(dof: float) -> float:
    """Of the circle that holds 90% of a standard t in two columns."""
    return 2 * np.log(10) if np.isinf(dof) else dof * np.expm1(2 * np.log(10) / dof)
