"""Variational Bayes, whose objective bounds the posterior mass of the optimum that it climbs to.

The likelihood is unbounded, so the more thoroughly it is searched, the worse the answer. This
bound is the log marginal of the expected statistics plus the memberships' entropy. It holds for
any memberships, so the steps that find them need not be exact.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jaxgmm.kernels.algorithm import Traits
from jaxgmm.kernels.em import EMState, Update
from jaxgmm.kernels.momentum import MomentumEM
from jaxgmm.model import conjugate, groups, hyper_modes, wishart
from jaxgmm.model.conjugate import Conditional
from jaxgmm.model.constraint import Constraint
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import DEAD, Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import complete_log_likelihood
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import stored, take
from jaxgmm.rows.arithmetic import Needs
from jaxgmm.rows.passes import Totals
from jaxgmm.shapes import Array

_NEGLIGIBLE_COUNT = 1e-3
_AMPLE_ROWS, _FEWEST_ROWS = 10, 4
"""For each column of a covariance, and one more."""


@dataclass(frozen=True)
class Variational(MomentumEM):
    """A state's parameters score rows as the variational posterior does: they hold its expected
    precisions, and its uncertainty lowers their log weights. `estimate` gives a mixture.
    Its `log_likelihood` is the normaliser of the memberships."""

    @property
    def traits(self) -> Traits:
        return super().traits._replace(needs=Needs(float64_cost=1e6, mixed_cost=1e7))

    def init(
        self,
        key: random.Key,
        parameters: Parameters,
        target: Target,
        constraint: Constraint | None = None,
    ) -> EMState:
        state = super().init(key, parameters, target, constraint)
        return state._replace(entropy=np.zeros((), parameters.means.dtype))

    def update(self, totals: Totals, state: EMState, target: Target) -> Update:
        model, statistics, old = target.model, totals.statistics, state.parameters
        structure, components, prior = (
            model.structure,
            model.components,
            model.components.given_prior,
        )
        assert state.hyper is not None
        counts, log_volume = statistics.counts, target.data.log_volume
        used = counts >= jnp.minimum(counts.max(), _NEGLIGIBLE_COUNT)  # noise can take every row
        # A start's parameters do not lean on the prior, so the first step goes the whole way.
        learned = hyper_modes.climb(
            structure, prior, state.hyper, old, used, counts, state.n_iter > 0
        )
        hyper = learned._replace(concentration=model.weights.concentration)  # never learned here
        # The memberships' entropy, and all that the family adds at its own parameters.
        rest = totals.log_normaliser - complete_log_likelihood(structure, old, statistics)
        bound = rest + model.log_marginal(hyper, statistics, old.groups)
        bound += old.family.log_prior(old.alive)
        bound = stored(bound + hyper_modes.log_mass(structure, prior, hyper, counts))
        posterior = conjugate.update(components, hyper, statistics)
        common = hyper.concentration, model.weights.common_counts(statistics, old.groups)
        logs, own = model.weights.expected_logs(*common), old.groups
        new = conjugate.expected(components, posterior, old)._replace(
            log_weights=self._log_weights(model, posterior, hyper, logs),
            groups=own
            and groups.climb(own, model.weights.expected(*common), logs, statistics.group_counts),
            family=components.maximise_family(old, totals.family_sums, counts)[0],
        )
        entropy = rest + log_volume - totals.surplus
        return Update(new, learned, totals.log_normaliser, bound, bound - state.objective, entropy)

    def settled(self, ahead: Parameters, model: Model) -> Parameters:
        return model.components.held(ahead)

    def _log_weights(
        self, model: Model, posterior: Conditional, hyper: Hyper, logs: Array
    ) -> Array:
        structure, n_columns = model.structure, model.n_columns
        doubt = n_columns * posterior.mean_variance
        if model.components.fixed.whitener is None:
            gaps = wishart.log_determinant_gap(structure, posterior.dof, n_columns)
            doubt += structure.multiplicity(n_columns) * gaps
        # Capped, so that a component without rows is not mistaken for a dead one.
        return jnp.where(hyper.alive, logs - jnp.minimum(doubt / 2, 1e4), DEAD)


def estimate(model: Model, states: EMState) -> Parameters:
    """The regularised estimate of each run, on the host.

    It is the variational posterior's mean; but where nearly all covariances have plenty of rows,
    all but the poorest are left as their rows give them, spread over their intervals.
    """
    hyper, means, whitener = states.hyper, states.parameters.means, states.parameters.whitener
    structure, prior, fixed = model.structure, model.prior, model.components.fixed
    assert hyper is not None and prior is not None
    width = structure.width(means.shape[-1])
    sizes = structure.pool_counts(states.counts.T, means.shape[-1]).T
    dof = hyper.dof[:, None] + sizes
    of_scales = whitener / structure.expand(np.sqrt(dof))
    whitener = of_scales * structure.expand(np.sqrt(np.clip(dof - width - 1, 1, None)))
    is_ample = sizes >= _AMPLE_ROWS * (width + 1)
    n_covariances = (structure.any_sharing(hyper.alive.T)).sum(0)
    for run in (
        np.flatnonzero(is_ample.sum(1) >= 0.8 * n_covariances) if fixed.whitener is None else ()
    ):
        own = take(hyper, run)
        priors = conjugate.prior_scales(structure, own) + 0 * whitener[run]
        if fixed.means is None:  # the mean's pull towards its prior also widens the scale
            offsets = means[run] - prior.mean
            pulls = own.mean_precision * (states.counts[run] >= 1)
            priors += structure.pool(structure.outer(pulls[:, None] * offsets, offsets))
        # Where the prior is nearly all of a variance, taking it away would leave only noise.
        has_rest = structure.least_ratio(of_scales[run], structure.whitener(priors)) > 1.05
        plain = has_rest & (sizes[run] >= _FEWEST_ROWS * (width + 1))
        scatters = structure.covariance(of_scales[run, plain]) - priors[plain]
        whitener[run, plain] = structure.whitener(scatters / structure.expand(sizes[run, plain]))
    return model.held_in_each(mixtures_of(states)._replace(whitener=whitener))


def mixtures_of(states: EMState) -> Parameters:
    """With each run's shares of the rows as weights, kept above zero; on the host."""
    assert states.hyper is not None
    masses = states.counts + np.minimum(states.hyper.concentration, 1)
    logs = np.where(states.hyper.alive, np.log(masses / masses.sum(1)[:, None]), DEAD)
    parameters = states.parameters._replace(log_weights=logs)
    return groups.with_expected_weights(parameters, states.group_counts)
