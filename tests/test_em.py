import warnings

import numpy as np
import pytest
from helpers import (
    COVARIANCE_TYPES,
    REFERENCES,
    blobs,
    faithful,
    load,
    log_density,
    log_joint,
    slow_except,
)
from scipy import optimize, stats

import jaxgmm as gm
from jaxgmm.data.reading import read_table
from jaxgmm.kernels.momentum import MomentumEM
from jaxgmm.model.options import Options
from jaxgmm.runs.fitting import Fitting
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import run_alone
from jaxgmm.search.policy import Policy

START = gm.Mixture([0.2, 0.3, 0.5], [[2, 50], [3, 70], [4, 85]], 9 * np.eye(2))


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("steps", [1, 2, 15])
def test_matches_scikit_learn_step_for_step(covariance_type, steps):
    x = faithful()
    precisions = {
        "full": np.tile(np.eye(2), (3, 1, 1)),
        "tied": np.eye(2),
        "diag": np.ones((3, 2)),
        "spherical": np.ones(3),
    }[covariance_type]
    peer = pytest.importorskip("sklearn.mixture").GaussianMixture(
        3, covariance_type=covariance_type, tol=0, max_iter=steps, reg_covar=0
    )
    peer.set_params(
        weights_init=START.weights, means_init=START.means, precisions_init=precisions / 9
    )
    with warnings.catch_warnings(action="ignore"):
        peer.fit(x)
    fit = gm.fit(x, 3, covariance_type=covariance_type, init=START, tol=0, max_iter=steps)
    assert fit.n_iter == steps and not fit.converged
    np.testing.assert_allclose(fit.weights, peer.weights_, rtol=1e-6)
    np.testing.assert_allclose(fit.means, peer.means_, rtol=1e-6)
    np.testing.assert_allclose(fit.log_density(x), peer.score_samples(x), rtol=1e-6)
    assert (fit.bic, fit.aic) == pytest.approx((peer.bic(x), peer.aic(x)))


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("prior", [None, gm.Prior(concentration=2)], ids=["ml", "map"])
def test_never_lowers_its_objective(covariance_type, prior):
    options = {"covariance_type": covariance_type, "prior": prior, "init": START}
    history = gm.fit(faithful(), 3, tol=0, max_iter=200, **options).history
    assert np.diff(history).min() > -1e-8 and history[-1] > history[0] + 100


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.slow
def test_map_is_the_mode_of_the_posterior(covariance_type):
    """Nudging the result in any direction lowers a posterior density written with SciPy."""
    x, scale = faithful(), np.array([[2.0, 3], [3, 200]])
    prior = gm.Prior(5, [3, 60], 2.0, 9, scale)
    fit = gm.fit(x, 2, covariance_type=covariance_type, prior=prior, tol=1e-13)

    def log_posterior(nudge):
        weights = fit.weights + nudge[0] * np.array([0.1, -0.1])
        means, covariances = (
            fit.means + nudge[1] * np.array([[1, 2], [-1, 3]]),
            fit.covariances * np.exp(nudge[2]),
        )
        variances = np.diagonal(covariances, axis1=1, axis2=2)
        total = {
            "full": sum(stats.invwishart(9, scale).logpdf(c) for c in covariances),
            "tied": stats.invwishart(9, scale).logpdf(covariances[0]),
            "diag": stats.invgamma(4.5, scale=np.diag(scale) / 2).logpdf(variances).sum(),
            "spherical": stats.invgamma(4.5, scale=101 / 2).logpdf(variances[:, 0]).sum(),
        }[covariance_type]
        total += log_joint([1, 1], means, covariances / 2, np.array([[3, 60]])).sum()
        total += stats.dirichlet([5, 5]).logpdf(weights)
        return total + log_density(gm.Mixture(weights, means, covariances), x).sum()

    assert abs(optimize.minimize(lambda v: -log_posterior(v / 10), np.zeros(3)).x).max() < 1e-3


@pytest.mark.parametrize(
    "reference",
    REFERENCES["maximum_likelihood"],
    ids=lambda r: f"{r['file']}-{r['n_components']}-{r['covariance_type']}",
)
@pytest.mark.slow
@pytest.mark.long
def test_default_call_reaches_the_known_optimum(reference):
    x = load(reference["file"], reference["columns"])
    for seed in range(5):
        fit = gm.fit(
            x, reference["n_components"], covariance_type=reference["covariance_type"], seed=seed
        )
        assert fit.converged and fit.n_parameters == reference["n_parameters"]
        assert not fit.regularised
        if reference["bic"] == 2324.1784:  # a narrow optimum, which holds less mass than this one
            assert fit.log_likelihood == pytest.approx(-1119.214, abs=0.01)
            fit = fit.optima[1]
        assert fit.log_likelihood == pytest.approx(reference["log_likelihood"], abs=0.01)
        assert fit.bic == pytest.approx(reference["bic"], abs=0.02)


def test_optima_are_distinct_sorted_and_scored():
    x = faithful()
    fit = gm.fit(x, 3)
    scores = [optimum.log_likelihood for optimum in fit.optima]
    assert fit.optima[0] is fit and scores[1:] == sorted(scores[1:], reverse=True)
    assert sum(abs(score + 1119.214) < 0.01 for score in scores) == 1
    assert scores == pytest.approx([log_density(optimum, x).sum() for optimum in fit.optima])


