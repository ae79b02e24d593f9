"""Rebuild a result from a saved file."""

from collections.abc import Callable
from os import PathLike
from typing import Any

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.table import NEUTRAL_EXTRAS, Table
from jaxgmm.data.transforms import Transform
from jaxgmm.kernels.requirements import training_rows
from jaxgmm.model.covariance_types import read_type
from jaxgmm.model.options import Options
from jaxgmm.results import archive, schema
from jaxgmm.results.fit import Fit
from jaxgmm.results.migrations import migrate
from jaxgmm.results.mixture import Mixture, mixture_of
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.results.posterior import Posterior
from jaxgmm.runs.methods import restore_sweep
from jaxgmm.runtime.run import Run


def load(path: str | PathLike, *, prior: Callable | None = None) -> Any:
    """Read what ``.save(path)`` wrote, in this release or an earlier one.

    Parameters
    ----------
    path : str or path
    prior : function, optional
        A file holds no code. To `resume` a run whose prior was a NumPyro function, pass it again.

    Returns
    -------
    Mixture, Mixtures, Fit or Posterior

    Examples
    --------
    >>> fit.save("fit.npz")
    >>> gm.load("fit.npz").bic == fit.bic
    True
    """
    header, tree = archive.read(path)
    if prior is not None and not header.get("prior_is_function"):
        raise ValueError(f"{path} does not come from a prior function, so prior must be unset.")
    try:
        migrate(header, tree)
        columns = header["columns"] and tuple(header["columns"])
        if header["kind"] == "mixture" and "parameters" in tree:
            return mixture_of(_ensemble(header, tree), columns)
        if header["kind"] == "mixture":
            return Mixture(tree.pop("weights"), tree.pop("means"), **tree, columns=columns)
        if header["kind"] == "mixtures":
            return Mixtures(_ensemble(header, tree), columns)
        if header["kind"] == "fit":
            return _fit(header, tree, columns)
        return _posterior(header, tree, columns, prior)
    except (KeyError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: it lacks {error}.") from None


def _ensemble(header: dict, tree: dict) -> Ensemble:
    return Ensemble(
        read_type(header["covariance_type"]).structure,
        schema.UNITS.restore(tree["units"]),
        schema.PARAMETERS.restore(tree["parameters"]),
        groups=tree.get("group_labels"),
        transform=_transform(tree),
    )


def _transform(tree: dict) -> Transform | None:
    return schema.TRANSFORM.restore(tree["transform"]) if "transform" in tree else None


def _fit(header: dict, tree: dict, columns: tuple[str, ...] | None) -> Fit:
    def one(index: int, runners_up: tuple[Fit, ...] = ()) -> Fit:
        stored = tree["optima"][str(index)]
        facts = {
            name: value
            for name, value in header["optima"][index].items()
            if name in schema.OPTIMUM.entries
        }
        ensemble, facts["covariance_type"] = _ensemble(header, stored), header["covariance_type"]
        return Fit(ensemble, columns, history=stored["history"], runners_up=runners_up, **facts)

    return one(0, tuple(map(one, range(1, len(header["optima"])))))


def _posterior(
    header: dict, tree: dict, names: tuple[str, ...] | None, function: Callable | None
) -> Posterior:
    extras = {name: tree[name] for name in NEUTRAL_EXTRAS if name in tree}
    table = Table(
        tree["x"], names, extras, groups=tree.get("group_labels"), transform=_transform(tree)
    )
    method, stored = header["method"], header["options"]
    options = Options(stored["n_components"], covariance_type=stored["covariance_type"])
    model, columns = schema.restore_model(tree["model"], options.structure, table.n_groups)
    size = model.components.size if header["prior_is_function"] else None
    sweep = restore_sweep(method, schema.OPTIONS[method].restore(stored), size, function)
    rows, redundant = training_rows(method, table), None
    if "redundant" in tree:
        redundant = schema.REDUNDANT.restore(tree["redundant"])
        rows = rows.of_columns(np.flatnonzero(~redundant.is_dropped))
    facts = header["n_rows"], header["total_weight"], header["dtype"], None, redundant
    run = Run(
        sweep, options, model, columns, table, rows, rows, *facts, header.get("log_jacobian", 0.0)
    )
    trace = schema.trace_of(method, sweep.state_type, header["thin"]).restore(tree)
    if not trace.n_draws:
        raise ValueError(
            "This checkpoint was saved during the warm-up, and holds no draws yet. "
            "Repeat the call to gm.sample, which carries on from it."
        )
    return Posterior(run, trace)
