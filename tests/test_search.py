"""The one search: its budget, its order of components, and that every call shares it."""

import exact
import numpy as np
import pandas as pd
import pytest
import untidy
from helpers import blobs, faithful, load
from sklearn.mixture import GaussianMixture as Peer
from test_modes import GROUPS, TIGHT

import jaxgmm as gm
from jaxgmm.runtime import driver
from jaxgmm.search import climbs
from jaxgmm.search.finder import Search

THREE = blobs([[9, 0], [0, 0], [4, 7]], size=50)
SHORT = {"n_warmup": 100, "n_draws": 100}


@pytest.mark.slow
@pytest.mark.long
def test_asking_for_more_repeats_the_smaller_search_and_goes_on(monkeypatch):
    x, climb, begun = np.random.default_rng(0).random((150, 2)), climbs.climb, []

    def noted(stage, starts, limits):
        begun[-1] += [means.tobytes() for means in starts.parameters.means] * (
            limits.max_iter == 30
        )
        return climb(stage, starts, limits)

    monkeypatch.setattr(climbs, "climb", noted)
    for options in ({}, {"n_init": 128}, {"effort": 4}):
        begun.append([])
        gm.fit(x, 5, **options)
    assert set(begun[0]) < set(begun[1]) and set(begun[0]) < set(begun[2])


def test_a_costly_model_is_searched_under_the_users_prior(monkeypatch):
    def stop(self, start=None):
        raise StopAsyncIteration(self.sample)

    monkeypatch.setattr(Search, "find", stop)
    with pytest.raises(StopAsyncIteration) as caught:
        gm.fit(blobs(np.zeros((1, 55)), size=9000), 16, prior=gm.Prior(dof=70, scale=3))
    stage = caught.value.args[0]
    assert stage.model.structure.name == "full" and stage.model.prior.initial.dof == 70


@pytest.mark.slow
@pytest.mark.long
def test_no_step_is_taken_from_a_searched_start_whatever_the_size():
    x = np.random.default_rng(0).permutation(blobs([0, 5, 12], size=2731))
    fits = [gm.fit(x[:n], 3, n_init=1, tol=0, max_iter=0) for n in (8192, 8193)]
    assert [fit.n_iter for fit in fits] == [0, 0]
    np.testing.assert_allclose([fit.means.ravel() for fit in fits], [[0, 5, 12]] * 2, atol=0.1)


@pytest.mark.slow
@pytest.mark.long
def test_a_table_gives_the_same_fit_alone_or_among_many():
    names = ["a rare flag", "clipped below", "shares of a whole", "saturated pixels"]
    sets = [untidy.NARROW[name](np.random.default_rng(0))[0] for name in names]
    sets.append(np.random.default_rng(0).random((400, 3)))
    for x, fit in zip(sets, gm.fit_many([*sets, sets[0][:90]], 2), strict=False):
        alone = gm.fit(x, 2)
        assert fit.regularised == alone.regularised
        np.testing.assert_allclose(fit.means, alone.means, atol=1e-5)


@pytest.mark.slow
@pytest.mark.long
def test_many_tables_jump_between_modes_as_one_does():
    truth = exact.Enumeration(GROUPS, 2, TIGHT).coclustering()
    post, _ = gm.sample_many([GROUPS, GROUPS[:9]], 2, prior=TIGHT, n_chains=64)
    np.testing.assert_allclose(post.coclustering(), truth, atol=0.03)
    alone = gm.sample(GROUPS, 2, prior=TIGHT, n_chains=64)
    assert np.isclose(post.log_likelihood, alone.log_likelihood).mean() > 0.99


@pytest.mark.slow
@pytest.mark.long
def test_fits_and_posteriors_share_one_order():
    expected = [[0, 0], [4, 7], [9, 0]]
    for seed in range(3):
        fit = gm.fit(THREE, 3, seed=seed)
        np.testing.assert_allclose(fit.means, expected, atol=0.4)
        assert all((np.diff(optimum.means[:, 0]) > 0).all() for optimum in fit.optima)
    np.testing.assert_allclose(gm.sample(THREE, 3, **SHORT).average().means, expected, atol=0.4)


@pytest.mark.slow
@pytest.mark.long
def test_empty_components_come_last():
    fit = gm.fit(THREE, 5, prior=gm.Prior(scale=30, dof=30))
    assert fit.weights[3:].max() < 0.003 and (np.diff(fit.means[:3, 0]) > 0).all()


def test_init_pins_the_order():
    start = gm.Mixture([0.3, 0.3, 0.4], [[4, 6], [8, 1], [1, 0]], np.eye(2))
    for model in (gm.fit(THREE, 3, init=start), gm.sample(THREE, 3, init=start, **SHORT).average()):
        np.testing.assert_allclose(model.means, [[4, 7], [9, 0], [0, 0]], atol=0.4)


def test_a_start_that_collapses_is_reseeded_in_its_place():
    start = gm.Mixture([0.3, 0.3, 0.4], [[9, 0], [500, 500], [1, 3]], np.eye(2))
    fit = gm.fit(THREE, 3, init=start)
    assert not fit.regularised and fit.means[0] == pytest.approx([9, 0], abs=0.4)
    assert fit.log_likelihood == pytest.approx(gm.fit(THREE, 3).log_likelihood)


