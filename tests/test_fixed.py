import numpy as np
import pytest
from helpers import blobs, z_scores
from scipy import stats

import jaxgmm as gm

pytestmark = pytest.mark.slow

X = blobs([[0, 0], [20, 5]], size=60)
HALVES = np.split(X, 2)
HELD = {
    "weights": np.array([0.3, 0.7]),
    "means": np.array([[1.0, 0], [20, 4]]),
    "covariances": np.array([np.eye(2), 2 * np.eye(2)]),
}


@pytest.mark.parametrize("part", HELD)
@pytest.mark.long
def test_em_holds_a_part_and_optimises_the_rest(part):
    fit = gm.fit(X, 2, fixed={part: HELD[part]})
    np.testing.assert_allclose(getattr(fit, part), HELD[part], atol=1e-12)
    assert fit.n_parameters == 11 - {"weights": 1, "means": 4, "covariances": 6}[part]
    for k in range(2):
        rows = HALVES[int(fit.means[k, 0] > 10)]
        if part != "means":
            np.testing.assert_allclose(fit.means[k], rows.mean(0))
        if part != "covariances":
            offsets = rows - fit.means[k]
            np.testing.assert_allclose(fit.covariances[k], offsets.T @ offsets / 60, atol=1e-6)


@pytest.mark.parametrize("method", ["blocked", "collapsed", "hmc"])
@pytest.mark.long
def test_fixed_means_and_weights_give_an_inverse_wishart(method):
    fixed = {name: HELD[name] for name in ("means", "weights")}
    post = gm.sample(
        X, 2, method=method, fixed=fixed, prior=gm.Prior(dof=5, scale=2), n_chains=32, n_draws=300
    )
    np.testing.assert_allclose(post.means - HELD["means"], 0, atol=1e-12)
    np.testing.assert_allclose(post.weights - HELD["weights"], 0, atol=1e-12)
    offsets = [rows - mean for rows, mean in zip(HALVES, HELD["means"], strict=True)]
    expected = [stats.invwishart(65, 2 * np.eye(2) + o.T @ o).mean() for o in offsets]
    assert z_scores(post.covariances.mean(1), expected).max() < 4.5
    assert "fixed means" in repr(post.summary())


@pytest.mark.long
def test_swaps_give_unequal_fixed_weights_their_odds():
    """Nine rows here and seven there: the heavier weight takes the nine with odds (0.6 / 0.4)^2."""
    x = np.r_[np.linspace(-11, -9, 9), np.linspace(9, 11, 7)]
    post = gm.sample(
        x, 2, fixed={"weights": [0.6, 0.4]}, prior=gm.Prior(1, 0, 0.01, 10, 10), n_chains=32
    )
    assert z_scores((post.means[..., 0, 0] < 0).mean(1), 2.25 / 3.25) < 4.5
