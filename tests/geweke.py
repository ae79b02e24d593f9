"""Geweke's test: alternating a sampler's step with fresh data must leave the prior unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from jaxgmm.kernels.marginal import coordinates
from jaxgmm.kernels.marginal.move import Tally
from jaxgmm.model import conjugate, student_t
from jaxgmm.model.parameters import DEAD, Groups, Parameters
from jaxgmm.model.standard_prior import NO_CONCENTRATION, Hyper, Rounding
from jaxgmm.model.statistics import cross_log_likelihoods
from jaxgmm.model.target import Laplace, Marginal, Modes, Moves, Target
from jaxgmm.numerics.arrays import concatenate, take
from jaxgmm.rows.allocation import Expected
from jaxgmm.rows.arithmetic import DOUBLE
from jaxgmm.rows.passes import pass_over_rows

N_ROWS, N_COLUMNS, N_COMPONENTS, N_COPIES = 5, 2, 3, 6000
BOX = 6.0
GROUPS = np.array([0, 0, 1, 1, 0])


def _draw_prior(rng, model):
    """By the definitions in docs/model.md, with SciPy."""
    prior, weights, covariance_type = model.prior, model.weights, model.structure.name
    is_dense, size = covariance_type in ("full", "tied"), (N_COPIES, N_COMPONENTS)
    width = N_COLUMNS if is_dense else 1
    dof = np.full(N_COPIES, prior.initial.dof)
    if prior.most_spare_dof is not None:
        dof = width + 1 + stats.loguniform(1, prior.most_spare_dof).rvs(N_COPIES, rng)
    gamma = stats.gamma(prior.shape_of_scale, scale=dof[:, None] / prior.scale_rate)
    floor = 0 if prior.scale_floor is None else prior.scale_floor
    scale = gamma.isf(rng.random((N_COPIES, len(prior.scale_rate))) * gamma.sf(floor))
    shape = (N_COPIES, *prior.initial.mean_precision.shape)
    mean_precision = np.full(shape, prior.initial.mean_precision)
    if prior.mean_precision_rate is not None:
        mean_precision = rng.gamma(0.5, 1 / prior.mean_precision_rate, shape)
    factors = None if prior.initial.factors is None else rng.gamma(2, 1 / 2, size)
    groups = (N_COPIES, 1 if covariance_type in ("tied", "EEI", "EII") else N_COMPONENTS)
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
    if (own := prior.mean_whitener) is not None:
        means = prior.mean + np.linalg.solve(_dense(own[None]), noise)[..., 0]
    concentration = np.tile(weights.concentration, (N_COPIES, 1))
    if weights.rate is not None:
        concentration = rng.exponential(1 / weights.rate, (N_COPIES, 1)) + 0 * concentration
    log_weights = special.log_softmax(stats.loggamma(concentration).rvs(random_state=rng), axis=1)
    if model.learns_count:
        counts = rng.choice(1 + np.flatnonzero(weights.is_possible), (N_COPIES, 1))
        is_alive = rng.random(size).argsort(1) < counts
        log_weights = special.log_softmax(np.where(is_alive, log_weights, DEAD), axis=1)
        concentration = np.where(is_alive, concentration, NO_CONCENTRATION)
    hyper = Hyper(concentration, mean_precision, scale, dof, factors)
    family = _draw_family(rng, model)
    groups = _draw_groups(rng, log_weights) if model.n_groups_of_rows else None
    return Parameters(log_weights, means, whitener, family, groups), hyper


def _draw_groups(rng, log_weights):
    log_masses = log_weights + np.log(rng.random((N_COPIES, 1)) ** -2 - 1)
    gammas = stats.loggamma(np.exp(log_masses)[..., None]).rvs((*log_weights.shape, 2), rng)
    return Groups(special.log_softmax(gammas, 1) - log_weights[..., None], log_masses)


def _draw_family(rng, model):
    tails = stats.gamma(2, scale=1 / student_t.PRIOR_RATE)
    values = {
        "degrees_of_freedom": tails.ppf(rng.uniform(tails.cdf(0.5), 1, (N_COPIES, N_COMPONENTS))),
        "noise_weight": rng.random(N_COPIES),
        "noise_bounds": np.tile([[-BOX], [BOX]], (N_COPIES, 1, N_COLUMNS)),
    }
    family = model.components.family
    return type(family)(**{name: values[name] for name in vars(family)})


def _dense(whitener):
    dense = whitener if whitener.ndim == 4 else whitener[..., None] * np.eye(N_COLUMNS)
    return np.broadcast_to(dense, (N_COPIES, N_COMPONENTS, N_COLUMNS, N_COLUMNS))


def _draw_rows(rng, parameters):
    gumbels = rng.gumbel(size=(N_COPIES, N_ROWS, N_COMPONENTS))
    logs = parameters.own_log_weights
    labels = ((logs[:, None] if logs.ndim == 2 else logs.mT[:, GROUPS]) + gumbels).argmax(-1)
    chosen = np.arange(N_COPIES)[:, None], labels
    noise = rng.normal(size=(N_COPIES, N_ROWS, N_COLUMNS, 1))
    offsets = np.linalg.solve(_dense(parameters.whitener)[chosen], noise)[..., 0]
    values = vars(parameters.family)
    if "degrees_of_freedom" in values:
        dof = values["degrees_of_freedom"][chosen]
        offsets /= np.sqrt(rng.chisquare(dof) / dof)[..., None]
    is_noise = rng.random((N_ROWS, N_COPIES)) < values.get("noise_weight", 0)
    return np.where(
        is_noise.T[..., None],
        rng.uniform(-BOX, BOX, offsets.shape),
        parameters.means[chosen] + offsets,
    )


def _is_outside(x, parameters, missing):
    """Noise is a generative model only within its box, so the test conditions on that."""
    return ((abs(x) > BOX) & ~missing).any(-1) & hasattr(parameters.family, "noise_weight")


def _draw_rows_inside(rng, parameters, missing):
    x = _draw_rows(rng, parameters)
    while (again := _is_outside(x, parameters, missing)).any():
        x[again] = _draw_rows(rng, parameters)[again]
    return x


def _draw_prior_inside(rng, model, missing):
    kept = []
    while sum(len(hyper.dof) for _, hyper in kept) < N_COPIES:
        drawn = parameters, _ = _draw_prior(rng, model)
        kept.append(
            take(drawn, ~_is_outside(_draw_rows(rng, parameters), parameters, missing).any(1))
        )
    return take(concatenate(kept), slice(N_COPIES))


def _summaries(prior, parameters, hyper, x):
    """`x` holds complete rows. How well they fit shows faults that no parameter alone does."""
    offsets = x[:, :, None] - parameters.means[:, None]
    distances = np.square(_dense(parameters.whitener)[:, None] @ offsets[..., None]).sum((3, 4))
    whitener = _dense(parameters.whitener)[:, 0]
    precision = whitener.swapaxes(-1, -2) @ whitener
    offset = (whitener @ (parameters.means[:, 0] - prior.mean[0])[..., None])[..., 0]
    scale = hyper.scale.reshape(N_COPIES, -1)
    mean_precision = hyper.mean_precision.reshape(N_COPIES, -1)[:, 0]
    factor = np.ones(N_COPIES) if hyper.factors is None else hyper.factors[:, 0]
    of_groups = []
    if (groups := parameters.groups) is not None:
        of_groups = [groups.masses.sum(1), *np.exp(parameters.own_log_weights[:, 0].T).round(9)]
    return [
        *of_groups,
        np.round(np.maximum(parameters.log_weights[:, 0], -1e20), 10),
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
        distances.min(2).max(1),
        parameters.means[:, 0, 0],
        parameters.alive.sum(1),
        parameters.log_weights.max(1).round(10),
        *(values.reshape(N_COPIES, -1)[:, 0] for values in vars(parameters.family).values()),
    ]


def _with_modes(target):
    """Any mixtures will do as proposals, given their log-likelihoods."""
    means = np.array([[[-2.0, 0], [0, 1], [2, -1]], [[0, -3], [1, 1], [-1, 4]]])
    weights = [[0.8, 0.15, 0.05], [0.5, 0.3, 0.2]]
    modes = Parameters(np.log(weights), means, np.tile(np.eye(2) / 3, (2, 3, 1, 1)))
    scores = jax.vmap(lambda m: pass_over_rows(target, DOUBLE, m, Expected()).log_normaliser)
    return target._replace(moves=Moves(Modes(modes, scores(modes))))


def any_marginal(target, kinds):
    """Any approximations will do. These have three partitions of the rows, by direction."""
    model, rng = target.model, np.random.default_rng(1)
    size, free, hyper = coordinates.size(model), coordinates.is_free(model), model.first_hyper
    angles = np.array([[0, 2, 4], [1, 3, 5], [0.5, 1.5, 4]])
    blank = model.blank()
    whitener = model.structure.from_diagonal(model.structure.diagonal(blank.whitener) + 1)
    blank = blank._replace(whitener=whitener, family=model.components.family)
    blank = jax.tree.map(jnp.asarray, blank)

    def clusters(means):
        totals = pass_over_rows(target, DOUBLE, blank._replace(means=means), Expected())
        statistics = totals.statistics
        posterior = conjugate.update(model.components, hyper, statistics)
        best = conjugate.expected(model.components, posterior, blank)
        best = best._replace(log_weights=jnp.log((statistics.counts + 1) / 8))
        return statistics, jnp.diag(cross_log_likelihoods(model.structure, best, statistics))

    statistics, peaks = jax.vmap(clusters)(np.dstack([np.cos(angles), np.sin(angles)]))
    own = jax.tree.map(lambda a: a[None] * rng.uniform(0.5, 2, (3, 3)), hyper.own)
    approximations = Laplace(
        statistics,
        jax.tree.map(lambda a: jnp.stack([a] * 3), hyper).with_own(own),
        peaks,
        rng.normal(size=(3, size)) / 5 * free,
        np.linalg.qr(rng.normal(size=(3, size, 2)) * free[:, None])[0].mT,
        np.array([[2.0, 1.5], [1, 0.7], [1.3, 0.9]]),
    )
    tuned = np.int32(1), np.int32(kinds), np.float64(0.1), np.int32(3), np.int32(2)
    return jax.tree.map(jnp.asarray, Marginal(approximations, np.array([0.6, 0.3, 0.1]), *tuned))


def smallest_p_value(
    kernel, missing=None, jumps=False, n_rounds=15, floor=False, sweep=None, kinds=None, **extras
):
    """Run many copies from exact prior draws, then compare them with fresh prior draws.

    `kinds` switches on the moves that sum the labels out; see `Marginal.moves_in_cycle`.
    `extras` are the rows' `errors`, or `GROUPS` as their `groups`.
    """
    rng = np.random.default_rng(0)
    template = np.array([[0, 1], [1, 3], [2, 0], [3, 2], [5, 6]], float)
    missing, sweep = (
        np.zeros(template.shape, bool) if missing is None else missing,
        sweep or kernel.algorithm,
    )
    model, data, _ = kernel.prepare(np.where(missing, np.nan, template), **extras).target
    errors = np.asarray(extras.get("errors", 0 * template), float)
    errors = errors if errors.ndim == 3 else errors[..., None] ** 2 * np.eye(N_COLUMNS)
    sizes, axes = np.linalg.eigh(errors)
    roots = axes * np.sqrt(abs(sizes))[:, None] / data.columns.units.scale[:, None]

    def measured(parameters):
        x = _draw_rows_inside(rng, parameters, missing)
        return x + (roots @ rng.normal(size=(*x.shape, 1)))[..., 0] if errors.any() else x

    # Intervals are no generative model; enumeration tests them.
    model = model.with_prior(rounding=Rounding(np.zeros(N_COLUMNS)))
    if floor:  # as in files of format 1
        initial = model.prior.initial._replace(mean_precision=np.float64(0.1), factors=None)
        model = model.with_prior(initial=initial, most_spare_dof=None, scale_floor=np.full(2, 0.3))
    parameters, hyper = _draw_prior_inside(rng, model, missing)
    # Where each cell of the table lies among the prepared rows.
    cells = data.columns.units.standardise(template)
    prepared = np.asarray(data.blocks.rows)[:, 1:]
    if missing.any():  # a missing cell holds 0, as may an observed one
        prepared = np.where(data.blocks.pattern.is_missing, np.nan, prepared)
    places = [
        np.nonzero(np.isclose(prepared[:, j, :, None], cells[:, j])) for j in range(N_COLUMNS)
    ]

    @jax.jit
    @jax.vmap
    def step(key, parameters, hyper, rows, n_sweeps):
        own = data._replace(blocks=data.blocks._replace(rows=rows))
        if own.moments is not None:
            own = own._replace(moments=jnp.einsum("bin,bjn->ij", rows[:, 1:], rows[:, 1:]))
        own = Target(model, own)
        own = jax.tree.map(jnp.asarray, _with_modes(own) if jumps else own)
        state = sweep.init(key, parameters, own)._replace(hyper=hyper, n_sweeps=n_sweeps)
        if kinds is not None:
            own = own._replace(moves=Moves(marginal=any_marginal(own, kinds)))
            state = state._replace(tally=Tally(*np.zeros(2)))
        state, _ = sweep.step(key, state, own, DOUBLE)
        if not hasattr(state, "labels"):
            return state.parameters, state.hyper
        # Collapsed Gibbs draws the parameters before the learned prior, so they pair across steps.
        return sweep.step(~key, state, own, DOUBLE)[0].parameters, state.hyper

    for turn in range(n_rounds):
        x = measured(parameters)
        rows = np.repeat(data.blocks.rows[None], N_COPIES, axis=0)
        for j, (block, position, row) in enumerate(places):
            observed = data.blocks.rows[block, 0, position] > 0
            observed &= ~missing[row, j]
            rows[:, block[observed], 1 + j, position[observed]] = x[:, row[observed], j]
        keys = rng.integers(2**32, size=(N_COPIES, 2), dtype=np.uint32)
        # At 7, all moves are due. Jumps stop the prior from learning, so it gets turns of its own.
        n_sweeps = np.full(N_COPIES, 7 * (not jumps or turn % 3 > 0), np.int32)
        with jax.enable_x64(True):
            parameters, hyper = jax.device_get(step(keys, parameters, hyper, rows, n_sweeps))
        # Jumps and the draw of K act on partitions, and give them a set labelling.
        if (jumps or model.learns_count) and model.exchangeable is None:
            orders = np.arange(N_COPIES)[:, None], rng.random((N_COPIES, N_COMPONENTS)).argsort(1)
            own = hyper.own if hyper.mean_precision.ndim > 1 else (None, hyper.factors)
            own, concentration = take((own, hyper.concentration), orders)
            parameters = parameters.of_components(orders[1])
            hyper = hyper.with_own(own)._replace(concentration=concentration)
    complete = ~missing.any(1)
    reached = _summaries(model.prior, parameters, hyper, x[:, complete])
    parameters, hyper = _draw_prior_inside(rng, model, missing)
    x = measured(parameters)
    fresh = _summaries(model.prior, parameters, hyper, x[:, complete])
    return min(
        stats.ks_2samp(a, b, method="asymp").pvalue for a, b in zip(reached, fresh, strict=True)
    )
