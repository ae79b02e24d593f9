"""Blocked Gibbs sampling: all labels given the parameters, then the parameters given the labels."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.kernels.algorithm import Info, Traits
from jaxgmm.kernels.gibbs import Sweep
from jaxgmm.kernels.jumps import Labelling, jump_is_due, maybe_jump
from jaxgmm.kernels.marginal.move import Tally, move
from jaxgmm.kernels.rescaling import maybe_rescale
from jaxgmm.kernels.swaps import choose_swap
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select, take
from jaxgmm.numerics.batching import any_in_batch
from jaxgmm.rows.allocation import Drawn
from jaxgmm.rows.arithmetic import Arithmetic, Needs
from jaxgmm.rows.passes import census, pass_over_rows
from jaxgmm.rows.rounding_bound import rounding_error
from jaxgmm.shapes import Array, Int


class GibbsState(NamedTuple):
    parameters: Parameters
    hyper: Hyper
    n_sweeps: Int[Array, ""]
    tally: Tally | None = None
    """Summed over the moves that sum the labels out, if the target has any."""


@dataclass(frozen=True, kw_only=True)
class BlockedSweep(Sweep):
    """`info` holds the parameters from which the labels were drawn, with their scores."""

    state_type = GibbsState

    @property
    def traits(self) -> Traits:
        return Traits("blocked", Needs(mixed_size=2**14), can_jump=True, can_sum_labels=True)

    def init(self, key: random.Key, parameters: Parameters, target: Target) -> GibbsState:
        return GibbsState(parameters, target.model.first_hyper, np.int32(0))

    def step(
        self, key: random.Key, state: GibbsState, target: Target, arithmetic: Arithmetic
    ) -> tuple[GibbsState, Info]:
        state, move_error = self.move_marginally(key, state, target, arithmetic)
        now = maybe_rescale(
            key, (state.parameters, state.hyper), state.n_sweeps, target, arithmetic
        )
        state = state._replace(parameters=now[0], hyper=now[1])
        model, old = target.model, self.move_family(key, state, target, arithmetic)
        totals = pass_over_rows(target, arithmetic, old, Drawn(key))
        counts = totals.statistics.counts
        kept = old._replace(family=old.family.draw(key, totals.family_sums, counts))
        statistics, hyper, kept, is_stale = self.relabel(
            key, state, target, arithmetic, totals.statistics, kept
        )
        hyper = model.weights.learn(key, hyper, statistics.counts)
        hyper = select(is_stale, hyper, self.draw_dof(key, model, hyper, old, counts))
        kept = kept._replace(groups=model.weights.learn_groups(key, statistics, kept.groups))
        variates = self.draw_variates(key, model, hyper, kept, statistics)
        hyper = select(is_stale, hyper, self.draw_hyper(variates, model, hyper, old, counts))
        new = self.draw_parameters(variates, model, hyper, statistics, kept)
        error = jnp.maximum(rounding_error(target, arithmetic, new, statistics, old), move_error)
        predictive = self.predictive(model, hyper, statistics)
        info = Info(old, totals.log_likelihood, counts, error, predictive)
        return GibbsState(new, hyper, state.n_sweeps + 1, state.tally), info

    def move_marginally(
        self, key: random.Key, state: GibbsState, target: Target, arithmetic: Arithmetic
    ) -> tuple[GibbsState, Array]:
        """Also gives the move's rounding error."""
        if (tuned := target.moves.marginal) is None:
            return state, 0.0
        turn, rest = divmod(state.n_sweeps, tuned.interval)
        is_jump = turn % tuned.moves_in_cycle.sum(dtype=np.int32) >= tuned.moves_in_cycle[0]
        stay = state, jnp.zeros_like(state.hyper.dof)

        def go() -> tuple[GibbsState, Array]:
            own_key = random.sibling_key(key, random.Sibling.MARGINAL)
            new = move(own_key, state.parameters, state.hyper, target, arithmetic, is_jump)
            tally = jax.tree.map(jnp.add, state.tally, new.tally)
            moved = GibbsState(new.parameters, new.hyper, state.n_sweeps, tally)
            return select(rest == 0, (moved, new.rounding_error), stay)

        return lax.cond(any_in_batch(rest == 0), go, lambda: stay)

    def move_family(
        self, key: random.Key, state: GibbsState, target: Target, arithmetic: Arithmetic
    ) -> Parameters:
        old, own_key = state.parameters, random.sibling_key(key, random.Sibling.FAMILY_MOVE)
        if not (interval := old.family.move_interval):
            return old
        rows, fixed = census(target, arithmetic, old, own_key), target.model.components.fixed.family
        is_due = any_in_batch((state.n_sweeps + 1) % interval == 0)
        return old._replace(
            family=lax.cond(
                is_due, lambda: old.family.move(own_key, rows, fixed), lambda: old.family
            )
        )

    def relabel(
        self,
        key: random.Key,
        state: GibbsState,
        target: Target,
        arithmetic: Arithmetic,
        drawn: Statistics,
        kept: Parameters,
    ) -> tuple[Statistics, Hyper, Parameters, Array]:
        """Try the jumps and swaps that are due, and say whether any were.

        They integrate the parameters out, so the prior cannot learn from those in the same sweep.
        """

        def draw_labels(key: random.Key, mode: Parameters) -> Labelling:
            return pass_over_rows(target, arithmetic, mode, Drawn(key)).statistics, None

        hyper, n_sweeps = state.hyper, state.n_sweeps
        (statistics, _), hyper = maybe_jump(
            key, target, hyper, n_sweeps, (drawn, None), draw_labels
        )
        current, is_stale = (statistics, hyper, kept), jump_is_due(target, n_sweeps)
        if (order := choose_swap(key, target.model, hyper, statistics, kept)) is None:
            return *current, is_stale
        is_due = n_sweeps % 2 == 1
        swapped = take(statistics, order), hyper.reordered(order), kept.of_components(order)
        statistics, hyper, kept = select(is_due, swapped, current)
        return statistics, hyper, kept, is_stale | is_due
