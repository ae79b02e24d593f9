"""Replace missing cells, or all that have errors, by their conditional means or by draws."""

import jax.numpy as jnp
import numpy as np

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.evaluation import Query, evaluate
from jaxgmm.analysis.regression import transformed_means
from jaxgmm.data.blocks import Block
from jaxgmm.data.errors import standard_errors
from jaxgmm.data.table import Table
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import pieces
from jaxgmm.rows.allocation import allocate
from jaxgmm.rows.scores import Scorer, make_scorer, score
from jaxgmm.runtime.progress import counted
from jaxgmm.shapes import Array, Bool, Float, NDArray


def expected(
    ensemble: Ensemble, table: Table, denoises: bool, wanted: list[int] | None = None
) -> Float[NDArray, "N D"]:
    """In the user's units, like `drawn`. Only the `wanted` columns need be right."""
    result = table.values.astype(np.float64)
    for part in counted("Imputing", pieces(result.shape, 2**22)):
        some = table.take(part)
        unknown = _unknown_cells(some, denoises)
        rows = unknown.any(1)
        filled = prediction.mean(_EXPECTED, ensemble, some.take(rows), result.shape[1])
        result[part][unknown] = ensemble.units.restore(filled)[unknown[rows]]
    if (transform := ensemble.transform) is None:
        return result
    result, columns = transform.inverse(result), np.flatnonzero(transform.kinds).tolist()
    for j in columns if wanted is None else set(columns) & set(wanted):
        rows = table.missing[:, j]
        result[rows, j] = transformed_means(ensemble, table.take(rows), j)
    return result


def drawn(
    ensemble: Ensemble, table: Table, denoises: bool, count: int, key: random.Key
) -> Float[NDArray, "count N D"]:
    """Each completed table comes from one member, as multiple imputation requires."""
    chosen = ensemble.pick(np.random.default_rng(key).integers(ensemble.size, size=count))
    unknown = _unknown_cells(table, denoises)
    rows = np.flatnonzero(unknown.any(1))
    result = np.repeat(table.values[None].astype(np.float64), count, axis=0)
    members = chosen.parameters, random.subkeys(key, count)
    for group, part, values in evaluate(_DRAWN, chosen, table.take(rows), members):
        cells = np.ix_(group, rows[part])
        filled = chosen.units.restore(values[:, : len(group)].swapaxes(0, 1))
        result[cells] = np.where(unknown[rows[part]], filled, result[cells])
    return ensemble.in_users_units(result)


def _unknown_cells(table: Table, denoises: bool) -> Bool[NDArray, "N D"]:
    if denoises and "errors" in table.extras:
        return standard_errors(table) != 0
    return np.isnan(table.values)


def _expected_rows(structure: Structure, scorer: Scorer, block: Block) -> Float[Array, "D B"]:
    scored = score(structure, scorer, block)
    assert scored.missing is not None
    own, rest = jnp.split(scored.scores.probabilities, [len(scored.linear)])
    filled = scored.missing.fill(own, None)[1:]
    backgrounds = scorer.family.background_rows(jnp.full_like(filled, 0.5))
    return filled + jnp.where(block.observed, 0, (rest[:, None] * backgrounds).sum(0))


def _drawn_rows(structure: Structure, prepared: tuple, block: Block) -> Float[Array, "D B"]:
    scorer, allocation = prepared
    scored = score(structure, scorer, block)
    assert scored.missing is not None
    allocated, _ = allocate(allocation, scored)
    filled = scored.missing.fill(allocated.shares, allocation.noise(scored, allocated))[1:]
    # A row uses either the components' draws or these, so they can share their streams.
    streams = random.Stream.CELLS.value + np.arange(len(filled), dtype=np.uint32)[:, None]
    uniforms = random.uniform_at(allocation.key, streams, block.positions[None]).astype(
        filled.dtype
    )
    shares = allocation.shares(scored)[len(scored.linear) :, None]
    backgrounds = (shares * scorer.family.background_rows(uniforms)).sum(0)
    return filled + jnp.where(block.observed, 0, backgrounds)


_EXPECTED = Query(make_scorer, _expected_rows, prediction.add_members)
_DRAWN = Query(prediction.prepare_draw, _drawn_rows, prediction.keep_members)