def test_scores_and_labels_belong_to_the_returned_parameters():
    x = np.random.default_rng(0).random((272, 2))
    fit = gm.fit(x, 3, n_init=10, tol=0, max_iter=5)
    assert fit.log_likelihood == pytest.approx(log_density(fit, x).sum(), rel=1e-10)
    joint = log_joint(fit.weights, fit.means, fit.covariances, x)
    np.testing.assert_array_equal(fit.predict(x), joint.argmax(1))
    twice = gm.fit(x, 3, init=gm.fit(x, 3, init=fit, tol=0, max_iter=5), tol=0, max_iter=5)
    np.testing.assert_allclose(twice.means, gm.fit(x, 3, init=fit, tol=0, max_iter=10).means)


@pytest.mark.parametrize("covariance_type", slow_except("full", COVARIANCE_TYPES))
def test_bic_of_five_numbers(covariance_type):
    assert gm.fit([1, 2, 3, 4, 5], 1, covariance_type=covariance_type).bic == pytest.approx(
        20.873997
    )


@pytest.mark.slow
@pytest.mark.long
def test_large_table_keeps_a_rare_far_cluster():
    x = np.vstack([blobs([[0, 0], [6, 0]], size=100_000), blobs([[60, 80]], size=15)])
    fit = gm.fit(x, 3)
    np.testing.assert_allclose(np.sort(fit.weights) * len(x), [15, 1e5, 1e5], rtol=0.01)
    assert fit.log_likelihood == pytest.approx(log_density(fit, x).sum(), abs=0.05)


def test_running_out_of_steps_warns():
    with pytest.warns(gm.ConvergenceWarning, match="max_iter"):
        assert not gm.fit(faithful(), 3, init=START, max_iter=3).converged


@pytest.mark.parametrize(
    ("covariance_type", "n_columns"), [("full", 70), ("tied", 12), ("diag", 12)]
)
def test_wide_rows_match_scikit_learn(covariance_type, n_columns):
    x = blobs(np.outer([0, 0.3], np.ones(n_columns)), size=300)
    start = gm.Mixture([0.5, 0.5], x[[0, -1]] / 10, np.eye(n_columns))
    unit = {
        "full": [np.eye(n_columns)] * 2,
        "tied": np.eye(n_columns),
        "diag": np.ones((2, n_columns)),
    }
    peer = pytest.importorskip("sklearn.mixture").GaussianMixture(
        2, covariance_type=covariance_type, tol=0, max_iter=3, reg_covar=0
    )
    peer.set_params(
        weights_init=start.weights,
        means_init=start.means,
        precisions_init=np.array(unit[covariance_type]),
    )
    with warnings.catch_warnings(action="ignore"):
        peer.fit(x)
    fit = gm.fit(x, 2, covariance_type=covariance_type, init=start, tol=0, max_iter=3)
    np.testing.assert_allclose(fit.log_density(x), peer.score_samples(x), atol=1e-3)


def test_momentum_climbs_steadily_to_a_fixed_point_in_far_fewer_steps():
    x = blobs([0, 1.5, 3.5], size=1000)
    first = gm.Mixture([0.2, 0.3, 0.5], [-1, 2, 3], [1, 1, 1])
    run = Run.create(MomentumEM(), Options(3), read_table(x))
    fitting = Fitting(run, np.zeros(2, np.uint32), Policy(), 2000, 1e-8)
    fit = gm.Fit.from_optima(fitting, run_alone(fitting.work(run.read_start(first))).optima)
    plain = gm.fit(x, 3, init=first, max_iter=20_000)
    assert fit.history[0] == pytest.approx(plain.history[0]) and fit.n_iter < plain.n_iter / 4
    assert fit.log_likelihood > plain.log_likelihood - 0.01
    assert np.diff(fit.history).min() > -1e-8 and gm.fit(x, 3, init=fit).n_iter == 0
    assert fit.weights @ fit.means == pytest.approx(x.mean(), abs=1e-12)


@pytest.mark.filterwarnings("ignore::jaxgmm.ConvergenceWarning")
@pytest.mark.slow
@pytest.mark.long
def test_a_run_with_momentum_stops_at_parameters_that_it_scored():
    x = blobs([0, 1.5, 3.5], size=1000)
    for max_iter in range(1, 60, 3):
        fit = gm.fit(x, 3, n_init=1, max_iter=max_iter)
        assert fit.n_iter == max_iter or fit.converged
        assert fit.log_likelihood == pytest.approx(log_density(fit, x).sum(), rel=1e-12)
        assert fit.log_likelihood == pytest.approx(fit.history.max(), rel=1e-12)


@pytest.mark.slow
@pytest.mark.long
def test_overlapping_clusters_on_a_large_table_reach_a_fixed_point():
    x = gm.Mixture([0.3, 0.3, 0.2, 0.2], [0, 1, 2, 4], [1, 1, 1, 1]).simulate(150_000, seed=0)
    fit = gm.fit(x, 4)
    assert fit.converged and not fit.regularised and fit.history[-1] == fit.log_likelihood
    assert np.diff(fit.history).min() > -1e-6 * len(x)
    assert gm.fit(x, 4, init=fit).log_likelihood < fit.log_likelihood + 0.05
    assert fit.log_likelihood == pytest.approx(log_density(fit, x).sum(), abs=0.05)
