"""Blocked Gibbs sampling: all labels given the parameters, then the parameters given the labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxgmm.inference.jumps import Labelling, jump_is_due, maybe_jump
from jaxgmm.inference.kernel import Info
from jaxgmm.inference.sampler import Sampler, prior_of
from jaxgmm.inference.swaps import maybe_swap
from jaxgmm.model import rows
from jaxgmm.model.allocation import Drawn
from jaxgmm.model.hyper import draw_concentration
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import Arithmetic, rounding_error
from jaxgmm.model.prior import Hyper
from jaxgmm.model.problem import Problem
from jaxgmm.model.statistics import Statistics
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select
from jaxgmm.shapes import Array, Bool, Int


class GibbsState(NamedTuple):
    parameters: Parameters
    hyper: Hyper
    n_sweeps: Int[Array, ""]


@dataclass(frozen=True)
class BlockedGibbs(Sampler):
    """Blocked Gibbs. `info` holds the parameters that entered the step, with their scores."""

    method = "blocked"
    state_type = GibbsState

    def first_state(self, key: random.Key, parameters: Parameters, problem: Problem) -> GibbsState:
        return GibbsState(parameters, prior_of(problem).initial, np.int32(0))

    def advance(
        self, key: random.Key, state: GibbsState, problem: Problem, arithmetic: Arithmetic
    ) -> tuple[GibbsState, Info]:
        structure, prior, old = self.structure, prior_of(problem), state.parameters

        def draw_labels(key: random.Key, parameters: Parameters) -> rows.Totals:
            return rows.pass_over_rows(structure, arithmetic, parameters, problem, Drawn(key))

        drawn, log_likelihood, _ = draw_labels(key, old)
        statistics, hyper, is_stale = self._relabel(
            key, state, problem, drawn, lambda key, mode: (draw_labels(key, mode).statistics, None)
        )
        hyper = draw_concentration(key, prior, hyper, statistics.counts)
        hyper = select(is_stale, hyper, self.draw_dof(key, prior, hyper, old, drawn.counts))
        noise = self.draw_noise(key, prior, hyper, old, statistics.counts)
        hyper = select(is_stale, hyper, self.draw_hyper(noise, prior, hyper, old, drawn.counts))
        new = self.draw_parameters(noise, problem, hyper, statistics)
        error = rounding_error(structure, arithmetic, problem, new, statistics)
        students = self.students(problem, hyper, statistics)
        info = Info(old, log_likelihood, drawn.counts, error, students)
        return GibbsState(new, hyper, state.n_sweeps + 1), info

    def _relabel(
        self,
        key: random.Key,
        state: GibbsState,
        problem: Problem,
        drawn: Statistics,
        draw_labels: Callable[[random.Key, Parameters], Labelling],
    ) -> tuple[Statistics, Hyper, Bool[Array, ""]]:
        """Try the jumps and swaps that are due, and say whether any were.

        They integrate the parameters out, so the prior cannot learn from those in the same sweep.
        """
        structure, (_, hyper, n_sweeps) = self.structure, state
        (statistics, _), hyper = maybe_jump(
            structure, key, problem, hyper, n_sweeps, (drawn, None), draw_labels
        )
        *swapped, _ = maybe_swap(structure, key, problem, hyper, statistics)
        swap_is_due = problem.kinds is not None and n_sweeps % 2 == 1
        statistics, hyper = select(swap_is_due, swapped, [statistics, hyper])
        return statistics, hyper, swap_is_due | jump_is_due(problem, n_sweeps)
