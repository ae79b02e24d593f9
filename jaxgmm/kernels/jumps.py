"""A Metropolis move between separate modes, which Gibbs steps would never cross.

It proposes fresh labels for all rows from one of a fixed set of mixtures, and accepts them by the
labels' marginal posterior. The probability of proposing any labelling follows from its statistics
alone. The parameters are integrated out, and must be drawn afresh from the result. The components'
own prior values suit one partition only, so new ones are proposed with it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.special import logsumexp

from jaxgmm.model.hyper import log_joint
from jaxgmm.model.hyper_modes import likeliest_own, own_curvatures
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import Statistics, complete_log_likelihood, cross_log_likelihoods
from jaxgmm.model.target import Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select, stack, stored, take
from jaxgmm.numerics.batching import any_in_batch
from jaxgmm.shapes import Array, Bool, Float, Int, PyTree

_JUMP_EVERY = 8

Labelling = tuple[Statistics, PyTree]


def jump_is_due(target: Target, n_sweeps: Int[Array, ""]) -> Bool[Array, ""]:
    return np.False_ if target.moves.modes is None else (n_sweeps + 1) % _JUMP_EVERY == 0


def maybe_jump(
    key: random.Key,
    target: Target,
    hyper: Hyper,
    n_sweeps: Int[Array, ""],
    current: Labelling,
    draw_labels: Callable[[random.Key, Parameters], Labelling],
) -> tuple[Labelling, Hyper]:
    if (modes := target.moves.modes) is None:
        return current, hyper

    def jump() -> tuple[Labelling, Hyper]:
        own_key = random.sibling_key(key, random.Sibling.JUMP)
        uniforms = stored(random.uniform(own_key, (2 + 2 * len(hyper.concentration),)))
        uniforms = uniforms.astype(hyper.dof.dtype)
        mode = (uniforms[0] * len(modes.log_normalisers)).astype(jnp.int32)
        proposed = draw_labels(own_key, take(modes.parameters, mode))

        def weigh(statistics: Statistics, is_new: Array) -> tuple[Array, Array, Hyper]:
            own, extra = _with_own_values(target.model, hyper, statistics, is_new, uniforms[2:])
            weight, in_order = _log_importance(target, own, statistics)
            return weight + extra, in_order, own

        both = stack([current[0], proposed[0]])
        weights, in_order, hypers = jax.vmap(weigh)(both, np.array([False, True]))
        accepted = in_order[1, mode] & (jnp.log(uniforms[1]) < weights[1] - weights[0])
        return select(accepted, (proposed, take(hypers, 1)), (current, hyper))

    return lax.cond(any_in_batch(jump_is_due(target, n_sweeps)), jump, lambda: (current, hyper))


def _with_own_values(
    model: Model,
    hyper: Hyper,
    statistics: Statistics,
    is_new: Bool[Array, ""],
    uniforms: Float[Array, " M"],
) -> tuple[Hyper, Array]:
    """The components' current values or proposed ones, and their log prior over proposal density.

    Each one's logarithm is proposed from a logistic distribution about its likeliest value.
    """
    structure, prior = model.structure, model.prior
    if prior is None or not jax.tree.leaves(hyper.own):
        return hyper, 0.0
    likeliest = likeliest_own(model, hyper, statistics)
    curvatures = own_curvatures(structure, prior, likeliest, statistics.counts)
    current, unravel = ravel_pytree(hyper.own)
    centres, widths = (
        jnp.log(ravel_pytree(likeliest.own)[0]),
        0.65 * ravel_pytree(curvatures)[0] ** -0.5,
    )
    uniforms = uniforms[: len(current)]
    values = jnp.where(
        is_new, jnp.exp(centres + widths * jnp.log(uniforms / (1 - uniforms))), current
    )
    distances = abs(jnp.log(values) - centres) / widths
    log_proposals = -distances - 2 * jnp.log(1 + jnp.exp(-distances)) - jnp.log(widths)
    hyper = hyper.with_own(unravel(values))
    return hyper, log_joint(structure, prior, hyper) - log_proposals.sum()


def _log_importance(
    target: Target, hyper: Hyper, statistics: Statistics
) -> tuple[Float[Array, ""], Bool[Array, " modes"]]:
    """Log of posterior over proposal probability, and which modes give these very labels.

    With exchangeable components, the move is between partitions. A mode proposes a partition only
    in the labelling that matches each cluster to the component that suits it best, which spares
    a sum over all K! labellings.
    """
    model, structure = target.model, target.model.structure
    assert target.moves.modes is not None
    occupied, size = statistics.counts > 0, len(statistics.counts)
    posterior = model.log_marginal(hyper, statistics)

    def under(mode: Parameters) -> tuple[Array, Array]:
        if model.exchangeable is not None:
            return complete_log_likelihood(structure, mode, statistics), jnp.array(True)
        table = cross_log_likelihoods(structure, mode, statistics)
        match = table.argmax(1)
        is_one_to_one = ((match[:, None] == jnp.arange(size)[None]) & occupied[:, None]).sum(
            0
        ).max() <= 1
        total = jnp.where(is_one_to_one, jnp.where(occupied, table.max(1), 0).sum(), -jnp.inf)
        return total, ((match == jnp.arange(size)) | ~occupied).all()

    totals, in_order = jax.vmap(under)(target.moves.modes.parameters)
    if model.exchangeable is None:
        posterior += model.weights.log_labellings(hyper, statistics.counts)
    # The modes' normalisers are in the user's units, which shifts all of them alike.
    return posterior - logsumexp(totals - target.moves.modes.log_normalisers), in_order
