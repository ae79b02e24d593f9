"""Bring the contents of an older file up to the current format, one version at a time."""

from typing import Any

import numpy as np

from jaxgmm.shapes import NDArray

Contents = dict[str, Any]


def migrate(header: Contents, tree: Contents) -> None:
    for step in _STEPS[header["version"] - 1 :]:
        step(header, tree)


def _from_1(header: Contents, tree: Contents) -> None:
    """Its prior has no factors or rounding, a fixed `dof`, and a floor under a learned scale."""
    for optimum in header.get("optima", ()):
        optimum |= {"regularised": False, "weights_are_counts": True}
    if header["kind"] != "posterior":
        return
    header["options"] = header.pop("kernel")
    model, checkpoint = tree.pop("problem"), tree["checkpoint"]
    columns, prior, states = model["columns"], model["prior"], checkpoint["states"]
    tree |= {"model": model, "search": tree.pop("ancestry", None)}
    model["exchangeable"] = model.pop("kinds", None)
    x: NDArray = tree["x"]
    extent = np.nanmax(x, 0) - np.nanmin(x, 0)
    columns["extent"] = extent / columns["units"]["scale"]
    columns |= {"mean": 0 * extent, "width": np.sqrt(columns["variance"])}
    dof = prior["initial"]["dof"] = prior.pop("dof")
    if "scale_rate" in prior:
        prior["scale_rate"] = prior["scale_rate"] * dof
    checkpoint["arithmetic"] = checkpoint.pop("rungs")
    states["learned"] = states.pop("hyper") | {"dof": np.full(len(checkpoint["keys"]), dof)}
    if "modes" in tree:
        tree["modes"]["log_normalisers"] = tree["modes"].pop("log_likelihoods")


_STEPS = [_from_1]
