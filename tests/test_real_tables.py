"""Pattern, weights, known labels and DataFrames."""

import exact
import geweke
import numpy as np
import pandas as pd
import pytest
from helpers import (
    COVARIANCE_TYPES,
    DATA,
    blobs,
    faithful,
    log_density,
    observed_log_joint,
    z_scores,
)
from scipy import optimize, special, stats

import jaxgmm as gm

pytestmark = pytest.mark.slow

NAN = np.nan
ROOTS = np.random.default_rng(0).normal(size=(2, 5, 7))
MIXTURE = gm.Mixture([0.4, 0.6], [np.zeros(5), np.arange(5) * 3], ROOTS @ ROOTS.swapaxes(1, 2))


def with_gaps(x, share=0.25):
    return np.where(np.random.default_rng(1).random(x.shape) < share, NAN, x)


@pytest.mark.long
def test_the_small_worked_example():
    x = [[0, 0], [1, 2], [2, 1], [3, 3], [4, NAN], [5, NAN]]
    fit = gm.fit(x, 1, tol=1e-15)
    np.testing.assert_allclose(fit.means[0], [2.5, 2.3], atol=1e-5)
    np.testing.assert_allclose(
        fit.covariances[0], [[2.916667, 2.333333], [2.333333, 2.316667]], atol=1e-5
    )
    np.testing.assert_allclose(gm.fit(x, 1).impute(x)[4:, 1], [3.5, 4.3], atol=2e-3)


@pytest.mark.parametrize("separation", [1, 1e7])
def test_predictions_with_gaps(separation):
    model = gm.Mixture(MIXTURE.weights, MIXTURE.means * separation, MIXTURE.covariances)
    x = with_gaps(model.simulate(300, seed=0), 0.4)
    joint = np.array([observed_log_joint(model, row) for row in x])
    np.testing.assert_allclose(model.log_density(x), special.logsumexp(joint, 1), atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(x), special.softmax(joint, 1), atol=1e-6)
    filled = model.impute(x)
    np.testing.assert_array_equal(filled[~np.isnan(x)], x[~np.isnan(x)])
    for row, result in zip(x[:40], filled, strict=False):
        if 0 < np.isnan(row).sum() < 5:
            rest = model.conditional({j: v for j, v in enumerate(row) if not np.isnan(v)})
            np.testing.assert_allclose(result[np.isnan(row)], rest.weights @ rest.means, atol=1e-6)


@pytest.mark.long
def test_marginal_times_conditional_is_the_joint():
    post = gm.sample(blobs([[0, 0, 0], [3, 1, 2]]), 2, covariance_type="spherical", n_draws=20)
    for model in (MIXTURE, post.as_mixtures(1)[0]):
        row = model.simulate(1, seed=0)
        rest = np.delete(row, [2, 0], axis=1)
        parts = model.marginal([2, 0]).log_density(row[:, [2, 0]]) + model.conditional(
            {2: row[0, 2], 0: row[0, 0]}
        ).log_density(rest)
        assert parts == pytest.approx(log_density(model, row))
    assert post.conditional({0: 1.0}).means.shape == (8, 20, 2, 2)


def test_imputed_draws_follow_the_conditional():
    draws = MIXTURE.impute([[1, NAN, 3, NAN, NAN]], n_draws=4000, seed=0)[:, 0]
    assert (draws[:, [0, 2]] == [1, 3]).all()
    expected = MIXTURE.conditional({0: 1, 2: 3}).simulate(20_000, seed=0)
    for direction in ([1, 0, 0], [0, 0, 1], [1, -1, 1]):
        assert stats.ks_2samp(draws[:, [1, 3, 4]] @ direction, expected @ direction).pvalue > 1e-4


