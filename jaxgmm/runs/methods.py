"""The samplers by name. HMC's modules are imported late, because they load NumPyro."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax

from jaxgmm.data.table import Table
from jaxgmm.data.validation import as_choice
from jaxgmm.kernels.blocked import BlockedSweep
from jaxgmm.kernels.collapsed import CollapsedSweep
from jaxgmm.kernels.gibbs import Sweep
from jaxgmm.model.components import Size
from jaxgmm.model.options import Options
from jaxgmm.model.prior import Prior
from jaxgmm.runtime.run import Run

METHODS: dict[str, type[Sweep] | None] = {
    "blocked": BlockedSweep,
    "collapsed": CollapsedSweep,
    "hmc": None,
}


def create_run(
    method: str,
    table: Table,
    n_warmup: int = 0,
    moves: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    devices: tuple[jax.Device, ...] | None = None,
    *,
    prior: Any,
    **model: Any,
) -> Run:
    """From the options of `sample`; `moves` holds those that only HMC takes."""
    sweep_type = as_choice(method, "method", METHODS)
    function = prior if callable(prior) and sweep_type is None else None
    options = Options(prior=Prior() if prior is None or function else prior, **model)
    if sweep_type is None:
        from jaxgmm.runs import hmc

        run = hmc.create_hmc_run(
            options, function, table, n_warmup, dict(moves or {}), dtype=dtype, devices=devices
        )
    elif moves:
        raise ValueError(f'{next(iter(moves))} applies only to method="hmc".')
    else:
        run = Run.create(sweep_type(), options, table, dtype, devices)
    if function is None and run.model.has_predictive:
        assert isinstance(run.algorithm, Sweep)
        return replace(run, algorithm=replace(run.algorithm, keeps_predictive=True))
    return run


def restore_sweep(
    method: str, settings: dict[str, Any], size: Size | None, function: Callable | None
) -> Sweep:
    if sweep_type := METHODS[method]:
        return sweep_type(**settings)
    from jaxgmm.runs import hmc

    return hmc.restore(settings, size, function)


def prior_function(run: Run) -> Any:
    """Its coordinates, if the prior is a NumPyro function."""
    return getattr(run.algorithm, "function", None)