@pytest.mark.slow
@pytest.mark.long
def test_options_that_name_columns_are_matched_by_name():
    frame = pd.DataFrame(faithful(), columns=["eruptions", "waiting"])
    means = pd.DataFrame({"waiting": [55, 80], "eruptions": [2, 4.3]})
    np.testing.assert_allclose(gm.fit(frame, 2, fixed={"means": means}).means, means[frame.columns])
    named = gm.Prior(mean=means.iloc[0], mean_precision=50, scale=frame.var()[::-1])
    plain = gm.Prior(mean=[2, 55], mean_precision=50, scale=frame.var().to_numpy())
    np.testing.assert_array_equal(*(gm.fit(frame, 2, prior=p).means for p in (named, plain)))
    with pytest.raises(ValueError, match="lacks the columns \\['waiting'\\]"):
        gm.sample(frame, 2, prior=gm.Prior(mean=pd.Series({"eruptions": 2, "wait": 55})))


def test_weights_that_sum_to_one_fit_but_give_no_bic():
    fit = gm.fit(THREE, 3, sample_weight=np.full(150, 1 / 150))
    np.testing.assert_allclose(fit.covariances, gm.fit(THREE, 3).covariances, atol=1e-6)
    assert "BIC" not in repr(fit)
    with pytest.raises(ValueError, match="too small for BIC"):
        _ = fit.bic


@pytest.mark.slow
@pytest.mark.long
def test_the_predictive_does_not_depend_on_the_number_of_chains():
    posts = [gm.sample(faithful(), 2, n_chains=n, n_draws=200) for n in (60, 61)]
    few, many = (post.log_density([[20, 0], [20, np.nan]]) for post in posts)
    np.testing.assert_allclose(few, many, rtol=0.05)
    assert (few > -300).all()


def test_ctrl_c_while_leaving_out_is_raised(monkeypatch):
    advance = driver._Advance.group

    def interrupted(self, step, stop, group):
        if stop > 1100:
            raise KeyboardInterrupt
        return advance(self, step, stop, group)

    monkeypatch.setattr(driver._Advance, "group", interrupted)
    monkeypatch.setattr(driver.Driver, "_pace", lambda self, n_groups: driver.Pace(50))
    with pytest.raises(KeyboardInterrupt):
        gm.select(THREE, [2, 3], criterion="loo")


def test_runs_for_leaving_out_are_checked(monkeypatch):
    monkeypatch.setattr("jaxgmm.analysis.diagnosis._ALARMING_RHAT", 0.9)
    with pytest.raises(gm.ConvergenceWarning, match=r"score of K=2 .* is in doubt"):
        gm.select(THREE, [2, 3], criterion="loo")


@pytest.mark.slow
@pytest.mark.long
def test_a_sparse_prior_keeps_two_clusters_in_ten_columns():
    x = blobs([np.full(10, -1), np.full(10, 1)])
    assert np.median(gm.sample(x, 6, prior=gm.Prior(concentration=None)).n_occupied) == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2])
def test_a_choice_within_the_searchs_error_is_not_settled(seed):
    assert not gm.select(
        load("gvhd_pos.csv"), range(9, 17), covariance_type="full", seed=seed
    ).settled


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "spread", "options"),
    [((20_000, 2, 500), 100, {}), ((30_011, 48, 16), 1, {"n_init": 1, "tol": 0, "max_iter": 20})],
)
@pytest.mark.long
def test_large_models_reach_scikit_learns_likelihood(shape, spread, options):
    rng, (n_rows, n_columns, k) = np.random.default_rng(0), shape
    x = rng.normal(rng.normal(0, spread, (k, n_columns))[rng.integers(k, size=n_rows)])
    fit = gm.fit(x, k, **options)
    assert np.linalg.eigvalsh(fit.covariances).min() > 0.01
    assert fit.log_likelihood >= Peer(k, random_state=0).fit(x).score(x) * n_rows - 1


@pytest.mark.slow
@pytest.mark.long
def test_tables_that_are_sampled_and_tables_that_are_not_go_together():
    sets = [blobs([[0, 0], [6, 0]], size=size) for size in (1500, 4500)]
    for fit in gm.fit_many(sets, 2):
        np.testing.assert_allclose(fit.means, [[0, 0], [6, 0]], atol=0.1)


@pytest.mark.slow
def test_survey_weights_fit_alike_whatever_their_total():
    weights = np.random.default_rng(0).uniform(500, 1500, 150)
    fits = [gm.fit(THREE, 5, sample_weight=w) for w in (weights, weights / weights.mean())]
    np.testing.assert_allclose(fits[0].covariances, fits[1].covariances, atol=0.02)


def test_unfinished_seeds_are_not_listed_as_optima():
    with pytest.warns(gm.ConvergenceWarning):
        assert len(gm.fit(THREE, 3, max_iter=0).optima) <= 8
