"""Ways to reach the best mode that jaxgmm does not use, for `modes` to compare with its own.

Each is a generator. It yields, after every stretch of work, the log-likelihoods of the chains that
it would hand to the user.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import special

import jaxgmm as gm
from jaxgmm.kernels.blocked import BlockedSweep
from jaxgmm.model.statistics import Statistics, complete_log_likelihood, log_peaks
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.rows.allocation import Drawn
from jaxgmm.rows.arithmetic import SINGLE
from jaxgmm.rows.passes import pass_over_rows

POPULATION = 64
HOTTEST = 0.5
"""With about 10,000 rows, neighbours 1% apart exchange often, so 64 chains reach this far."""
SWEEPS = 5

Progress = Iterator[np.ndarray]


def plain_gibbs(x: np.ndarray, n_components: int, seed: int) -> Progress:
    chains = _Chains(x, n_components, 8, seed)
    while True:
        yield chains.advance(np.ones(8))[1]


def tempering(x: np.ndarray, n_components: int, seed: int) -> Progress:
    """One ladder of temperatures, of which only the coldest chain has to arrive."""
    chains = _Chains(x, n_components, POPULATION, seed)
    powers = np.geomspace(1, HOTTEST, POPULATION)
    for turn in itertools.count():
        energies, log_likelihoods = chains.advance(powers)
        yield log_likelihoods[:1]
        cold = np.arange(turn % 2, POPULATION - 1, 2)
        gain = (powers[cold] - powers[cold + 1]) * (energies[cold + 1] - energies[cold])
        cold = cold[-chains.rng.exponential(size=len(cold)) < gain]
        order = np.arange(POPULATION)
        order[cold], order[cold + 1] = cold + 1, cold
        chains.states = take(chains.states, order)


def resampling(x: np.ndarray, n_components: int, seed: int) -> Progress:
    """Cool a population and resample it by weight. Each new attempt cools half as fast."""
    for attempt in itertools.count():
        chains = _Chains(x, n_components, POPULATION, (seed, attempt))
        powers = np.r_[np.geomspace(HOTTEST, 1, 8 << attempt), 1, 1]
        for power, following in itertools.pairwise(powers):
            energies, log_likelihoods = chains.advance(np.full(POPULATION, power))
            yield log_likelihoods[:8]
            chances = special.softmax((following - power) * energies)
            chains.states = take(
                chains.states, chains.rng.choice(POPULATION, POPULATION, p=chances)
            )


class _Chains:
    """Blocked Gibbs from k-means++ seeds, with the rows' and labels' density raised to a power."""

    def __init__(self, x: np.ndarray, n_components: int, count: int, seed: Any) -> None:
        self.kernel, self.rng = gm.BlockedGibbs(n_components), np.random.default_rng(seed)
        self.data = self.kernel.prepare(x, n_chains=count)
        with jax.enable_x64(True):
            self.states = jax.device_get(_start(self.kernel, self._keys(count), self.data))

    def advance(self, powers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density of rows and labels, and the log-likelihood if the power is 1."""
        with jax.enable_x64(True):
            result = _sweeps(self.kernel, self._keys(len(powers)), self.states, powers, self.data)
        self.states, (energies, log_likelihoods) = jax.device_get(result)
        return energies[:, -1], np.where(powers == 1, log_likelihoods[:, -1], -np.inf)

    def _keys(self, count: int) -> np.ndarray:
        return self.rng.integers(2**32, size=(count, 2), dtype=np.uint32)


@partial(jax.jit, static_argnums=0)
def _start(kernel: gm.BlockedGibbs, keys: Any, data: Any) -> Any:
    return jax.vmap(kernel.init, (0, None))(keys, data)


@partial(jax.jit, static_argnums=0)
def _sweeps(kernel: gm.BlockedGibbs, keys: Any, states: Any, powers: Any, data: Any) -> Any:
    structure, model, gibbs = kernel.structure, data.target.model, BlockedSweep()

    def sweep(key: Any, power: Any, state: Any, turn: Any) -> tuple[Any, Any]:
        key, old = random.offset_key(key, turn), state.parameters
        # A power of a Gaussian is a wider Gaussian, with another weight.
        wide = old._replace(whitener=old.whitener * power**0.5)
        shift = power * log_peaks(structure, old) - log_peaks(structure, wide)
        wide = wide._replace(log_weights=wide.log_weights + shift)
        drawn, log_likelihood, *_ = pass_over_rows(data.target, SINGLE, wide, Drawn(key))
        scaled = Statistics(
            power * drawn.counts, power * drawn.masses, drawn.means, power * drawn.scatter
        )
        variates = gibbs.draw_variates(key, model, state.hyper, old, scaled)
        hyper = gibbs.draw_hyper(variates, model, state.hyper, old, scaled.counts)
        new = gibbs.draw_parameters(variates, model, hyper, scaled, old)
        energy = complete_log_likelihood(structure, new, drawn)
        return state._replace(parameters=new, hyper=hyper), (energy, log_likelihood)

    def chain(key: Any, state: Any, power: Any) -> Any:
        return jax.lax.scan(partial(sweep, key, power), state, np.arange(SWEEPS))

    return jax.vmap(chain)(keys, states, powers)