def test_outlier_scores_do_not_depend_on_the_gaps():
    model = gm.Mixture(MIXTURE.weights, 100 * MIXTURE.means + [[0], [100]], MIXTURE.covariances)
    x = model.simulate(3000, seed=0)
    for mask in ([1, 1, 1, 1, 1], [NAN, 1, NAN, NAN, NAN], [1, NAN, 1, 1, NAN]):
        assert stats.kstest(10 ** -model.outlier_score(x * mask), "uniform").pvalue > 1e-4
    far = gm.Mixture([1], [0], [1]).outlier_score([3, 100, NAN])
    np.testing.assert_allclose(
        far, [*(-(stats.norm.logsf([3, 100]) + np.log(2)) / np.log(10)), 0], atol=1e-4
    )


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.long
def test_em_with_gaps_reaches_a_maximum(covariance_type):
    x = with_gaps(blobs([[0, 0, 0], [3, 2, 4]], size=40) @ np.triu(np.ones((3, 3))))
    fit = gm.fit(x, 2, covariance_type=covariance_type, n_init=4, tol=1e-12)
    assert np.diff(fit.history).min() > -1e-8

    def log_likelihood(nudge):
        nudged = gm.Mixture(fit.weights, fit.means + nudge[:3], fit.covariances * np.exp(nudge[3]))
        return nudged.log_density(x).sum()

    assert fit.log_likelihood == pytest.approx(
        sum(special.logsumexp(observed_log_joint(fit, row)) for row in x)
    )
    assert abs(optimize.approx_fprime(np.zeros(4), log_likelihood, 1e-7)).max() < 5e-3


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_geweke_with_gaps(covariance_type):
    gaps = np.array([[0, 0], [1, 0], [0, 1], [0, 0], [0, 1]], bool)
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, covariance_type=covariance_type), gaps) > 1e-4


@pytest.mark.parametrize("separation", [0, 1e8])
@pytest.mark.long
def test_gibbs_with_several_gaps_in_a_row_agrees_with_em(separation):
    x = with_gaps(
        gm.Mixture(
            MIXTURE.weights, MIXTURE.means + np.c_[[0, separation]], MIXTURE.covariances
        ).simulate(4000, seed=0)
    )
    fit, post = gm.fit(x, 2, n_init=4), gm.sample(x, 2, n_chains=4, n_warmup=100, n_draws=300)
    order = np.argsort(fit.means[:, -1]), np.argsort(post.means[0, 0, :, -1])
    errors = (
        post.covariances.mean((0, 1))[order[1]] - fit.covariances[order[0]]
    ) / post.covariances.std((0, 1))[order[1]]
    assert abs(errors).max() < 0.5
    np.testing.assert_allclose(fit.covariances[order[0]], MIXTURE.covariances, atol=1.2)


@pytest.mark.long
def test_intervals_for_held_out_ozone():
    frame = pd.read_csv(DATA / "airquality.csv").iloc[:, :4]
    known, covered = np.flatnonzero(frame["Ozone"].notna()), []
    for fold in range(3):
        hidden = frame.copy()
        hidden.loc[known[fold::3], "Ozone"] = NAN
        draws = gm.sample(hidden, 2, seed=fold).impute(hidden.to_numpy(), n_draws=1000, seed=fold)
        low, high = np.quantile(draws[:, known[fold::3], 0], [0.05, 0.95], axis=0)
        covered += frame["Ozone"][known[fold::3]].between(low, high).tolist()
    assert np.mean(covered) == pytest.approx(0.9, abs=2 * np.sqrt(0.09 / len(covered)))


def test_frames_with_empty_rows_and_nullable_columns():
    frame = (
        pd.read_csv(DATA / "penguins.csv", dtype_backend="numpy_nullable")
        .iloc[:, 2:6]
        .set_axis(range(1000, 1344))
    )
    fit, clean = gm.fit(frame, 3), gm.fit(frame.dropna().to_numpy(float), 3)
    np.testing.assert_array_equal(fit.means, clean.means)
    assert fit.bic == clean.bic
    filled = fit.impute(frame[frame.columns[::-1]].assign(note="kept"))
    assert filled.index.equals(frame.index) and (filled["note"] == "kept").all()
    np.testing.assert_allclose(
        filled.loc[1003, frame.columns].to_numpy(float), frame.mean().to_numpy(float)
    )
    np.testing.assert_array_equal(filled.loc[1000, frame.columns], frame.loc[1000])


@pytest.mark.parametrize("prior", [None, gm.Prior()], ids=["ml", "map"])
@pytest.mark.long
def test_weights_are_repeat_counts_in_em(prior):
    x, weights = np.vstack([faithful(), [1e6, -1e6]]), np.arange(273) % 4
    weighted, repeated = (
        gm.fit(x, 2, prior=prior, sample_weight=weights),
        gm.fit(np.repeat(x, weights, 0), 2, prior=prior),
    )
    assert weighted.bic == pytest.approx(repeated.bic, abs=1e-3)
    np.testing.assert_allclose(weighted.log_density(x[:9]), repeated.log_density(x[:9]), atol=1e-3)
    if prior is None:
        scaled = gm.fit(x, 2, sample_weight=weights * 1e-7)
        np.testing.assert_allclose(
            scaled.log_density(x[:9]), weighted.log_density(x[:9]), atol=1e-3
        )


