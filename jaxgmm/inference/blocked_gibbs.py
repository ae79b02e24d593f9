"""Blocked Gibbs sampling: all labels given the parameters, then the parameters given the labels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxgmm.inference.jumps import maybe_jump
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
from jaxgmm.shapes import Array, Int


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

        def draw_labels(key: random.Key, parameters: Parameters) -> tuple[Statistics, Array]:
            return rows.pass_over_rows(structure, arithmetic, parameters, problem, Drawn(key))

        statistics, log_likelihood = draw_labels(key, old)
        counts = statistics.counts
        students = self.students(problem, state.hyper, statistics) if self.keep_students else None
        hyper = draw_concentration(key, prior, state.hyper, counts)
        noise = self.draw_noise(key, prior, hyper, old, counts)
        hyper = self.draw_hyper(noise, prior, hyper, old, counts)
        if problem.modes is not None or problem.kinds is not None:
            statistics, _ = maybe_jump(
                structure,
                key,
                problem,
                hyper,
                state.n_sweeps,
                (statistics, log_likelihood),
                draw_labels,
            )
            statistics, _ = maybe_swap(structure, key, problem, hyper, statistics)
            noise = self.draw_noise(
                random.derive(key, random.Stream.AGAIN), prior, hyper, old, statistics.counts
            )
        new = self.draw_parameters(noise, problem, hyper, statistics)
        error = rounding_error(structure, arithmetic, problem, new, statistics)
        return GibbsState(new, hyper, state.n_sweeps + 1), Info(
            old, log_likelihood, counts, error, students
        )
