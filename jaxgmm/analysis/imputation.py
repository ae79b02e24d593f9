"""Fill missing cells with their conditional means, or with draws."""

import jax.numpy as jnp
import numpy as np

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.evaluation import Query, evaluate
from jaxgmm.data.blocks import Block
from jaxgmm.model.structures import Structure
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import pieces
from jaxgmm.rows.allocation import allocate
from jaxgmm.rows.scores import Scorer, make_scorer, score
from jaxgmm.runtime.progress import counted
from jaxgmm.shapes import Array, Float, NDArray


def expected(ensemble: Ensemble, x: Float[NDArray, "N D"]) -> Float[NDArray, "N D"]:
    result = x.astype(np.float64)
    for part in counted("Imputing", pieces(x.shape, 2**22)):
        rows, missing = result[part], np.isnan(x[part])
        incomplete = missing.any(1)
        filled = prediction.mean(_EXPECTED, ensemble, rows[incomplete], x.shape[1])
        rows[missing] = ensemble.units.restore(filled)[missing[incomplete]]
    return result


def drawn(
    ensemble: Ensemble, x: Float[NDArray, "N D"], count: int, key: random.Key
) -> Float[NDArray, "count N D"]:
    """Each completed table comes from one member, as multiple imputation requires."""
    chosen = ensemble.pick(np.random.default_rng(key).integers(ensemble.size, size=count))
    incomplete = np.flatnonzero(np.isnan(x).any(1))
    result = np.repeat(x[None].astype(np.float64), count, axis=0)
    members = chosen.parameters, random.subkeys(key, count)
    for group, part, values in evaluate(_DRAWN, chosen, x[incomplete], members):
        cells = np.ix_(group, incomplete[part])
        filled = chosen.units.restore(values[:, : len(group)].swapaxes(0, 1))
        result[cells] = np.where(np.isnan(result[cells]), filled, result[cells])
    return result


def _expected_rows(structure: Structure, scorer: Scorer, block: Block) -> Float[Array, "D B"]:
    scored = score(structure, scorer, block)
    assert scored.missing is not None
    own, rest = jnp.split(scored.scores.probabilities, [len(scored.linear)])
    filled = scored.missing.fill(own, None)[1:]
    backgrounds = scorer.family.background_rows(jnp.full_like(filled, 0.5))
    return filled + (rest[:, None] * backgrounds).sum(0)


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
    return filled + (shares * scorer.family.background_rows(uniforms)).sum(0)


_EXPECTED = Query(make_scorer, _expected_rows, prediction.add_members)
_DRAWN = Query(prediction.prepare_draw, _drawn_rows, prediction.keep_members)
