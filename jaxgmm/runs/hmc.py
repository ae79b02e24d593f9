"""What a run of HMC needs beyond that of a Gibbs sampler."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxgmm.data.blocks import Block, Data
from jaxgmm.data.table import Table
from jaxgmm.data.validation import as_count, as_number
from jaxgmm.kernels.hmc.functions import FunctionCoordinates
from jaxgmm.kernels.hmc.kernel import HMCSweep
from jaxgmm.model.components import Size
from jaxgmm.model.options import Options, find_exchangeable
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.target import Target
from jaxgmm.runs.prior_functions import nearest_positions, read_function
from jaxgmm.runtime.run import Run


def create_hmc_run(
    options: Options,
    function: Callable | None,
    table: Table,
    n_warmup: int,
    moves: dict[str, Any],
    **placement: Any,
) -> Run:
    if ("step_size" in moves) != ("n_leapfrog" in moves):
        raise ValueError("Fixed-step HMC needs both step_size and n_leapfrog; NUTS needs neither.")
    if "step_size" in moves and "target_accept" in moves:
        raise ValueError("target_accept tunes NUTS, so it cannot go with a fixed step_size.")
    checks: dict[str, Callable] = {
        "n_leapfrog": as_count,
        "step_size": partial(as_number, above=0, below=np.inf),
        "target_accept": partial(as_number, above=0, below=1),
    }
    sweep = HMCSweep(n_warmup=n_warmup, **{name: checks[name](moves[name], name) for name in moves})
    if function is None:
        return Run.create(sweep, options, table, **placement)
    if options.form.name != "VVV":
        raise ValueError(
            "A prior function sets the covariances' form itself; leave covariance_type unset."
        )
    coordinates = read_function(function, options.n_components, table.values.shape[1])
    run = Run.create(
        replace(sweep, function=coordinates), options, table, keeps_columns=True, **placement
    )
    # The function is the whole prior, and values are taken as exact.
    model, count = run.model.with_prior(rounding=None), options.n_components
    if not coordinates.exchangeable:
        model = model._replace(
            exchangeable=find_exchangeable(count, run.overview.labelled, np.arange(count))
        )
    return replace(run, model=model)


def restore(settings: dict[str, Any], size: Size | None, function: Callable | None) -> HMCSweep:
    """`size` is given if the prior was a function."""
    if size is None:
        return HMCSweep(**settings)
    shape = size.n_components, size.n_columns
    lost = FunctionCoordinates(None, *shape, ())
    return HMCSweep(
        **settings, function=lost if function is None else read_function(function, *shape)
    )


def start_inside(
    run: Run, coordinates: FunctionCoordinates, starts: Parameters, may_reorder: bool
) -> tuple[Parameters, list]:
    """The starts, and the positions of a prior function that come closest to them."""
    is_pinned = coordinates.per_component or run.options.fixed or run.overview.labels is not None
    if may_reorder and not is_pinned:
        # No swap move can reorder these. The usual reason is a prior that orders the means.
        starts = starts.of_components(starts.means[..., 0].argsort(1))
    data = Data(Block(None, None), run.columns, np.float64(run.total_weight), None, None, None)
    return starts, nearest_positions(coordinates, starts, Target(run.model, data))
