"""A Metropolis move between separate modes, which Gibbs steps would never cross.

It proposes fresh labels for all rows from one of a fixed set of mixtures, and accepts them by the
labels' marginal posterior. The probability of proposing any labelling follows from its statistics
alone. The parameters are integrated out, and must be drawn afresh from the result.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp

from jaxgmm.model import conjugate
from jaxgmm.model.covariance import Structure
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.prior import Hyper
from jaxgmm.model.problem import Problem
from jaxgmm.model.statistics import Statistics, complete_log_likelihood, cross_log_likelihoods
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select, stored, take
from jaxgmm.numerics.lanes import any_in_batch
from jaxgmm.shapes import Array, Bool, Float, Int, PyTree

_JUMP_EVERY = 8

Labelling = tuple[Statistics, PyTree]


def jump_is_due(problem: Problem, n_sweeps: Int[Array, ""]) -> Bool[Array, ""]:
    return problem.modes is not None and (n_sweeps + 1) % _JUMP_EVERY == 0


def maybe_jump(
    structure: Structure,
    key: random.Key,
    problem: Problem,
    hyper: Hyper,
    n_sweeps: Int[Array, ""],
    current: Labelling,
    draw_labels: Callable[[random.Key, Parameters], Labelling],
) -> Labelling:
    if (modes := problem.modes) is None:
        return current

    def jump() -> Labelling:
        own_key = random.sibling_key(key)
        uniforms = stored(random.uniform(own_key, (2,)))
        mode = (uniforms[0] * len(modes.log_likelihoods)).astype(jnp.int32)
        proposed = draw_labels(own_key, take(modes.parameters, mode))
        both = jax.tree.map(lambda *leaves: jnp.stack(leaves), current[0], proposed[0])
        weights, in_order = jax.vmap(partial(_log_importance, structure, problem, hyper))(both)
        accepted = in_order[1, mode] & (jnp.log(uniforms[1]) < weights[1] - weights[0])
        return select(accepted, proposed, current)

    return lax.cond(any_in_batch(jump_is_due(problem, n_sweeps)), jump, lambda: current)


def _log_importance(
    structure: Structure, problem: Problem, hyper: Hyper, statistics: Statistics
) -> tuple[Float[Array, ""], Bool[Array, " modes"]]:
    """Log of posterior over proposal probability, and which modes give these very labels.

    With exchangeable components, the move is between partitions. A mode proposes a partition only
    in the labelling that matches each cluster to the component that suits it best, which spares
    a sum over all K! labellings.
    """
    assert problem.prior is not None and problem.modes is not None
    occupied, size = statistics.counts > 0, len(statistics.counts)
    target = conjugate.log_marginal(structure, problem.prior, hyper, problem.fixed, statistics)

    def under(mode: Parameters) -> tuple[Array, Array]:
        if problem.kinds is not None:
            return complete_log_likelihood(structure, mode, statistics), jnp.array(True)
        table = cross_log_likelihoods(structure, mode, statistics)
        match = table.argmax(1)
        is_one_to_one = ((match[:, None] == jnp.arange(size)) & occupied[:, None]).sum(0).max() <= 1
        total = jnp.where(is_one_to_one, jnp.where(occupied, table.max(1), 0).sum(), -jnp.inf)
        return total, ((match == jnp.arange(size)) | ~occupied).all()

    totals, in_order = jax.vmap(under)(problem.modes.parameters)
    if problem.kinds is None:
        # The partition has one labelling for each way to place its clusters among the components.
        choices = hyper.alive.sum() - jnp.arange(size)
        target += jnp.log(jnp.where(jnp.arange(size) < occupied.sum(), choices, 1)).sum()
    # The modes' log-likelihoods are in the user's units, which shifts all of them alike.
    return target - logsumexp(totals - problem.modes.log_likelihoods), in_order
