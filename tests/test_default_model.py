"""Values as intervals, and the learned prior, against answers computed without the package."""

import itertools

import exact
import jax
import numpy as np
import pytest
import untidy
from helpers import CONJUGATE_TYPES, slow_except, z_scores
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jaxgmm as gm
from jaxgmm.data.resolution import survey
from jaxgmm.model.options import Options
from jaxgmm.model.standard_prior import Rounding
from jaxgmm.numerics.special import digamma, log_gamma

WHOLE = np.array([[0, 0], [0, 0], [0, 3], [1, 3], [2, 6], [2, 6]], float)
ROUNDING = np.array([1, 9]) / 12
TIGHT = gm.Prior(0.8, [0.5, 2.0], 0.1, 3.5, [[0.05, 0.02], [0.02, 0.4]])
POINTS = [[0, 0], [1, 3], [2, 5]]
RUN = {"n_chains": 256, "n_warmup": 100, "n_draws": 300}


@pytest.fixture
def intervals_under_a_stated_scale(monkeypatch):
    """Which enumeration can integrate out."""
    build = Options.build

    def with_rounding(self, columns, *arguments, **keywords):
        rounding = Rounding(ROUNDING / columns.units.scale**2)
        return build(self, columns, *arguments, **keywords).with_prior(rounding=rounding)

    monkeypatch.setattr(Options, "build", with_rounding)


@pytest.mark.usefixtures("intervals_under_a_stated_scale")
@pytest.mark.parametrize("method", slow_except("blocked", ["blocked", "collapsed"]))
@pytest.mark.parametrize("covariance_type", CONJUGATE_TYPES)
@pytest.mark.slow
def test_intervals_match_enumeration(method, covariance_type):
    post = gm.sample(WHOLE, 3, method=method, covariance_type=covariance_type, prior=TIGHT, **RUN)
    model = WHOLE, 3, TIGHT, covariance_type
    assert exact.Enumeration(*model, rounding=ROUNDING).worst_z(post, POINTS) < 4.5
    assert exact.Enumeration(*model).worst_z(post, POINTS) > 10


@pytest.mark.slow
@pytest.mark.usefixtures("intervals_under_a_stated_scale")
@pytest.mark.filterwarnings("ignore:.*moves diverged:jaxgmm.ConvergenceWarning")
@pytest.mark.long
def test_intervals_in_hmc_and_the_evidence():
    truth = exact.Enumeration(WHOLE, 2, TIGHT, rounding=ROUNDING)
    post = gm.sample(WHOLE, 2, method="hmc", prior=TIGHT, n_chains=32, n_warmup=300)
    assert truth.worst_z(post, POINTS) < 4.5
    assert gm.evidence(WHOLE, 2, prior=TIGHT)[0] == pytest.approx(truth.log_evidence, abs=0.05)


@pytest.mark.usefixtures("intervals_under_a_stated_scale")
@pytest.mark.slow
def test_a_missing_cell_has_no_interval():
    """With diagonal covariances and one component, each column is a problem of its own."""
    x = WHOLE.copy()
    x[[1, 4], 1] = np.nan
    post = gm.sample(x, 1, covariance_type="diag", prior=TIGHT, **RUN)
    for j, column in enumerate(x.T):
        y = column[~np.isnan(column)] - TIGHT.mean[j]
        scale = TIGHT.scale[j, j] + y @ y - y.sum() ** 2 / (0.1 + len(y)) + len(y) * ROUNDING[j]
        precisions = 1 / post.covariances[:, :, 0, j, j]
        assert z_scores(precisions.mean(1), (3.5 + len(y)) / scale) < 4.5


def integrate_the_default_model(x, k, step):
    """The evidence and the chance that two rows share a component, for one column.

    Labels are enumerated, and the learned values are drawn from their prior in docs/model.md.
    """
    rng, size, rounding = np.random.default_rng(0), 400_000, step**2 / 12
    dof = 2 + stats.loguniform(1, 40).rvs((size, 1), rng)
    typical = x.var() / k**2 + rounding
    scales = dof * rng.gamma(0.5, 2 * typical, (size, 1)) * rng.gamma(2, 1 / 2, (size, k))
    precisions = rng.gamma(0.5, 1, (size, k))
    labellings, logs = np.array(list(itertools.product(range(k), repeat=len(x)))), []
    for labels in labellings:
        members = labels == np.arange(k)[:, None]
        n, y = members.sum(1), x - x.mean()
        added = members @ y**2 - (members @ y) ** 2 / (precisions + n) + n * rounding
        each = special.gammaln((dof + n) / 2) - special.gammaln(dof / 2) + special.gammaln(1 + n)
        each += dof / 2 * np.log(scales) - (dof + n) / 2 * np.log(scales + added)
        each -= np.log1p(n / precisions) / 2 + n / 2 * np.log(np.pi)
        logs.append(special.logsumexp(each.sum(1)) - np.log(size))
    together = labellings[:, :, None] == labellings[:, None]
    evidence = special.logsumexp(logs) + special.gammaln(k) - special.gammaln(k + len(x))
    return evidence, np.tensordot(special.softmax(logs), together, 1)


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.long
def test_the_evidence_of_the_default_model(k):
    x = np.array([0, 0, 1, 7, 15, 16.0])
    value, error = gm.evidence(x, k)
    assert abs(value - integrate_the_default_model(x, k, 1)[0]) < 0.02 + 4 * error


@pytest.mark.parametrize("method", ["blocked", "collapsed"])
@pytest.mark.slow
@pytest.mark.long
def test_the_default_model_with_jumps(method):
    x = np.array([0, 1, 20, 21, 42, 43.0])
    post = gm.sample(x, 2, method=method, n_chains=128, n_draws=2000)
    assert post._trace.modes is not None
    _, together = integrate_the_default_model(x, 2, 1)
    # Memberships without the intervals' penalty differ by far less than this.
    np.testing.assert_allclose(post.coclustering(), together, atol=0.02)


def resolution(column, weights=None):
    return survey(np.asarray(column, float)[:, None], weights).resolution.item()


@pytest.mark.parametrize(
    ("column", "step"),
    [
        (untidy._flag_with_imputed_cells, 1),
        (untidy._rating_with_unrounded_cells, 1),
        (untidy._change_in_weight(np.float64), 0.1),
        (untidy._change_in_weight(np.float32), 0.1),
        (lambda rng, n: np.r_[rng.normal(0, 2, n).round(), 1e30, np.nan], 1),
        (lambda rng, n: (rng.normal(0, 2, n).round() + 1e6 * (np.arange(n) % 2)) * 1e-4, 1e-4),
    ],
)
def test_strays_and_last_digits_do_not_move_the_resolution(column, step):
    for seed in range(5):
        assert resolution(column(np.random.default_rng(seed), 400)) == pytest.approx(step, rel=1e-3)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(-20, 20), st.integers(1, 5)), min_size=2, max_size=30))
def test_the_resolution_takes_weights_as_repeats_and_follows_the_units(pairs):
    values, weights = np.transpose(pairs)
    expected = resolution(np.repeat(values, weights))
    assert resolution(values, 1.0 * weights) == pytest.approx(expected)
    assert resolution(np.repeat(values, weights) * 1e-8 + 1e-3) == pytest.approx(1e-8 * expected)


def test_gamma_functions():
    x = np.r_[1e-300, np.geomspace(1e-3, 1e12, 200)]
    with jax.enable_x64(True):
        ours = jax.jit(lambda x: (log_gamma(x), digamma(x)))(x)
    np.testing.assert_allclose(ours, [special.gammaln(x), special.digamma(x)], 1e-12, 1e-9)
