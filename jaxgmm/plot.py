"""Matplotlib figures. Each function draws on the `ax` or `fig` it is given, and returns it."""

from itertools import islice
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxgmm.data.validation import as_number
from jaxgmm.results.distribution import Distribution
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.results.posterior import Posterior
from jaxgmm.results.selection import CRITERIA, Selection
from jaxgmm.shapes import Float, NDArray

_MOST_POINTS, _MOST_DRAWS, _MOST_CHAINS, _MOST_PAIRS = 5000, 1000, 16, 10
_MOST_NAMED_GROUPS = 10
_MASSES = (0.99, 0.9, 0.7, 0.4)
_INK = "0.15"
_NOISE_COLOUR = (0.8, 0.8, 0.8)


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
    """
    if model.n_features > 2:
        raise ValueError(
            "density draws one or two columns; use plot.pairs, or model.marginal(columns)."
        )
    ax, rows = ax or _new_axes(), _some_rows(model, x)
    if model.n_features == 2:
        model = _lighter(model)
        _scatter(ax, rows, _colours(model, rows))
        _contours(ax, model, rows)
        _name_axes(ax, *model.column_labels)
        return ax
    low, high = _limits(model, rows)[:, 0]
    grid = np.linspace(low, high, 400)
    # Narrow components could fall between evenly spaced points.
    grid = np.unique(np.r_[grid, np.clip(model.simulate(200, seed=0)[:, 0], grid[0], grid[-1])])
    if isinstance(model, Mixtures):
        if level is not None:
            band = model.thinned(4 * _MOST_DRAWS).density_band(grid, level=level)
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
        np.exp(_lighter(model, 40 * _MOST_DRAWS).log_density(grid)),
        color=color,
        lw=2,
        label=name,
    )
    ax.plot(
        rows[:, 0],
        np.full(len(rows), 0.015),
        "|",
        color=_INK,
        alpha=0.6,
        ms=8,
        transform=ax.get_xaxis_transform(),
    )
    ax.set_ylim(0, None, auto=None)
    ax.margins(x=0)
    _name_axes(ax, model.column_labels[0], "density")
    for entry in ax.legend(frameon=False).get_texts():
        entry.set_parse_math(False)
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
    """
    if model.n_features != 2:
        raise ValueError("clusters draws two columns; use plot.pairs, or model.marginal(columns).")
    ax, rows = ax or _new_axes(), _some_rows(model, x)
    _scatter(ax, rows, _colours(model, rows))
    _ellipses(ax, model, n_draws)
    low, high = _limits(model, rows)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    _name_axes(ax, *model.column_labels)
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
    """
    size = model.n_features
    if size > _MOST_PAIRS:
        raise ValueError(
            f"pairs draws up to {_MOST_PAIRS} columns; choose some with model.marginal(columns)."
        )
    rows, model = _some_rows(model, x), _lighter(model)
    fig = fig or plt.figure(figsize=(2.2 * size + 0.6, 2.1 * size + 0.4), layout="constrained")
    axes = fig.subplots(size, size, squeeze=False)
    colours, (low, high), labels = _colours(model, rows), _limits(model, rows), model.column_labels
    for (i, j), ax in np.ndenumerate(axes):
        if j > i:
            ax.remove()
            continue
        if i == j:
            density(model.marginal(labels[j]), rows[:, j], ax=ax, n_curves=0, color=_INK)
            ax.legend().remove()
            ax.set_yticks([])
        else:
            _scatter(ax, rows[:, [j, i]], colours)
            _ellipses(ax, model.marginal([labels[j], labels[i]]), 8)
            ax.set_ylim(low[i], high[i])
        ax.set_xlim(low[j], high[j])
        ax.tick_params(labelbottom=i == size - 1, labelleft=j == 0)
        _name_axes(ax, labels[j] * (i == size - 1), labels[i] * (j == 0 and i > 0))
    return fig


def trace(
    post: Posterior, names: str | list[str] | None = None, *, fig: Figure | None = None
) -> Figure:
    """Traces of the first 16 chains, beside their marginal densities.

    `names` are rows of the summary; by default, the first twelve that vary.

    Parameters
    ----------
    post : Posterior
    names : str or list of str, optional
    fig : Figure, optional

    Returns
    -------
    Figure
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
        _name_axes(left, "draw" * (left is axes[-1, 0]), "")
        _name_axes(right, "density" * (left is axes[-1, 0]), "")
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
    """
    ax, labels = ax or _new_axes(), post.partition()
    order = np.argsort(labels, kind="stable")[:: -(-len(labels) // n_rows)]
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
    """
    ax = ax or _new_axes()
    counts = {"components": post.n_components_drawn, "clusters, which hold rows": post.n_occupied}
    for shift, (name, draws) in zip((-0.2, 0.2), counts.items(), strict=True):
        values, totals = np.unique(draws, return_counts=True)
        ax.bar(values + shift, totals / draws.size, 0.4, label=name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(frameon=False)
    _name_axes(ax, "number", "posterior probability")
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
    """
    numbers, model = model.group_numbers(groups), _lighter(model)
    level, ax = as_number(level, "level", 0, 1), ax or _new_axes()
    assert model.groups is not None and model.group_weights is not None
    draws = model.group_weights[..., numbers, :].reshape(-1, len(numbers), model.n_components)
    low, middle, high = np.quantile(draws, [(1 - level) / 2, 0.5, (1 + level) / 2], 0)
    components = np.arange(model.n_components)
    places = components + np.linspace(-0.4, 0.4, len(numbers) + 2)[1:-1, None]
    common = model.weights.reshape(-1, len(components)).mean(0)
    marks: list = [ax.hlines(common, components - 0.42, components + 0.42, _INK, lw=1, zorder=3)]
    if len(numbers) > _MOST_NAMED_GROUPS:
        marks += ax.plot(places.ravel(), middle.ravel(), ".", ms=3, alpha=0.4)
        names = [f"{len(numbers):,} groups"]
    else:
        ends = np.stack([middle - low, high - middle], 1)
        marks += [
            ax.errorbar(*each, fmt="o", ms=4) for each in zip(places, middle, ends, strict=True)
        ]
        names = list(map(str, model.groups[numbers]))
    legend = ax.legend(
        marks, ["common", *names], frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)
    )
    for entry in legend.get_texts():
        entry.set_parse_math(False)
    ax.xaxis.set_major_locator(MaxNLocator(20, integer=True, min_n_ticks=1))
    ax.set_ylim(0, None)
    _name_axes(ax, "component", "weight")
    return ax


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
    """
    ax = ax or _new_axes()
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
        ax.set_ylim(np.sort(result.choice.score - sign * np.array([least - reach / 20, reach])))
    ax.plot(
        result.n_components, result.choice.score, "o", ms=12, mfc="none", color=_INK, label="best"
    )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    _name_axes(ax, "components", CRITERIA[result.criterion].title)
    return ax


def _new_axes() -> Axes:
    return plt.subplots(figsize=(7, 4.6), layout="constrained")[1]


def _name_axes(ax: Axes, horizontal: str, vertical: str) -> None:
    ax.set_xlabel(horizontal, parse_math=False)
    ax.set_ylabel(vertical, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)


def _lighter(model: Distribution, n_draws: int = _MOST_DRAWS) -> Distribution:
    is_long = isinstance(model, Mixtures) and model.n_chains * model.n_draws > n_draws
    return model.thinned(n_draws) if is_long else model  # type: ignore[attr-defined]


def _some_rows(model: Distribution, x: Any) -> Float[NDArray, "N D"]:
    if x is None:
        return np.empty((0, model.n_features))
    rows = model.read_rows(x)
    return (
        rows
        if len(rows) <= _MOST_POINTS
        else np.random.default_rng(0).choice(rows, _MOST_POINTS, replace=False)
    )


def _limits(model: Distribution, rows: NDArray) -> Float[NDArray, "2 D"]:
    """Around the rows if there are any: a vague prior's empty components reach absurdly far."""
    if not np.isfinite(rows).any(0).all() or not (np.nanmax(rows, 0) > np.nanmin(rows, 0)).all():
        ends = np.quantile(model.simulate(4000, seed=0), [0.005, 0.1, 0.9, 0.995], axis=0)
        rows = np.clip(ends, 2 * ends[1] - ends[2], 2 * ends[2] - ends[1])
    low, high = np.nanmin(rows, 0), np.nanmax(rows, 0)
    return np.array([low - 0.13 * (high - low), high + 0.13 * (high - low)])


def _palette(count: int) -> Float[NDArray, "K 3"]:
    colours = plt.colormaps["tab20"](np.r_[0:20:2, 1:20:2])[:, :3]
    return colours[np.arange(count) % len(colours)]


def _colours(model: Distribution, rows: NDArray) -> Float[NDArray, "N 3"]:
    probabilities = _lighter(model).predict_proba(rows)
    palette = np.vstack([_palette(model.n_components), _NOISE_COLOUR])
    return np.clip(probabilities @ palette[: probabilities.shape[1]], 0, 1)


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
        colors=_INK,
        linewidths=np.linspace(0.5, 1.2, len(levels)),
        linestyles="solid",
    )


def _ellipses(ax: Axes, model: Distribution, n_draws: int) -> None:
    draws = model.as_mixtures(n_draws) if isinstance(model, Mixtures) else [model]
    angles = np.linspace(0, 2 * np.pi, 100)
    circle = np.array([np.cos(angles), np.sin(angles)])
    style: dict[str, Any] = {"lw": 0.7, "alpha": 0.4} if len(draws) > 1 else {"lw": 1.8}
    for draw in draws:
        for k, colour in enumerate(_palette(model.n_components)):
            if draw.weights[k] > 0.02 / model.n_components:
                variances, directions = np.linalg.eigh(draw.scales[k])
                variances *= _squared_radius(draw.degrees_of_freedom[k])
                outline = draw.means[k, :, None] + directions * np.sqrt(abs(variances)) @ circle
                ax.plot(*outline, color=colour, **style)


def _squared_radius(dof: float) -> float:
    """Of the circle that holds 90% of a standard t in two columns."""
    return 2 * np.log(10) if np.isinf(dof) else dof * np.expm1(2 * np.log(10) / dof)
