"""The fourteen covariance models, beside mclust, and the default `select` among them."""

import jax
import numpy as np
import pytest
from helpers import blobs, faithful, load, log_density
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score

import jaxgmm as gm
from jaxgmm.api import ranking
from jaxgmm.numerics import rotations

slow = pytest.mark.slow
IRIS, SPECIES = load("iris.csv")[:, :4], np.repeat([0, 1, 2], 50)
MCLUST = {
    "EII": (15, -444.6678, 878.76),
    "VII": (17, -417.9650, 853.81),
    "EEI": (18, -384.0883, 813.05),
    "VEI": (20, -355.4588, 779.16),
    "EVI": (24, -364.2257, 797.83),
    "VVI": (26, -326.0501, 744.64),
    "EEE": (24, -263.2037, 632.96),
    "VEE": (26, -245.6816, 605.40),
    "EVE": (30, -241.5427, 666.55),
    "VVE": (32, -221.4559, 636.43),
    "EEV": (36, -220.8005, 644.78),
    "VEV": (38, -194.0475, 562.55),
    "EVV": (42, -214.3575, 656.04),
    "VVV": (44, -188.3756, 580.84),
}
"""Version 6.0.0 at K=3: parameters, log-likelihood with the species known, and BIC without."""
CONSTRAINED = ["VEI", "EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV"]
SWEEP = jax.jit(rotations.sweep)


def assert_has_form(scales, name):
    volumes = np.linalg.det(scales) ** (1 / scales.shape[1])
    shapes, same = scales / volumes[:, None, None], np.testing.assert_allclose
    if name[0] == "E":
        same(volumes, volumes[0], rtol=1e-7)
    if name[1] != "V":
        sizes = np.linalg.eigvalsh(shapes)
        same(sizes / (sizes[0] if name[1] == "E" else 1), 1, rtol=1e-6)
    if name[2] == "I":
        assert np.count_nonzero(scales) == len(scales) * scales.shape[1]
    if name[2] == "E":  # matrices with common axes commute
        same(shapes @ shapes[0], shapes[0] @ shapes, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", MCLUST)
@pytest.mark.slow
@pytest.mark.long
def test_known_labels_give_mclusts_estimate(name):
    n_parameters, log_likelihood, _ = MCLUST[name]
    fit = gm.fit(IRIS, 3, covariance_type=name, labels=SPECIES)
    assert fit.n_parameters == n_parameters and fit.covariance_type == name
    lead = fit.log_likelihood - log_likelihood
    assert lead > -1e-3 and (lead < 1e-3 or name == "VVE")  # where mclust stops short
    assert_has_form(fit.covariances, name)


@slow
@pytest.mark.parametrize("name", MCLUST)
@pytest.mark.long
def test_the_search_lists_mclusts_optimum_or_a_better_one(name):
    fit = gm.fit(IRIS, 3, covariance_type=name)
    assert min(each.bic for each in fit.optima) < MCLUST[name][2] + 0.01
    assert fit.log_likelihood == pytest.approx(log_density(fit, IRIS).sum())
    assert not fit.regularised and fit.weights.min() > 0.15


@slow
@pytest.mark.parametrize("name", ["VEI", "EVV", "VVE", "EEV"])
def test_each_step_rises_and_keeps_the_form_with_everything_at_once(name):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(IRIS.shape) < 0.1, np.nan, IRIS)
    extras = {"sample_weight": rng.uniform(0.5, 2, 150), "family": "t", "noise": True}
    extras["labels"] = np.where(rng.random(150) < 0.1, SPECIES, -1)
    start = gm.Mixture(np.ones(3) / 3, IRIS[::50], variances=rng.uniform(0.2, 1, (3, 4)))
    fit = gm.fit(x, 3, covariance_type=name, init=start, tol=0, max_iter=40, **extras)
    assert np.diff(fit.history).min() > -1e-6 and np.ptp(fit.history) > 100
    assert_has_form(fit.scales, name)


