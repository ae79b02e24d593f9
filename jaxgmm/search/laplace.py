"""Laplace approximations to the posterior at its modes, from differences of the gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.kernels.em import EMState
from jaxgmm.kernels.marginal.coordinates import Coordinates, is_free
from jaxgmm.kernels.variational import mixtures_of
from jaxgmm.model.model import Model
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.standard_prior import NO_CONCENTRATION
from jaxgmm.model.statistics import Statistics, cross_log_likelihoods
from jaxgmm.model.target import Laplace, Target
from jaxgmm.numerics.arrays import repeat, stack, take
from jaxgmm.rows.allocation import Expected
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.rows.passes import pass_over_rows
from jaxgmm.runtime.driver import Driver
from jaxgmm.runtime.stages import Batch, Stage, Work
from jaxgmm.shapes import Array, Float, Int, NDArray, PyTree

MOST_DIRECTIONS = 64
_LEAST_CURVATURE = 1e-4


def approximate(stage: Stage, arithmetic: Arithmetic, optima: EMState) -> Work[Laplace]:
    """One for each optimum, with like components in like places, and any spare ones last."""
    model, found = stage.model, []
    mixtures = model.held_in_each(mixtures_of(optima))
    runs = optima.parameters, mixtures
    statistics, peaks = yield Batch(stage, _map, runs, (_clusters, arithmetic))
    is_cluster = (statistics.counts > 0.5) | (not model.learns_count)
    statistics, peaks = jax.tree.map(lambda a: (a.T * is_cluster.T).T, (statistics, peaks))
    simplest = is_cluster.sum(1).argmin()
    first = take(statistics, (simplest, np.argsort(~is_cluster[simplest], kind="stable")))
    for index in range(len(peaks)):
        own, hyper, mixture = take((statistics, optima.hyper, mixtures), index)
        order = _like_places(model, first, own)
        order = order[np.argsort(~is_cluster[index, order], kind="stable")]
        own, hyper = take(own, order), hyper.reordered(order)
        if model.learns_count:
            concentration = np.where(
                own.counts > 0, model.first_hyper.concentration, NO_CONCENTRATION
            )
            hyper = hyper._replace(concentration=concentration)
        mode = own, hyper, mixture.of_components(order)
        gaussian = yield from _fit_gaussian(stage, arithmetic, mode)
        found.append(Laplace(own, hyper, peaks[index, order], *gaussian))
    return stack(found)


def _fit_gaussian(stage: Stage, arithmetic: Arithmetic, mode: tuple) -> Work[tuple]:
    """The second round measures again over a whole sd of each direction that the first found.
    That gives a flat or curved ridge the width that a chain will meet."""
    free = is_free(stage.model)
    directions, centre, sds = np.eye(len(free))[free], np.zeros(len(free)), np.ones(free.sum())
    for _ in range(2):
        steps = sds[:, None] * directions
        positions = centre + np.vstack([steps, -steps, 0 * centre])
        runs = positions, repeat(mode, len(positions))
        gradients = yield Batch(stage, _map, runs, (_gradient, arithmetic))
        slopes = np.clip(np.nan_to_num(gradients), -1e12, 1e12) @ directions.T
        above, below = np.split(slopes[:-1], 2)
        # Each entry is measured twice, and the step of the wider direction says more.
        halves = (below - above) / 2 * sds[:, None] / (sds[:, None] ** 2 + sds**2)
        curvatures, axes = np.linalg.eigh(halves + halves.T)
        sds, directions = np.maximum(abs(curvatures), _LEAST_CURVATURE) ** -0.5, axes.T @ directions
        centre = centre + (np.clip(sds * (slopes[-1] @ axes), -1, 1) * sds) @ directions
        kept = np.argsort(-abs(np.log(sds)))[:MOST_DIRECTIONS]
        directions, sds = take((directions, sds), kept[np.argsort(-sds[kept])])
    return centre, directions, sds


def _like_places(model: Model, first: Statistics, other: Statistics) -> Int[NDArray, " K"]:
    from scipy.optimize import linear_sum_assignment  # a slow import

    sizes = first.counts[:, None], other.counts
    costs = np.square(first.means[:, None] - other.means).sum(2) * np.minimum(*sizes)
    costs += np.square(np.sqrt(sizes[0]) - np.sqrt(sizes[1]))
    if model.exchangeable is not None:
        costs[model.exchangeable[:, None] != model.exchangeable] = np.inf
    return linear_sum_assignment(costs)[1]


def _map(driver: Driver, runs: PyTree, function: Callable, arithmetic: Arithmetic) -> PyTree:
    return driver.map(function, runs, arithmetic)


def _clusters(
    arithmetic: Arithmetic, optimum: tuple[Parameters, Parameters], target: Target
) -> tuple[Statistics, Float[Array, " K"]]:
    scoring, mixture = optimum
    statistics = pass_over_rows(target, arithmetic, scoring, Expected()).statistics
    return statistics, jnp.diag(cross_log_likelihoods(target.model.structure, mixture, statistics))


def _gradient(arithmetic: Arithmetic, run: tuple, target: Target) -> Float[Array, " P"]:
    position, (statistics, hyper, like) = run
    coordinates = Coordinates.of(target.model, hyper, statistics, like.groups)
    return coordinates.evaluate(target, arithmetic, position, like).gradient
