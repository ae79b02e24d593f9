"""Geweke's test: alternating a sampler's step with fresh data must leave the prior unchanged."""

import jax
import numpy as np
from scipy import special, stats

from jaxgmm.model.allocation import Expected
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.precision import DOUBLE
from jaxgmm.model.prior import Hyper, Rounding
from jaxgmm.model.problem import Modes
from jaxgmm.model.rows import pass_over_rows
from jaxgmm.numerics.arrays import take

N_ROWS, N_COLUMNS, N_COMPONENTS, N_COPIES = 5, 2, 3, 6000


def _draw_prior(rng, prior, covariance_type):
    """By the definitions in docs/model.md, with SciPy."""
    is_dense, size = covariance_type in ("full", "tied"), (N_COPIES, N_COMPONENTS)
    width = N_COLUMNS if is_dense else 1
    dof = np.full(N_COPIES, prior.initial.dof)
    if prior.most_spare_dof is not None:
        dof = width + 1 + stats.loguniform(1, prior.most_spare_dof).rvs(N_COPIES, rng)
    gamma = stats.gamma(0.5, scale=dof[:, None] / prior.scale_rate)
    floor = 0 if prior.scale_floor is None else prior.scale_floor
    scale = gamma.isf(rng.random((N_COPIES, len(prior.scale_rate))) * gamma.sf(floor))
    shape = (N_COPIES, *prior.initial.mean_precision.shape)
    mean_precision = rng.gamma(0.5, 1 / prior.mean_precision_rate, shape)
    factors = None if prior.initial.factors is None else rng.gamma(2, 1 / 2, size)
    groups = (N_COPIES, 1 if covariance_type == "tied" else N_COMPONENTS)
    scales = scale[:, None] * (1 if factors is None else factors[..., None])
    if is_dense:
        # Bartlett's triangle for the precision, which is then factorised the other way round.
        lower = np.tril(rng.normal(size=(*groups, width, width)), -1)
        chi = np.sqrt(rng.chisquare(dof[:, None, None] - np.arange(width), (*groups, width)))
        lower = (lower + chi[..., None] * np.eye(width)) / np.sqrt(scales)[..., None]
        whitener = np.linalg.inv(np.linalg.cholesky(np.linalg.inv(lower @ lower.mT)))
        scale = scale[..., None] * np.eye(N_COLUMNS)
    else:
        whitener = np.sqrt(rng.chisquare(dof[:, None, None], (*groups, scale.shape[1])) / scales)
    noise = rng.normal(size=(N_COPIES, N_COMPONENTS, N_COLUMNS, 1))
    offsets = np.linalg.solve(_dense(whitener), noise)[..., 0]
    means = prior.mean + offsets / np.sqrt(mean_precision).reshape(N_COPIES, -1, 1)
    concentration = np.tile(prior.initial.concentration, (N_COPIES, 1))
    if prior.concentration_rate is not None:
        concentration = (
            rng.exponential(1 / prior.concentration_rate, (N_COPIES, 1)) + 0 * concentration
        )
    log_weights = special.log_softmax(stats.loggamma(concentration).rvs(random_state=rng), axis=1)
    hyper = Hyper(concentration, mean_precision, scale, dof, factors)
    return Parameters(log_weights, means, whitener), hyper


def _dense(whitener):
    dense = whitener if whitener.ndim == 4 else whitener[..., None] * np.eye(N_COLUMNS)
    return np.broadcast_to(dense, (N_COPIES, N_COMPONENTS, N_COLUMNS, N_COLUMNS))


def _draw_rows(rng, parameters):
    gumbels = rng.gumbel(size=(N_COPIES, N_ROWS, N_COMPONENTS))
    labels = (parameters.log_weights[:, None] + gumbels).argmax(-1)
    chosen = np.arange(N_COPIES)[:, None], labels
    noise = rng.normal(size=(N_COPIES, N_ROWS, N_COLUMNS, 1))
    offsets = np.linalg.solve(_dense(parameters.whitener)[chosen], noise)[..., 0]
    return parameters.means[chosen] + offsets


