import numpy as np
import pandas as pd
import pytest
from helpers import blobs, log_joint, slow_except
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import jaxgmm as gm

MIXTURE = gm.Mixture([0.3, 0.7], [[0, 0], [20, 5]], [[[1, 0.8], [0.8, 1]], [[4, 0], [0, 0.25]]])


def random_mixture(rng, n_components, n_columns):
    scales = 10.0 ** rng.integers(-8, 9, n_columns)
    roots = scales[:, None] * rng.normal(size=(n_components, n_columns, n_columns + 2))
    means = scales * (rng.normal(size=(n_components, n_columns)) * 10.0 ** rng.integers(0, 7) + 1e3)
    return gm.Mixture(rng.dirichlet(np.ones(n_components)), means, roots @ roots.swapaxes(1, 2))


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([1, 6]), st.sampled_from([0, 1, 33, 9000]), st.integers(0, 2**32 - 1))
def test_predictions_match_scipy(n_columns, n_rows, seed):
    mixture = random_mixture(np.random.default_rng(seed), 3, n_columns)
    x = mixture.simulate(n_rows, seed=seed)
    joint = log_joint(mixture.weights, mixture.means, mixture.covariances, x)
    np.testing.assert_allclose(mixture.log_density(x), special.logsumexp(joint, axis=1), atol=1e-5)
    np.testing.assert_allclose(mixture.predict_proba(x), special.softmax(joint, axis=1), atol=1e-5)


@pytest.mark.parametrize("n", [1, 2, 100])
def test_simulate_gives_n_distinct_unsorted_rows(n):
    x = MIXTURE.simulate(n, seed=3)
    assert x.shape == np.unique(x, axis=0).shape == (n, 2)
    np.testing.assert_array_equal(x, MIXTURE.simulate(n, seed=3))
    assert n < 100 or np.count_nonzero(np.diff(x[:, 0] > 10)) > 20


def test_simulate_has_the_right_moments():
    x = MIXTURE.simulate(400_000, seed=0)
    assert (x[:, 0] > 8).mean() == pytest.approx(0.7, abs=0.004)
    np.testing.assert_allclose(np.cov(x[x[:, 0] < 8].T), MIXTURE.covariances[0], atol=0.02)


@pytest.mark.parametrize("covariance_type", slow_except("tied", ["tied", "spherical"]))
@pytest.mark.long
def test_posterior_predictions_average_the_draws(covariance_type):
    x = blobs([[0, 0], [4, 1]])
    post = gm.sample(x, 2, covariance_type=covariance_type, n_draws=37)
    draws = zip(
        *(a.reshape(-1, *a.shape[2:]) for a in (post.weights, post.means, post.covariances)),
        strict=True,
    )
    joint = np.array([log_joint(*draw, x) for draw in draws])
    np.testing.assert_allclose(
        post.predict_proba(x), special.softmax(joint, axis=2).mean(0), atol=1e-9
    )
    simulated = post.simulate(100_000, seed=0)
    np.testing.assert_allclose(np.cov(simulated.T), np.cov(x.T), atol=0.3)


def test_frames_are_matched_by_name():
    frame = pd.DataFrame(blobs([[0, 0], [4, 9]]), columns=["a", "b"])
    fit = gm.fit(frame, 2)
    shuffled = frame[["b", "a"]].assign(note="extra")
    np.testing.assert_array_equal(fit.log_density(shuffled), fit.log_density(frame.to_numpy()))
    with pytest.raises(ValueError, match="lacks the columns"):
        fit.log_density(frame[["a"]])
    assert "a (sd)" in repr(fit) and "BIC" in repr(fit)


def test_repr_keeps_the_digits_that_matter():
    assert "1000000004.5" in repr(gm.Mixture([0.5, 0.5], [1e9, 1e9 + 4.5], [1, 1]))
