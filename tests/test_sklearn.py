import pickle

import numpy as np
import pytest
from helpers import COVARIANCE_TYPES, blobs, faithful, load
from sklearn import mixture
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxgmm.sklearn import GaussianMixture, GibbsGaussianMixture

ESTIMATORS = [
    GaussianMixture(random_state=0),
    GibbsGaussianMixture(n_chains=2, n_warmup=5, n_draws=10, random_state=0),
]
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(
    "estimator",
    ESTIMATORS,
    ids=["em", "gibbs"],
)
@pytest.mark.slow
@pytest.mark.long
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_same_attributes_as_scikit_learn(covariance_type):
    x = faithful()
    start = mixture.GaussianMixture(
        3, covariance_type=covariance_type, max_iter=1, random_state=0
    ).fit(x)
    options = {
        "covariance_type": covariance_type,
        "tol": 0,
        "max_iter": 4,
        "reg_covar": 0.01,
        "warm_start": True,
    }
    options |= {
        "weights_init": start.weights_,
        "means_init": start.means_,
        "precisions_init": start.precisions_,
    }
    ours, theirs = (
        kind(3, **options).fit(x).fit(x) for kind in (GaussianMixture, mixture.GaussianMixture)
    )
    assert set(ours.get_params()) == set(theirs.get_params())
    assert {name for name in vars(theirs) if name.endswith("_")} <= set(vars(ours))
    for name in (
        "weights_",
        "means_",
        "covariances_",
        "precisions_",
        "precisions_cholesky_",
        "n_iter_",
    ):
        np.testing.assert_allclose(
            getattr(ours, name), getattr(theirs, name), atol=1e-7, strict=True
        )
    for name in ("predict", "score", "bic", "aic"):
        np.testing.assert_allclose(getattr(ours, name)(x), getattr(theirs, name)(x))
    rows, labels = ours.sample(500)
    assert np.mean(ours.predict(rows) == labels) > 0.7


@pytest.mark.slow
@pytest.mark.long
def test_means_init_sets_the_order():
    x = blobs([0, 10, 20])
    np.testing.assert_allclose(
        GaussianMixture(3, means_init=[[19], [1], [9]]).fit(x).means_.ravel(), [20, 0, 10], atol=0.3
    )


@pytest.mark.slow
def test_ridges():
    tiny = np.repeat([-11, -9, 9, 11], 50)[:, None] * 1e-4
    np.testing.assert_allclose(GaussianMixture(2).fit(tiny).covariances_, 1e-8, rtol=1e-3)
    constant = np.c_[blobs([0, 10]), np.ones(200)]
    assert GaussianMixture(2).fit(constant).weights_ == pytest.approx([0.5, 0.5])
    iris = load("iris.csv", ["Sepal.Length", "Sepal.Width", "Petal.Length", "Petal.Width"])
    assert GaussianMixture(3, reg_covar=1e-6, random_state=0).fit(iris).score(
        iris
    ) * 150 == pytest.approx(-180.1855, abs=0.01)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=["em", "gibbs"])
@pytest.mark.slow
@pytest.mark.long
def test_pipeline_grid_search_and_pickle(estimator):
    x, pipeline = faithful(), make_pipeline(StandardScaler(), estimator)
    grid = {f"{pipeline.steps[1][0]}__n_components": [1, 2]}
    best = GridSearchCV(pipeline, grid, cv=KFold(2), error_score="raise").fit(x).best_estimator_
    assert best[-1].means_.shape == (2, 2)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(best)).predict_proba(x), best.predict_proba(x)
    )


@pytest.mark.slow
def test_a_warm_start_recovers_a_component_that_vanished():
    two, estimator = blobs([[0, 0], [12, 0]]), GaussianMixture(2, warm_start=True, random_state=0)
    assert estimator.fit(two).fit(two[:100]).weights_.min() > 1e-3
    np.testing.assert_allclose(np.sort(estimator.fit(two).means_[:, 0]), [0, 12], atol=0.3)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=["em", "gibbs"])
@pytest.mark.slow
@pytest.mark.long
def test_masked_cells_are_missing(estimator):
    x = faithful()[:136]
    x[::3, 1] = -9999
    masked = np.ma.masked_equal(x, -9999)
    # With gaps in one column, its mean is estimated by regression on the other.
    expected = np.polyval(np.polyfit(*x[x[:, 1] > 0].T, 1), x[:, 0].mean())
    assert estimator.fit(masked).means_[0, 1] == pytest.approx(expected, abs=1)
    np.testing.assert_array_equal(
        estimator.score_samples(masked), estimator.score_samples(masked.filled(np.nan))
    )


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_attributes_set_by_hand(covariance_type):
    x, ours = faithful(), GaussianMixture(3, covariance_type=covariance_type)
    theirs = mixture.GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(x)
    for name in ("weights_", "means_", "precisions_cholesky_"):
        setattr(ours, name, getattr(theirs, name))
    np.testing.assert_allclose(ours.score_samples(x), theirs.score_samples(x))
    assert ours.bic(x) == pytest.approx(theirs.bic(x))
