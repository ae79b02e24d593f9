"""Student-t components and noise: densities against SciPy, EM's optima, and the results."""

import pickle

import numpy as np
import pandas as pd
import pytest
import untidy
from helpers import COVARIANCE_TYPES, blobs, load
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
from sklearn.metrics import adjusted_rand_score

import jaxgmm as gm

BOTH = {"family": "t", "noise": True}
SHORT = {"n_chains": 4, "n_warmup": 100, "n_draws": 60}
SCALES = np.array([[[1, 0.6, 0], [0.6, 2, -0.5], [0, -0.5, 0.7]], np.diag([0.5, 1, 3])])
TRUTH = gm.Mixture(
    [0.5, 0.3],
    [[0, 0, 0], [9, -4, 5]],
    scales=SCALES,
    degrees_of_freedom=[3, 12],
    noise_weight=0.2,
    noise_bounds=[[-15, -15, -15], [20, 15, 20]],
)
ROWS, LABELS = TRUTH.simulate_labelled(400, seed=0)


def log_joint(model, x, **changes):
    """[N, sources], by SciPy, over each row's observed columns."""
    names = "weights", "means", "scales", "degrees_of_freedom", "noise_weight", "noise_bounds"
    *parts, noise_weight, bounds = (changes.get(name, getattr(model, name)) for name in names)
    result = np.empty((len(x), model.n_components + (bounds is not None)))
    for seen in np.unique(~np.isnan(x), axis=0):
        rows = (~np.isnan(x) == seen).all(1)
        for k, (weight, mean, scale, dof) in enumerate(zip(*parts, strict=True)):
            density = stats.multivariate_t(mean[seen], scale[seen][:, seen], dof)
            result[rows, k] = np.log(weight) + density.logpdf(x[rows][:, seen])
        if bounds is not None:
            result[rows, -1] = np.log(noise_weight / np.ptp(bounds, axis=0)[seen].prod())
    return result


def with_missing(x, share=0.15):
    is_missing = np.random.default_rng(0).random(x.shape) < share
    return np.where(is_missing & ~is_missing.all(1, keepdims=True), np.nan, x)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.floats(0.5, 1000), st.floats(1e-6, 0.99), st.integers(-8, 8))
def test_densities_and_memberships_match_scipy(dof, noise_weight, power):
    unit = 10.0**power
    model = gm.Mixture(
        np.array([0.7, 0.3]) * (1 - noise_weight),
        TRUTH.means * unit,
        scales=SCALES * unit**2,
        degrees_of_freedom=[dof, 4],
        noise_weight=noise_weight,
        noise_bounds=TRUTH.noise_bounds * unit,
    )
    x = with_missing(np.vstack([ROWS[:40], [[1e6, 0, -1e5]]])) * unit
    joint = log_joint(model, x)
    np.testing.assert_allclose(model.log_density(x), special.logsumexp(joint, 1), atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(x), special.softmax(joint, 1), atol=1e-6)
    np.testing.assert_array_equal(model.predict(x), np.array([0, 1, -1])[joint.argmax(1)])


def test_covariances_are_true_covariances():
    model = gm.Mixture([0.5, 0.5], TRUTH.means, scales=SCALES, degrees_of_freedom=[4, 2])
    np.testing.assert_allclose(model.covariances[0], 2 * SCALES[0])
    np.testing.assert_array_equal(model.covariances[1], np.diag([np.inf] * 3))
    plain = gm.Mixture([0.5, 0.5], TRUTH.means, SCALES)
    assert (plain.scales == SCALES).all() and np.isinf(plain.degrees_of_freedom).all()
    assert (plain.family, plain.noise_weight, plain.noise_bounds) == ("gaussian", 0, None)


def test_simulated_rows_follow_their_sources():
    x, labels = TRUTH.simulate_labelled(40_000, seed=1)
    assert stats.chisquare(np.bincount(labels + 1), [8000, 20_000, 12_000]).pvalue > 1e-4
    assert stats.kstest(x[labels == -1, 0], stats.uniform(-15, 35).cdf).pvalue > 1e-4
    for k, dof in enumerate([3, 12]):
        offsets = x[labels == k] - TRUTH.means[k]
        distances = (offsets @ np.linalg.inv(SCALES[k]) * offsets).sum(1)
        assert stats.kstest(distances / 3, stats.f(3, dof).cdf).pvalue > 1e-4


