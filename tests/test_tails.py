"""Distribution functions and quantiles, and results as tables."""

import numpy as np
import pytest
from helpers import DATA, blobs
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import jaxgmm as gm

CHANCES = np.array([0.7, 1e-200, 0.5, 1e-12, 0.999, 0.2])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.booleans(), st.booleans())
def test_cdf_is_scipys_and_quantile_inverts_it_far_into_the_tails(seed, is_heavy, upper):
    rng = np.random.default_rng(seed)
    weights, means, sds = rng.dirichlet([1, 1, 1]), rng.normal(0, 5, 3), rng.lognormal(0, 1, 3)
    dof = rng.uniform(2, 30, 3) if is_heavy else None
    model = gm.Mixture(weights, means, scales=sds**2, degrees_of_freedom=dof)
    laws = stats.t(dof, means, sds) if is_heavy else stats.norm(means, sds)
    values = model.quantile(CHANCES, upper=upper)
    np.testing.assert_allclose(
        (laws.sf if upper else laws.cdf)(values[:, None]) @ weights, CHANCES, 1e-9
    )
    np.testing.assert_allclose(model.cdf(values, upper=upper), CHANCES, 1e-9)


def test_the_heaviest_tails_are_right_where_scipys_are_not():
    levels = np.array([1e-10, 1e-150, 1e-200, 1e-290])
    cauchy = gm.Mixture([0.5, 0.5], [0, 3], scales=[1, 1], degrees_of_freedom=[1, 25])
    np.testing.assert_allclose(cauchy.quantile(levels), -0.5 / np.pi / levels, 1e-9)
    np.testing.assert_allclose(cauchy.cdf(-0.5 / np.pi / levels), levels, 1e-9)
    values = gm.Mixture([1], [0], scales=[1], degrees_of_freedom=2.01).quantile(levels)
    np.testing.assert_allclose(stats.t.cdf(values, 2.01), levels, 1e-9)
    heaviest = gm.Mixture([0.5, 0.5], [0, 3], scales=[1, 1], degrees_of_freedom=[0.5, 25])
    assert heaviest.quantile(1e-200) == -np.inf  # beyond float64


def test_noise_ends_and_single_numbers():
    model = gm.Mixture([0.6, 0], [0, 5], [1, 1], noise_weight=0.4, noise_bounds=[10, 20])
    np.testing.assert_allclose(
        model.cdf([-np.inf, 0, 15, np.inf, np.nan]), [0, 0.3, 0.8, 1, np.nan]
    )
    np.testing.assert_allclose(
        model.quantile([0, 0.3, 0.9, 1]), [-np.inf, 0, 17.5, np.inf], atol=1e-9
    )
    assert np.isnan(model.cdf(np.ma.array([1, -999], mask=[0, 1]))[1])
    assert np.ndim(model.cdf(0)) == np.ndim(model.quantile(0.5)) == 0
    with pytest.raises(ValueError, match="from 0 to 1"):
        model.quantile(95)
    with pytest.raises(ValueError, match=r"marginal\(column\)"):
        gm.Mixture([1], [[0, 0]], np.eye(2)).cdf(0)


def test_bands_are_quantiles_over_the_draws():
    draws = gm.load(DATA / "format_2" / "blocked.npz").marginal(0).thinned(12)
    each, x = draws.as_mixtures(12), draws.quantile([0.9, 0.3])
    for name, at in [("cdf", x), ("quantile", [0.9, 0.3])]:
        expected = np.quantile([getattr(one, name)(at, upper=True) for one in each], [0.1, 0.9], 0)
        np.testing.assert_allclose(
            getattr(draws, f"{name}_band")(at, upper=True, level=0.8), expected
        )


@pytest.mark.slow
@pytest.mark.long
def test_a_posteriors_cdf_is_the_integral_of_its_predictive_density():
    post, grid = gm.sample(blobs([0, 4], size=8), 2, n_draws=50), np.linspace(-6, 1, 201)
    area = integrate.simpson(np.exp(post.log_density(grid)), x=grid)
    assert np.diff(post.cdf([-6, 1])) == pytest.approx(area, rel=1e-5)


def test_tables_for_a_notebook_and_for_pandas():
    html = gm.Mixture([1], [0], [1], columns=["<b>"])._repr_html_()
    assert "<th>&lt;b&gt; (sd)</th>" in html and "<b>" not in html
    post = gm.load(DATA / "format_2" / "blocked.npz")
    summary = post.summarise({"first": post.log_likelihood})
    row = summary.to_frame().loc["first"]
    assert (row["mean"], row["97.5%"]) == (summary["first"].mean, summary["first"].quantiles[-1])
