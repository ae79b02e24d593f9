"""The pass that skips negligible memberships, against the one that takes every pair."""

import exact
import jax
import numpy as np
import pytest
from helpers import blobs, log_density, log_joint, slow_except
from scipy.special import softmax

import jaxgmm as gm
from jaxgmm.data.reading import read_training_table
from jaxgmm.kernels.em import EMStep
from jaxgmm.model.given import read_start
from jaxgmm.model.options import Options
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import take
from jaxgmm.rows import skipping
from jaxgmm.rows.allocation import Drawn, Expected
from jaxgmm.rows.arithmetic import DOUBLE, SINGLE, TOLERANCE
from jaxgmm.rows.passes import pass_over_rows
from jaxgmm.rows.rounding_bound import rounding_error
from jaxgmm.rows.routes import Route, skips
from jaxgmm.rows.scores import make_scorer, score
from jaxgmm.rows.tiles import fold_tiles
from jaxgmm.runtime.run import Run

ALWAYS = hardware.CPU._replace(skipping_columns=1, skipping_rows=1)
NEVER = hardware.CPU._replace(skipping_columns=np.inf)
COUNT, ROWS = 24, np.arange(24 * 41)


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(hardware, "CPU", ALWAYS)


def prepared(x, count, **options):
    extras = [options.pop(name, None) for name in ("sample_weight", "labels", "groups")]
    table = read_training_table(x, *extras[:2], count, groups=extras[2])
    run = Run.create(EMStep(), Options(count, prior=gm.Prior(), **options), table)
    return run, run.stage(1).driver.target


def compiled(room, function):
    @jax.jit
    def checked(target, parameters):
        assert skips(target) == (room is not NEVER)
        return function(target, parameters)

    def call(*arguments):
        with jax.enable_x64(True), hardware.tracing_for(room):
            return jax.device_get(checked(*arguments))

    return call


def test_tiles_hold_each_chosen_pair_once():
    def add(visits, tiles):
        return visits.at[tiles.components[:, None], tiles.rows].add(tiles.is_used.astype("i4"))

    visits = jax.jit(lambda chosen: fold_tiles(chosen, add, np.zeros(chosen.shape, "i4")))
    rng = np.random.default_rng(0)
    for _ in range(200):
        chosen = rng.random((7, 200)) < rng.choice([0, 0, 0.01, 0.16, 0.5, 1], (7, 1))
        np.testing.assert_array_equal(visits(chosen), chosen)


CASES = {
    "plain": {},
    "t and noise": {"family": "t", "noise": True},
    "weights": {"sample_weight": 10.0 ** (ROWS % 19 - 15)},
    "labels": {"labels": np.where(ROWS % 5, -1, ROWS % COUNT)},
    "groups": {"groups": ROWS % 3},
}


def worst_difference(case, way):
    """The first columns rank the components wrongly for some rows, and hardly at all when the
    clusters are close. One component is narrow beside the rounding, so its penalty is large."""
    rng, worst = np.random.default_rng(0), 0

    def sums(target, parameters):
        (counts, masses, means, *rest), *logs = pass_over_rows(target, DOUBLE, parameters, way)
        return counts, masses, masses[:, None] * means, rest, logs

    passes = [compiled(room, sums) for room in (ALWAYS, NEVER)]
    for spread in (30, 12, 1):
        means = spread * rng.normal(size=(COUNT, 9))
        means[1, :3] = means[2, :3]
        x = blobs(means, 41, rng).round()
        x[:20] = means[-1] = x[0]
        covariances = rng.uniform(0.5, 2, (COUNT, 1, 1)) * (np.eye(9) + 0.3)
        covariances[-1] = np.eye(9) / 100
        run, target = prepared(x, COUNT, **CASES[case])
        start = run.read_start(gm.Mixture(np.ones(COUNT) / COUNT, means, covariances))
        own, whole = (jax.tree.leaves(each(target, start)) for each in passes)
        worst = np.max(
            [
                worst,
                *(abs(a - b).max() / (1 + abs(b).max()) for a, b in zip(own, whole, strict=True)),
            ]
        )
    return worst


