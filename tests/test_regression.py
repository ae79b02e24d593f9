"""Some columns given the others, for many rows in one call."""

import numpy as np
import pandas as pd
import pytest
from helpers import DATA, blobs
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxgmm as gm

NOISE = {"noise_weight": 0.1, "noise_bounds": [[-9] * 3, [9] * 3]}


def random_model(seed, **options):
    rng = np.random.default_rng(seed)
    roots, share = rng.normal(size=(2, 3, 5)) / 3, 1 - options.get("noise_weight", 0)
    weights, means = share * rng.dirichlet([5, 5]), rng.normal(size=(2, 3))
    return gm.Mixture(weights, means, scales=roots @ roots.mT, columns=list("abc"), **options)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.integers(0, 1000),
    st.sampled_from([{}, {"degrees_of_freedom": 5}, NOISE, {"transform": "asinh"}]),
)
def test_quantiles_are_those_of_each_rows_conditional(seed, options):
    model = random_model(seed, **options)
    rows = pd.DataFrame(model.simulate(4, seed=seed), columns=model.columns)[["c", "a"]]
    rows.loc[1, "a"] = rows.loc[2] = np.nan
    each = [
        (model.conditional(row.dropna()) if row.count() else model).marginal("b")
        for _, row in rows.iterrows()
    ]
    np.testing.assert_allclose(
        model.regress(rows, "b").quantile([1e-6, 0.5, 0.9]).T,
        [one.quantile([1e-6, 0.5, 0.9]) for one in each],
        atol=1e-8,
    )


def test_one_gaussian_gives_the_regression_line():
    model, x = gm.Mixture([1], [[1, 2]], [[4, 3], [3, 9]]), np.arange(5)
    line = stats.norm(2 + 0.75 * (x - 1), np.sqrt(9 - 9 / 4))
    np.testing.assert_allclose(model.regress(x, 1).mean(), line.mean())
    np.testing.assert_allclose(model.regress(x, [1]).quantile(0.9), line.ppf(0.9)[:, None])


@pytest.mark.slow
def test_means_draws_and_quantiles_agree_in_the_users_units():
    model = random_model(0, transform={"a": "log", "c": "logit"})
    rows = model.simulate(3, seed=0)
    regression = model.regress(rows[:, 1], ["c", "a"])
    draws = regression.simulate(4000, seed=0)
    assert (abs(draws.mean(0) - regression.mean()) < 4 * draws.std(0) / np.sqrt(4000)).all()
    np.testing.assert_allclose((draws < regression.quantile(0.8)).mean(0), 0.8, atol=0.025)
    np.testing.assert_allclose(regression.cdf(regression.quantile(0.8), upper=True), 0.2)
    np.testing.assert_array_equal(model.regress(rows, ["c", "a"]).mean(), regression.mean())


def test_a_posterior_weighs_its_draws_equally():
    post = gm.load(DATA / "format_2" / "blocked.npz").marginal([0, 1]).thinned(20)
    x = post.simulate(2, seed=0)[:, 0]
    expected = [post.conditional({0: value}).quantile(0.3) for value in x]
    np.testing.assert_allclose(post.regress(x, 1).quantile(0.3), expected)


def test_no_rows_and_bad_choices():
    model = random_model(0)
    assert model.regress(np.empty((0, 2)), "a").quantile([0.1, 0.9]).shape == (2, 0)
    with pytest.raises(ValueError, match="not all"):
        model.regress([[1, 2, 3]], ["a", "b", "c"])
    with pytest.raises(ValueError, match="'c'"):
        model.regress(pd.DataFrame({"a": [1], "b": [2]}), "a")


@pytest.mark.slow
@pytest.mark.long
def test_a_rows_group_sets_its_weights():
    fit = gm.fit(blobs([[0, 0], [0, 8]]), 2, groups=["u"] * 120 + ["v"] * 80)
    regression = fit.regress([0, 0, 0], 1, groups=["v", "u", "new"])
    models = [fit.for_group("v"), fit.for_group("u"), fit]
    expected = [model.conditional({0: 0}) for model in models]
    np.testing.assert_allclose(regression.quantile(0.4), [e.quantile(0.4) for e in expected], 1e-6)
    np.testing.assert_allclose(
        regression.mean(), [e.weights @ e.means[:, 0] for e in expected], 1e-5
    )
