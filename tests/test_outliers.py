"""`outlier_score` is minus log10 of the chance of a lower density."""

import numpy as np
import pytest
from scipy import special, stats

import jaxgmm as gm
from jaxgmm.analysis import outliers
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.units import Units
from jaxgmm.model.covariance_types import read_type
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.predictive import Predictive

pytestmark = pytest.mark.slow

NAN, LOG_10 = np.nan, np.log(10)
ROOTS = np.random.default_rng(0).normal(size=(3, 4, 6)) * [[[1]], [[3]], [[0.3]]]
OVERLAPPING = gm.Mixture([0.7, 0.1, 0.2], np.eye(3, 4), ROOTS @ ROOTS.swapaxes(1, 2))


def assert_calibrated(scores):
    """To a tenth of each chance, plus three standard errors of the count."""
    for chance in (0.5, 0.1, 0.01):
        allowed = 0.1 + 3 / np.sqrt(chance * len(scores))
        assert (scores > -np.log10(chance)).mean() == pytest.approx(chance, rel=allowed)


def test_a_narrow_component_inside_a_wide_one():
    x = np.linspace(0, 45, 2000)
    scores = gm.Mixture([0.9, 0.1], [0, 0], [1, 25]).outlier_score(x)
    tails = np.logaddexp(np.log(1.8) + stats.norm.logsf(x), np.log(0.2) + stats.norm.logsf(x / 5))
    np.testing.assert_allclose(scores, -tails / LOG_10, atol=0.02)
    assert (np.diff(scores) > 0).all() and scores[-1] > 18


@pytest.mark.parametrize("mask", [[1, 1, 1, 1], [1, NAN, 1, 1], [NAN, NAN, 1, NAN]])
def test_scores_are_calibrated_and_follow_the_density(mask):
    x = OVERLAPPING.simulate(100_000, seed=0) * mask
    assert_calibrated(scores := OVERLAPPING.outlier_score(x))
    assert np.diff(scores[np.argsort(-OVERLAPPING.log_density(x))]).min() > -1e-12


def test_a_score_does_not_depend_on_the_other_rows():
    x = OVERLAPPING.simulate(200, seed=0)
    x[np.random.default_rng(0).random(x.shape) < 0.4] = NAN
    alone = [OVERLAPPING.outlier_score([row])[0] for row in x[:12]]
    np.testing.assert_allclose(OVERLAPPING.outlier_score(x)[:12], alone, atol=1e-9)
    assert OVERLAPPING.outlier_score(x[:0]).shape == (0,)


def test_one_wide_gaussian_has_the_chi_squared_tail():
    x = np.outer([0, 0.5, 1, 1.3, 2, 4], np.ones(50))
    x[::2, 7:] = NAN
    scores = gm.Mixture([1, 0], np.zeros((2, 50)), np.eye(50)).outlier_score(x)
    exact = stats.chi2.logsf(np.nansum(x**2, 1), np.isfinite(x).sum(1))
    np.testing.assert_allclose(scores, -exact / LOG_10, atol=1e-6)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_a_student_t_keeps_its_heavy_tail(covariance_type):
    structure, dof = read_type(covariance_type).structure, 4.0
    whitener = structure.from_diagonal(np.ones((1, 1, 2)))
    parameters = Parameters(np.zeros((1, 1)), np.zeros((1, 1, 2)), whitener)
    predictive = Predictive(
        parameters, np.ones((1, 1)), np.full((1, 1), dof + structure.width(2) - 1)
    )
    ensemble = Ensemble(structure, Units(np.zeros(2), np.ones(2)), parameters)
    t = np.array([0.5, 2, 10, 1e3, 1e7])
    scores = outliers.scores(ensemble, np.c_[t * np.sqrt(2 / dof), NAN * t], predictive)
    np.testing.assert_allclose(scores, -np.log10(2 * special.stdtr(dof, -t)), atol=0.02)


@pytest.mark.long
def test_a_small_far_cluster_is_outlying_though_it_has_its_own_component():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(22_000, 5000, 3000), rng.normal(1e6, 1e5, 15)]
    post = gm.sample(x, 2, n_chains=4, n_draws=200)
    for model in (gm.fit(x, 2), post, post.marginal(0)):
        scores = model.outlier_score(x)
        assert scores[3000:].min() > 2 and (scores[:3000] > 2).mean() < 0.01
        assert_calibrated(model.outlier_score(model.simulate(50_000, seed=0)))
