"""The saved format, name by name. docs/format.md says what each array means.

The names on the left belong to the format, and change only with its version and a migration.
Those on the right are today's attributes, and may change freely.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.data.columns import Columns
from jaxgmm.data.errors import ErrorSizes
from jaxgmm.data.transforms import Transform
from jaxgmm.data.uneven import UnevenSteps
from jaxgmm.data.units import Units
from jaxgmm.kernels.gibbs import Draw, Transition
from jaxgmm.kernels.marginal.move import Tally
from jaxgmm.model.components import Components, Fixed, Size
from jaxgmm.model.families import type_with_fields
from jaxgmm.model.family import Family
from jaxgmm.model.groups import Grouped
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Groups, Parameters
from jaxgmm.model.predictive import Predictive
from jaxgmm.model.redundancy import Redundant
from jaxgmm.model.standard_prior import Hyper, Rounding, StandardPrior
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.structures import Structure
from jaxgmm.model.target import Laplace, Marginal, Modes
from jaxgmm.model.unknown_count import UnknownCount
from jaxgmm.model.weights import Dirichlet
from jaxgmm.runs.trace import Trace
from jaxgmm.runtime.driver import Checkpoint
from jaxgmm.search.chains import Agreement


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

TRANSFORM = Folder(Transform, _same("kinds", "lower", "width"))


def _store_family(family: Family) -> dict[str, Any]:
    """A family's fields have their public names, which tell the family too."""
    return dict(vars(family))


def _restore_family(stored: dict[str, Any] | None) -> Family:
    return type_with_fields(stored or {})(**stored or {})


class _ParametersFolder(Folder):
    def store(self, value: Any) -> dict[str, Any]:
        return super().store(value) | {"family": _store_family(value.family)}

    def restore(self, stored: dict[str, Any]) -> Any:
        return super().restore(stored)._replace(family=_restore_family(stored.get("family")))


PARAMETERS = _ParametersFolder(
    Parameters,
    {
        "groups": ("groups", Folder(Groups, _same("log_ratios", "log_masses"))),
        **_same("log_weights", "means", "whitener"),
    },
)
REDUNDANT = Folder(
    Redundant, {"units": ("units", UNITS), **_same("is_dropped", "relations", "log_likelihood")}
)

_LEARNED = Folder(Hyper, _same("concentration", "mean_precision", "scale", "dof", "factors"))
_COLUMNS = Folder(
    Columns,
    {
        "units": ("units", UNITS),
        **_same("mean", "variance", "least", "extent", "width", "resolution", "tie_rate"),
        "errors": (
            "errors",
            Folder(ErrorSizes, _same("least", "typical", "greatest", "are_correlated")),
        ),
    },
)
_UNEVEN = Folder(UnevenSteps, {"transform": ("transform", TRANSFORM), "steps": "steps"})
_ROUNDING = Folder(
    Rounding,
    {**_same("variance", "relative"), "uneven": ("uneven", _UNEVEN), "units": ("units", UNITS)},
)
_PRIOR = Folder(
    StandardPrior,
    {
        "initial": ("initial", _LEARNED),
        "rounding": ("rounding", _ROUNDING),
        **_same("mean", "mean_precision_rate", "scale_rate"),
        **_same("most_spare_dof", "scale_floor", "scale_shape", "mean_whitener"),
    },
)

_TRANSITION = Folder(Transition, _same("diverging", "acceptance", "n_leapfrog"))
_PREDICTIVE = Folder(
    Predictive, {"parameters": ("parameters", PARAMETERS), **_same("mean_variance", "dof")}
)
_DRAWS = Folder(
    Draw,
    {
        "parameters": ("parameters", PARAMETERS),
        "students": ("predictive", _PREDICTIVE),
        "transition": ("transition", _TRANSITION),
        **_same("log_likelihood", "occupied"),
    },
)
_STATES = {
    "blocked": {
        "tally": ("tally", Folder(Tally, _same("acceptance", "squared_distance"))),
        **_same("n_sweeps"),
    },
    "collapsed": _same("n_sweeps", "labels", "counts"),
    "hmc": {
        "anchor": ("anchor", PARAMETERS),
        "transition": ("transition", _TRANSITION),
        **_same("position", "order", "n_steps", "adaptation"),
    },
}
_MODES = Folder(Modes, {"parameters": ("parameters", PARAMETERS), **_same("log_normalisers")})
_LAPLACE = Folder(
    Laplace,
    {
        "statistics": (
            "statistics",
            Folder(Statistics, _same("counts", "masses", "means", "scatter", "group_counts")),
        ),
        "learned": ("hyper", _LEARNED),
        **_same("peaks", "centre", "directions", "sds"),
    },
)
_MARGINAL = Folder(
    Marginal,
    {
        "approximations": ("approximations", _LAPLACE),
        **_same("shares", "interval", "moves_in_cycle", "step_size", "n_leapfrog", "n_hmc_modes"),
    },
)

_OPTIONS: dict[str, Any] = {"keep_students": "keeps_predictive"}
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
        "group_term": "_group_term",
    },
)
"""In the header, for each of a fit's optima."""


def trace_of(method: str, state_type: type, thin: int) -> Folder:
    states = {"parameters": ("parameters", PARAMETERS), "learned": ("hyper", _LEARNED)}
    checkpoint = {
        "states": ("states", Folder(state_type, states | _STATES[method])),
        "arithmetic": "levels",
        **_same("keys", "step"),
    }
    return Folder(
        partial(Trace, thin=thin),
        {
            "draws": ("draws", _DRAWS),
            "checkpoint": ("checkpoint", Folder(Checkpoint, checkpoint)),
            "search": ("agreement", Folder(Agreement, _same("n_searches", "n_agreeing", "order"))),
            "modes": ("modes", _MODES),
            "init": ("init", PARAMETERS),
            "marginal": ("marginal", _MARGINAL),
            **_same("warm_at", "work", "rival_needs"),
        },
    )


def store_model(model: Model, columns: Columns) -> dict[str, Any]:
    weights, prior, fixed = model.weights, model.prior, model.components.fixed
    return {
        "columns": _COLUMNS.store(columns),
        "prior": _PRIOR.store(prior)
        | {"initial": _LEARNED.store(model.first_hyper), "concentration_rate": weights.rate},
        "fixed": {
            "log_weights": weights.fixed,
            "means": fixed.means,
            "whitener": fixed.whitener,
            "family": fixed.family,
        },
        "family": _store_family(model.components.family),
        "exchangeable": model.exchangeable,
        "possible_counts": weights.is_possible if isinstance(weights, UnknownCount) else None,
    }


def restore_model(
    stored: dict[str, Any], structure: Structure, n_groups: int
) -> tuple[Model, Columns]:
    prior, held = _PRIOR.restore(stored["prior"]), stored.get("fixed", {})
    columns = _COLUMNS.restore(stored["columns"])
    weights = Dirichlet(
        prior.initial.concentration,
        stored["prior"].get("concentration_rate"),
        held.get("log_weights"),
    )
    if "possible_counts" in stored:
        weights = UnknownCount(weights.concentration, None, None, stored["possible_counts"])
    if n_groups:
        weights = Grouped(weights.concentration, None, None, n_groups)
    components = Components(
        Size(*prior.mean.shape),
        structure,
        _restore_family(stored.get("family")),
        prior._replace(initial=prior.initial._replace(concentration=None)),
        Fixed(held.get("means"), held.get("whitener"), held.get("family", {})),
        errors=columns.errors,
    )
    return Model(weights, components, stored.get("exchangeable")), columns
