"""Proposals that move whole components, which the steps of a climb cannot.

A move takes an empty component, or frees one by a merge, and gives it half of another component
(Ueda et al., 2000) or a spot where the rows are denser than the mixture says. Where a
covariance has few rows for its entries, each row holds its own component, so a move can also lend
doubtful rows to their second choice.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import entr, logsumexp

from jaxgmm.data.columns import Columns
from jaxgmm.data.table import Table
from jaxgmm.kernels.em import EMState
from jaxgmm.model.parameters import DEAD, Parameters
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import pieces, stack, take
from jaxgmm.search.policy import N_NEIGHBOURS, N_SITES
from jaxgmm.shapes import Bool, Float, Int, NDArray

_EMPTY = -1e4


def is_empty(states: EMState) -> Bool[NDArray, "... K"]:
    """Living components that hold less than half a row."""
    return states.parameters.alive & (states.counts < 0.5)


class Sites(NamedTuple):
    """The rows, and small Gaussians that are each fitted to the neighbours of one of them."""

    rows: Float[NDArray, "N D"]
    log_weights: Float[NDArray, " M"]
    means: Float[NDArray, "M D"]
    variances: Float[NDArray, "M D"]

    @classmethod
    def of(cls, rows: Table, columns: Columns, rng: np.random.Generator) -> "Sites":
        x = np.nan_to_num(columns.units.standardise(rows.values))
        weights = rows.row_weights
        chosen = x[rng.permutation(len(x))[:N_SITES]]
        count = min(max(len(x) // 16, 4), N_NEIGHBOURS, len(x))
        distances = (x**2).sum(1) - 2 * chosen @ x.T
        near = np.argpartition(distances, count - 1, axis=1)[:, :count]
        masses = weights[near].sum(1)
        shares = (weights[near] / masses[:, None])[..., None]
        means = (shares * x[near]).sum(1)
        variances = (shares * (x[near] - means[:, None]) ** 2).sum(1)
        variances += columns.resolution**2 / 12
        return cls(x, np.log(masses / weights.sum()), means, variances)


class Moves:
    """The moves from one optimum."""

    def __init__(
        self, structure: Structure, state: EMState, sites: Sites, rng: np.random.Generator
    ) -> None:
        self.structure, self.sites, self.rng = structure, sites, rng
        self.empty = np.flatnonzero(is_empty(state))
        self.occupied = np.flatnonzero(state.parameters.alive & ~is_empty(state))
        log_weights = np.where(state.parameters.alive, _EMPTY, DEAD)
        log_weights[self.occupied] = np.log(state.counts[self.occupied] / state.counts.sum())
        self.parameters = state.parameters._replace(log_weights=log_weights)
        assert state.hyper is not None
        n_columns = sites.rows.shape[1]
        self.dof = state.hyper.dof + structure.pool_counts(state.counts, n_columns)
        usual_count = np.median(state.counts[self.occupied]) if len(self.occupied) else 0
        self.holds_rows = not self.structure.is_tied and usual_count < 2 * structure.n_features(
            n_columns
        )

    def propose(
        self, count: int, stride: int, may_empty: bool, may_rearrange: bool
    ) -> Parameters | None:
        """Moves that fill empty components, and those allowed of the other two kinds."""
        can_merge = len(self.occupied) > 1
        kinds: list[Callable[..., None]] = [partial(self._fill, stride)]
        kinds *= bool(len(self.empty) or (may_rearrange and can_merge))
        kinds += [self._empty] * (may_empty and can_merge)
        kinds += [self._lend] * bool(may_rearrange and can_merge and self.holds_rows)
        kinds *= bool(len(self.occupied))  # noise can take every row
        kinds += [self._relocate] * bool(may_rearrange and self.parameters.family.n_backgrounds)
        if not kinds:
            return None
        turns = self.rng.permutation(
            np.resize(self.occupied if len(self.occupied) else self.empty, count)
        )
        proposals = []
        for position, turn in enumerate(turns):
            proposal = jax.tree.map(np.array, self.parameters)
            kinds[position % len(kinds)](proposal, position // len(kinds), turn)
            proposals.append(proposal)
        return stack(proposals)

    def _empty(self, proposal: Parameters, number: int, _: int) -> None:
        # The surest merges together, then ever fewer, and then single ones further down the list.
        size = len(self.occupied) // 2 >> number
        taken: set[int] = set()
        for _ in range(max(size, 1)):
            self._merge(proposal, taken, 0 if size else self.rng.geometric(0.4))

    def _fill(self, stride: int, proposal: Parameters, number: int, in_turn: int) -> None:
        """Of every four: the likeliest splits, the likeliest births, and two splits by lot."""
        is_greedy, taken = number % 4 < 2, set[int]()
        size = max(stride, len(self.empty) // 2) if number < 2 else 1
        for move in range(size):
            skip = 0 if number < 2 else self.rng.geometric(0.5) - 1
            targets = self._dense_sites if number % 4 == 1 else self._wide_components
            targets = [(site, k) for site, k in targets if k not in taken] if is_greedy else []
            site, parent = targets[min(skip, len(targets) - 1)] if targets else (None, in_turn)
            if move < len(self.empty):
                freed = int(self.empty[move])
            else:
                # The merge spares the parent, unless that leaves no pair.
                taken |= {parent} if len(self.occupied) > 2 and number % 4 < 3 else set()
                if (pair := self._merge(proposal, taken, skip)) is None:
                    return
                parent, freed = pair[0] if parent in pair else parent, pair[1]
            taken.add(parent)
            if site is None:
                self._split(proposal, parent, freed)
            else:
                self._birth(proposal, site, freed)

    def _relocate(self, proposal: Parameters, number: int, in_turn: int) -> None:
        """Leave a component's rows to the background, which needs no merge."""
        sites = self._dense_sites
        self._birth(proposal, sites[min(self.rng.geometric(0.1), len(sites)) - 1][0], in_turn)

    def _lend(self, proposal: Parameters, number: int, _: int) -> None:
        """Widen covariances as if they held these rows too, so that the next step is impartial."""
        rows, takers = take(self._doubtful, slice(round(2 ** self.rng.uniform(0, 4.5))))
        for k in np.unique(takers).tolist():
            added = self._outer(self.sites.rows[rows[takers == k]] - proposal.means[k]).sum(0)
            added *= self.structure.multiplicity(proposal.means.shape[1]) / self.dof[k]
            covariance = self.structure.covariance(proposal.whitener[k])
            self._set_covariance(proposal.whitener, [k], covariance + added)

    def _merge(self, proposal: Parameters, taken: set[int], skip: int) -> tuple[int, int] | None:
        def allowed() -> Iterator[tuple[int, int]]:
            return (pair for pair in self._pairs if taken.isdisjoint(pair))

        pairs = [pair for pair, _ in zip(allowed(), range(skip + 1), strict=False)]
        if not pairs:
            return None
        both, log_weights = list(pairs[-1]), proposal.log_weights
        means, whitener = proposal.means, proposal.whitener
        total = np.logaddexp(*log_weights[both])
        shares = np.exp(log_weights[both] - total)
        centre = shares @ means[both]
        if not self.structure.is_tied:
            spreads = self.structure.covariance(whitener[both]) + self._outer(means[both] - centre)
            self._set_covariance(whitener, both[:1], np.tensordot(shares, spreads, 1))
        means[both[0]], log_weights[both] = centre, [total, _EMPTY]
        taken.update(both)
        return pairs[-1]

    def _split(self, proposal: Parameters, parent: int, freed: int) -> None:
        """Two halves that together keep the mean and the covariance."""
        structure, log_weights = self.structure, proposal.log_weights
        means, whitener = proposal.means, proposal.whitener
        root = structure.root(whitener[parent % len(whitener)])
        # A few rounds of the power method lean a random direction towards the longest axis.
        direction = self.rng.normal(size=means.shape[1])
        for _ in range(self.rng.integers(1, 9)):
            direction = structure.whiten(root.T, structure.whiten(root, direction))
            direction /= np.linalg.norm(direction)
        step, both = 0.8 * structure.whiten(root, direction), [parent, freed]
        means[both] = means[parent] + [step, -step]
        log_weights[both] = log_weights[parent] - np.log(2)
        if not self.structure.is_tied:
            whitener[freed] = whitener[parent]
            covariance = structure.covariance(whitener[parent]) - self._outer(step)
            self._set_covariance(whitener, both, covariance)

    def _birth(self, proposal: Parameters, site: int, freed: int) -> None:
        proposal.log_weights[freed] = self.sites.log_weights[site]
        proposal.means[freed] = self.sites.means[site]
        if not self.structure.is_tied:
            variances = self.structure.average_columns(self.sites.variances[site])
            proposal.whitener[freed] = self.structure.from_diagonal(variances**-0.5)

    def _outer(self, offsets: Float[NDArray, "... D"]) -> NDArray:
        return self.structure.average_columns(self.structure.outer(offsets, offsets))

    def _set_covariance(self, whitener: NDArray, components: list[int], value: NDArray) -> None:
        """A hair wider, as the sum of a vast term and a small one can round to a singular one."""
        hair = self.structure.from_diagonal(1e-12 * self.structure.diagonal(value))
        whitener[components] = self.structure.whitener(value + hair)

    @cached_property
    def _log_volumes(self) -> Float[NDArray, " K"]:
        means, whitener = self.parameters.means, self.parameters.whitener
        logs = -np.log(self.structure.diagonal(whitener)).mean(-1) * means.shape[1]
        return np.broadcast_to(logs, len(means))

    @cached_property
    def _wide_components(self) -> list[tuple[int | None, int]]:
        """By what a split would gain, were the halves as narrow as a usual component."""
        volumes = self._log_volumes[self.occupied]
        gains = np.maximum(volumes - np.median(volumes), 0) + 0.01
        order = np.argsort(-np.log(gains) - self.parameters.log_weights[self.occupied])
        return [(None, k) for k in self.occupied[order].tolist()]

    @cached_property
    def _dense_sites(self) -> Sequence[tuple[int, int]]:
        """Each with the component that holds it, by how far it outdoes the mixture's density."""
        joint = (
            self.parameters.log_weights
            - self._log_volumes
            - squared_distances(self.structure, self.parameters, self.sites.means) / 2
        )
        own = self.sites.log_weights - np.log(self.sites.variances).sum(1) / 2
        # A background's density is about that of the sparser sites.
        floor = np.quantile(own, 0.1) if self.parameters.family.n_backgrounds else -np.inf
        order = np.argsort(np.logaddexp(logsumexp(joint, 1), floor) - own)
        return list(zip(order.tolist(), joint.argmax(1)[order].tolist(), strict=True))

    @cached_property
    def _doubtful(self) -> tuple[Int[NDArray, " N"], Int[NDArray, " N"]]:
        """Rows and their second choices, by how little they would lose there once taken in."""
        distances = squared_distances(self.structure, self.parameters, self.sites.rows)
        peaks = self.parameters.log_weights - self._log_volumes
        is_own = (peaks - distances / 2).argmax(1)[:, None] == np.arange(len(peaks))
        taken_in = peaks - distances / (1 + ~is_own * distances / self.dof) / 2
        others = np.where(is_own, -np.inf, taken_in)
        order = np.argsort(taken_in[is_own] - others.max(1))
        return order, others.argmax(1)[order]

    @cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        """The heavier first; alternately by least loss from merging, and by greatest overlap."""
        log_weights = self.parameters.log_weights
        by_weight = self.occupied[np.argsort(-log_weights[self.occupied])]
        a, b = (by_weight[side] for side in np.triu_indices(len(by_weight), 1))
        one_way = np.sqrt(squared_distances(self.structure, self.parameters, self.parameters.means))
        distances = one_way[a, b] * one_way[b, a]
        total = np.logaddexp(log_weights[a], log_weights[b])
        share = np.exp(log_weights[a] - total)
        mixing = (entr(share) + entr(1 - share)) * -np.expm1(-distances / 8)
        loss = np.exp(total) * (np.log1p(share * (1 - share) * distances) / 2 - mixing)
        both = np.stack([np.argsort(loss), np.argsort(distances)], axis=1)[: 4 * len(by_weight)]
        return list(
            dict.fromkeys(zip(a[both.ravel()].tolist(), b[both.ravel()].tolist(), strict=True))
        )


def squared_distances(
    structure: Structure, parameters: Parameters, points: Float[NDArray, "M D"]
) -> Float[NDArray, "M K"]:
    """From each component, in its own metric."""
    means, whitener = parameters.means, parameters.whitener

    def of_part(part: slice) -> Float[NDArray, "m K"]:
        return (structure.whiten_each(whitener, points[part].T - means[..., None]) ** 2).sum(1).T

    return np.concatenate([of_part(part) for part in pieces((len(points), means.size), 2**20)])
