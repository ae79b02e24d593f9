"""The accuracy promise: log densities within 1e-3 and variances within 0.1%, by default."""

import jax
import numpy as np
import pytest
from helpers import COVARIANCE_TYPES, blobs, log_density

import jaxgmm as gm
from jaxgmm.model.given import read_start
from jaxgmm.numerics.arrays import take
from jaxgmm.rows.allocation import Expected
from jaxgmm.rows.arithmetic import SINGLE, TOLERANCE
from jaxgmm.rows.passes import pass_over_rows
from jaxgmm.rows.rounding_bound import rounding_error
from jaxgmm.rows.scores import make_scorer, score
from jaxgmm.runtime import loop

pytestmark = pytest.mark.slow

FAR_PAIRS = np.repeat([-1, 1, 9998, 10000], 50).astype(np.float32)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_far_pairs_in_float32(covariance_type):
    fit = gm.fit(FAR_PAIRS, 2, covariance_type=covariance_type)
    np.testing.assert_allclose(np.sort(fit.means.ravel()), [0, 9999], atol=1e-6)
    np.testing.assert_allclose(fit.covariances, 1, rtol=1e-3)


def test_tiny_units_get_no_absolute_ridge():
    fit = gm.fit(np.repeat([-11, -9, 9, 11], 50) * 1e-4, 2)
    np.testing.assert_allclose(fit.covariances, 1e-8, rtol=1e-3)


@pytest.mark.parametrize("separation", [30, 1e3, 1e6, 1e9])
@pytest.mark.parametrize(
    ("offset", "scales"), [(0, [1, 1]), ([1e9, 0], [1, 1e-8]), (0, [1e8, 1e-8])]
)
@pytest.mark.long
def test_far_clusters_in_odd_units(separation, offset, scales):
    x = blobs([[0, 0], [separation, -separation]], size=2500) * scales + offset
    truth = gm.Mixture(
        [0.5, 0.5], *zip(*[(p.mean(0), np.cov(p.T, ddof=0)) for p in np.split(x, 2)], strict=True)
    )
    variances = np.diagonal(truth.covariances, axis1=1, axis2=2)
    fit = gm.fit(x, 2, n_init=4, tol=0, max_iter=20)
    found = np.diagonal(fit.covariances[np.argsort(fit.means[:, 0])], axis1=1, axis2=2)
    np.testing.assert_allclose(found, variances, rtol=1e-3)
    np.testing.assert_allclose(fit.log_density(x), log_density(fit, x), atol=1e-3)

    post = gm.sample(x, 2, n_chains=4, n_warmup=50, n_draws=400)
    drawn = np.diagonal(post.covariances, axis1=-2, axis2=-1).mean((0, 1, 2))
    np.testing.assert_allclose(drawn, variances.mean(0), rtol=0.005)  # Monte Carlo and the prior
    last = gm.Mixture(post.weights[0, -1], post.means[0, -1], post.covariances[0, -1])
    assert post.log_likelihood[0, -1] == pytest.approx(
        log_density(last, x).sum(), abs=1e-4 * len(x)
    )


@pytest.mark.long
def test_nearly_collinear_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 1)) + 1e-3 * rng.normal(size=(20_000, 30))
    fit = gm.fit(x, 1, tol=0, max_iter=2)
    exact = gm.Mixture([1], [x.mean(0)], np.cov(x.T, ddof=0))
    np.testing.assert_allclose(fit.log_density(x), log_density(exact, x), atol=1e-3)


def test_counts_and_sums_past_float32s_reach():
    x = np.random.default_rng(0).standard_normal(2**24 + 2**20 + 1)
    fit = gm.fit(x, 1, init=gm.Mixture([1], [1], [2]), tol=0, max_iter=1, dtype="float32")
    assert fit.covariances.item() == pytest.approx(x.var(), rel=1e-5)
    assert fit.log_likelihood / len(x) == pytest.approx(
        -np.log(2 * np.pi * np.e * x.var()) / 2, rel=1e-6
    )


def test_forced_float32_is_right_or_refuses():
    x = blobs([[0, 0], [1e9, -1e9]], size=2500)
    with pytest.raises(FloatingPointError, match="dtype"):
        gm.sample(x, 2, n_chains=4, n_draws=5, dtype="float32")
    with pytest.raises(ValueError, match="float32"):
        gm.fit(x, 2, n_init=4, dtype="float32")


@pytest.mark.parametrize(("n_rows", "n_columns"), [(200, 1), (2000, 2), (100_000, 2), (4000, 24)])
def test_the_bound_covers_float32s_real_error(n_rows, n_columns):
    kernel = gm.EM(2)

    @jax.jit
    def single(target, parameters):
        structure = kernel.structure
        statistics, *_ = pass_over_rows(target, SINGLE, parameters, Expected())
        scorer = make_scorer(structure, SINGLE, parameters)
        joint = score(structure, scorer, take(target.data.blocks, 0)).gaussians.logs
        return (
            statistics,
            joint.max(0),
            rounding_error(target, SINGLE, parameters, statistics),
        )

    rng = np.random.default_rng(0)
    for separation in (20, 50, 150, 400):
        for step in (1e-9, 0.25, 1, 2):  # rounded values make the errors of a sum add up
            x = (
                np.round(
                    blobs(np.outer([0, 1], np.full(n_columns, separation)), n_rows // 2, rng) / step
                )
                * step
            )
            halves = np.split(x, 2)
            covariances = np.array([np.atleast_2d(np.cov(half.T, ddof=0)) for half in halves])
            truth = gm.Mixture([0.5, 0.5], [half.mean(0) for half in halves], covariances)
            target = kernel.prepare(x).target
            units = target.data.columns.units
            with jax.enable_x64(True):
                statistics, scores, bound = jax.device_get(
                    single(target, read_start(truth, target.model, units))
                )
            variances = (
                np.diagonal(statistics.scatter, axis1=1, axis2=2) / statistics.counts[:, None]
            )
            errors = variances * units.scale**2 / np.diagonal(covariances, axis1=1, axis2=2) - 1
            assert abs(errors).max() < bound
            assert (
                abs(scores[:200] - np.log(units.scale).sum() - log_density(truth, x[:200])).max()
                < bound
            )
            assert bound < TOLERANCE or separation > 20 or step > 1e-9 or n_columns > 2


@pytest.mark.long
def test_a_finished_restart_keeps_its_score_when_others_return_to_float32():
    x = blobs([0, 1e4], size=1000)
    fit = gm.fit(x, 2)
    assert fit.log_likelihood == pytest.approx(log_density(fit, x).sum(), abs=1e-3)


def test_the_cheapest_sufficient_arithmetic_is_used():
    for separation, level in [(5, 0), (3e4, 1), (1e9, 2)]:
        post = gm.sample(
            blobs([[0, 0], [separation, -separation]], size=2500),
            2,
            n_chains=4,
            n_warmup=50,
            n_draws=5,
        )
        assert (post._trace.checkpoint.levels == level).all()


@pytest.mark.filterwarnings("ignore::jaxgmm.ConvergenceWarning")
@pytest.mark.long
def test_an_undone_step_does_not_ease_the_arithmetic(fresh_programs, monkeypatch):
    monkeypatch.setattr(loop, "_EASE_EVERY", 1)
    x = blobs([0, 1.5, 3, 1e4], size=33_333)
    for max_iter in range(2, 40):
        fit = gm.fit(x, 4, n_init=1, max_iter=max_iter)
        assert fit.log_likelihood == pytest.approx(fit.log_density(x).sum(), abs=0.1)
