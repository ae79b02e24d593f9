"""Densities and memberships of rows under an ensemble."""

import math

import jax.numpy as jnp
import numpy as np

from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.evaluation import Query, evaluate
from jaxgmm.data.blocks import Block
from jaxgmm.data.table import Table
from jaxgmm.model.predictive import Predictive
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import pieces
from jaxgmm.numerics.special import plain_log
from jaxgmm.rows.allocation import Drawn
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.rows.predictive_scores import make_predictive_scorer, score_predictive
from jaxgmm.rows.scores import Scorer, Scores, make_scorer, score
from jaxgmm.runtime.progress import counted
from jaxgmm.shapes import Array, Float, Int, NDArray, PyTree


def log_density(
    ensemble: Ensemble, table: Table, predictive: Predictive | None = None
) -> Float[NDArray, " N"]:
    """Log of the density averaged over the members, or over their Student-t predictives."""
    query, predictive = density_query(predictive, table.extras)
    logs = _log_mean(query, ensemble, table, predictive)
    return np.subtract(logs, _log_volume(ensemble, table), out=logs)


def density_query(predictive: Predictive | None, extras: dict) -> tuple[Query, Predictive | None]:
    """With the predictive that it scores, which rows with errors cannot use."""
    if predictive is None or "errors" in extras:
        return _DENSITY, None
    return _PREDICTIVE_DENSITY, predictive


def memberships(ensemble: Ensemble, table: Table) -> Float[NDArray, "N sources"]:
    """Component probabilities averaged over the members."""
    return mean(MEMBERSHIP, ensemble, table, ensemble.n_sources)


def likeliest(ensemble: Ensemble, table: Table) -> Int[NDArray, " N"]:
    """The most probable component, or -1 for a background."""
    labels = np.empty(len(table.values), int)
    for part in counted("Scoring", pieces((len(table.values), ensemble.n_sources), 2**22)):
        labels[part] = memberships(ensemble, table.take(part)).argmax(1)
    labels[labels >= ensemble.n_components] = -1
    return labels


def member_log_densities(ensemble: Ensemble, table: Table) -> Float[NDArray, "S N"]:
    result = np.empty((ensemble.size, len(table.values)))
    for members, part, values in evaluate(_EACH_DENSITY, ensemble, table):
        result[members[0] : members[-1] + 1, part] = values.T[: len(members)]
    return np.subtract(result, _log_volume(ensemble, table), out=result)


def member_memberships(ensemble: Ensemble, table: Table) -> Float[NDArray, "N S sources"]:
    result = np.empty((len(table.values), ensemble.size, ensemble.n_sources))
    for members, part, values in evaluate(_EACH_MEMBERSHIP, ensemble, table):
        result[part, members[0] : members[-1] + 1] = values[:, : len(members)]
    return result


def row_pieces(ensemble: Ensemble, n_rows: int) -> list[slice]:
    """Pieces for which one value per member and row fits comfortably in memory."""
    return pieces((n_rows, ensemble.size), max(2**23, 8 * ensemble.size))


def mean(query: Query, ensemble: Ensemble, table: Table, width: int) -> Float[NDArray, "N width"]:
    total = np.zeros((len(table.values), width))
    for _, part, values in evaluate(query, ensemble, table):
        total[part] += values
    return np.divide(total, ensemble.size, out=total)


def add_members(values: Float[Array, "S W B"], real: Array) -> Float[Array, "W B"]:
    return jnp.where(real[:, None, None], values, 0).sum(0)


def keep_members(values: Array, real: Array) -> Array:
    return values


def prepare_draw(structure: Structure, arithmetic: Arithmetic, member: tuple) -> tuple:
    parameters, key = member
    return make_scorer(structure, arithmetic, parameters), Drawn(key)


def _log_mean(query: Query, ensemble: Ensemble, table: Table, members: PyTree = None) -> NDArray:
    total = np.empty(len(table.values))
    for group, part, values in evaluate(query, ensemble, table, members):
        total[part] = np.logaddexp(total[part], values) if group[0] else values
    return np.subtract(total, math.log(ensemble.size), out=total)


def _log_volume(ensemble: Ensemble, table: Table) -> NDArray:
    logs, x = np.log(ensemble.units.scale), table.values
    transform = ensemble.transform
    if not table.has_missing and transform is None:
        return logs.sum()
    each = (
        np.isfinite(x[part]) @ logs - (0 if transform is None else transform.log_slopes(x[part]))
        for part in pieces(x.shape)
    )
    return np.concatenate([[], *each])


def _add_densities(scores: Scores, real: Array) -> Float[Array, " B"]:
    # From the peaks and totals, which saves a logarithm for every member and row.
    peaks = jnp.where(real[:, None], scores.peak, -jnp.inf)
    top = peaks.max(0)
    return top + jnp.log((jnp.exp(peaks - top[None]) * scores.total).sum(0))


def _scores(structure: Structure, scorer: Scorer, block: Block) -> Scores:
    return score(structure, scorer, block).scores


def _log_densities(structure: Structure, scorer: Scorer, block: Block) -> Array:
    return _scores(structure, scorer, block).log_density


def _probabilities(structure: Structure, scorer: Scorer, block: Block) -> Array:
    return _scores(structure, scorer, block).probabilities


def _entropy_and_class(structure: Structure, scorer: Scorer, block: Block) -> Float[Array, "2 B"]:
    scores = score(structure, scorer, block, np.dtype(np.float32)).scores
    shares, sources = scores.probabilities, np.arange(len(scores.odds), dtype=np.float32)[:, None]
    entropy = -(shares * plain_log(jnp.maximum(shares, 1e-30))).sum(0)
    # The likeliest has odds of 1, and XLA's argmax is many times slower.
    return jnp.stack([entropy, jnp.where(scores.odds == 1, sources, 0).max(0)])


_DENSITY = Query(make_scorer, _scores, _add_densities)
_PREDICTIVE_DENSITY = Query(make_predictive_scorer, score_predictive, _add_densities)
MEMBERSHIP = Query(make_scorer, _probabilities, add_members)
_EACH_DENSITY = Query(make_scorer, _log_densities, keep_members)
_EACH_MEMBERSHIP = Query(make_scorer, _probabilities, keep_members)
EACH_CLASS = Query(make_scorer, _entropy_and_class, keep_members)
