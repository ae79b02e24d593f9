"""HMC within a mode and jumps between modes, both with the labels summed out.

Gibbs sweeps crawl where clusters overlap, as labels and parameters hold each other in place.
These moves standardise the parameters by the Laplace approximation at the nearest mode. HMC then
needs only a few steps; a jump reads the same standard position under another mode's approximation.
Either is refused if it ends nearer to some other mode, from where it could not be reversed.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.kernels.marginal.coordinates import Coordinates, Point, is_free
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import Hyper
from jaxgmm.model.statistics import cross_log_likelihoods, with_overall_weights
from jaxgmm.model.target import Laplace, Target
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import select, stack, take
from jaxgmm.numerics.linalg import matmul
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.shapes import Array, Bool, Float, Int


class Tally(NamedTuple):
    """What the warm-up judges moves by."""

    acceptance: Float[Array, "..."]
    squared_distance: Float[Array, "..."]
    """Expected, along the widest direction. A Gibbs sweep's is about 2."""


class Moved(NamedTuple):
    parameters: Parameters
    hyper: Hyper
    tally: Tally
    rounding_error: Float[Array, ""]


def move(
    key: random.Key,
    parameters: Parameters,
    hyper: Hyper,
    target: Target,
    arithmetic: Arithmetic,
    is_jump: Bool[Array, ""],
) -> Moved:
    model, tuned, dtype = target.model, target.moves.marginal, parameters.means.dtype
    assert tuned is not None
    is_listed = np.arange(len(tuned.shares), dtype=np.int32) < tuned.n_hmc_modes
    locate = partial(
        nearest_mode, model, tuned.approximations, (tuned.shares > 0) & (is_jump | is_listed)
    )
    here, order = locate(parameters)
    ordered, own, free = parameters.of_components(order), _in_order(hyper, order), is_free(model)
    shapes = jnp.where(own.alive, own.concentration, own.concentration.max())
    nearest = take(tuned.approximations.statistics, here)
    shapes = model.weights.gamma_shapes(shapes, nearest, ordered.groups)
    log_gammas, normals, uniforms = random.variates(key, shapes.ravel(), max(len(free), 3))
    choice, jitter, threshold = uniforms[:3].astype(dtype)
    other, log_odds = another_mode(tuned.shares, here, choice)
    there = jnp.where(is_jump, other, here)
    ends = take(tuned.approximations, jnp.stack([here, there]))
    hypers = stack([own, carried(model, own, take(ends, 0), take(ends, 1))])
    frame_of = partial(Coordinates.of, model, groups=ordered.groups)
    frames = jax.vmap(frame_of)(hypers, ends.statistics)
    first, last = take(frames, 0), take(frames, 1)
    origin, goal = take(ends, 0), take(ends, 1)
    start = first.position(model, ordered, log_gammas.reshape(shapes.shape))
    standard = stretched(origin, start - origin.centre, -1)

    def evaluate(is_start: Array, standard: Array) -> Point:
        position = jnp.where(is_start, start, goal.centre + stretched(goal, standard))
        point = select(is_start, first, last).evaluate(
            target, arithmetic, jnp.where(free, position, 0), ordered
        )
        return point._replace(gradient=stretched(goal, point.gradient))

    step_sizes = jnp.where(is_jump | ~free | ~first.is_smooth(model), 0, tuned.step_size)
    end, log_ratio = leapfrog(
        evaluate,
        Point(start, ordered, choice, start, choice),
        standard,
        normals[: len(free)].astype(dtype),
        step_sizes * (0.6 + 0.8 * jitter),
        jnp.where(is_jump, 1, tuned.n_leapfrog),
    )
    log_ratio += jnp.where(is_jump, log_odds + jnp.log(goal.sds / origin.sds).sum(), 0)
    back = jnp.argsort(order)
    proposed = end.parameters.of_components(back), _in_order(take(hypers, 1), back)
    reached, new_order = locate(end.parameters)
    is_reversible = (
        (reached == there) & (new_order == jnp.sort(order)).all() & ~jnp.isnan(log_ratio)
    )
    acceptance = jnp.where(is_reversible, jnp.exp(jnp.minimum(log_ratio, 0)), 0)
    is_accepted = threshold < acceptance
    error = jnp.where(is_accepted, end.rounding_error, 0)
    distance = jnp.where(acceptance > 0, matmul(goal.directions[0], end.position - start), 0)
    tally = Tally(acceptance, acceptance * distance**2)
    parameters, hyper = select(is_accepted, proposed, (parameters, hyper))
    return Moved(parameters, hyper, tally, error)


