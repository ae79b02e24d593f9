"""What the figures share: axes, names, legends and colours."""

import textwrap
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from jaxgmm.results.distribution import Distribution
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.results.posterior import Posterior
from jaxgmm.shapes import Bool, Float, NDArray

MOST_DRAWS = 1000
INK = "0.15"
_MOST_POINTS = 5000
_NOISE_COLOUR = (0.8, 0.8, 0.8)
_LEGEND_ROWS = 18


def new_axes(height: float = 4.6) -> Axes:
    return plt.subplots(figsize=(7, height), layout="constrained")[1]


def wrapped(name: str, width: int) -> str:
    return "\n".join(textwrap.wrap(name, width, max_lines=3, placeholder=" ..."))


def name_axes(ax: Axes, horizontal: str, vertical: str, width: int = 50) -> None:
    ax.set_xlabel(wrapped(horizontal, width), parse_math=False)
    ax.set_ylabel(wrapped(vertical, width), parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)


def add_legend(ax: Axes, *entries: list, **options: Any) -> None:
    """By default beside the axes, where it hides nothing."""
    options |= {} if "loc" in options else {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
    n_columns = 1 + (len(entries[0]) - 1) // _LEGEND_ROWS if entries and entries[0] else 1
    legend = ax.legend(*entries, frameon=False, ncols=n_columns, **options)
    for entry in legend.get_texts():
        entry.set_parse_math(False)


def palette(model: Distribution) -> Float[NDArray, "sources 3"]:
    """A colour for each component, and lastly one for any noise."""
    colours = plt.colormaps["tab20"](np.r_[0:20:2, 1:20:2])[:, :3]
    own = colours[np.arange(model.n_components) % len(colours)]
    return own if model.noise_bounds is None else np.vstack([own, _NOISE_COLOUR])


def held_draws(model: Distribution) -> Bool[NDArray, "... K"]:
    """Where a component holds rows, as far as can be told. An empty one may lie anywhere."""
    if isinstance(model, Posterior):
        return model.occupied
    return is_heavy(model) if isinstance(model, Mixtures) else model.weights > 0


def is_heavy(model: Distribution) -> Bool[NDArray, "... K"]:
    return model.weights > 0.02 / model.n_components


def shown_components(model: Distribution) -> list[int]:
    is_held = held_draws(model).reshape(-1, model.n_components)
    return np.flatnonzero(is_held.mean(0) >= 0.5).tolist()


def mean_weights(model: Distribution) -> Float[NDArray, " K"]:
    return model.weights.reshape(-1, model.n_components).mean(0)


def component_keys(model: Distribution, shown: list[int]) -> tuple[list, list[str]]:
    """The legend of these components, and of any noise, with their weights."""
    weights, colours = mean_weights(model), palette(model)
    keys = [(colours[k], f"{k} ({_percent(weights[k])})") for k in shown]
    if model.noise_bounds is not None:
        keys.append((colours[-1], f"noise ({_percent(np.mean(model.noise_weight))})"))
    return [Patch(color=colour) for colour, _ in keys], [name for _, name in keys]


def _percent(share: float) -> str:
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"


def lighter(model: Distribution, n_draws: int = MOST_DRAWS) -> Distribution:
    if isinstance(model, Mixtures) and model.n_chains * model.n_draws > n_draws:
        return model.thinned(n_draws)
    return model


def some_rows(model: Distribution, x: Any, on_fitted_scale: bool = True) -> Float[NDArray, "N D"]:
    if x is None:
        return np.empty((0, model.n_features))
    rows = model.read_rows(x, on_fitted_scale=on_fitted_scale)
    if len(rows) <= _MOST_POINTS:
        return rows
    return np.random.default_rng(0).choice(rows, _MOST_POINTS, replace=False)
