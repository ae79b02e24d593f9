"""Rebuild a result from a saved file."""

from collections.abc import Callable
from os import PathLike
from typing import Any

import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.inference.methods import sampler_type
from jaxgmm.inference.task import Task
from jaxgmm.model.covariance import STRUCTURES
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.table import Table
from jaxgmm.results import archive, schema
from jaxgmm.results.fit import Fit
from jaxgmm.results.migrations import migrate
from jaxgmm.results.mixture import Mixture
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.results.posterior import Posterior
from jaxgmm.runs.sampling import Job


def load(path: str | PathLike, *, prior: Callable | None = None) -> Any:
    """Read the `Mixture`, `Fit` or `Posterior` that ``.save(path)`` wrote.

    A file holds no code. To `resume` a run whose prior was a NumPyro function, pass that function.
    """
    header, tree = archive.read(path)
    if prior is not None and not header.get("prior_is_function"):
        raise ValueError(f"{path} does not come from a prior function, so prior must be unset.")
    try:
        migrate(header, tree)
        columns = header["columns"] and tuple(header["columns"])
        if header["kind"] == "mixture":
            return Mixture(tree["weights"], tree["means"], tree["covariances"], columns=columns)
        if header["kind"] == "mixtures":
            return Mixtures(_ensemble(header, tree), columns)
        if header["kind"] == "fit":
            return _fit(header, tree, columns)
        return _posterior(header, tree, columns, prior)
    except (KeyError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: it lacks {error}.") from None


def _ensemble(header: dict, tree: dict) -> Ensemble:
    return Ensemble(
        STRUCTURES[header["covariance_type"]],
        schema.UNITS.restore(tree["units"]),
        schema.PARAMETERS.restore(tree["parameters"]),
    )


def _fit(header: dict, tree: dict, columns: tuple[str, ...] | None) -> Fit:
    def one(index: int, runners_up: tuple[Fit, ...] = ()) -> Fit:
        stored = tree["optima"][str(index)]
        facts = {name: header["optima"][index][name] for name in schema.OPTIMUM.entries}
        ensemble = _ensemble(header, stored)
        return Fit(ensemble, columns, history=stored["history"], runners_up=runners_up, **facts)

    return one(0, tuple(map(one, range(1, len(header["optima"])))))


def _posterior(
    header: dict, tree: dict, columns: tuple[str, ...] | None, prior: Callable | None
) -> Posterior:
    table = Table(tree["x"], columns, tree.get("sample_weight"), tree.get("labels"))
    method = header["method"]
    kind, options = sampler_type(method), schema.OPTIONS[method].restore(header["options"])
    kernel = kind.restore(options, header["prior_is_function"], prior, table.values.shape[1])
    problem = schema.MODEL.restore(tree["model"])
    problem = problem._replace(fixed=problem.fixed or Parameters(None, None, None))
    rows, redundant = kernel.training_rows(table), None
    if "redundant" in tree:
        redundant = schema.REDUNDANT.restore(tree["redundant"])
        rows = rows.of_columns(np.flatnonzero(~redundant.is_dropped))
    facts = header["n_rows"], header["total_weight"], header["dtype"], None, columns, redundant
    task = Task(kernel, problem, rows, rows, *facts)
    trace = schema.run_of(method, kind.state_type).restore(tree)
    return Posterior(Job(task, table, len(trace.checkpoint.keys), header["thin"]), trace)
