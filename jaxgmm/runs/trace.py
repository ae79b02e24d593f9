"""A sampling run's state: all that is needed to describe it, or to go on."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.kernels.gibbs import Draw
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.target import Marginal, Modes, Moves
from jaxgmm.numerics.arrays import concatenate, take
from jaxgmm.runtime.driver import Checkpoint, Outcome
from jaxgmm.search.chains import Agreement


class Trace(NamedTuple):
    draws: Draw
    """Leaves are `[chain, draw, ...]`."""
    checkpoint: Checkpoint
    thin: int
    agreement: Agreement | None = None
    modes: Modes | None = None
    init: Parameters | None = None
    """The user's start, whose order the components keep."""
    marginal: Marginal | None = None
    warm_at: int | None = None
    """The step at which the warm-up ends, once the moves have been chosen."""
    work: float = 0.0
    """What the rounds of an automatic run have been granted so far."""
    rival_needs: float | None = None
    """The work to converge that was last estimated with `marginal` switched the other way."""

    @property
    def n_draws(self) -> int:
        return self.draws.log_likelihood.shape[1]

    @property
    def moves(self) -> Moves:
        return Moves(self.modes, self.marginal)

    def extended(self, outcome: Outcome) -> "Trace":
        checkpoint, new = outcome
        draws = concatenate([self.draws, new], axis=1) if self.n_draws else new
        return self._replace(draws=draws, checkpoint=checkpoint)

    def thinned(self, factor: int, n_draws: int) -> "Trace":
        """The latest `n_draws` of every `factor`-th draw."""
        kept = self.n_draws - 1 - factor * np.arange(n_draws)[::-1]
        draws = take(self.draws, (slice(None), kept))
        return self._replace(draws=draws, thin=self.thin * factor)


def no_draws(record: Draw, n_chains: int) -> Draw:
    return jax.tree.map(lambda leaf: np.empty((n_chains, 0, *leaf.shape), leaf.dtype), record)


class Latest:
    """Remembers how far a run has come, for when Ctrl-C stops it."""

    def __init__(self) -> None:
        self.get: Callable[[], Trace] | None = None

    def report(self, get: Callable[[], Trace]) -> None:
        self.get = get

    def with_draws(self) -> Trace | None:
        trace = self.get and self.get()
        return trace if trace and trace.n_draws else None
