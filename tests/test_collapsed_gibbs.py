import exact
import geweke
import numpy as np
import pytest
from helpers import CONJUGATE_TYPES, blobs, z_scores

import jaxgmm as gm
from jaxgmm.kernels import collapsed_sweep

pytestmark = pytest.mark.slow

RUN = {"method": "collapsed", "n_chains": 256, "n_warmup": 50, "n_draws": 300}


@pytest.mark.parametrize("covariance_type", CONJUGATE_TYPES)
def test_matches_enumeration(covariance_type):
    post = gm.sample(
        exact.X, 3, covariance_type=covariance_type, prior=exact.PRIOR, dtype="float32", **RUN
    )
    truth = exact.Enumeration(exact.X, 3, exact.PRIOR, covariance_type)
    assert truth.worst_z(post) < 4.5
    expected = [truth.density(point) for point in exact.POINTS]
    np.testing.assert_allclose(np.exp(post.log_density(exact.POINTS)), expected, rtol=0.01)


@pytest.mark.usefixtures("fresh_programs")
@pytest.mark.long
def test_enumeration_catches_a_row_left_in_its_scatter(monkeypatch):
    rescale = collapsed_sweep._rescale
    monkeypatch.setattr(
        collapsed_sweep,
        "_rescale",
        lambda c, change, *rest: rescale(c, change.clip(0), *rest),
    )
    post = gm.sample(exact.X, 3, prior=exact.PRIOR, dtype="float32", **RUN)
    assert exact.Enumeration(exact.X, 3, exact.PRIOR).worst_z(post) > 10


@pytest.mark.parametrize(("covariance_type", "concentration"), [("full", None), ("tied", 1)])
def test_geweke_with_the_learned_prior(covariance_type, concentration):
    kernel = gm.CollapsedGibbs(3, covariance_type=covariance_type, prior=gm.Prior(concentration))
    assert geweke.smallest_p_value(kernel) > 1e-4


@pytest.mark.long
def test_a_far_outlier_does_not_spoil_the_downdate():
    x = np.vstack([exact.X[:5], [3e3, -2e3]])
    post = gm.sample(x, 3, prior=exact.PRIOR, **RUN)
    assert exact.Enumeration(x, 3, exact.PRIOR).worst_z(post) < 4.5


@pytest.mark.long
def test_known_labels_and_unequal_priors():
    prior = gm.Prior([0.5, 1, 2], [[-1, 0], [1, 5], [0, 2]], 0.4, 4.5, exact.PRIOR.scale)
    known = np.array([0, -1, -1, -1, -1, -1])
    post = gm.sample(exact.X, 3, prior=prior, labels=known, **RUN)
    truth = exact.Enumeration(exact.X, 3, prior, known=known)
    assert truth.worst_z(post) < 4.5
    assert z_scores(post.weights.mean(1), truth.mean_weights()).max() < 4.5


@pytest.mark.long
def test_agrees_with_blocked_gibbs_under_a_vague_prior():
    x = gm.Mixture([0.1, 0.4, 0.2, 0.3], [-4, 0, 4, 5], [1, 1.96, 1.44, 1]).simulate(100, seed=0)
    options = {
        "prior": gm.Prior.normal_gamma(0, 0.05, 0.05, 0.05),
        "n_chains": 64,
        "n_warmup": 1000,
        "n_draws": 500,
        "thin": 4,
    }
    grid, step = np.linspace(-12, 12, 400, retstep=True)
    blocked, collapsed = (
        np.exp(gm.sample(x, 6, method=m, **options).log_density(grid))
        for m in ("blocked", "collapsed")
    )
    assert abs(blocked - collapsed).sum() * step / 2 < 0.01


@pytest.mark.parametrize("method", ["blocked", "collapsed"])
def test_one_component_has_exactly_the_student_t_predictive(method):
    post = gm.sample([-1, 0, 1], 1, method=method, prior=gm.Prior(1, 0, 1, 3, 1))
    np.testing.assert_allclose(post.log_density([0, 3]), [-0.725416, -5.008630], atol=1e-6)


@pytest.mark.long
def test_near_and_far_clusters_together():
    post = gm.sample(blobs([0, 12, 1e6]), 3, method="collapsed", n_warmup=0, n_draws=100)
    np.testing.assert_allclose(post.covariances.mean((0, 1)), 1, atol=0.3)
