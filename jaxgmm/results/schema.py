"""The saved format, name by name. docs/format.md says what each array means.

The names on the left belong to the format, and change only with its version and a migration.
Those on the right are today's attributes, and may change freely.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.inference.driver import Checkpoint
from jaxgmm.inference.sampler import Draw, Transition
from jaxgmm.model.columns import Columns
from jaxgmm.model.parameters import Parameters, Units
from jaxgmm.model.prior import Hyper, Rounding, StandardPrior
from jaxgmm.model.problem import Modes, Problem
from jaxgmm.model.redundancy import Redundant
from jaxgmm.model.student import Students
from jaxgmm.runs.sampling import Trace
from jaxgmm.search.chains import Ancestry


class Folder(NamedTuple):
    """Saved names, each with its attribute and, for a folder within, that folder's schema."""

    build: Callable[..., Any]
    entries: dict[str, str | tuple[str, "Folder"]]

    def store(self, value: Any) -> dict[str, Any]:
        parts = ((name, getattr(value, attribute), inner) for name, attribute, inner in self._all())
        return {
            name: part if inner is None else inner.store(part)
            for name, part, inner in parts
            if part is not None
        }

    def restore(self, stored: dict[str, Any]) -> Any:
        """An absent name gives None. Numbered entries give a list."""

        def read(value: Any, inner: Folder | None) -> Any:
            if not isinstance(value, dict):
                return value[()] if isinstance(value, np.ndarray) else value
            return inner.restore(value) if inner else [value[str(i)] for i in range(len(value))]

        return self.build(
            **{attribute: read(stored.get(name), inner) for name, attribute, inner in self._all()}
        )

    def _all(self) -> list[tuple[str, str, "Folder | None"]]:
        return [
            (name, entry, None) if isinstance(entry, str) else (name, *entry)
            for name, entry in self.entries.items()
        ]


def _same(*names: str) -> dict[str, Any]:
    return {name: name for name in names}


UNITS = Folder(Units, _same("centre", "scale"))
PARAMETERS = Folder(Parameters, _same("log_weights", "means", "whitener"))
REDUNDANT = Folder(
    Redundant, {"units": ("units", UNITS), **_same("is_dropped", "relations", "log_likelihood")}
)

_LEARNED = Folder(Hyper, _same("concentration", "mean_precision", "scale", "dof", "factors"))
_COLUMNS = Folder(
    Columns,
    {
        "units": ("units", UNITS),
        **_same("mean", "variance", "extent", "width", "resolution", "tie_rate"),
    },
)
_PRIOR = Folder(
    StandardPrior,
    {
        "initial": ("initial", _LEARNED),
        "rounding": ("rounding", Folder(Rounding, _same("variance", "relative"))),
        **_same("mean", "concentration_rate", "mean_precision_rate", "scale_rate"),
        **_same("most_spare_dof", "scale_floor"),
    },
)
MODEL = Folder(
    Problem,
    {
        "columns": ("columns", _COLUMNS),
        "prior": ("prior", _PRIOR),
        "fixed": ("fixed", PARAMETERS),
        "exchangeable": "kinds",
    },
)

_TRANSITION = Folder(Transition, _same("diverging", "acceptance", "n_leapfrog"))
_STUDENTS = Folder(
    Students, {"parameters": ("parameters", PARAMETERS), **_same("mean_variance", "dof")}
)
_DRAWS = Folder(
    Draw,
    {
        "parameters": ("parameters", PARAMETERS),
        "students": ("students", _STUDENTS),
        "transition": ("transition", _TRANSITION),
        **_same("log_likelihood", "occupied"),
    },
)
_STATES = {
    "blocked": _same("n_sweeps"),
    "collapsed": _same("n_sweeps", "labels", "counts"),
    "hmc": {
        "anchor": ("anchor", PARAMETERS),
        "transition": ("transition", _TRANSITION),
        **_same("position", "order", "n_steps", "adaptation"),
    },
}
_MODES = Folder(Modes, {"parameters": ("parameters", PARAMETERS), **_same("log_normalisers")})

_OPTIONS = _same("n_components", "covariance_type", "keep_students")
OPTIONS = {
    "blocked": Folder(dict, _OPTIONS),
    "collapsed": Folder(dict, _OPTIONS),
    "hmc": Folder(dict, _OPTIONS | _same("n_warmup", "step_size", "n_leapfrog", "target_accept")),
}
"""By method; these go in the header."""

OPTIMUM = Folder(
    dict,
    {
        **_same("log_likelihood", "converged", "regularised"),
        **_same("n_parameters", "n_rows", "n_restarts"),
        "weights_are_counts": "_weights_are_counts",
    },
)
"""In the header, for each of a fit's optima."""


def run_of(method: str, state_type: type) -> Folder:
    states = {"parameters": ("parameters", PARAMETERS), "learned": ("hyper", _LEARNED)}
    checkpoint = {
        "states": ("states", Folder(state_type, states | _STATES[method])),
        "arithmetic": "rungs",
        **_same("keys", "step"),
    }
    return Folder(
        Trace,
        {
            "draws": ("draws", _DRAWS),
            "checkpoint": ("checkpoint", Folder(Checkpoint, checkpoint)),
            "search": ("ancestry", Folder(Ancestry, _same("n_searches", "n_agreeing", "order"))),
            "modes": ("modes", _MODES),
            "init": ("init", PARAMETERS),
        },
    )
