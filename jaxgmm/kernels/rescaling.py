"""A Metropolis move that shrinks or widens the covariances together with their learned prior.

Beside large errors of measurement, the rows cannot tell a small variance from a far smaller one.
Covariances and the prior's scale then hold each other in a funnel, which no step on either alone
can leave. This move has the labels and the true values summed out.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.model import conjugate, independent
from jaxgmm.model.hyper import log_joint
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select, stored
from jaxgmm.numerics.batching import any_in_batch
from jaxgmm.rows.allocation import Expected
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.rows.passes import pass_over_rows
from jaxgmm.shapes import Array, Bool, Float, Int

_INTERVAL, _N_PROPOSALS = 6, 5
_FEW_ROWS = 50
"""So many measure a small variance to about a fifth of the errors' own."""

Point = tuple[Parameters, Hyper]


def maybe_rescale(
    key: random.Key, now: Point, n_sweeps: Int[Array, ""], target: Target, arithmetic: Arithmetic
) -> Point:
    model = target.model
    if model.components.errors is None or model.components.given_prior.scale_rate is None:
        return now
    own_key = random.sibling_key(key, random.Sibling.RESCALING)
    is_due = (n_sweeps % _INTERVAL == 1) & _is_blurred(target, now[0])

    def propose(carry: tuple[Point, Array], uniforms: Float[Array, "3"]) -> tuple[tuple, None]:
        old, old_density = carry
        is_first = old_density == -jnp.inf  # which scores the start, so the pass compiles once
        step = jnp.where(is_first, 0, 2 * (2 * uniforms[0] - 1) ** 3)
        new, log_jacobian = rescaled(model, old, step, uniforms[1])
        density = pass_over_rows(target, arithmetic, new[0], Expected()).log_normaliser
        density += _log_prior(model, *new)
        is_accepted = jnp.log(uniforms[2]) < density - old_density + log_jacobian
        # Only among the points from which it is tried, or it could not be reversed.
        is_accepted &= is_due & _is_blurred(target, new[0])
        return select(is_accepted, (new, density), carry), None

    def go() -> Point:
        uniforms = stored(random.uniform(own_key, (1 + _N_PROPOSALS, 3))).astype(now[1].dof.dtype)
        return lax.scan(propose, (now, jnp.full_like(now[1].dof, -jnp.inf)), uniforms)[0][0]

    return lax.cond(any_in_batch(is_due), go, lambda: now)


def rescaled(
    model: Model, point: Point, step: Float[Array, ""], choice: Float[Array, ""]
) -> tuple[Point, Float[Array, ""]]:
    """Widen one column; or else what is left of the later columns given the earlier ones, as a thin
    direction may be oblique. Also the log of the Jacobian."""
    structure, (parameters, hyper), whitener = model.structure, point, point[0].whitener
    size = whitener.shape[-1]
    places, kind = np.arange(size, dtype=np.int32), (choice * 2 * size).astype(np.int32)
    of_columns = jnp.where(places == kind, step, 0)
    of_rows = jnp.where((kind >= size) & (places >= kind - size), step, 0)
    of_scale = steps = of_columns + of_rows
    shrinkage, log_jacobian = steps, jnp.zeros_like(step)
    if structure.is_dense:
        shrinkage, of_scale = (
            of_rows[:, None] + of_columns[None],
            jnp.where(kind < size, steps, step),
        )
        log_jacobian -= len(whitener) * (of_rows * (2 * places + 1 - size).astype(step.dtype)).sum()
    if model.components.fixed.means is None and not model.components.has_independent_means:
        log_jacobian -= model.n_components * structure.multiplicity(model.n_columns) * steps.sum()
    parameters = parameters._replace(whitener=whitener * jnp.exp(-shrinkage)[None])
    scale = hyper.scale * structure.from_diagonal(jnp.exp(2 * of_scale))
    return (parameters, hyper._replace(scale=scale)), log_jacobian


def _is_blurred(target: Target, parameters: Parameters) -> Bool[Array, ""]:
    """Whether some variance, given the other columns, is within a few standard errors of zero."""
    structure, errors = target.model.structure, target.model.components.errors
    assert errors is not None
    ratios = structure.precision_diagonal(parameters.whitener) * errors.typical[None] ** 2
    sizes = structure.pool_components(jnp.exp(parameters.log_weights)) * target.data.total_weight
    return (ratios.max(1) ** 2 > jnp.maximum(sizes / _FEW_ROWS, 1)).any()


def _log_prior(model: Model, parameters: Parameters, hyper: Hyper) -> Float[Array, ""]:
    """On the log scale, for which `rescaled` gives its Jacobian. Dead components count too."""
    components = independent.given_means(model.components, parameters.means)
    every = parameters._replace(log_weights=jnp.zeros_like(parameters.log_weights))
    own = conjugate.log_prior(components, hyper, every, on_log_scale=True)
    return own + log_joint(model.structure, components.given_prior, hyper)
