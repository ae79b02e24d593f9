"""Default calls give the right clusters, and the right widths, on untidy tables."""

import numpy as np
import pandas as pd
import pytest
import untidy
from helpers import blobs, load, log_density, slow_except
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture as Peer

import jaxgmm as gm
from jaxgmm.sklearn import GaussianMixture

SHORT = {"n_warmup": 100, "n_draws": 100}
TABLES = untidy.NARROW | untidy.WIDE


@pytest.mark.parametrize("name", slow_except("a sentinel", TABLES))
@pytest.mark.long
def test_default_calls_find_the_clusters(name):
    for seed in range(3):
        x, labels = TABLES[name](np.random.default_rng(seed))
        k = len(set(labels))
        fit = gm.fit(x, k, seed=seed)
        estimator = GaussianMixture(k, random_state=seed).fit(x)
        for model in (fit, estimator, gm.sample(x, k, seed=seed, **SHORT)):
            assert adjusted_rand_score(labels, model.predict(x)) >= 0.9, (seed, model)
        assert fit.log_likelihood == pytest.approx(log_density(fit, x).sum(), abs=1e-3 * len(x))


@pytest.mark.slow
def test_more_search_keeps_the_cultivars():
    x, labels = untidy.WIDE["wine"](None)
    for options in [{"seed": seed} for seed in range(3, 12)] + [{"effort": 25}]:
        assert adjusted_rand_score(labels, gm.fit(x, 3, **options).predict(x)) >= 0.9, options


@pytest.mark.slow
def test_a_regularised_fit_says_when_it_ran_out_of_steps():
    x = np.r_[np.zeros(100), blobs([20, 20.5, 21], 100)[:, 0]]
    with pytest.warns(gm.ConvergenceWarning, match="max_iter=1 "):
        fit = gm.fit(x, 3, max_iter=1)
    assert fit.regularised and not fit.converged
    assert gm.fit(x, 3).converged


@pytest.mark.slow
def test_a_point_mass_is_regularised_and_leaves_the_other_component_as_it_is():
    x, _ = TABLES["zeros beside a bell"](np.random.default_rng(0))
    fit = gm.fit(x, 2)
    assert fit.regularised and fit.covariances[0].item() < 0.01
    assert fit.covariances[1].item() == pytest.approx(x[x > 0].var(), rel=0.01)
    assert fit.bic == pytest.approx(5 * np.log(400) - 2 * log_density(fit, x).sum())


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", [None, "full"])
def test_select_gives_a_point_mass_one_component(covariance_type):
    x, _ = TABLES["zeros beside a bell"](np.random.default_rng(0))
    fit, result = gm.fit(x, 2), gm.select(x, range(1, 4), covariance_type=covariance_type)
    assert result.best.log_likelihood == pytest.approx(fit.log_likelihood, abs=0.05)
    assert result.n_components == 2 and result.choice.regularised and "regularised" in repr(result)


@pytest.mark.slow
@pytest.mark.long
def test_noise_has_one_component():
    for seed in range(10):
        x = np.random.default_rng(seed).normal(size=(100, 2))
        assert gm.select(x, range(1, 5), covariance_type="full").n_components == 1
    assert gm.select(x, range(1, 4)).n_components == 1


def test_equal_components_are_not_passed_off_as_an_optimum():
    for seed in range(5):
        fit = gm.fit(np.random.default_rng(seed).normal(3, 1, 400).round(), 2)
        assert fit.regularised or np.ptp(fit.means) > 0.03 or np.ptp(fit.covariances) > 0.03


@pytest.mark.slow
@pytest.mark.long
def test_small_tables_have_no_slivers_and_predict_as_well_as_scikit_learn():
    leads = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x = rng.normal(rng.normal(0, 3, (5, 2))[rng.integers(5, size=2150)])
        fit, peer = gm.fit(x[:150], 5), Peer(5, random_state=0).fit(x[:150])
        assert np.linalg.eigvalsh(fit.covariances).min() > 0.01
        leads.append(fit.log_density(x[150:]).mean() - peer.score(x[150:]))
    assert np.mean(leads) > 0


@pytest.mark.slow
@pytest.mark.long
def test_whole_numbers_get_no_spikes():
    x = np.random.default_rng(0).normal(3, 1, 3000).round()
    post = gm.sample(x, 6, **SHORT)
    sds = np.sqrt(post.covariances[..., 0, 0])
    assert np.average(sds[post.occupied], weights=post.weights[post.occupied]) == pytest.approx(
        1.05, abs=0.1
    )
    assert gm.select(x, range(1, 7)).n_components == 1
    assert gm.fit(x, 1).covariances.item() == pytest.approx(x.var(), rel=1e-6)


@pytest.mark.slow
def test_no_class_of_ratings_is_narrower_than_the_rounding():
    post = gm.sample(load("ratings.csv")[:, :6], 4, covariance_type="diag", **SHORT)
    assert post.average().covariances.diagonal(0, 1, 2).min() > 1 / 12