def another_mode(
    shares: Float[Array, " modes"], here: Int[Array, ""], uniform: Float[Array, ""]
) -> tuple[Int[Array, ""], Float[Array, ""]]:
    """Also the log odds of proposing the way back against the way there."""
    edges = jnp.where(np.arange(len(shares), dtype=np.int32) == here, 0, shares).cumsum()
    there = (edges[:-1] < uniform * edges[-1]).sum(dtype=np.int32)
    chances = shares * (shares.sum() - shares)
    return there, jnp.log(chances[here] / chances[there])


def leapfrog(
    evaluate: Callable[[Array, Array], Point],
    like: Point,
    position: Float[Array, " P"],
    momentum: Float[Array, " P"],
    step_sizes: Float[Array, " P"],
    n_steps: Int[Array, ""],
) -> tuple[Point, Float[Array, ""]]:
    """The end of a trajectory, and its loss of energy. The start is evaluated in the same loop,
    so that the pass over the rows compiles once."""

    def advance(index: Array, carry: tuple) -> tuple:
        position, momentum, _, first = carry
        point = evaluate(index == 0, position)
        is_inner = (index > 0) & (index < n_steps)
        momentum += jnp.where(is_inner, step_sizes, step_sizes / 2) * point.gradient
        first = jnp.where(index == 0, point.log_density, first)
        return position + step_sizes * momentum, momentum, point, first

    start = position, momentum, like, like.log_density
    _, last, end, first = lax.fori_loop(np.int32(0), n_steps + 1, advance, start)
    return end, end.log_density - first + (momentum**2 - last**2).sum() / 2


def stretched(laplace: Laplace, vector: Float[Array, " P"], power: int = 1) -> Float[Array, " P"]:
    """Times the symmetric root of the approximation's covariance, or its inverse."""
    along = (laplace.sds**power - 1) * matmul(laplace.directions, vector)
    return vector + matmul(along, laplace.directions)


def carried(model: Model, hyper: Hyper, origin: Laplace, goal: Laplace) -> Hyper:
    """The components' own prior values change in proportion to those at the two modes."""
    own = jax.tree.map(
        lambda a, old, new: a * (new / old), hyper.own, origin.hyper.own, goal.hyper.own
    )
    concentration = model.weights.carried(hyper, origin.statistics.counts, goal.statistics.counts)
    return hyper.with_own(own)._replace(concentration=concentration)


def _in_order(hyper: Hyper, order: Int[Array, " K"]) -> Hyper:
    return hyper.reordered(order)._replace(concentration=hyper.concentration[order])


def nearest_mode(
    model: Model, approximations: Laplace, is_used: Bool[Array, " modes"], parameters: Parameters
) -> tuple[Int[Array, ""], Int[Array, " K"]]:
    """Also the component that stands for each of its clusters."""
    losses = jax.vmap(lambda laplace: mismatches(model, laplace, parameters))(approximations)
    totals = losses.min(2).sum(1) + losses.min(1).sum(1)
    mode = jnp.where(is_used, totals, jnp.inf).argmin().astype(np.int32)
    places = jnp.arange(model.n_components, dtype=np.int32)

    def match_closest(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        left, order = carry
        cluster, component = divmod(left.argmin().astype(np.int32), len(places))
        is_taken = (places == cluster)[:, None] | (places == component)[None]
        return jnp.where(is_taken, jnp.inf, left), jnp.where(places == cluster, component, order)

    return mode, lax.fori_loop(0, len(places), match_closest, (losses[mode], places))[1]


def mismatches(model: Model, laplace: Laplace, parameters: Parameters) -> Float[Array, "K K"]:
    """What the rows of cluster i would lose under component j, if it may take that place.

    Components that are switched off take the last places.
    """
    counts, parameters = (
        laplace.statistics.counts,
        with_overall_weights(parameters, laplace.statistics),
    )
    losses = laplace.peaks[:, None] - cross_log_likelihoods(
        model.structure, parameters, laplace.statistics
    )
    losses += counts.sum() * jnp.exp(parameters.log_weights)[None] - counts[:, None]
    losses = jnp.fmin(losses, 1e30)
    if model.exchangeable is not None:
        return jnp.where(model.exchangeable[:, None] == model.exchangeable[None], losses, jnp.inf)
    is_first = jnp.arange(len(counts)) < parameters.alive.sum()
    return jnp.where(is_first[:, None] == parameters.alive[None], losses, jnp.inf)