@slow
@pytest.mark.parametrize("name", CONSTRAINED)
def test_the_likelihood_follows_the_changes_of_units_that_the_model_allows(name):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    change = np.diag([1e-8, 1, 1e8, 30]) if name[2] in ("I", name[1]) else 1e8 * rotation
    plain, moved = (
        gm.fit(x, 3, covariance_type=name, labels=SPECIES) for x in (IRIS, (IRIS + 1e4) @ change)
    )
    shift = 150 * np.linalg.slogdet(change)[1]
    assert moved.log_likelihood + shift == pytest.approx(plain.log_likelihood, abs=1e-3)


@slow
@pytest.mark.parametrize("name", ["VEV", "VVE"])
@pytest.mark.long
def test_axes_are_found_when_units_differ_vastly(name):
    """One component has no constraint, so the exact answer is the sample covariance."""
    x = IRIS * [1e-8, 1, 1e8, 1e3]
    fit = gm.fit(x, 1, covariance_type=name)
    np.testing.assert_allclose(fit.covariances[0], np.cov(x.T, bias=True), rtol=1e-5)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([2, 5]), st.booleans())
def test_a_sweep_of_rotations_keeps_right_angles_and_lowers_the_cost(seed, size, are_common):
    rng = np.random.default_rng(seed)
    roots, costs = rng.normal(size=(3, size, size)), rng.uniform(0.1, 3, (3, size))
    matrices, first = roots @ roots.mT, np.tile(np.eye(size), (3, 1, 1))
    with jax.enable_x64(True):
        axes, images = jax.device_get(SWEEP(first, matrices, costs, np.bool_(are_common)))
    np.testing.assert_allclose(axes @ axes.mT, first, atol=1e-12)
    np.testing.assert_allclose(images, axes @ matrices, atol=1e-12)
    assert (costs * (axes * images).sum(2)).sum() < (costs * (first * matrices).sum(2)).sum()
    assert np.allclose(axes, axes[0]) == are_common


@slow
@pytest.mark.parametrize("name", ["VEI", "VEV", "VVE"])
@pytest.mark.long
def test_a_point_mass_gives_a_regularised_fit_of_the_same_form(name):
    x = np.vstack([np.zeros((100, 2)), blobs([[6, 5]], size=200)])
    fit = gm.fit(x, 2, covariance_type=name)
    assert fit.regularised and np.linalg.eigvalsh(fit.covariances).min() > 0
    assert adjusted_rand_score(x.any(1), fit.predict(x)) == 1
    assert_has_form(fit.covariances, name)


@slow
@pytest.mark.long
def test_an_equal_volume_keeps_a_point_mass_from_collapsing():
    x = np.vstack([np.zeros((100, 2)), blobs([[6, 5]], size=200)])
    fit, regularised = gm.fit(x, 2, covariance_type="EVV"), gm.fit(x, 2)
    assert np.linalg.eigvalsh(fit.covariances).min() > regularised.variances.min()
    assert_has_form(fit.covariances, "EVV")


@pytest.mark.parametrize("name", CONSTRAINED)
def test_a_model_without_a_conjugate_prior_names_the_nearest_that_has_one(name):
    nearest = "VVI" if name.endswith("I") else "VVV"
    for call, options in [
        (gm.sample, {}),
        (gm.fit, {"prior": gm.Prior()}),
        (gm.fit, {"fixed": {"covariances": np.eye(4)}}),
        (gm.evidence, {}),
    ]:
        with pytest.raises(ValueError, match=f"{name}.*Use '{nearest}'"):
            call(IRIS, 3, covariance_type=name, **options)


@slow
@pytest.mark.long
def test_files_many_tables_and_the_kernel_keep_the_model(tmp_path):
    fit = gm.fit(IRIS, 3, covariance_type="VEV")
    fit.save(tmp_path / "fit.npz")
    loaded = gm.load(tmp_path / "fit.npz")
    assert (loaded.covariance_type, loaded.bic) == ("VEV", fit.bic)
    again = gm.fit(IRIS, 3, covariance_type="VEV", init=loaded, max_iter=0, tol=0)
    np.testing.assert_allclose(again.covariances, fit.covariances, atol=1e-7)
    many = gm.fit_many([IRIS, 2 * IRIS], 3, covariance_type="VEV")
    np.testing.assert_allclose(many[1].covariances, 4 * fit.covariances, atol=1e-3)
    kernel, key = gm.EM(3, covariance_type="VEV"), jax.random.key(0)
    data = kernel.prepare(IRIS)
    _, info = jax.jit(lambda: kernel.step(key, kernel.init(key, data, fit), data))()
    assert info.log_likelihood == pytest.approx(fit.log_likelihood, abs=0.01)
    gm.sample(IRIS, 3, covariance_type="EII", n_draws=50).save(tmp_path / "post.npz")
    post = gm.load(tmp_path / "post.npz").resume(1)
    assert post.covariance_type == "EII" and np.ptp(post.variances, axis=(2, 3)).max() < 1e-12
    assert np.ptp(post.conditional({0: 5}).variances, axis=(2, 3)).max() < 1e-12


