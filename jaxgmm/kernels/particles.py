"""One stage of one particle, in sequential Monte Carlo over the rows.

A particle stands for a labelling of the rows seen so far, and holds only its statistics. Blocked
Gibbs refreshes it. The parameters are then integrated out again before the next rows are weighed,
or each of them would add to the variance of the weights.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxgmm.data.blocks import Block
from jaxgmm.kernels.algorithm import Info, Traits
from jaxgmm.kernels.gibbs import Sweep
from jaxgmm.model import conjugate
from jaxgmm.model.hyper import Learned, Occupied, draw_dof, gamma_shapes, given_gammas, spare_dof
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.predictive import integrate_out
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics, combined
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select
from jaxgmm.numerics.special import plain_log
from jaxgmm.rows.allocation import Drawn, Given, draw_labels
from jaxgmm.rows.arithmetic import Arithmetic, Needs
from jaxgmm.rows.passes import pass_over_rows
from jaxgmm.rows.predictive_scores import make_predictive_scorer, score_predictive
from jaxgmm.rows.rounding_bound import rounding_error
from jaxgmm.shapes import Array, Bool, Float, Int, PyTree


class Pull(NamedTuple):
    """What is added to the Gamma prior of each learned part: a shape, then rates. Only the scale's
    rates differ."""

    mean_precision: Float[Array, "... E"]
    scale: Float[Array, "... E"]
    factors: Float[Array, "... E"]
    dof: Float[Array, "... E"]


class Particle(NamedTuple):
    statistics: Statistics
    hyper: Hyper
    pull: Pull
    log_weight: Float[Array, ""]
    """Of its last stage."""


@dataclass(frozen=True, kw_only=True)
class Extension(Sweep):
    """Refresh the labels before the data's `span`, and add the rows within it."""

    @property
    def traits(self) -> Traits:
        return Traits("blocked", Needs(mixed_size=np.inf), can_share_rows=False)

    def init(self, key: random.Key, parameters: Parameters, target: Target) -> Particle:
        raise TypeError("Particles begin from the prior, and not from parameters.")

    def step(
        self, key: random.Key, particle: Particle, target: Target, arithmetic: Arithmetic
    ) -> tuple[Particle, Info]:
        model, (old, hyper, pull, _) = target.model, particle
        keys = [random.derive(key, random.Stream.SUBKEY, part) for part in range(3)]
        seen = target._replace(data=target.data.before_span())
        variates = self.draw_variates(keys[0], model, hyper, model.blank(), old)
        parameters = self.draw_parameters(variates, model, hyper, old, model.blank())
        old = pass_over_rows(seen, arithmetic, parameters, Drawn(keys[0])).statistics
        hyper = model.weights.learn(keys[1], hyper, old.counts)
        hyper = _draw_hyper(keys[1], model, hyper, pull, parameters, old.counts > 0)

        added, log_proposal = _propose(keys[2], target, arithmetic, hyper, old)
        new = combined(model.structure, old, added)
        log_weight = model.log_marginal(hyper, new) - model.log_marginal(hyper, old) - log_proposal
        conditional = conjugate.update(model.components, hyper, new)
        typical = conjugate.expected(model.components, conditional, parameters)
        error = rounding_error(target, arithmetic, typical, new, parameters)
        return Particle(new, hyper, pull, log_weight), Info(
            parameters, log_weight, new.counts, error
        )

    def record(self, state: PyTree, info: Info) -> Any:
        return None

    def empty_record(self, model: Model) -> Any:
        return None


def _draw_hyper(
    key: random.Key,
    model: Model,
    hyper: Hyper,
    pull: Pull,
    parameters: Parameters,
    used: Bool[Array, " K"],
) -> Hyper:
    structure, prior = model.structure, model.components.given_prior
    occupied = Occupied.of(structure, prior, parameters, used)
    # The plain step is reversible, so a second test can weigh its result by the pull.
    moved = draw_dof(key, structure, prior, hyper, occupied)
    if prior.most_spare_dof is not None:
        old, new = (spare_dof(structure, prior, each) for each in (hyper, moved))
        gain = pull.dof[0] * jnp.log(new / old) - pull.dof[1] * (new - old)
        hyper = select(jnp.log(random.uniform(key, ())).astype(gain.dtype) < gain, moved, hyper)
    parts = zip(gamma_shapes(structure, prior, hyper, used), pull, strict=False)
    shapes, split = ravel_pytree(Learned(*(a if a is None else a + b[0] for a, b in parts)))
    if not len(shapes):
        return hyper
    gammas = split(jnp.exp(random.variates(key, shapes, 0)[0]))
    if prior.mean_precision_rate is not None:
        prior = prior._replace(
            mean_precision_rate=prior.mean_precision_rate + pull.mean_precision[1]
        )
    if prior.scale_rate is not None:
        prior = prior._replace(scale_rate=prior.scale_rate + pull.scale[1:])
    hyper = given_gammas(structure, prior, hyper, occupied, gammas)
    if hyper.factors is None:
        return hyper
    # They were drawn last, and the prior has no place for their rate.
    return hyper._replace(factors=1 / (1 / hyper.factors + pull.factors[1] / gammas.factors))


def _propose(
    key: random.Key, target: Target, arithmetic: Arithmetic, hyper: Hyper, old: Statistics
) -> tuple[Statistics, Float[Array, ""]]:
    """Label each new row by its predictive given the old ones; also the log chance of that."""
    model, data = target.model, target.data
    conditional = conjugate.update(model.components, hyper, old)
    predictive = integrate_out(model, hyper, old.counts, conditional)
    scorer = make_predictive_scorer(model.structure, arithmetic, predictive)

    def label(carry: tuple, block: Block) -> tuple[Int[Array, "blocks B"], Float[Array, ""]]:
        labels, total = carry
        scores = score_predictive(model.structure, scorer, block)
        drawn = draw_labels(scores, random.uniform_at(key, random.Stream.LABELS, block.positions))
        odds = sum(jnp.where(drawn == k, each, 0) for k, each in enumerate(scores.odds))
        total += (plain_log(odds / scores.total) * block.rows[0]).sum()
        return labels.at[block.number].set(drawn.astype(labels.dtype)), total

    blank = jnp.zeros(data.blocks.rows.shape[::2], np.min_scalar_type(model.n_components))
    labels, log_chance = data.fold_span(label, (blank, jnp.zeros_like(hyper.dof)))
    added = pass_over_rows(target, arithmetic, predictive.parameters, Given(labels.ravel()))
    return added.statistics, log_chance