@pytest.mark.parametrize("sd", [1e-2, 1e-4])
@pytest.mark.slow
@pytest.mark.long
def test_a_tight_cluster_keeps_its_width(sd):
    tight = np.random.default_rng(1).normal([-4, 4], sd, (20, 2))
    x = np.vstack([blobs([[0, 0], [0, 8], [8, 0], [8, 8]], size=125), tight])
    found = np.sqrt(gm.sample(x, 5, **SHORT).average().covariances[0].diagonal())
    assert (abs(np.log(found / tight.std(0))) < np.log(1.5)).all()


@pytest.mark.slow
@pytest.mark.long
def test_every_chain_finds_a_small_cluster_inside_a_large_one():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = np.vstack([rng.normal(size=(4800, 2)), rng.normal([-0.8, 1.1], 0.08, (150, 2))])
        weights = gm.sample(x, 2, **SHORT).weights.min(-1).mean(1)
        np.testing.assert_allclose(weights, 0.03, atol=0.007)


@pytest.mark.slow
@pytest.mark.long
def test_map_predicts_with_fewer_rows_than_columns():
    x, _ = untidy._few_rows(120, 100, 2)(np.random.default_rng(0))
    truth = -50 * np.log(2 * np.pi * np.e) - np.log(3)
    assert gm.fit(x[:60], 3, prior=gm.Prior()).log_density(x[60:]).mean() > truth - 8


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
@pytest.mark.slow
@pytest.mark.long
def test_redundant_columns_change_nothing_else(covariance_type):
    """The clusters are close and the rows few, so a column that cost anything would show."""
    narrow = pd.DataFrame(blobs([[0, 0], [2.5, 1]], size=30), columns=["a", "b"])
    wide = narrow.assign(year=2020, zero=0)[["year", "a", "zero", "b"]]
    if covariance_type != "diag":
        wide = wide.assign(copy=narrow["a"], rest=1 - narrow["a"] - 3 * narrow["b"])
    options = {"covariance_type": covariance_type}
    for call in (gm.fit, lambda *a, **k: gm.sample(*a, **k, **SHORT)):
        alone, model = call(narrow, 2, **options), call(wide, 2, **options)
        assert model.columns == tuple(wide)
        np.testing.assert_allclose(
            model.predict_proba(wide), alone.predict_proba(narrow), atol=1e-6
        )
        np.testing.assert_allclose(model.marginal(["a", "b"]).means, alone.means, atol=1e-9)
        observed = wide.where(np.broadcast_to(wide.columns.isin(narrow), wide.shape))
        np.testing.assert_allclose(
            model.log_density(observed), alone.log_density(narrow), atol=1e-5
        )
        np.testing.assert_allclose(model.impute(observed), wide, atol=1e-6)
    last = model.draw(0, -1)
    assert model.log_likelihood[0, -1] == pytest.approx(log_density(last, wide.to_numpy()).sum())
    assert "not clustered on: year, zero" in " ".join(repr(model.summary()).split())
    assert gm.fit(wide, 2, **options).regularised


@pytest.mark.slow
@pytest.mark.long
def test_a_copy_that_fills_gaps_is_kept():
    x, labels = untidy._two_clusters(np.random.default_rng(0), 1, gap=8)
    x = np.repeat(x, 2, axis=1)
    x[:100, 0] = np.nan
    for model in (gm.fit(x, 2), gm.sample(x, 2, **SHORT)):
        assert adjusted_rand_score(labels, model.predict(x)) > 0.98


def test_a_table_of_one_value():
    fit = gm.fit(np.full((400, 2), 7), 1)
    assert fit.regularised and fit.means.tolist() == [[7, 7]] and fit.covariances.max() < 1e-4


@pytest.mark.slow
def test_a_ridge_is_the_variance_of_a_point_mass():
    x, _ = TABLES["zeros beside a bell"](np.random.default_rng(0))
    fit = gm.fit(x, 2, reg_covar=1e-6)
    assert not fit.regularised and fit.covariances[0].item() == pytest.approx(1e-6, rel=1e-3)


@pytest.mark.slow
@pytest.mark.long
def test_a_copy_does_not_decide_the_clusters_under_diagonal_covariances():
    x, labels = untidy._two_clusters(np.random.default_rng(1), 1, gap=5)
    noise = np.random.default_rng(2).normal(size=400)
    x, options = np.column_stack([x, noise, 3 - 2 * noise]), {"covariance_type": "diag"}
    for model in (gm.fit(x, 2, **options), gm.sample(x, 2, **options, **SHORT)):
        assert adjusted_rand_score(labels, model.predict(x)) > 0.9


def test_redundant_columns_do_not_move_the_differences_of_bic():
    x, _ = untidy._two_clusters(np.random.default_rng(0), 1, gap=3)
    narrow, wide = (
        gm.select(y, [1, 2], covariance_type="full")
        for y in (x, np.column_stack([x, 0 * x, 2 * x]))
    )
    assert wide.n_components == 2 and wide.choice.regularised
    assert wide.scores[1] - wide.scores[2] == pytest.approx(narrow.scores[1] - narrow.scores[2])
