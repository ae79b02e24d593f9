"""Rows with errors of measurement, beside SciPy, the textbook's EM and Geweke's test."""

from dataclasses import dataclass

import geweke
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, load, slow_except
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from scipy import special, stats

import jaxgmm as gm
from jaxgmm.kernels import rescaling
from jaxgmm.kernels.blocked import BlockedSweep
from jaxgmm.numerics import random
from jaxgmm.rows.allocation import Drawn

slow = pytest.mark.slow
GAPS = np.array([[0, 0], [1, 0], [0, 0], [0, 1], [0, 0]], bool)
SDS = np.array([[2, 1], [0.5, 3], [0, 1.5], [1, 0], [3, 2]])
CORRELATED = SDS[..., None] * SDS[:, None] * np.array([[1, 1], [1, 1]])  # all singular
CORRELATED[0] = [[4, -1], [-1, 1]]


def problem(seed, are_correlated, n_rows=60):
    """A mixture, and rows with gaps, exact values and odd units."""
    rng, units = np.random.default_rng(seed), np.array([1e-6, 1, 1e5])
    roots = units[:, None] * (np.eye(3) + rng.normal(size=(2, 3, 3)) / 3)
    truth = gm.Mixture([0.4, 0.6], rng.normal(size=(2, 3)) * 2 * units, roots @ roots.mT)
    sds = units * rng.uniform(0, 1.5, (n_rows, 3)) * (rng.random((n_rows, 3)) > 0.2)
    roots = sds[..., None] * (rng.normal(size=(n_rows, 3, 2)) if are_correlated else np.eye(3))
    x = truth.simulate(n_rows, seed=seed) + roots @ rng.normal(size=roots.shape[2])
    x[rng.random(x.shape) < [0, 0.2, 0.2]] = np.nan
    return truth, x, roots @ roots.mT if are_correlated else np.where(np.isnan(x), np.nan, sds)


def by_the_book(model, x, errors):
    """For each row and component: the weighted log density, and the true value's moments."""
    errors = errors if errors.ndim == 3 else np.nan_to_num(errors)[..., None] ** 2 * np.eye(3)
    logs, means, spreads = (np.zeros((len(x), 2, *[3] * rank)) for rank in range(3))
    for i, k in np.ndindex(logs.shape):
        seen, mean, covariance = ~np.isnan(x[i]), model.means[k], model.covariances[k]
        total = (covariance + errors[i])[np.ix_(seen, seen)]
        root = stats.Covariance.from_cholesky(np.linalg.cholesky(total))
        logs[i, k] = stats.multivariate_normal(mean[seen], root).logpdf(x[i, seen])
        gain = np.linalg.solve(total, covariance[seen]).T
        means[i, k] = mean + gain @ (x[i] - mean)[seen]
        spreads[i, k] = covariance - gain @ covariance[seen]
    return logs + np.log(model.weights), means, spreads


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.booleans())
def test_predictions_match_scipy(seed, are_correlated):
    model, x, errors = problem(seed, are_correlated)
    logs, means, _ = by_the_book(model, x, errors)
    np.testing.assert_allclose(model.log_density(x, errors=errors), special.logsumexp(logs, 1))
    expected = (special.softmax(logs, 1)[..., None] * means).sum(1)
    np.testing.assert_allclose(model.denoise(x, errors), expected, rtol=1e-7)


@pytest.mark.parametrize(
    "case", slow_except(("full", False), [("full", False), ("diag", False), ("diag", True)])
)
def test_a_step_of_em_is_the_textbooks(case):
    name, are_correlated = case
    start, x, errors = problem(1, are_correlated)
    if name == "diag":
        start = gm.Mixture(start.weights, start.means, variances=start.variances)
    weights, labels = np.arange(60) % 3 + 1, np.r_[1, 0, np.full(58, -1)]
    options = {"covariance_type": name, "sample_weight": weights, "labels": labels}
    fit = gm.fit(x, 2, errors=errors, init=start, tol=0, max_iter=1, **options)
    logs, values, spreads = by_the_book(start, x, errors)
    logs[[0, 1], [0, 1]] = -np.inf
    shares = special.softmax(logs, 1) * weights[:, None]
    means = np.einsum("nk,nki->ki", shares / shares.sum(0), values)
    spreads += (values - means)[..., None] * (values - means)[:, :, None]
    covariances = np.einsum("nk,nkij->kij", shares / shares.sum(0), spreads)
    assert fit.history[0] == pytest.approx(weights @ special.logsumexp(logs, 1))
    np.testing.assert_allclose(fit.means, means, rtol=1e-7)
    np.testing.assert_allclose(fit.covariances, covariances * (fit.covariances != 0), rtol=1e-4)


