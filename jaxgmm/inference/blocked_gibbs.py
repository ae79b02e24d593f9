"""Blocked Gibbs sampling: all labels given the parameters, then the parameters given the labels."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxgmm.inference.kernel import Info
from jaxgmm.inference.sampler import Sampler, prior_of
from jaxgmm.inference.swaps import propose_swap
from jaxgmm.model import rows
from jaxgmm.model.allocation import Drawn
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import Arithmetic, rounding_error
from jaxgmm.model.prior import Hyper
from jaxgmm.model.problem import Problem
from jaxgmm.numerics import random


class GibbsState(NamedTuple):
    parameters: Parameters
    hyper: Hyper


@dataclass(frozen=True)
class BlockedGibbs(Sampler):
    """Blocked Gibbs. `info` holds the parameters that entered the step, with their scores."""

    def first_state(self, key: random.Key, parameters: Parameters, problem: Problem) -> GibbsState:
        return GibbsState(parameters, prior_of(problem).initial)

    def advance(
        self, key: random.Key, state: GibbsState, problem: Problem, arithmetic: Arithmetic
    ) -> tuple[GibbsState, Info]:
        prior, old = prior_of(problem), state.parameters
        statistics, log_likelihood = rows.pass_over_rows(
            self.structure, arithmetic, old, problem, Drawn(key)
        )
        counts = statistics.counts
        students = self.students(problem, state.hyper, statistics) if self.keep_students else None
        noise = self.draw_noise(key, prior, old, counts)
        hyper = self.draw_hyper(noise, prior, state.hyper, old, counts)
        if problem.swappable is not None:
            statistics, _ = propose_swap(self.structure, key, problem, hyper, statistics)
            noise = self.draw_noise(
                random.derive(key, random.Stream.AGAIN), prior, old, statistics.counts
            )
        new = self.draw_parameters(noise, problem, hyper, statistics)
        error = rounding_error(self.structure, arithmetic, problem, new, statistics)
        return GibbsState(new, hyper), Info(old, log_likelihood, counts, error, students)
