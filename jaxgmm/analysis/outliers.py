"""The chance that a new row has a lower density than a given one, over the same columns.

For each pattern of missing values, fixed probes are spread over the components and over shells
about their centres, as far out as a tail of exp(-64). Each stands for its shell's exact
probability, so sorting them by density tabulates the chance of a lower one.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.analysis.evaluation import RUN_ROWS
from jaxgmm.analysis.sources import sources_of
from jaxgmm.data.errors import where_observed
from jaxgmm.data.patterns import sort_by_pattern
from jaxgmm.data.table import Table
from jaxgmm.data.units import Units
from jaxgmm.model.predictive import Predictive, WishartBlocks
from jaxgmm.numerics.arrays import ceil_div
from jaxgmm.runtime.progress import counted, task
from jaxgmm.shapes import Bool, Float, Int, NDArray

_DEPTH = 64.0
"""Minus the log of the tail beyond the last shell."""
_TABLE_DEPTH = 50.0
"""Where a table ends, well before the probes run out."""
_KNOTS = 192
_FEWEST_PROBES, _MOST_PROBES = 2**10, 2**15
_FEWEST_MEMBERS, _MOST_MEMBERS, _MOST_MEMBERS_IF_INCOMPLETE = 16, 256, 32
_MOST_CELLS = 2**21
_FARTHEST = 300.0
"""Caps the log of a squared distance, which the heaviest tails would take past any float."""
_STRIDES = np.sqrt([5, 2, 3, 7, 11, 13, 17]) / 2
"""Multiples of these, modulo 1, fill a cube more evenly than random points."""


class _Probes(NamedTuple):
    """Whitened points for any pattern with m observed columns, in order of their sources."""

    offsets: Float[NDArray, "M m"]
    sources: Int[NDArray, " M"]
    masses: Float[NDArray, " M"]
    outer_shares: Float[NDArray, " M"]
    """How much of each probe's shell lies beyond it."""
    innermost: float
    """Half the least squared radius."""


def scores_among_like(
    ensemble: Ensemble, table: Table, predictive: Predictive | None
) -> Float[NDArray, " N"]:
    """Against new rows of the same group, and with the same errors."""
    x, errors, groups = table.values, table.extras.get("errors"), table.extras.get("groups")
    if not table.extras or not len(x):
        return scores(ensemble, x, predictive)
    groups = np.full(len(x), -1) if groups is None else groups
    errors = None if errors is None else where_observed(errors, ~table.missing)
    traits = groups[:, None] if errors is None else np.c_[groups, errors.reshape(len(x), -1)]
    kinds = np.unique(traits, return_inverse=True, axis=0)[1].ravel()
    each = np.split(kinds.argsort(kind="stable"), np.bincount(kinds).cumsum()[:-1])
    result, few = np.empty(len(x)), ensemble.thinned(_MOST_MEMBERS_IF_INCOMPLETE)
    for rows in counted("Kinds of row", each):
        own = few.of_group(groups[rows[0]]) if groups[rows[0]] >= 0 else few
        result[rows] = scores(own if errors is None else own.blurred(errors[rows[0]]), x[rows])
    return result


def scores(
    ensemble: Ensemble, x: Float[NDArray, "N D"], predictive: Predictive | None = None
) -> Float[NDArray, " N"]:
    """Minus log10 of that chance. A row's score does not depend on the other rows.

    A background is left out: its rows are the outliers, and it would make them all alike.
    """
    ensemble = ensemble.without_backgrounds().without_groups()
    result, missing = np.zeros(len(x)), np.isnan(x)
    incomplete = missing.any(1)
    # Every pattern needs a table of its own, so incomplete rows get fewer members.
    for rows, most in (
        (~incomplete, _MOST_MEMBERS),
        (incomplete & ~missing.all(1), _MOST_MEMBERS_IF_INCOMPLETE),
    ):
        if rows.any():
            reference = _Reference(ensemble, predictive, most)
            result[rows] = reference.depths(ensemble.units.standardise(x[rows])) / math.log(10)
    return result