def test_marginal_times_conditional_is_the_joint():
    for row in ROWS[:6]:
        rest = TRUTH.conditional({1: row[1]})
        parts = TRUTH.marginal(1).log_density([row[1]]) + rest.log_density([row[[0, 2]]])
        np.testing.assert_allclose(parts, TRUTH.log_density([row]))


def test_imputed_values_follow_the_conditional():
    row, rest = [[4.0, np.nan, np.nan]], TRUTH.conditional({0: 4.0})
    expected = rest.weights @ rest.means + rest.noise_weight * rest.noise_bounds.mean(0)
    np.testing.assert_allclose(TRUTH.impute(row)[0, 1:], expected)
    drawn = TRUTH.impute(np.repeat(row, 5000, 0), n_draws=4, seed=0).reshape(-1, 3)[:, 1:]
    simulated = rest.simulate(20_000, seed=0)
    for weights in ([1, 0], [0, 1], [1, -1]):
        assert stats.ks_2samp(drawn @ weights, simulated @ weights).pvalue > 1e-4


@pytest.mark.parametrize("scales", [SCALES[0], SCALES[1]], ids=["dense", "diagonal"])
def test_outlier_scores_follow_the_tails(scales):
    model = gm.Mixture([1], [[0, 0, 0]], scales=scales, degrees_of_freedom=3)
    x = np.outer([0.5, 3, 30, 1000], [1, -1, 1])
    distances = (x @ np.linalg.inv(scales) * x).sum(1)
    expected = -np.log10(stats.f(3, 3).sf(distances / 3))
    np.testing.assert_allclose(model.outlier_score(x), expected, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.slow
@pytest.mark.long
def test_em_ends_at_a_maximum_with_missing_values_weights_and_labels(covariance_type):
    x, weights = with_missing(ROWS), 1 + np.arange(400) % 3
    known = np.where(np.arange(400) < 20, LABELS, -1)
    fit = gm.fit(
        x,
        2,
        covariance_type=covariance_type,
        sample_weight=weights,
        labels=known,
        tol=1e-12,
        **BOTH,
    )

    def log_likelihood(change):
        shares = special.softmax(np.log([*fit.weights, fit.noise_weight]) + change[:3])
        factors = np.exp(change[3:5] if covariance_type != "tied" else change[[3, 3]])
        joint = log_joint(
            fit,
            x,
            weights=shares[:2],
            noise_weight=shares[2],
            scales=fit.scales * factors[:, None, None],
            degrees_of_freedom=fit.degrees_of_freedom * np.exp(change[5:7]),
            means=fit.means + change[7:].reshape(2, 3),
        )
        joint[(known[:, None] >= 0) & (known[:, None] != np.arange(3))] = -np.inf
        return weights @ special.logsumexp(joint, 1)

    assert not fit.regularised and fit.converged
    assert fit.log_likelihood == pytest.approx(log_likelihood(np.zeros(13)), abs=1e-5)
    slopes = optimize.approx_fprime(np.zeros(13), log_likelihood, 1e-7)
    slopes[5:7] = np.where(fit.degrees_of_freedom < 1000, slopes[5:7], np.minimum(slopes[5:7], 0))
    assert abs(slopes).max() < 0.01
    np.testing.assert_allclose(fit.noise_bounds, [np.nanmin(x, 0), np.nanmax(x, 0)])
    plain = gm.fit(x, 2, covariance_type=covariance_type, tol=0, max_iter=0, init=fit)
    assert fit.n_parameters == plain.n_parameters + 4


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32 - 1), st.floats(0.7, 50), st.sampled_from([0.5, 5, 1000]))
def test_plain_em_never_lowers_the_likelihood(seed, dof, first_dof):
    truth = gm.Mixture([0.5, 0.5], TRUTH.means / 3, scales=SCALES, degrees_of_freedom=dof)
    x = truth.simulate(400, seed=seed)
    start = gm.Mixture(
        [0.5, 0.5], TRUTH.means / 2, scales=4 * np.eye(3), degrees_of_freedom=first_dof
    )
    fit = gm.fit(x, 2, family="t", init=start, tol=0, max_iter=60, dtype="float64")
    assert np.diff(fit.history).min() > -1e-6


