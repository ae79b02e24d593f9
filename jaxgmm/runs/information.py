"""The observed information of a maximum-likelihood fit, from differences of the gradient.

By Fisher's identity one EM pass gives that gradient, whatever is missing, weighted or labelled.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxgmm.model import chart
from jaxgmm.model.chart import Chart
from jaxgmm.model.covariance_types import CovarianceType
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.statistics import complete_log_likelihood
from jaxgmm.model.target import Target
from jaxgmm.numerics.arrays import concatenate, pieces, repeat, take
from jaxgmm.numerics.memory import require_memory
from jaxgmm.rows.allocation import Expected
from jaxgmm.rows.arithmetic import Arithmetic, exact_arithmetic
from jaxgmm.rows.passes import pass_over_rows
from jaxgmm.runtime.progress import counted
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.sizes import step_cost
from jaxgmm.shapes import Array, Float, NDArray

_STEP = 3e-4
_WIDTH = 16
_FARTHEST = 1
"""From the maximum, in standard errors."""
_LEAST_INFORMATION = 0.01
"""A coordinate with less lies at a limit, as do light tails, and says nothing of the others."""


class Curvature(NamedTuple):
    neighbours: Parameters
    """A step up each coordinate, and then a step down each."""
    contrasts: Float[NDArray, "P P"]
    """They take the differences between those to independent errors of any smooth function."""


def measure_curvature(run: Run, parameters: Parameters) -> Curvature | None:
    """None unless the log-likelihood has its maximum about here."""
    model, form = run.model, run.options.form
    places = chart.origin(model, form)
    count = sum(part.size for part in places.values())
    n_bytes = 8 * count * (5 * count + 8 * sum(a.size for a in jax.tree.leaves(parameters)))
    require_memory(n_bytes, f"The information of {count:,} parameters", 'Use method="bootstrap".')
    driver = run.stage(_WIDTH).driver
    first = driver.start(np.zeros((1, 2), np.uint32), take(parameters, None)).states.constraint
    around = Chart(parameters, None if first is None else take(first.axes, 0))
    arithmetic = exact_arithmetic(model.structure, parameters)
    positions = _STEP * np.vstack([np.eye(count), -np.eye(count), np.zeros(count)])
    each = _WIDTH * (1 + int(2e8 / _WIDTH / step_cost(run.algorithm.traits, model, run.n_rows)))
    neighbours, slopes = concatenate(
        [
            driver.map(_slope, (some, repeat(around, len(some))), form, arithmetic)
            for some in counted(
                "Curvature", [positions[s] for s in pieces(positions.shape[:1], each)]
            )
        ]
    )
    information = (slopes[count:-1] - slopes[:count]) / (2 * _STEP)
    information = (information + information.T) / 2
    for name in set(places) & set(parameters.family.estimated_fields):
        places[name] += 1
    is_family = np.concatenate([[], *map(np.ravel, jax.tree.leaves(places))]) > 0
    at_limit = np.flatnonzero(is_family & (np.diag(information) < _LEAST_INFORMATION))
    slope = np.where(np.isin(np.arange(count), at_limit), 0, slopes[-1])
    information[at_limit] = information[:, at_limit] = 0
    information[at_limit, at_limit] = _LEAST_INFORMATION
    try:
        root = np.linalg.inv(np.linalg.cholesky(information))
    except np.linalg.LinAlgError:
        return None
    is_near = np.linalg.norm(root @ slope) < _FARTHEST
    # Beside errors, a covariance can lie at the edge of the singular ones, where nothing curves.
    is_near &= model.components.errors is None or np.square(root).sum(0).max(initial=0) < 1
    return Curvature(take(neighbours, slice(-1)), root / (2 * _STEP)) if is_near else None


def _slope(
    form: CovarianceType, arithmetic: Arithmetic, run: tuple[Array, Chart], target: Target
) -> tuple[Parameters, Float[Array, " P"]]:
    (position, around), model = run, target.model
    _, unravel = ravel_pytree(chart.origin(model, form))
    here, pull_back = jax.vjp(
        lambda flat: around.at(unravel(flat), model, target.data.columns.units.scale), position
    )
    totals = pass_over_rows(target, arithmetic, here, Expected())
    slopes = jax.grad(complete_log_likelihood, 1)(model.structure, here, totals.statistics)
    own = here.family.slopes(totals.family_sums, totals.statistics.counts)
    return here, pull_back(slopes._replace(family=replace(slopes.family, **own)))[0]
