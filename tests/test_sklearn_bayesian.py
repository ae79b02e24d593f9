"""The variational estimator, against scikit-learn's."""

import pickle

import numpy as np
import pytest
from helpers import COVARIANCE_TYPES, blobs, load, slow_except
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import mixture
from sklearn.utils.estimator_checks import check_estimator

from jaxgmm.sklearn import BayesianGaussianMixture

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = load("iris.csv")[:, :3] * [1, 100, 0.1]


def both(**options):
    return BayesianGaussianMixture(**options), mixture.BayesianGaussianMixture(**options)


def assert_same(ours, theirs, x):
    for name, value in vars(theirs).items():
        if name.endswith("_"):
            if name.startswith("lower_bound"):  # theirs has a spare axis for tied covariances
                value = np.reshape(value, np.shape(getattr(ours, name)))
            assert np.shape(getattr(ours, name)) == np.shape(value), name
            np.testing.assert_allclose(getattr(ours, name), value, 1e-6, 1e-9, err_msg=name)
    np.testing.assert_allclose(ours.score_samples(x), theirs.score_samples(x), 1e-6, 1e-6)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-6)


def test_the_arguments_and_defaults_are_scikit_learns():
    ours, theirs = both()
    assert ours.get_params() == theirs.get_params()


@pytest.mark.parametrize("covariance_type", slow_except("tied", COVARIANCE_TYPES))
@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    options=st.fixed_dictionaries(
        {
            "weight_concentration_prior_type": st.sampled_from(
                ["dirichlet_process", "dirichlet_distribution"]
            ),
            "init_params": st.sampled_from(["kmeans", "k-means++", "random", "random_from_data"]),
            "random_state": st.integers(0, 100),
            "max_iter": st.sampled_from([7, 100, 0]),
        },
        optional={
            "n_init": st.just(2),
            "reg_covar": st.just(0.1),
            "weight_concentration_prior": st.sampled_from([1e-3, 5]),
            "mean_precision_prior": st.just(0.01),
            "mean_prior": st.just([5, 250, 0]),
            "degrees_of_freedom_prior": st.just(8.5),
        },
    )
)
def test_every_step_is_scikit_learns(covariance_type, options):
    if options["max_iter"] == 100:  # two starts can then tie, to rounding
        options.pop("n_init", None)
    ours, theirs = both(n_components=4, covariance_type=covariance_type, **options)
    assert_same(ours.fit(X), theirs.fit(X), 1.2 * X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("covariance_type", "scale"),
    [("full", np.eye(3)), ("tied", np.eye(3)), ("diag", [1, 2, 3]), ("spherical", 2)],
)
def test_warm_starts_and_a_given_scale_with_a_constant_column(covariance_type, scale):
    x = np.c_[X[:, :2], np.full(len(X), 7)]
    options = {"covariance_type": covariance_type, "covariance_prior": scale, "random_state": 0}
    ours, theirs = both(n_components=4, warm_start=True, max_iter=3, **options)
    assert_same(pickle.loads(pickle.dumps(ours.fit(x))).fit(x), theirs.fit(x).fit(x), x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "column",
    [np.zeros(60), np.arange(60) % 2, 1e6 + blobs([0, 9], 30)[:, 0], np.r_[np.arange(59), 1e9]],
    ids=["constant", "flag", "offset", "sentinel"],
)
def test_untidy_columns_as_synthetic_data_tools_fit_them(column):
    ours, theirs = both(n_components=10, weight_concentration_prior=1e-3, random_state=0)
    x = column[:, None].astype(float)
    np.testing.assert_allclose(ours.fit(x).weights_, theirs.fit(x).weights_, atol=1e-5)
    np.testing.assert_allclose(ours.score_samples(x), theirs.score_samples(x), atol=1e-4)


def test_bad_options_are_named():
    for name, value in [
        ("covariance_type", "EVE"),
        ("weight_concentration_prior_type", "flat"),
        ("degrees_of_freedom_prior", 2),
        ("mean_prior", [0]),
        ("covariance_prior", -np.eye(3)),
        ("reg_covar", -1),
        ("n_components", 151),
    ]:
        with pytest.raises(ValueError, match=name):
            BayesianGaussianMixture(**{name: value}).fit(X)


@pytest.mark.slow
def test_check_estimator():
    results = check_estimator(BayesianGaussianMixture(random_state=0), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35
