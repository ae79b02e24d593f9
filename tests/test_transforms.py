"""Columns fitted on a log, logit or asinh scale."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import jaxgmm as gm

FORMS = ["log", ("log", -3), "logit", ("logit", -2, 7), "asinh", ("asinh", 0.2)]
TRANSFORM = {"price": "log", "share": ("logit", 0, 100)}
FITTED = blobs([[0, -2, 0], [5, 2, 1]], size=40)
FRAME = pd.DataFrame(
    {"price": np.exp(FITTED[:, 0]), "share": 100 * special.expit(FITTED[:, 1]), "c": FITTED[:, 2]}
)
LOG_SLOPES = -np.log(FRAME.price * FRAME.share * (1 - FRAME.share / 100)).to_numpy()


@pytest.fixture(scope="module")
def fit():
    return gm.fit(FRAME, 2, transform=TRANSFORM)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from(FORMS), st.integers(0, 1000))
def test_density_cdf_quantile_and_draws_describe_one_distribution(form, seed):
    rng = np.random.default_rng(seed)
    model = gm.Mixture([0.3, 0.7], rng.normal(size=2), rng.uniform(0.2, 1, 2), transform=form)
    grid = model.quantile(np.linspace(0.1, 0.8, 801))
    assert integrate.simpson(np.exp(model.log_density(grid)), x=grid) == pytest.approx(0.7, 1e-4)
    np.testing.assert_allclose(model.cdf(grid[[0, -1]], upper=True), [0.9, 0.2])
    assert stats.kstest(model.simulate(1000, seed=seed)[:, 0], model.cdf).pvalue > 1e-4


def test_a_lognormal_is_scipys_also_beyond_its_limit():
    model, law = gm.Mixture([1], [1], [0.25], transform="log"), stats.lognorm(0.5, scale=np.e)
    x = np.array([-1, 0, 1e-9, 2, 1e9])
    np.testing.assert_allclose(model.log_density(x), law.logpdf(x), 1e-6)
    np.testing.assert_allclose(model.cdf(x), law.cdf(x))
    np.testing.assert_allclose(model.quantile([0, 1e-30, 1]), law.ppf([0, 1e-30, 1]))
    np.testing.assert_allclose(model.impute([np.nan, 0.1]), [law.mean(), 0.1])


def test_limits_are_never_reached_and_labels_give_them():
    model = gm.Mixture([1], [0], [900], columns=["p"], transform=("logit", -0.1, 0.3))
    assert np.isfinite(model.log_density(model.simulate(1000, seed=0))).all()
    assert model.log_density([0.3]) == -np.inf
    assert model.fitted_labels == ("logit((p + 0.1) / 0.4)",)


@pytest.mark.slow
@pytest.mark.long
def test_the_test_of_k_and_the_evidence_take_a_transform():
    logged, plain = (
        gm.likelihood_ratio_test(x, 1, transform=form, n_replicates=4)
        for x, form in [(FRAME.price, "log"), (FITTED[:, 0], None)]
    )
    assert logged.statistic == pytest.approx(plain.statistic)
    np.testing.assert_allclose(logged.replicates, plain.replicates, atol=0.01)
    assert gm.evidence(FRAME.price, 1, transform="log")[0] == pytest.approx(
        gm.evidence(FITTED[:, 0], 1)[0] - FITTED[:, 0].sum(), abs=0.01
    )


def test_a_fit_is_that_of_the_transformed_rows_with_the_jacobian(fit):
    plain = gm.fit(FITTED, 2)
    np.testing.assert_allclose(fit.means, plain.means, atol=1e-5)
    np.testing.assert_allclose(fit.log_density(FRAME), plain.log_density(FITTED) + LOG_SLOPES, 1e-5)
    assert fit.log_likelihood == pytest.approx(fit.log_density(FRAME).sum())
    assert fit.history[-1] == pytest.approx(fit.log_likelihood)
    assert fit.bic == pytest.approx(plain.bic - 2 * LOG_SLOPES.sum())
    np.testing.assert_allclose(fit.predict_proba(FRAME), plain.predict_proba(FITTED), atol=1e-5)
    assert "log(price)" in repr(fit)


def test_derived_and_saved_models_keep_the_transform(fit, tmp_path):
    assert fit.marginal("c").transform is None
    assert fit.marginal(["c", "price"]).transform == {"price": ("log", 0)}
    np.testing.assert_allclose(
        fit.conditional({"price": FRAME.price[0]}).log_density(FRAME[:1]),
        fit.log_density(FRAME[:1]) - fit.marginal("price").log_density(FRAME[:1]),
        1e-5,
    )
    for model in (fit, fit.marginal("share"), gm.Mixture([1], [0], [1], transform="asinh")):
        model.save(tmp_path / "model.npz")
        for again in (gm.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
            assert again.transform == model.transform
            np.testing.assert_allclose(again.simulate(5, seed=0), model.simulate(5, seed=0))


@pytest.mark.slow
def test_imputations_are_in_the_users_units(fit):
    rows = FRAME[38:42].assign(price=np.nan, share=[np.nan, 20, np.nan, 90])
    draws = np.array(fit.impute(rows, n_draws=4000, seed=0))
    filled, is_seen = fit.impute(rows).to_numpy(), rows.notna().to_numpy()
    assert (filled[is_seen] == rows.to_numpy()[is_seen]).all()
    assert (abs(draws.mean(0) - filled) < 4 * draws.std(0) / np.sqrt(4000) + 1e-9).all()


def test_what_a_transform_cannot_take_is_named(fit):
    for bad, cause in [
        ({"c": "log"}, r"row \d+, column 'c'.*asinh"),
        ({"cost": "log"}, "no column 'cost'"),
        ("sqrt", "transform takes"),
        (["log", None, None], "a dict of them"),
        ({"share": "logit"}, "percentages"),
        (("logit", 1, 0), "transform takes"),
    ]:
        with pytest.raises(ValueError, match=cause):
            gm.fit(FRAME, 2, transform=bad)
    with pytest.raises(ValueError, match="errors cannot go with transform"):
        gm.fit(FRAME, 2, transform=TRANSFORM, errors=np.ones(FRAME.shape))
    with pytest.raises(ValueError, match="another scale"):
        gm.fit(FRAME, 2, init=fit)
    with pytest.raises(ValueError, match="another scale"):
        gm.fit(FRAME, 2, init=gm.Mixture(fit.weights, fit.means, np.eye(3)), transform=TRANSFORM)
    with pytest.raises(ValueError, match="row 0, column 'price'"):
        fit.predict(FRAME.assign(price=0))


@pytest.mark.slow
def test_a_posterior_is_saved_and_resumed_with_its_transform(tmp_path):
    post = gm.sample(FRAME, 2, transform=TRANSFORM, n_draws=20)
    np.testing.assert_allclose(
        post.log_likelihood[1, 3], post.draw(1, 3).log_density(FRAME).sum(), 1e-5
    )
    post.save(tmp_path / "post.npz")
    longer = gm.load(tmp_path / "post.npz").resume(10)
    np.testing.assert_array_equal(longer.log_likelihood, post.resume(10).log_likelihood)
    for model in (longer, longer.thinned(5), longer.average(), longer.marginal([0, 1])):
        assert model.transform == post.transform
    np.testing.assert_array_equal(longer.partition(), np.arange(80) // 40)
    assert post.summary()["mean[1, log(price)]"].mean == pytest.approx(5, abs=0.5)
    exported = post.to_arviz(log_likelihood=True)
    np.testing.assert_allclose(exported.observed_data["x"], FITTED)
    assert list(exported.posterior["feature"]) == ["log(price)", "logit(share / 100)", "c"]
    np.testing.assert_allclose(exported.log_likelihood["x"].sum("row"), post.log_likelihood, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["bic", "icl", "loo", "evidence"])
def test_scores_on_different_scales_can_be_compared(criterion):
    options = {"criterion": criterion, "covariance_type": "full"}
    logged = gm.select(FRAME.price, [1, 2], transform="log", **options)
    plain = gm.select(FITTED[:, 0], [1, 2], **options)
    factor = 2 if criterion in ("bic", "icl") else -1
    assert logged.choice.score == pytest.approx(
        plain.choice.score + factor * FITTED[:, 0].sum(), abs=1
    )
    assert logged.n_components == 2 and logged.best.transform == {"price": ("log", 0)}


@pytest.mark.slow
@pytest.mark.long
def test_whole_numbers_on_a_log_scale_give_no_spikes_and_keep_a_tight_cluster(tmp_path):
    rng = np.random.default_rng(0)
    small, large = np.ceil(rng.lognormal(1.5, 0.8, 1500)), rng.normal(1000, 10, 500).round()
    x, sds = np.r_[small, large], np.array([np.log(small).std(), np.log(large).std()])
    assert np.sqrt(gm.fit(x, 4, transform="log").variances).min() > 0.5 * sds[1]
    assert (np.sqrt(gm.fit(small, 3, transform="log").variances) > 0.3).all()
    post = gm.sample(x, 2, transform="log", n_draws=100)
    np.testing.assert_allclose(np.sqrt(post.average().variances[:, 0]), sds, 0.1)
    assert "log(x0) 1 before the transform" in " ".join(post.summary().notes)
    post.save(tmp_path / "post.npz")
    np.testing.assert_array_equal(
        gm.load(tmp_path / "post.npz").resume(5).means, post.resume(5).means
    )
    with pytest.raises(ValueError, match='method="blocked"'):
        gm.sample(x, 2, transform="log", method="collapsed")


@pytest.mark.slow
def test_values_to_two_significant_digits_keep_one_interval_on_a_log_scale():
    x = [float(f"{value:.2g}") for value in np.random.default_rng(0).lognormal(0, 2, 2000)]
    fit = gm.fit(x, 1, transform="log", prior=gm.Prior())
    assert np.sqrt(fit.variances.item()) == pytest.approx(np.log(x).std(), 0.005)