@pytest.mark.slow
@pytest.mark.long
def test_heavy_tails_and_noise_add_no_clusters():
    plain, robust = (
        gm.select(ROWS, range(1, 5), covariance_type="full", **options) for options in ({}, BOTH)
    )
    assert plain.n_components > 2 and robust.n_components == 2
    assert adjusted_rand_score(TRUTH.predict(ROWS), robust.best.predict(ROWS)) > 0.9
    assert "2 t components and noise" in repr(robust.best)


@pytest.mark.slow
@pytest.mark.long
def test_gaussian_rows_give_the_gaussian_fit():
    x = blobs([[0, 0, 0], [5, 0, 1]], size=200)
    plain, robust = gm.fit(x, 2), gm.fit(x, 2, **BOTH)
    assert robust.converged and not robust.regularised
    assert robust.log_likelihood > plain.log_likelihood - 0.05
    np.testing.assert_allclose(robust.means, plain.means, atol=0.05)


@pytest.mark.slow
@pytest.mark.long
def test_a_familys_values_can_be_fixed():
    fit = gm.fit(ROWS, 2, fixed={"degrees_of_freedom": [3, 12], "noise_weight": 0.25}, **BOTH)
    assert fit.degrees_of_freedom.tolist() == [3, 12] and fit.noise_weight == 0.25
    assert fit.weights.sum() == pytest.approx(0.75) and fit.n_parameters == 19 + 1


@pytest.mark.slow
def test_a_constant_column_changes_no_cluster():
    x = np.column_stack([ROWS, np.full(400, 7.0)])
    narrow, wide = gm.fit(ROWS, 2, **BOTH), gm.fit(x, 2, **BOTH)
    np.testing.assert_allclose(wide.means[:, :3], narrow.means)
    assert wide.log_likelihood == pytest.approx(wide.log_density(x).sum())
    assert (wide.predict(x) == narrow.predict(ROWS)).mean() > 0.98


