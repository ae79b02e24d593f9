"""A posterior as ArviZ's container: `InferenceData` before version 1, a `DataTree` after."""

from typing import Any

import numpy as np

from jaxgmm.inference.sampler import Draw
from jaxgmm.shapes import NDArray

_DRAW = ("chain", "draw")


def export(
    parameters: tuple[NDArray, NDArray, NDArray],
    draws: Draw,
    labels: tuple[str, ...],
    x: NDArray,
    pointwise: NDArray | None,
) -> Any:
    try:
        import arviz
        import xarray
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ: pip install arviz") from error
    weights, means, covariances = parameters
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
            "weights": ((*_DRAW, "component"), weights),
            "means": ((*_DRAW, "component", "feature"), means),
            "covariances": ((*_DRAW, "component", "feature", "feature_2"), covariances),
        },
        "sample_stats": {name: (_DRAW, values) for name, values in statistics.items()},
        "observed_data": {"x": (("row", "feature"), x)},
    }
    if pointwise is not None:
        groups["log_likelihood"] = {
            "x": ((*_DRAW, "row"), pointwise.reshape(*weights.shape[:2], -1))
        }

    def dataset(variables: dict) -> Any:
        bare = xarray.Dataset(variables)
        return bare.assign_coords(
            {
                d: list(labels) if str(d).startswith("feature") else np.arange(n)
                for d, n in bare.sizes.items()
            }
        )

    datasets = {name: dataset(variables) for name, variables in groups.items()}
    return (
        arviz.InferenceData(**datasets)
        if arviz.__version__.startswith("0.")
        else xarray.DataTree.from_dict(datasets)
    )