@pytest.mark.parametrize("case", slow_except("plain", CASES))
def test_expected_totals_are_those_of_every_pair(case):
    assert worst_difference(case, Expected()) < 1e-8


@pytest.mark.slow
def test_drawn_totals_are_those_of_every_pair():
    assert worst_difference("t and noise", Drawn(np.ones(2, np.uint32))) < 1e-6


@pytest.mark.slow
def test_the_comparison_catches_a_rival_that_is_not_finished(monkeypatch):
    def hasty(parameters, block, highest, actual, whole=skipping.distances):
        return whole(parameters, block, highest, lambda distances: actual(distances) + 25)

    monkeypatch.setattr(skipping, "distances", hasty)
    assert worst_difference("plain", Expected()) > 1e-5


@pytest.mark.slow
def test_the_bound_covers_float32s_real_error():
    """Twins overlap, so with few components every pair is scored, and with many they are not."""

    def in_float32(target, parameters):
        structure, block = target.model.structure, take(target.data.blocks, 0)
        statistics = pass_over_rows(target, SINGLE, parameters, Expected()).statistics
        rounded = skipping.representable(parameters, SINGLE.available_dtype)
        scorer = make_scorer(
            structure, SINGLE._replace(centred=True), rounded, route=Route.SKIPPING
        )
        logs = score(structure, scorer, block, route=Route.SKIPPING).scores.log_density
        return statistics, logs, rounding_error(target, SINGLE, parameters, statistics, parameters)

    rng, single = np.random.default_rng(0), compiled(hardware.CPU, in_float32)
    for count in (4, 16):
        for spread, step in [(3, 1e-9), (30, 1e-9), (30, 0.5), (300, 1e-9), (3000, 1e-9)]:
            means = np.repeat(spread * rng.normal(size=(count // 2, 48)), 2, 0)
            means += rng.normal(size=means.shape) / 4
            x = (blobs(means, 4096 // count, rng) / step).round() * step
            x = rng.permutation(x)
            mixture = gm.Mixture(np.ones(count) / count, means, np.eye(48))
            target = gm.EM(count).prepare(x).target
            units = target.data.columns.units
            statistics, logs, bound = single(target, read_start(mixture, target.model, units))
            shares = softmax(log_joint(mixture.weights, means, mixture.covariances, x), 1).T
            variances = np.array([np.cov(x.T, aweights=own, ddof=0).diagonal() for own in shares])
            counts, _, _, scatter, _ = statistics
            own = scatter.diagonal(0, 1, 2) / counts[:, None] * units.scale**2
            assert abs(own / variances - 1).max() < bound
            errors = logs - np.log(units.scale).sum() - log_density(mixture, x[: len(logs)])
            assert abs(errors).max() < bound
            assert bound < TOLERANCE or spread > 30


@pytest.mark.slow
def test_a_default_fit_of_wide_rows_finds_the_clusters():
    rng = np.random.default_rng(0)
    x = blobs(3 * rng.normal(size=(6, 40)), 500, rng)
    fit = gm.fit(x, 6)
    assert (np.ptp(fit.predict(x).reshape(6, -1), axis=1) == 0).all()
    assert fit.weights == pytest.approx(1 / 6)
    assert fit.log_likelihood == pytest.approx(log_density(fit, x).sum(), abs=0.01)


@pytest.mark.slow
def test_matches_enumeration(always):
    options = {"n_chains": 64, "n_warmup": 100, "n_draws": 500, "dtype": "float32"}
    post = gm.sample(exact.X, 3, prior=exact.PRIOR, **options)
    assert exact.Enumeration(exact.X, 3, exact.PRIOR).worst_z(post) < 4.5