@slow
def test_draws_of_the_true_values_have_their_moments_and_exact_ones_stay():
    model, x, errors = problem(2, True, n_rows=8)
    logs, means, spreads = by_the_book(model, x, errors)
    draws, shares = model.denoise(x, errors, n_draws=20_000, seed=0), special.softmax(logs, 1)
    offsets = means - (shares[..., None] * means).sum(1, keepdims=True)
    variances = (shares[..., None] * (spreads.diagonal(0, 2, 3) + offsets**2)).sum(1)
    is_exact = (errors.diagonal(0, 1, 2) == 0) & ~np.isnan(x)
    assert is_exact.any() and (draws == x)[:, is_exact].all()
    np.testing.assert_allclose(draws.var(0)[~is_exact], variances[~is_exact], rtol=0.06)
    z = (draws.mean(0) - model.denoise(x, errors))[~is_exact] / variances[~is_exact] ** 0.5
    assert abs(z).max() < 4.5 / 20_000**0.5


@slow
@pytest.mark.parametrize(
    ("name", "errors", "missing"), [("full", CORRELATED, GAPS), ("diag", SDS, None)]
)
def test_geweke(name, errors, missing):
    kernel = gm.BlockedGibbs(3, covariance_type=name)
    assert geweke.smallest_p_value(kernel, missing, errors=errors) > 1e-4


@slow
@pytest.mark.long
def test_geweke_catches_true_values_that_are_expected_and_not_drawn(monkeypatch):
    noise = Drawn.noise
    monkeypatch.setattr(Drawn, "noise", lambda *a: lambda numbers: 0 * noise(*a)(numbers))
    assert geweke.smallest_p_value(gm.BlockedGibbs(3), errors=CORRELATED) < 1e-8


@dataclass(frozen=True)
class RescalingAlone(BlockedSweep):
    def step(self, key, state, target, arithmetic):
        def once(turn, now):
            own_key = random.offset_key(key, turn)
            return rescaling.maybe_rescale(own_key, now, state.n_sweeps, target, arithmetic)

        parameters, hyper = lax.fori_loop(0, 4, once, (state.parameters, state.hyper))
        return state._replace(parameters=parameters, hyper=hyper), None


@slow
@pytest.mark.parametrize("name", ["full", "spherical"])
def test_geweke_of_the_rescaling_and_without_its_jacobian(name, monkeypatch):
    kernel = gm.BlockedGibbs(3, covariance_type=name, prior=gm.Prior(mean_precision=1))
    options = {"sweep": RescalingAlone(), "errors": SDS + 0.5, "n_rounds": 4}
    assert geweke.smallest_p_value(kernel, **options) > 1e-4
    rescaled = rescaling.rescaled
    monkeypatch.setattr(rescaling, "rescaled", lambda *a: (rescaled(*a)[0], 0.0))
    assert geweke.smallest_p_value(kernel, **options) < 1e-8


@slow
@pytest.mark.long
def test_a_default_run_converges_beside_errors_three_times_the_components(tmp_path):
    rng = np.random.default_rng(0)
    errors = rng.uniform(1.5, 4.5, (1000, 2))
    x = blobs([[0, 0], [12, 0]], size=500) + errors * rng.normal(size=errors.shape)
    post = gm.sample(x, 2, errors=errors)
    low, high = np.quantile(post.variances, [0.001, 0.999], (0, 1))
    assert post.diagnose().ok and (low < 1).all() and (high > 1).all() and (high < 5).all()
    post.save(tmp_path / "post.npz")
    errors[:] = 1  # the result has a copy of its own
    again = gm.load(tmp_path / "post.npz").resume(3)
    np.testing.assert_allclose(again.log_likelihood, post.resume(3).log_likelihood)
    assert (post.partition() == np.repeat([0, 1], 500)).mean() > 0.95


@slow
def test_the_tully_fisher_slopes():
    for band, slope in zip("BVRIH", [-8.04, -8.86, -8.79, -9.26, -11.03], strict=True):
        rows = load("tully_fisher.csv", ["logW20", band, "logW20_err", f"{band}_err"])
        rows = rows[~np.isnan(rows[:, 1])]
        fit = gm.fit(rows[:, :2], 1, errors=rows[:, 2:])
        axis = np.linalg.eigh(fit.covariances[0])[1][:, 1]
        assert axis[1] / axis[0] == pytest.approx(slope, abs=0.05) and not fit.regularised


@slow
@pytest.mark.long
def test_a_line_through_exact_and_blurred_values_is_sound_and_a_point_mass_is_not():
    rng = np.random.default_rng(0)
    t, errors = rng.normal(size=200), [0, 0.5]
    fit = gm.fit(x := np.c_[t, 2 * t + 0.4 * rng.normal(size=200)], 1, errors=errors)
    assert not fit.regularised and np.linalg.det(fit.covariances[0]) < 1e-3
    assert fit.standard_errors(n_replicates=20).method == "bootstrap"
    wider = gm.fit(np.c_[x, np.ones(200)], 1, errors=[*errors, 0])
    np.testing.assert_allclose(wider.covariances[:, :2, :2], fit.covariances)
    x = np.vstack([np.zeros((100, 2)), blobs([[6, 5]], size=100)])
    fit = gm.fit(x, 2, errors=np.repeat([[0, 0], [0.5, 0.5]], 100, 0))
    assert fit.regularised and np.allclose(fit.weights, 0.5, atol=0.01)


