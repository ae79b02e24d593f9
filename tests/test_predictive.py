"""The Student-t predictive, and weights of zero."""

import numpy as np
import pytest
from helpers import COVARIANCE_TYPES, blobs
from scipy import special, stats

import jaxgmm as gm
from jaxgmm.analysis import prediction
from jaxgmm.analysis.ensemble import Ensemble
from jaxgmm.data.table import Table
from jaxgmm.data.units import Units
from jaxgmm.model.covariance_types import read_type
from jaxgmm.model.parameters import Parameters
from jaxgmm.model.predictive import Predictive

pytestmark = pytest.mark.slow


def random_students(covariance_type, n_columns, separation=1.0):
    """Three draws of two components, and an ensemble of their shape and size."""
    rng, structure = np.random.default_rng(0), read_type(covariance_type).structure
    n_covariances = 1 if covariance_type == "tied" else 2
    roots = rng.normal(size=(3, n_covariances, n_columns, n_columns + 3))
    parameters = Parameters(
        np.log(rng.dirichlet([3, 3], 3)),
        rng.normal(size=(3, 2, n_columns)) + np.array([[0], [3 * separation]]),
        structure.whitener(structure.from_dense(roots @ roots.swapaxes(2, 3))),
    )
    dof = structure.width(n_columns) + rng.uniform(0, 30, (3, n_covariances))
    units = Units(rng.normal(size=n_columns), rng.uniform(0.5, 2, n_columns))
    return Ensemble(structure, units, parameters), Predictive(parameters, rng.random((3, 2)), dof)


def by_scipy(ensemble, predictive, row):
    seen, structure = ~np.isnan(row), ensemble.structure
    weights, means, scales = ensemble.weights(), ensemble.means(), ensemble.scales()
    dofs = np.broadcast_to(predictive.dof, weights.shape) - structure.width(len(row)) + 1
    logs = np.log(weights / len(weights))
    for i in np.ndindex(weights.shape) if seen.any() else ():
        shape = scales[i][seen][:, seen] * (1 + predictive.mean_variance[i]) / dofs[i]
        offsets = (row - means[i])[seen]
        if structure.name == "diag":
            logs[i] += stats.t(dofs[i], scale=np.diag(shape) ** 0.5).logpdf(offsets).sum()
        else:
            logs[i] += stats.multivariate_t(shape=shape, df=dofs[i]).logpdf(offsets)
    return special.logsumexp(logs)


@pytest.mark.parametrize(
    ("covariance_type", "n_columns", "separation"),
    [
        *((name, 3, 1) for name in COVARIANCE_TYPES),
        ("tied", 10, 1),
        ("full", 3, 1e8),
        ("diag", 19, 1e8),
    ],
)
def test_rows_with_gaps_get_the_marginal_of_each_t(covariance_type, n_columns, separation):
    ensemble, predictive = random_students(covariance_type, n_columns, separation)
    rng = np.random.default_rng(1)
    x = ensemble.simulate(24, rng)[0]
    x[:2] *= [[100], [1e25]]
    x[4:][rng.random(x[4:].shape) < 0.4] = x[-1] = np.nan
    expected = [by_scipy(ensemble, predictive, row) for row in x]
    np.testing.assert_allclose(
        prediction.log_density(ensemble, Table(x), predictive), expected, atol=1e-6
    )


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_wide_complete_rows(covariance_type):
    ensemble, predictive = random_students(covariance_type, 70)
    x = ensemble.simulate(4, np.random.default_rng(1))[0] * [[1], [1], [1], [1e6]]
    expected = [by_scipy(ensemble, predictive, row) for row in x]
    np.testing.assert_allclose(
        prediction.log_density(ensemble, Table(x), predictive), expected, rtol=1e-10
    )


def test_long_runs_of_one_pattern_score_as_single_rows_do():
    ensemble, predictive = random_students("full", 3)
    x = ensemble.simulate(20_000, np.random.default_rng(1))[0]
    x[:9000, 0] = x[15_000:, 1:] = np.nan
    np.testing.assert_allclose(
        prediction.log_density(ensemble, Table(x), predictive)[::500],
        prediction.log_density(ensemble, Table(x[::500]), predictive),
    )


def test_a_weight_of_zero_adds_no_density():
    mixture = gm.Mixture([1, 0], [0, 100], [1, 1])
    np.testing.assert_allclose(mixture.log_density([100, 1e6]), stats.norm.logpdf([100, 1e6]))
    np.testing.assert_array_equal(mixture.predict_proba([100]), [[1, 0]])


def test_samplers_take_a_weight_of_zero():
    x, run = blobs([0, 6], size=60), {"n_chains": 2, "n_draws": 100}
    post = gm.sample(x, 2, init=gm.Mixture([1, 0], [0, 6], [1, 1]), **run)
    np.testing.assert_allclose(post.weights.mean((0, 1)), 0.5, atol=0.05)
    with pytest.raises(ValueError, match="fixed weight of 0"):
        gm.fit(x, 2, fixed={"weights": [1, 0]})
