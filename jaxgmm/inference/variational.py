"""Variational Bayes, whose objective bounds the posterior mass of the optimum that it climbs to.

The likelihood is unbounded, so the more thoroughly it is searched, the worse the answer. This
bound is the log marginal of the expected statistics plus the memberships' entropy. It holds for
any memberships, so the steps that find them need not be exact.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jaxgmm.inference.em import EMState, Update
from jaxgmm.inference.momentum import MomentumEM
from jaxgmm.model import conjugate, hyper_modes
from jaxgmm.model.conjugate import Conditional
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import DEAD, Parameters
from jaxgmm.model.prior import Hyper
from jaxgmm.model.problem import Problem
from jaxgmm.model.rows import Totals
from jaxgmm.model.statistics import complete_log_likelihood
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import take
from jaxgmm.numerics.special import digamma, log_gamma
from jaxgmm.shapes import Array, Float

_NEGLIGIBLE_COUNT = 1e-3
_AMPLE_ROWS, _FEWEST_ROWS = 10, 4
"""For each column of a covariance, and one more."""


@dataclass(frozen=True)
class Variational(MomentumEM):
    """A state's parameters score rows as the variational posterior does: they hold its expected
    precisions, and its uncertainty lowers their log weights. `estimate` gives a mixture.
    Its `log_likelihood` is the normaliser of the memberships."""

    def first_state(self, key: random.Key, parameters: Parameters, problem: Problem) -> EMState:
        state = super().first_state(key, parameters, problem)
        return state._replace(entropy=np.zeros((), parameters.means.dtype))

    def update(self, totals: Totals, state: EMState, problem: Problem) -> Update:
        structure, prior, fixed = self.structure, problem.prior, problem.fixed
        assert prior is not None and state.hyper is not None
        statistics, old = totals.statistics, state.parameters
        counts = statistics.counts
        used = counts > _NEGLIGIBLE_COUNT
        # A start's parameters do not lean on the prior, so the first step goes the whole way.
        learned = hyper_modes.climb(
            structure, prior, state.hyper, old, used, counts, state.n_iter > 0
        )
        hyper = learned._replace(concentration=prior.initial.concentration)  # never learned here
        bound = conjugate.log_marginal(structure, prior, hyper, fixed, statistics)
        bound += hyper_modes.log_mass(structure, prior, hyper, counts)
        entropy = totals.log_normaliser + problem.data.log_volume
        entropy -= complete_log_likelihood(structure, old, statistics)
        bound += entropy - problem.data.log_volume
        if fixed.log_weights is None:
            total = hyper.concentration.sum()
            logs = log_gamma(jnp.r_[total, total + counts.sum(), hyper.concentration])
            bound += logs[0] - logs[1:].sum()
        posterior = conjugate.update(structure, prior, hyper, fixed, statistics)
        new = conjugate.expected(structure, posterior, fixed)
        new = new._replace(log_weights=self._log_weights(posterior, hyper, fixed))
        return Update(new, learned, totals.log_normaliser, bound, bound - state.objective, entropy)

    def settled(self, ahead: Parameters, problem: Problem) -> Parameters:
        return ahead.replace_fixed(problem.fixed._replace(log_weights=None))

    def _log_weights(self, posterior: Conditional, hyper: Hyper, fixed: Parameters) -> Array:
        n_columns, logs = posterior.mean.shape[1], fixed.log_weights
        if logs is None:
            masses = jnp.maximum(posterior.concentration, 1e-3)
            logs = digamma(masses) - jnp.log(masses.sum())
        doubt = n_columns * posterior.mean_variance
        if fixed.whitener is None:
            gaps = conjugate.log_determinant_gap(self.structure, posterior.dof, n_columns)
            doubt += self.structure.multiplicity(n_columns) * gaps
        # Capped, so that a component without rows is not mistaken for a dead one.
        return jnp.where(hyper.alive, logs - jnp.minimum(doubt / 2, 1e4), DEAD)


def estimate(structure: Structure, states: EMState, problem: Problem) -> Parameters:
    """The regularised estimate of each run, on the host.

    It is the variational posterior's mean; but where nearly all covariances have plenty of rows,
    all but the poorest are left as their rows give them, spread over their intervals.
    """
    hyper, (_, means, whitener) = states.hyper, states.parameters
    prior, fixed = problem.prior, problem.fixed
    assert hyper is not None and prior is not None
    width = structure.width(means.shape[-1])
    sizes = structure.pool_counts(states.counts.T, means.shape[-1]).T
    dof = hyper.dof[:, None] + sizes
    of_scales = whitener / structure.expand(np.sqrt(dof))
    whitener = of_scales * structure.expand(np.sqrt(np.clip(dof - width - 1, 1, None)))
    is_ample = sizes >= _AMPLE_ROWS * (width + 1)
    n_groups = (structure.pool_components(hyper.alive.T) > 0).sum(0)
    for run in np.flatnonzero(is_ample.sum(1) >= 0.8 * n_groups) if fixed.whitener is None else ():
        own = take(hyper, run)
        priors = conjugate.prior_scales(structure, own) + 0 * whitener[run]
        if fixed.means is None:  # the mean's pull towards its prior also widens the scale
            offsets = means[run] - prior.mean
            pulls = own.mean_precision * (states.counts[run] >= 1)
            priors += structure.pool(structure.outer(pulls[:, None] * offsets, offsets))
        # Where the prior is nearly all of a variance, taking it away would leave only noise.
        has_rest = structure.least_ratio(of_scales[run], structure.whitener(priors)) > 1.05
        groups = has_rest & (sizes[run] >= _FEWEST_ROWS * (width + 1))
        scatters = structure.covariance(of_scales[run, groups]) - priors[groups]
        whitener[run, groups] = structure.whitener(scatters / structure.expand(sizes[run, groups]))
    return Parameters(mixture_weights(states), means, whitener).with_fixed_in_each(fixed)


def mixture_weights(states: EMState) -> Float[Array, "C K"]:
    """The logs of each run's shares of the rows, kept above zero; on the host."""
    assert states.hyper is not None
    masses = states.counts + np.minimum(states.hyper.concentration, 1)
    return np.where(states.hyper.alive, np.log(masses / masses.sum(1)[:, None]), DEAD)
