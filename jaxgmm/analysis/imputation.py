"""Fill missing cells with their conditional means, or with draws."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.evaluation import Query, evaluate
from jaxgmm.data.blocks import Block
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.rows.allocation import allocate
from jaxgmm.rows.missing import Regressions, fill_rows
from jaxgmm.rows.scores import Scorer, make_scorer, score
from jaxgmm.shapes import Array, Float, NDArray


def expected(ensemble: Ensemble, x: Float[NDArray, "N D"]) -> Float[NDArray, "N D"]:
    result, incomplete = x.copy(), np.isnan(x).any(1)
    filled = ensemble.units.restore(prediction.mean(_EXPECTED, ensemble, x[incomplete], x.shape[1]))
    result[np.isnan(x)] = filled[np.isnan(x[incomplete])]
    return result


def drawn(
    ensemble: Ensemble, x: Float[NDArray, "N D"], count: int, key: random.Key
) -> Float[NDArray, "count N D"]:
    """Each completed table comes from one member, as multiple imputation requires."""
    chosen = ensemble.pick(np.random.default_rng(key).integers(ensemble.size, size=count))
    incomplete = np.flatnonzero(np.isnan(x).any(1))
    result = np.repeat(x[None], count, axis=0)
    members = chosen.parameters, random.subkeys(key, count)
    for group, part, values in evaluate(_DRAWN, chosen, x[incomplete], members):
        cells = np.ix_(group, incomplete[part])
        filled = chosen.units.restore(values[:, : len(group)].swapaxes(0, 1))
        result[cells] = np.where(np.isnan(result[cells]), filled, result[cells])
    return result


def _expected_rows(structure: Structure, scorer: Scorer, block: Block) -> Float[Array, "D B"]:
    scored = score(structure, scorer, block)
    assert scored.regressions is not None
    pattern, slopes, sds = scored.regressions

    def under_one(slopes: Array, sds: Array, origin: Array | None) -> Array:
        own = Regressions(pattern, slopes[:, None], sds[:, None])
        return fill_rows(
            own,
            take(origin, None),
            block.rows,
            block.rows[:1],
            lambda _: jnp.zeros_like(block.rows[0]),
        )

    filled = jax.vmap(under_one, (1, 1, 0))(slopes, sds, scorer.origin)[:, 1:]
    backgrounds = scorer.family.background_rows(jnp.full_like(filled[0], 0.5))
    return jnp.sum(scored.scores.probabilities[:, None] * jnp.concatenate([filled, backgrounds]), 0)


def _drawn_rows(structure: Structure, prepared: tuple, block: Block) -> Float[Array, "D B"]:
    scorer, allocation = prepared
    scored = score(structure, scorer, block)
    filled = allocation.fill(scored, allocate(allocation, scored)[0])[1:]
    # A row uses either the components' draws or these, so they can share their streams.
    streams = random.Stream.CELLS.value + np.arange(len(filled), dtype=np.uint32)[:, None]
    uniforms = random.uniform_at(allocation.key, streams, block.positions[None]).astype(
        filled.dtype
    )
    shares = allocation.shares(scored)[len(scored.linear) :, None]
    return filled + (shares * scorer.family.background_rows(uniforms)).sum(0)


_EXPECTED = Query(make_scorer, _expected_rows, prediction.add_members)
_DRAWN = Query(prediction.prepare_draw, _drawn_rows, prediction.keep_members)