@pytest.mark.parametrize("most_repeats", [0, 8], ids=["split", "written out"])
def test_weighted_gibbs_matches_enumeration_of_repeated_rows(most_repeats, monkeypatch):
    monkeypatch.setattr("jaxgmm.kernels.requirements._MOST_REPEATS", most_repeats)
    weights = [3, 0, 1, 2, 0, 2]
    post = gm.sample(
        exact.X, 2, prior=exact.PRIOR, sample_weight=weights, n_chains=128, n_draws=500
    )
    assert exact.Enumeration(np.repeat(exact.X, weights, 0), 2, exact.PRIOR).worst_z(post) < 4.5


@pytest.mark.long
def test_a_histogram_of_a_billion_rows():
    grid = np.linspace(-6, 12, 181)
    counts = np.round(1e8 * np.exp(gm.Mixture([0.3, 0.7], [0, 5], [1, 1]).log_density(grid)))
    post = gm.sample(grid, 2, sample_weight=counts, n_warmup=100, n_draws=200)
    np.testing.assert_allclose(post.weights.mean((0, 1)), [0.3, 0.7], atol=1e-5)
    assert post.weights[..., 0].std() == pytest.approx(np.sqrt(0.21 / 1e9), rel=0.2)


@pytest.mark.long
def test_known_labels_in_gibbs_match_enumeration():
    known = np.array([1, -1, -1, -1, 2, -1])
    post = gm.sample(
        exact.X, 3, prior=exact.PRIOR, labels=known, n_chains=256, n_draws=500, thin=10
    )
    truth = exact.Enumeration(exact.X, 3, exact.PRIOR, known=known)
    assert truth.worst_z(post) < 4.5
    assert z_scores(post.weights.mean(1), truth.mean_weights()).max() < 4.5
    np.testing.assert_allclose(post.coclustering(), truth.coclustering(), atol=0.01)


@pytest.mark.parametrize("size", [100, 10_000])
def test_a_few_labels_name_the_components(size):
    labels = np.full(3 * size, -1)
    labels[[0, 2 * size]] = 2, 0
    fit = gm.fit(blobs([0, 10, 20], size=size), 3, labels=labels)
    np.testing.assert_allclose(fit.means.ravel(), [20, 10, 0], atol=0.3)


@pytest.mark.long
def test_many_data_sets_of_unequal_length():
    sets = [blobs([[0, 0], [5, 1]], size=20 + 7 * i, seed=i) * 10.0**i + i for i in range(6)]
    sets += [with_gaps(sets[5]), blobs([[0, 0], [5, 1]], size=700)]
    for x, fit in zip(sets, gm.fit_many(sets, 2), strict=True):
        assert fit.log_likelihood == pytest.approx(fit.log_density(x).sum())
        assert fit.converged
        assert abs(fit.weights - 0.5).max() < 0.08
    assert fit.log_likelihood == pytest.approx(
        gm.fit(sets[-1], 2, dtype="float64").log_likelihood, abs=1e-3
    )


@pytest.mark.long
def test_sampling_many_data_sets_matches_enumeration():
    sets = [exact.X, exact.X[:4] + 1, exact.X[1:] * 2]
    posts = gm.sample_many(sets, 2, prior=exact.PRIOR, n_chains=64)
    for x, post in zip(sets, posts, strict=True):
        assert exact.Enumeration(x, 2, exact.PRIOR).worst_z(post) < 4.5
    assert posts[1].resume(5).n_draws == 1005


def test_components_without_labels_are_still_aligned():
    labels = np.r_[[1] * 3, [-1] * 297]
    post = gm.sample(blobs([20, 10, 0]), 3, labels=labels)
    np.testing.assert_allclose(post.means.mean((0, 1)).ravel(), [0, 20, 10], atol=0.3)


@pytest.mark.long
def test_empty_rows_form_no_cluster():
    x = np.vstack([blobs([[0, 0], [9, 0], [0, 9]], size=30), [[NAN, NAN]] * 2])
    assert np.bincount(gm.sample(x, 3).partition()).min() >= 30


def test_integer_column_labels_and_starts_are_matched_by_name():
    frame = pd.DataFrame(faithful(), columns=[7, 3])
    fit = gm.fit(frame, 2)
    np.testing.assert_array_equal(fit.log_density(frame[[3, 7]]), fit.log_density(frame))
    np.testing.assert_allclose(
        gm.fit(frame[[3, 7]], 2, init=fit, tol=0, max_iter=0).means, fit.means[:, ::-1]
    )
