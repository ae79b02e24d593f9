"""A posterior as the `DataTree` that ArviZ reads."""

from typing import Any

import numpy as np

from jaxgmm.kernels.gibbs import Draw
from jaxgmm.shapes import NDArray

_DRAW = ("chain", "draw")
_AXES = (*_DRAW, "component", "feature", "feature_2")
_OWN_AXES = {"group_weights": (*_DRAW, "group", "component")}


def export(
    parameters: dict[str, NDArray],
    draws: Draw,
    labels: tuple[str, ...],
    x: NDArray,
    pointwise: NDArray | None,
    group_labels: NDArray | None,
) -> Any:
    try:
        import xarray
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ: pip install arviz") from error
    statistics = {
        "total_log_likelihood": draws.log_likelihood,
        "n_occupied": draws.occupied.sum(-1),
    }
    if draws.transition is not None:
        statistics |= dict(
            zip(("diverging", "acceptance_rate", "n_steps"), draws.transition, strict=True)
        )
    groups: dict[str, dict] = {
        "posterior": {
            name: (_OWN_AXES.get(name, _AXES[: a.ndim]), a) for name, a in parameters.items()
        },
        "sample_stats": {name: (_DRAW, values) for name, values in statistics.items()},
        "observed_data": {"x": (("row", "feature"), x)},
    }
    if pointwise is not None:
        groups["log_likelihood"] = {
            "x": ((*_DRAW, "row"), pointwise.reshape(*draws.log_likelihood.shape, -1))
        }

    def dataset(variables: dict) -> Any:
        bare = xarray.Dataset(variables)
        named = {"feature": list(labels), "feature_2": list(labels), "group": group_labels}
        return bare.assign_coords(
            {d: named.get(str(d), np.arange(n)) for d, n in bare.sizes.items()}
        )

    return xarray.DataTree.from_dict({name: dataset(each) for name, each in groups.items()})
