"""Fill missing cells with their conditional means, or with draws."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.analysis import predictive
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.tiles import Query, tiles
from jaxgmm.model import gaps, rows
from jaxgmm.model.covariance import Structure
from jaxgmm.model.data import Block
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.shapes import Array, Float, NDArray


def expected(ensemble: Ensemble, x: Float[NDArray, "N D"]) -> Float[NDArray, "N D"]:
    result, gappy = x.copy(), np.isnan(x).any(1)
    filled = ensemble.units.restore(predictive.mean(_EXPECTED, ensemble, x[gappy], x.shape[1]))
    result[np.isnan(x)] = filled[np.isnan(x[gappy])]
    return result


def drawn(
    ensemble: Ensemble, x: Float[NDArray, "N D"], count: int, key: random.Key
) -> Float[NDArray, "count N D"]:
    """Each completed table comes from one member, as multiple imputation requires."""
    chosen = ensemble.pick(np.random.default_rng(key).integers(ensemble.size, size=count))
    gappy = np.flatnonzero(np.isnan(x).any(1))
    result = np.repeat(x[None], count, axis=0)
    members = chosen.parameters, random.subkeys(key, count)
    for group, part, values in tiles(_DRAWN, chosen, x[gappy], members):
        cells = np.ix_(group, gappy[part])
        filled = chosen.units.restore(values[:, : len(group)].swapaxes(0, 1))
        result[cells] = np.where(np.isnan(result[cells]), filled, result[cells])
    return result


def _expected_rows(structure: Structure, scorer: rows.Scorer, block: Block) -> Float[Array, "D B"]:
    scored = rows.score(structure, scorer, block)
    assert scored.regressions is not None
    missing, slopes, sds = scored.regressions

    def under_one(slopes: Array, sds: Array, origin: Array | None) -> Array:
        own = gaps.Regressions(missing, slopes[:, None], sds[:, None])
        return gaps.fill_rows(own, take(origin, None), block.rows, block.rows[:1], lambda _: 0)

    filled = jax.vmap(under_one, (1, 1, 0))(slopes, sds, scored.origin)
    return jnp.sum(scored.scores.probabilities[:, None] * filled[:, 1:], 0)


def _drawn_rows(structure: Structure, prepared: tuple, block: Block) -> Float[Array, "D B"]:
    scorer, allocation = prepared
    scored = rows.score(structure, scorer, block)
    return allocation.fill(scored, allocation.shares(scored))[1:]


_EXPECTED = Query(rows.make_scorer, _expected_rows, predictive.add_members)
_DRAWN = Query(predictive.prepare_draw, _drawn_rows, predictive.keep_members)