@pytest.mark.slow
def test_noise_takes_the_chevrons_background():
    x = load("chevron.csv", ["x", "y"])
    is_noise = np.arange(len(x)) >= 350
    fit, post = gm.fit(x, 2, noise=True), gm.sample(x, 2, noise=True)
    for labels in (fit.predict(x), post.predict(x), post.partition()):
        assert ((labels == -1) == is_noise).mean() > 0.93 and set(labels) == {-1, 0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.long
def test_a_posterior_is_summarised_saved_and_resumed(covariance_type, tmp_path):
    x = pd.DataFrame(with_missing(ROWS), columns=list("abc"))
    options = {"covariance_type": covariance_type, **BOTH, **SHORT}
    post, longer = gm.sample(x, 2, **options), gm.sample(x, 2, **options | {"n_draws": 70})
    one = post.draw(1, 5)
    expected = special.logsumexp(log_joint(one, x.to_numpy()), 1).sum()
    assert post.log_likelihood[1, 5] == pytest.approx(expected, abs=0.01)
    np.testing.assert_allclose(post.weights.sum(-1) + post.noise_weight, 1)
    assert {"noise_weight", "degrees_of_freedom[1]", "scale[0, a]"} <= set(post.summary())
    assert post.predict_proba(x).shape == (400, 3) and post.coclustering().shape == (400, 400)
    assert post.to_arviz().posterior["degrees_of_freedom"].shape == (4, 60, 2)
    given = post.conditional({"b": 1.0})
    for result in (post, one, post.average(), post.thinned(9), given, gm.fit(x, 2, **BOTH)):
        result.save(tmp_path / "saved")
        for copy in (gm.load(tmp_path / "saved"), pickle.loads(pickle.dumps(result))):
            assert repr(copy) == repr(result)
            np.testing.assert_allclose(copy.log_density(x), result.log_density(x))
    post.save(tmp_path / "saved")
    resumed = gm.load(tmp_path / "saved").resume(10)
    np.testing.assert_array_equal(resumed.degrees_of_freedom, longer.degrees_of_freedom)


@pytest.mark.slow
@pytest.mark.long
def test_many_tables_and_leaving_out():
    tables = [ROWS, ROWS[:300] * 3]
    for table, fit in zip(tables, gm.fit_many(tables, 2, **BOTH), strict=True):
        assert fit.log_likelihood == pytest.approx(gm.fit(table, 2, **BOTH).log_likelihood)
    for post in gm.sample_many(tables, 2, **BOTH, **SHORT):
        assert post.noise_weight.mean() == pytest.approx(0.2, abs=0.06)
    chosen = gm.select(ROWS, [1, 2], criterion="loo", **BOTH)
    assert chosen.n_components == 2 and chosen.best.family == "t"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gm.fit(ROWS, 2, family="cauchy"), "family must be one of"),
        (lambda: gm.fit(ROWS, 2, noise=0.1), "noise must be True or False"),
        (lambda: gm.fit(ROWS, 2, family="t", fixed={"covariances": np.eye(3)}), "'scales'"),
        (lambda: gm.fit(ROWS, 2, family="t", fixed={"degrees_of_freedom": 0}), "at least 0.5"),
        (lambda: gm.fit(ROWS, 2, fixed={"noise_weight": 0.1}), "fixed must be a dict"),
        (lambda: gm.select(ROWS, [1, 2], criterion="evidence", noise=True), 'criterion="loo"'),
        (lambda: gm.Mixture([1], [0], [1], degrees_of_freedom=3), "go with scales"),
        (lambda: gm.Mixture([0.9], [0], [1], noise_weight=0.1), "needs both"),
        (lambda: gm.Mixture([1], [0], [1], noise_weight=0.1, noise_bounds=[0, 1]), "sum to 0.9"),
        (lambda: gm.Mixture([0.9], [0], [1], noise_weight=0.1, noise_bounds=[1, 1]), "greater"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.slow
@pytest.mark.long
def test_one_component_takes_the_largest_cluster_and_noise_the_rest():
    rng = np.random.default_rng(0)
    centres = rng.uniform(-200, 200, (6, 3))
    x = rng.normal(np.repeat(centres, [60] * 5 + [200], axis=0))
    for seed in range(4):
        np.testing.assert_allclose(
            gm.fit(x, 1, noise=True, seed=seed).means[0], centres[-1], atol=0.5
        )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"family": "t"}, {"noise": True}], ids=["t", "noise"])
@pytest.mark.parametrize(
    "name", ["zeros beside a bell", "two values", "a common flag", "one-hot columns"]
)
@pytest.mark.long
def test_untidy_tables_keep_their_clusters(name, options):
    x, labels = (untidy.NARROW | untidy.WIDE)[name](np.random.default_rng(0))
    for model in (gm.fit(x, 2, **options), gm.sample(x, 2, **options, **SHORT)):
        assert adjusted_rand_score(labels, model.predict(x)) >= 0.9, model


@pytest.mark.slow
def test_noise_can_take_every_row():
    x = np.random.default_rng(0).random((400, 3))
    for model in (gm.fit(x, 2, noise=True), gm.sample(x, 2, noise=True, **SHORT)):
        assert (model.predict(x) == -1).mean() > 0.9


@pytest.mark.slow
@pytest.mark.long
def test_noise_does_not_win_by_unrelated_flags():
    rng = np.random.default_rng(0)
    x = np.column_stack([blobs([[0, 0], [6, 6]], size=200), rng.random((400, 8)) < 0.15])
    for model in (gm.fit(x, 2, noise=True), gm.sample(x, 2, noise=True, **SHORT)):
        assert adjusted_rand_score(np.arange(400) >= 200, model.predict(x)) > 0.9
