"""Rebuild a result from a saved file."""

from collections.abc import Callable
from os import PathLike
from typing import Any

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.inference.driver import Checkpoint
from jaxgmm.inference.methods import sampler_type
from jaxgmm.inference.sampler import Draw, Transition
from jaxgmm.inference.sampling import Job, Trace
from jaxgmm.inference.starts import Ancestry
from jaxgmm.inference.task import Task
from jaxgmm.model.columns import Columns
from jaxgmm.model.covariance import STRUCTURES
from jaxgmm.model.data import NO_DATA
from jaxgmm.model.parameters import Parameters, Units
from jaxgmm.model.prior import Hyper, StandardPrior
from jaxgmm.model.problem import Modes, Problem
from jaxgmm.model.student import Students
from jaxgmm.model.table import Table
from jaxgmm.results import archive
from jaxgmm.results.fit import Fit
from jaxgmm.results.mixture import Mixture
from jaxgmm.results.mixtures import Mixtures
from jaxgmm.results.posterior import Posterior

_FOLDERS: dict[str, Any] = {
    "ancestry": Ancestry,
    "anchor": Parameters,
    "checkpoint": Checkpoint,
    "columns": Columns,
    "draws": Draw,
    "fixed": Parameters,
    "hyper": Hyper,
    "initial": Hyper,
    "modes": Modes,
    "parameters": Parameters,
    "prior": StandardPrior,
    "students": Students,
    "transition": Transition,
    "units": Units,
}


def load(path: str | PathLike, *, prior: Callable | None = None) -> Any:
    """Read the `Mixture`, `Fit` or `Posterior` that ``.save(path)`` wrote.

    A file holds no code. To `resume` a run whose prior was a NumPyro function, pass that function.
    """
    header, tree = archive.read(path)
    if prior is not None and not header.get("prior_is_function"):
        raise ValueError(f"{path} does not come from a prior function, so prior must be unset.")
    try:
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


def _build(kind: Any, stored: dict[str, Any], folders: dict[str, Any] = _FOLDERS) -> Any:
    def field(name: str) -> Any:
        value = stored.get(name)
        if not isinstance(value, dict):
            return value if value is None or value.ndim else value[()]
        return (
            _build(folders[name], value, folders)
            if name in folders
            else [value[str(i)] for i in range(len(value))]
        )

    return kind(*map(field, kind._fields))


def _ensemble(header: dict, tree: dict) -> Ensemble:
    return Ensemble(
        STRUCTURES[header["covariance_type"]],
        _build(Units, tree["units"]),
        _build(Parameters, tree["parameters"]),
    )


def _fit(header: dict, tree: dict, columns: tuple[str, ...] | None) -> Fit:
    def one(index: int, runners_up: tuple[Fit, ...] = ()) -> Fit:
        stored = tree["optima"][str(index)]
        return Fit(
            _ensemble(header, stored),
            columns,
            history=stored["history"],
            runners_up=runners_up,
            **header["optima"][index],
        )

    return one(0, tuple(map(one, range(1, len(header["optima"])))))


def _posterior(
    header: dict, tree: dict, columns: tuple[str, ...] | None, prior: Callable | None
) -> Posterior:
    table = Table(tree["x"], columns, tree.get("sample_weight"), tree.get("labels"))
    kind = sampler_type(header["method"])
    kernel = kind.restore(
        header["kernel"], header["prior_is_function"], prior, table.values.shape[1]
    )
    problem = _build(Problem, tree["problem"])._replace(data=NO_DATA)
    problem = problem._replace(fixed=problem.fixed or Parameters(None, None, None))
    rows = kernel.training_rows(table)
    task = Task(
        kernel, problem, rows, rows, header["n_rows"], header["total_weight"], header["dtype"], None
    )
    trace = _build(Trace, tree, _FOLDERS | {"states": kind.state_type})
    return Posterior(Job(task, table, len(trace.checkpoint.keys), header["thin"]), trace)