@slow
@pytest.mark.long
def test_select_sees_through_errors_that_look_like_components_and_noise_takes_the_strays():
    rng = np.random.default_rng(1)  # the blobs have the draws of seed 0
    errors = np.tile([0.1, 3], 300)
    x = blobs([0, 15], size=300)[:, 0] + errors * rng.normal(size=600)
    x[:6] = [-200, -90, 70, 120, 160, 210]
    result = gm.select(x, range(1, 5), errors=errors, noise=True)
    assert result.n_components == 2
    np.testing.assert_allclose(result.best.variances, 1, atol=0.25)
    assert (result.best.predict(x, errors=errors)[:6] == -1).all()
    np.testing.assert_allclose(result.best.denoise(x, errors)[:6], x[:6], atol=1e-6)
    assert 0.05 < result.best.standard_errors().means.max() < 0.1


def test_zero_errors_give_the_plain_fit():
    x = blobs([0, 5])
    np.testing.assert_array_equal(gm.fit(x, 2, errors=0 * x).history, gm.fit(x, 2).history)


def test_frames_are_matched_by_name_and_arrays_follow_x():
    truth, x, errors = problem(0, False)
    model = gm.Mixture(truth.weights, truth.means, truth.covariances, columns=list("abc"))
    x, errors = (pd.DataFrame(a, columns=list("abc")) for a in (x, errors))
    expected, order = truth.log_density(x.to_numpy(), errors=errors.to_numpy()), list("cab")
    for rows, own in [(x, errors[order]), (x[order], errors), (x[order], errors[order].to_numpy())]:
        np.testing.assert_array_equal(model.log_density(rows, errors=own), expected)
    pd.testing.assert_frame_equal(model.denoise(x[order], errors), model.denoise(x, errors)[order])
    with pytest.raises(ValueError, match=r"lacks the columns \['a'\].*to_numpy"):
        model.predict(x, errors=errors.rename(columns={"a": "a_err"}))
    rows, own = ([frame[order].iloc[0]] for frame in (x, errors))
    assert model.log_density(rows, errors=own) == expected[0]
    with pytest.raises(ValueError, match="must be a DataFrame"):
        model.predict(x[order].assign(more=1), errors=errors[order].to_numpy())
    with pytest.raises(ValueError, match="another order"):
        model.predict(x, errors=errors[::-1])


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ([1, -1], "negative in row 3, column 1"),
        ([np.nan, 1], "missing beside an observed value in row 3, column 0"),
        ([1, np.inf], "infinite or too large in row 3"),
        ([[1, 2], [2, 1]], "not positive semidefinite in row 3"),
        ([[0, 1e-9], [1e-9, 1]], "not positive semidefinite in row 3"),
        ([[1, 0.5], [0, 1]], "not symmetric in row 3"),
        ([[-1, 0], [0, 1]], "negative variance in row 3"),
        ([1, 1, 1], r"shape \(200, 2\)"),
    ],
)
def test_a_bad_error_is_refused_with_its_row(error, message):
    errors = np.zeros((200, *np.shape(error)))
    errors[3] = error
    with pytest.raises(ValueError, match=message):
        gm.fit(blobs([[0, 0], [5, 5]]), 2, errors=errors)


def test_what_is_not_built_names_what_is():
    x = blobs([0, 5])
    with pytest.raises(ValueError, match="noise=True"):
        gm.fit(x, 2, errors=1, family="t")
    with pytest.raises(ValueError, match="need Gaussian"):
        gm.Mixture([1], [0], scales=[1], degrees_of_freedom=4).denoise(x, 1)
    with pytest.raises(ValueError, match='with errors; criterion="loo"'):
        gm.select(x, [1, 2], errors=1, criterion="evidence")


@slow
@pytest.mark.every_case
@pytest.mark.parametrize("are_correlated", [False, True])
def test_a_rows_outlier_score_is_against_rows_with_its_errors(are_correlated):
    model, sds = gm.Mixture([1], [[0, 0]], variances=[[1, 4]]), np.tile([[3, 0], [0.5, 2]], (5, 1))
    x = 4 * np.random.default_rng(0).normal(size=(10, 2))
    errors = sds[..., None] ** 2 * np.eye(2) if are_correlated else sds
    expected = -stats.chi2(2).logsf((x**2 / (sds**2 + [1, 4])).sum(1)) / np.log(10)
    np.testing.assert_allclose(model.outlier_score(x, errors=errors), expected, rtol=0.02)
