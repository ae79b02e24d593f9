"""Predictions as plain JAX functions of the rows, for the user's own `jit`, `grad` and `vmap`."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.evaluation import Query
from jaxgmm.data.blocks import Block
from jaxgmm.data.errors import rescaled, where_observed
from jaxgmm.data.patterns import Pattern
from jaxgmm.model.predictive import Predictive
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import ceil_div, usual_promotion
from jaxgmm.numerics.batching import any_in_batch, rowwise
from jaxgmm.rows.arithmetic import WHITENED
from jaxgmm.shapes import Array, Bool, Float, PyTree

_SCORES_AT_ONCE = 2**10
"""Few, since a `vmap` around the call multiplies them unseen."""


def log_density(
    ensemble: Ensemble, x: Float[Array, "N D"], extras: dict, predictive: Predictive | None
) -> Float[Array, " N"]:
    """Rows that a `vmap` brings are scored together, unless each would need its extras too."""
    of_rows = partial(_log_density, ensemble, extras=extras, predictive=predictive)
    return of_rows(x) if extras else rowwise(lambda rows: of_rows(rows.T)[None])(x.T)[0]


def _log_density(
    ensemble: Ensemble, x: Float[Array, "N D"], extras: dict, predictive: Predictive | None
) -> Float[Array, " N"]:
    with usual_promotion():
        query, predictive = prediction.density_query(predictive, extras)
        logs = _over_members(query, ensemble, x, extras, jnp.logaddexp, -jnp.inf, predictive)
        log_scales = jnp.where(jnp.isnan(x), 0, np.log(ensemble.units.scale)).sum(1)
        logs -= math.log(ensemble.size) + log_scales
        if (transform := ensemble.transform) is None:
            return logs
        logs += transform.log_slopes(transform.forward(x))
        return jnp.where(transform.is_outside(x).any(1), -jnp.inf, logs)


def memberships(
    ensemble: Ensemble, x: Float[Array, "N D"], extras: dict
) -> Float[Array, "N sources"]:
    with usual_promotion():
        shares = _over_members(prediction.MEMBERSHIP, ensemble, x, extras, jnp.add, 0).T
        if ensemble.transform is not None:
            shares = jnp.where(ensemble.transform.is_outside(x).any(1)[:, None], jnp.nan, shares)
        return shares / ensemble.size


def _over_members(
    query: Query,
    ensemble: Ensemble,
    x: Float[Array, "N D"],
    extras: dict,
    combine: Callable[[Array, Array], Array],
    first: float,
    members: PyTree = None,
) -> Array:
    """Some at a time, and computed again for a gradient, so that memory does not grow with them."""
    ensemble = ensemble if "groups" in extras else ensemble.without_groups()
    count = ceil_div(ensemble.size * ensemble.n_components * max(len(x), 1), _SCORES_AT_ONCE)
    size = ceil_div(ensemble.size, count)
    places = np.arange(ceil_div(ensemble.size, size) * size).reshape(-1, size)
    members = ensemble.gather(members or ensemble.parameters, places % ensemble.size)
    block, structure, is_missing = _block(ensemble, x, extras), ensemble.structure, jnp.isnan(x).T
    steps = jax.tree.map(jnp.asarray, (members, places < ensemble.size))

    def total_of(block: Block) -> Array:
        def visit(some: PyTree, real: Array) -> Array:
            prepared = jax.vmap(partial(query.prepare, structure, WHITENED))(some)
            each = jax.vmap(lambda one: query.measure(structure, one, block))(prepared)
            return query.reduce(each, real)

        like = jax.eval_shape(visit, *jax.tree.map(lambda a: a[0], steps))
        add = jax.checkpoint(lambda total, step: (combine(total, visit(*step)), None))
        return lax.scan(add, jnp.full(like.shape, first, like.dtype), steps)[0]

    def with_missing(block: Block) -> Array:
        # An accelerator's loops have fixed lengths, which a gradient needs.
        with hardware.tracing_for(hardware.traced()._replace(is_accelerator=True)):
            return total_of(block._replace(pattern=_pattern(is_missing)))

    return lax.cond(any_in_batch(is_missing.any()), with_missing, total_of, block)


def _pattern(is_missing: Bool[Array, "D N"]) -> Pattern:
    places = jnp.argsort(~is_missing, axis=0)
    columns = jnp.where(jnp.take_along_axis(is_missing, places, 0), 1 + places, 0)
    return Pattern(
        columns.astype(np.int32), is_missing.sum(0, dtype=np.int32).max(initial=0), is_missing
    )


def _block(ensemble: Ensemble, x: Float[Array, "N D"], extras: dict) -> Block:
    if ensemble.transform is not None:
        x = jnp.where(ensemble.transform.is_outside(x), 0, ensemble.transform.forward(x))
    z, extras = jnp.where(jnp.isnan(x), 0, ensemble.units.standardise(x)).T, dict(extras)
    if "errors" in extras:
        errors = jnp.moveaxis(where_observed(extras["errors"], ~jnp.isnan(x)), 0, -1)
        extras["errors"] = rescaled(errors[None], 1 / ensemble.units.scale)[0]
    return Block(jnp.vstack([jnp.ones_like(z[:1]), z]), np.uint32(0), extras)