def _summaries(prior, parameters, hyper):
    whitener = _dense(parameters.whitener)[:, 0]
    precision = whitener.swapaxes(-1, -2) @ whitener
    offset = (whitener @ (parameters.means[:, 0] - prior.mean[0])[..., None])[..., 0]
    scale = hyper.scale.reshape(N_COPIES, -1)
    mean_precision = hyper.mean_precision.reshape(N_COPIES, -1)[:, 0]
    factor = np.ones(N_COPIES) if hyper.factors is None else hyper.factors[:, 0]
    return [
        np.round(parameters.log_weights[:, 0], 10),
        hyper.concentration[:, 0],
        mean_precision,
        hyper.dof,
        factor,
        scale[:, 0],
        scale[:, -1],
        precision[:, 0, 0] * scale[:, 0] * factor,
        precision[:, 1, 1] * scale[:, -1] * factor,
        np.round(precision[:, 0, 1] / np.sqrt(precision[:, 0, 0] * precision[:, 1, 1]), 12),
        offset[:, 0] * np.sqrt(mean_precision),
        offset[:, 1] * np.sqrt(mean_precision),
    ]


def _with_modes(kernel, problem):
    """Any mixtures will do as proposals, given their log-likelihoods."""
    means = np.array([[[-2.0, 0], [0, 1], [2, -1]], [[0, -3], [1, 1], [-1, 4]]])
    modes = Parameters(np.log([[0.5, 0.3, 0.2]] * 2), means, np.tile(np.eye(2) / 3, (2, 3, 1, 1)))
    scores = jax.vmap(lambda m: pass_over_rows(kernel.structure, DOUBLE, m, problem, Expected())[2])
    return jax.tree.map(jax.numpy.asarray, problem._replace(modes=Modes(modes, scores(modes))))


def smallest_p_value(kernel, gaps=None, jumps=False, n_rounds=15, floor=False):
    """Run many copies from exact prior draws, then compare them with fresh prior draws."""
    rng = np.random.default_rng(0)
    template = np.array([[0, 1], [1, 3], [2, 0], [3, 2], [5, 6]], float)
    problem = kernel.prepare(template if gaps is None else np.where(gaps, np.nan, template))
    # Intervals are no generative model; enumeration tests them.
    prior = problem.prior._replace(rounding=Rounding(np.zeros(N_COLUMNS)))
    if floor:  # as in files of format 1
        initial = prior.initial._replace(mean_precision=np.float64(0.1), factors=None)
        prior = prior._replace(initial=initial, most_spare_dof=None, scale_floor=np.full(2, 0.3))
    problem = problem._replace(prior=prior)
    parameters, hyper = _draw_prior(rng, problem.prior, kernel.covariance_type)
    # Where each cell of the table lies among the prepared rows.
    cells = problem.columns.units.standardise(template)
    prepared = np.asarray(problem.data.blocks.rows)[:, 1:]
    places = [
        np.nonzero(np.isclose(prepared[:, j, :, None], cells[:, j])) for j in range(N_COLUMNS)
    ]

    @jax.jit
    @jax.vmap
    def step(key, parameters, hyper, rows, n_sweeps):
        own = problem._replace(
            data=problem.data._replace(blocks=problem.data.blocks._replace(rows=rows))
        )
        own = _with_modes(kernel, own) if jumps else own
        state = kernel.first_state(key, parameters, own)._replace(hyper=hyper, n_sweeps=n_sweeps)
        state, _ = kernel.advance(key, state, own, DOUBLE)
        if not hasattr(state, "labels"):
            return state.parameters, state.hyper
        # Collapsed Gibbs draws the parameters before the learned prior, so they pair across steps.
        return kernel.advance(~key, state, own, DOUBLE)[0].parameters, state.hyper

    for turn in range(n_rounds):
        x = _draw_rows(rng, parameters)
        rows = np.repeat(problem.data.blocks.rows[None], N_COPIES, axis=0)
        for j, (block, position, row) in enumerate(places):
            observed = problem.data.blocks.rows[block, 0, position] > 0
            observed &= True if gaps is None else ~gaps[row, j]
            rows[:, block[observed], 1 + j, position[observed]] = x[:, row[observed], j]
        keys = rng.integers(2**32, size=(N_COPIES, 2), dtype=np.uint32)
        n_sweeps = np.full(N_COPIES, 7 * (jumps and turn % 3 > 0), np.int32)  # 7: all moves are due
        with jax.enable_x64(True):
            parameters, hyper = jax.device_get(step(keys, parameters, hyper, rows, n_sweeps))
        if jumps and problem.kinds is None:  # jumps are between partitions, in a set labelling
            orders = rng.random((N_COPIES, N_COMPONENTS)).argsort(1)
            parameters, own = take((parameters, hyper.own), (np.arange(N_COPIES)[:, None], orders))
            hyper = hyper.with_own(own)
    reached = _summaries(problem.prior, parameters, hyper)
    fresh = _summaries(problem.prior, *_draw_prior(rng, problem.prior, kernel.covariance_type))
    return min(stats.ks_2samp(a, b).pvalue for a, b in zip(reached, fresh, strict=True))