@slow
@pytest.mark.long
def test_the_default_selection_on_iris_and_its_table():
    result = gm.select(IRIS, range(1, 4))
    assert (result.covariance_type, result.n_components, result.conjugate_type) == ("VEV", 2, "VVV")
    frame = result.to_frame().set_index(["covariance_type", "n_components"])
    assert len(frame) == 42 and "best 10 of 42" in repr(result) and not result.settled
    for name, (n_parameters, _, bic) in MCLUST.items():
        assert frame.n_parameters[name, 3] == n_parameters and frame.bic[name, 3] < bic + 3
    row, fit = frame.loc["VEV", 3], gm.fit(IRIS, 3, covariance_type="VEV")
    entropy = special.entr(fit.predict_proba(IRIS)).sum()
    expected = {
        "log_likelihood": fit.log_likelihood,
        "aic": fit.aic,
        "bic": fit.bic,
        "sabic": 38 * np.log(152 / 24) - 2 * fit.log_likelihood,
        "icl": fit.bic + 2 * entropy,
        "entropy": 1 - entropy / 150 / np.log(3),
        "smallest_class": np.bincount(fit.predict(IRIS)).min() / 150,
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-4)
    assert frame.index[frame.best].tolist() == [("VEV", 2)]
    assert result.best.standard_errors().means.shape == (2, 4)


@slow
@pytest.mark.long
def test_one_column_has_two_models_and_a_prior_keeps_the_full_one():
    x = faithful()[:, 1]
    assert {c.covariance_type for c in gm.select(x, [1, 2]).candidates} == {"EEE", "VVV"}
    assert {c.covariance_type for c in gm.select(x, [1, 2], prior=gm.Prior()).candidates} == {
        "full"
    }


@slow
@pytest.mark.parametrize(
    ("file", "first", "bic"),
    [("wine27.csv", 1, 23954), ("ais.csv", 2, 10026), ("olive.csv", 2, 42158)],
)
def test_the_default_selection_reaches_mclusts_bic(file, first, bic):
    x = load(file)[:, first:]
    best = gm.select(x, range(1, 10)).best
    assert best.bic < bic + 0.5 and not best.regularised
    assert np.bincount(best.predict(x)).min() > x.shape[1]


def test_a_start_must_share_what_its_type_shares():
    start = gm.Mixture([0.5, 0.5], IRIS[[0, 99]], variances=[[1] * 4, [2] * 4])
    with pytest.raises(ValueError, match="form of covariance_type='EEI'"):
        gm.fit(IRIS, 2, covariance_type="EEI", init=start)


@slow
@pytest.mark.long
def test_a_leader_that_loses_its_optimum_gives_way_to_a_model_not_yet_searched():
    result = gm.select(load_wine().data, range(1, 10))
    assert result.best.bic < 6849  # mclust's
    assert result.choice.score == min(
        c.score for c in result.candidates if c.score > 0 and not c.regularised
    )


@slow
@pytest.mark.long
def test_the_bounds_of_all_types_are_those_of_all_rows(monkeypatch):
    bounds, lags = [], ranking._lags
    monkeypatch.setattr(
        ranking, "_lags", lambda own: bounds.append([e.bound for e in own]) or lags(own)
    )
    gm.select(blobs([[0, 0], [5, 5]], size=10_000), [2], covariance_type=["VVI", "VEI"])
    assert np.ptp(bounds[-1]) < 1
