import io

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from matplotlib.figure import Figure

import jaxgmm as gm

# As mathtext, the first name would fail to draw.
FRAME = pd.DataFrame(blobs([[0, 0, 0], [5, 5, 1]], size=40), columns=[r"$\nonsense$", "b", "c"])


@pytest.fixture(scope="module")
def post():
    return gm.sample(FRAME, 2, n_draws=50)


def drawn(artist):
    artist.get_figure(root=True).savefig(io.BytesIO())
    return artist


def test_density_in_one_column(post):
    ax, model = Figure().subplots(), post.marginal(0)
    assert drawn(gm.plot.density(model, FRAME, ax=ax, n_curves=5)) is ax
    grid, curve = ax.lines[5].get_data()
    np.testing.assert_allclose(curve, np.exp(model.log_density(grid)))
    assert ax.get_xlabel() == FRAME.columns[0] and len(ax.lines) == 7 and len(ax.collections) == 1


@pytest.mark.parametrize("plot", [gm.plot.density, gm.plot.clusters])
def test_two_columns_are_coloured_by_membership(post, plot):
    for model in (post.marginal([0, 1]), post.as_mixtures(1)[0].marginal([0, 1])):
        colours = drawn(plot(model, FRAME, ax=Figure().subplots())).collections[0].get_facecolors()
        assert np.ptp(colours[:40], axis=0).max() < 0.1 < abs(colours[0] - colours[-1]).max()
    with pytest.raises(ValueError, match="pairs"):
        plot(post, FRAME)


def test_pairs_traces_and_coclustering(post):
    assert len(drawn(gm.plot.pairs(post, FRAME, fig=Figure())).axes) == 6
    figure = drawn(gm.plot.trace(post, [f"mean[1, {FRAME.columns[0]}]"], fig=Figure()))
    np.testing.assert_array_equal(figure.axes[0].lines[3].get_ydata(), post.means[3, :, 1, 0])
    image = drawn(gm.plot.coclustering(post, ax=Figure().subplots())).images[0].get_array()
    assert image[:40, :40].min() > 0.9 and image[:40, 40:].max() < 0.1


def test_selection():
    result = gm.select(FRAME, [1, 2], covariance_type="full")
    ax = drawn(gm.plot.selection(result, ax=Figure().subplots()))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), list(result.scores.values()))


def test_heavy_tails_and_noise():
    noise = {"noise_weight": 0.2, "noise_bounds": [[-90, -90], [90, 90]]}
    model = gm.Mixture([0.8], [[0, 0]], scales=np.eye(2), degrees_of_freedom=2, **noise)
    x, labels = model.simulate_labelled(4000, seed=0)
    ax = drawn(gm.plot.clusters(model, np.vstack([[0, 0], [80, 80], x]), ax=Figure().subplots()))
    is_inside = np.hypot(*x[labels == 0].T) < np.hypot(*ax.lines[0].get_data())[0]
    assert is_inside.mean() == pytest.approx(0.9, abs=0.02)
    colours = ax.collections[0].get_facecolors()[:, :3]
    assert np.ptp(colours[1]) < 0.05 < 0.4 < np.ptp(colours[0])
    drawn(gm.plot.pairs(model, x[:50], fig=Figure()))


def test_contours_enclose_the_components_and_not_the_noise():
    noise = {"noise_weight": 0.7, "noise_bounds": [[-5, -5], [5, 5]]}
    model = gm.Mixture([0.3], [[0, 0]], np.eye(2), **noise)
    ax = drawn(gm.plot.density(model, ax=Figure().subplots()))
    radii = [np.hypot(*path.vertices.T).mean() for path in ax.collections[-1].get_paths()]
    np.testing.assert_allclose(radii, np.sqrt(-2 * np.log([0.01, 0.1, 0.3, 0.6])), rtol=0.05)


def test_legends_give_each_component_and_its_weight(post):
    ax = gm.plot.clusters(post.marginal([0, 1]), FRAME, ax=Figure().subplots())
    assert [entry.get_text() for entry in ax.get_legend().get_texts()] == ["0 (50%)", "1 (50%)"]
    assert len(gm.plot.pairs(post, fig=Figure()).legends[0].get_texts()) == 2


@pytest.mark.slow
@pytest.mark.long
def test_profiles_show_means_and_intervals(post):
    fit = gm.fit(FRAME, 2)
    ends = {
        post: np.quantile(post.means[..., 1, :], [0.025, 0.975], (0, 1)),
        fit: fit.means[1] + np.array([[-1.96], [1.96]]) * fit.standard_errors().means[1],
    }
    for model, expected in ends.items():
        ax = drawn(gm.plot.profiles(model, ax=Figure().subplots(), standardise=False))
        bars = np.array(ax.collections[1].get_segments())[..., 0]
        np.testing.assert_allclose(bars.T, expected, atol=1e-4)
    rare = gm.Mixture([0.999, 0.001], [[0, 0], [0, 1]], np.diag([1, 100]))
    ax = gm.plot.profiles(rare, [1], ax=Figure().subplots())
    assert ax.lines[-1].get_xdata() == pytest.approx(0.1, abs=1e-3)


def test_uncertainty_stacks_each_rows_memberships():
    model = gm.Mixture([0.5, 0.5], [-1, 1], [1, 1])
    ax = drawn(gm.plot.uncertainty(model, [0.5, -9, 9], ax=Figure().subplots()))
    tops, _, bottoms = ax.patches[1].get_data()
    np.testing.assert_allclose(tops - bottoms, [0, 1, 1 / (1 + np.exp(-1))], atol=1e-6)
    assert not bottoms[1:].any()


def share_covered(model, x):
    (ax,) = drawn(gm.plot.predictive_check(model, x, fig=Figure())).axes
    (high, _, low), observed = ax.patches[0].get_data(), ax.lines[0].get_ydata()
    return np.mean((low <= observed) & (observed <= high))


@pytest.mark.parametrize("digits", [0, 1, 9])
def test_the_predictive_check_covers_a_true_model_and_not_a_wrong_one(digits):
    true = gm.Mixture([0.5, 0.5], [-2, 2], [1, 1])
    x = true.simulate(3000, seed=0).round(digits)
    x[0] = x.mean()
    assert share_covered(true, x) > 0.8 and share_covered(gm.Mixture([1], [0], [5]), x) < 0.5


def test_the_predictive_check_counts_what_it_leaves_off_the_axis():
    model = gm.Mixture([1], [10], [4])
    x = np.r_[model.simulate(500, seed=0)[:, 0].round(), [-999] * 5]
    (ax,) = gm.plot.predictive_check(model, x, fig=Figure()).axes
    assert ax.get_title("right") == "5 beyond the axis" and ax.get_xlim()[0] > -5


def test_the_predictive_check_takes_counts_on_a_log_scale():
    true = gm.Mixture([1], [1], [0.5], transform=("log", -1))
    assert share_covered(true, true.simulate(1000, seed=0).round().clip(0)) > 0.8


def test_transformed_columns_are_drawn_on_the_fitted_scale_and_one_density_in_the_users():
    model = gm.Mixture([1], [[0, 0]], np.eye(2), columns=["a", "b"], transform={"a": "log"})
    x = model.simulate(50, seed=0)
    ax = drawn(gm.plot.clusters(model, x, ax=Figure().subplots()))
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 0], np.log(x[:, 0]))
    assert ax.get_xlabel() == "log(a)"
    ax = drawn(gm.plot.density(model.marginal("a"), x[:, 0], ax=Figure().subplots()))
    assert (ax.get_xlabel(), ax.get_xlim()[0]) == ("a", 0)