class _Reference:
    """The predictive density of evenly spread members, in standard units."""

    def __init__(self, ensemble: Ensemble, predictive: Predictive | None, most: int) -> None:
        structure, n_columns = ensemble.structure, ensemble.n_columns
        member_cost = ensemble.n_components * structure.n_features(n_columns)
        count = min(ensemble.size, most, max(2**18 // member_cost, _FEWEST_MEMBERS))
        self.most_probes = min(
            _MOST_PROBES, 2**32 // (count * member_cost), _MOST_CELLS // n_columns
        )
        chosen = np.arange(count) * ensemble.size // count
        self.ensemble = replace(
            ensemble.pick(chosen),
            units=Units(np.zeros(n_columns), np.ones(n_columns)),
            transform=None,
        )
        self.predictive = None if predictive is None else ensemble.gather(predictive, chosen)
        # Probes come from the members in between, as a member flatters its own rows.
        self.sources = sources_of(ensemble, predictive, chosen + ensemble.size // (2 * count))

    def depths(self, x: Float[NDArray, "N D"]) -> Float[NDArray, " N"]:
        """Minus the log of each row's chance."""
        levels, result = self._log_density(x), np.empty(len(x))
        order, firsts = sort_by_pattern(np.isnan(x))
        groups, patterns = np.split(order, firsts[1:]), ~np.isnan(x[order[firsts]])
        sizes = patterns.sum(1)
        with task("Patterns", len(patterns)) as count:
            for size in np.unique(sizes).tolist():
                probes, alike = self._probes(size), np.flatnonzero(sizes == size)
                step = ceil_div(_MOST_CELLS, len(probes.masses) * x.shape[1])
                for batch in np.split(alike, range(step, len(alike), step)):
                    points = np.concatenate([self._place(probes, patterns[i]) for i in batch])
                    heights = self._log_density(points).reshape(len(batch), -1)
                    for i, own in zip(batch, heights, strict=True):
                        result[groups[i]] = _look_up(probes, own, levels[groups[i]])
                    count(len(batch))
        return result

    def _log_density(self, x: Float[NDArray, "N D"]) -> Float[NDArray, " N"]:
        return prediction.log_density(self.ensemble, Table(x), self.predictive)

    def _probes(self, size: int) -> _Probes:
        ensemble, (log_weights, _, _, dofs) = self.ensemble, self.sources
        # The more patterns a table could have, the fewer probes each gets.
        n_patterns = min(math.comb(ensemble.n_columns, size), 2 * ensemble.n_columns)
        count = min(2 * _MOST_PROBES // n_patterns, self.most_probes)
        count = max(count, _FEWEST_PROBES, 64 * ensemble.n_components)
        count = RUN_ROWS * ceil_div(count, RUN_ROWS)
        # The probability beyond each shell's inner edge, its probe, and its outer edge, in turn.
        tails = np.exp(-_DEPTH * np.linspace(0, 1, 2 * count + 1) ** 3)
        masses, beyond = tails[:-1:2] - tails[2::2], tails[1::2]
        halves = special.gammainccinv(size / 2, beyond)

        even = (0.5 + np.arange(count)[:, None] * _STRIDES) % 1
        # A light component gets more than its share, as the far tail may be all its own.
        weights = np.exp(log_weights)
        shares = weights + (weights > 0) / np.count_nonzero(weights)
        shares /= shares.sum()
        sources = np.searchsorted(shares.cumsum(), even[:, 0], "right")
        directions = np.random.default_rng(0).standard_normal((count, size))
        # The first point is the cube's centre, which has no direction.
        directions[1:, : len(_STRIDES) - 1] = special.ndtri(even[1:, 1 : 1 + size])
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)

        offsets, factors = directions * np.sqrt(2 * halves)[:, None], np.ones(count)
        n_blocks = WishartBlocks.of(ensemble.structure, ensemble.n_columns).n_blocks
        if dofs is not None and self.predictive is not None and n_blocks > 1:
            offsets, factors = _as_independent_ts(offsets, dofs[sources, None])
        elif dofs is not None:
            near = special.betaincinv(dofs[sources] / 2, size / 2, beyond)
            offsets = directions * np.sqrt(1 / np.fmax(near, math.exp(-_FARTHEST)) - 1)[:, None]
        outer_shares = (beyond - tails[2::2]) / masses
        masses = masses * factors * weights[sources] / shares[sources]
        order = np.argsort(sources, kind="stable")
        masses /= masses.sum()
        return _Probes(
            offsets[order], sources[order], masses[order], outer_shares[order], halves[0]
        )

    def _place(self, probes: _Probes, observed: Bool[NDArray, " D"]) -> Float[NDArray, "M D"]:
        _, means, roots, _ = self.sources
        used, starts = np.unique(probes.sources, return_index=True)
        if not self.ensemble.structure.is_dense:
            offsets = probes.offsets * roots[:, observed][probes.sources]
        else:
            factors = roots[used][:, observed].swapaxes(1, 2)
            if not observed.all():  # by QR, as forming a covariance would ruin a thin one
                factors = np.linalg.qr(factors, mode="r")
            pieces = np.split(probes.offsets, starts[1:])
            offsets = np.concatenate(list(map(np.matmul, pieces, factors)))
        points = np.full((len(offsets), len(observed)), np.nan)
        points[:, observed] = means[:, observed][probes.sources] + offsets
        return points


def _as_independent_ts(
    normals: Float[NDArray, "M m"], dof: Float[NDArray, "M 1"]
) -> tuple[Float[NDArray, "M m"], Float[NDArray, " M"]]:
    """Nearly t's over the root of `dof`, and the importance weights that make them exact."""
    rate = dof**2 / (dof + 0.5)
    logs = np.maximum(normals**2 / rate, 1e-300)
    log_ratios = (np.log(logs / -np.expm1(-logs)) - (dof - rate) * logs) / 2
    log_ratios += np.log(2 * math.pi / rate) / 2 - special.betaln(dof / 2, 0.5)
    offsets = np.copysign(np.sqrt(np.expm1(np.minimum(logs, _FARTHEST))), normals)
    return offsets, np.exp(log_ratios.sum(1))


def _look_up(
    probes: _Probes, heights: Float[NDArray, " M"], levels: Float[NDArray, " n"]
) -> Float[NDArray, " n"]:
    """Minus the log of the chance of a log density below each level, given the probes' own."""
    from scipy.interpolate import PchipInterpolator  # slow to import, and needed only here

    order = np.argsort(-heights)
    masses = probes.masses[order]
    below = np.r_[masses[:0:-1].cumsum()[::-1], 0] + masses * probes.outer_shares[order]
    depths = -np.log(below[below > math.exp(-_TABLE_DEPTH)])
    # Knots spread both by depth and by rank, so that neither a cliff nor a plateau is missed.
    progress = np.cbrt(depths / _DEPTH) + np.arange(len(depths)) / len(depths)
    knots = np.searchsorted(progress, np.linspace(0, progress[-1], _KNOTS)[1:])
    # Plotted against the depth in a single Gaussian, a single Gaussian's table is a straight line.
    size, top = probes.offsets.shape[1], heights[order[0]] + probes.innermost
    along, distinct = np.unique(
        np.r_[0, _gaussian_depth(size, top - heights[order[knots]])], return_index=True
    )
    depths = np.r_[0, depths[knots]][distinct]
    at = _gaussian_depth(size, top - levels)
    first = min(np.searchsorted(depths, 0.7 * depths[-1]), len(depths) - 2)
    slope = (depths[-1] - depths[first]) / (along[-1] - along[first])
    within = PchipInterpolator(along, depths)(np.minimum(at, along[-1]))
    return within + slope * np.maximum(at - along[-1], 0)


def _gaussian_depth(size: int, drops: Float[NDArray, " n"]) -> Float[NDArray, " n"]:
    """Minus the log of the chance that a Gaussian's log density is this far below its peak."""
    shape, drops = size / 2, np.maximum(drops, 0)
    tails = special.gammaincc(shape, drops)
    depths, is_far = -np.log(np.maximum(tails, 1e-300)), tails < 1e-290
    # Past the range of floats, the start of the tail's continued fraction takes over.
    far = drops[is_far]
    fraction = far + 1 - shape + (shape - 1) / (far + 3 - shape)
    depths[is_far] = far - shape * np.log(far) + special.gammaln(shape) + np.log(fraction)
    return depths
