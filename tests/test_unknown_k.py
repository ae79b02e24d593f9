"""An unknown number of components, and means that are independent of the covariances."""

import exact
import geweke
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, chain_densities, load, z_scores
from scipy import special, stats

import jaxgmm as gm
from jaxgmm.model import independent
from jaxgmm.model.unknown_count import UnknownCount

X, PRIOR = np.array([[-2.1], [-1.9], [0.2], [1.9], [2.2]]), gm.Prior(0.7, [0], 0.05, 4, [[0.8]])
COUNTS, POINTS = [1, 2, 4, 5], [[-2]]


def worst_z():
    post = gm.sample(X, COUNTS, prior=PRIOR, n_chains=256, n_warmup=200, n_draws=300)
    assert post._trace.modes is not None
    truths = [exact.Enumeration(X, k, PRIOR) for k in COUNTS]
    chances = special.softmax([truth.log_evidence for truth in truths])
    shares = (post.n_components_drawn[..., None] == COUNTS).mean(1)
    assert (shares.sum(1) == pytest.approx(1)) and (
        post.n_occupied <= post.n_components_drawn
    ).all()
    density = chances @ [[truth.density(POINTS[0])] for truth in truths]
    occupied = chances @ [truth.mean_occupied() for truth in truths]
    return max(
        *z_scores(shares[:, 1:], chances[1:]),
        *z_scores(chain_densities(post, POINTS), density),
        z_scores(post.n_occupied.mean(1), occupied),
        abs(np.exp(post.log_density(POINTS)) / density - 1).item() / 0.002,
    )


@pytest.mark.slow
def test_the_posterior_of_k_and_predictions_match_enumeration():
    assert worst_z() < 4.5


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_programs")
@pytest.mark.long
def test_enumeration_catches_a_wrong_conditional_of_k(monkeypatch):
    log_odds = UnknownCount._log_odds
    monkeypatch.setattr(UnknownCount, "_log_odds", lambda self, counts: log_odds(self, 2 * counts))
    assert worst_z() > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "jumps"),
    [
        ({"counts": (1, 2, 3)}, False),
        ({"counts": (1, 2, 3), "prior": gm.Prior(mean_precision=0.1)}, True),
        ({"counts": (1, 3), "prior": gm.Prior.richardson_green(), "noise": True}, False),
        ({"prior": gm.Prior(mean_covariance=[[3, 2], [2, 5]]), "covariance_type": "tied"}, False),
        (
            {
                "prior": gm.Prior(mean=np.eye(3, 2) * 3, mean_covariance=2),
                "covariance_type": "diag",
            },
            False,
        ),
    ],
    ids=["default prior", "jumps", "Richardson and Green", "tied", "swaps"],
)
def test_geweke(options, jumps):
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, **options), jumps=jumps) > 1e-4


@pytest.mark.slow
def test_geweke_catches_a_wrong_draw_of_independent_means(monkeypatch):
    draw = independent.draw_means
    monkeypatch.setattr(independent, "draw_means", lambda c, s, w, z: draw(c, s, 1.5 * w, z))
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, prior=gm.Prior(mean_covariance=4))) < 1e-8


@pytest.mark.slow
@pytest.mark.long
def test_galaxies_reproduce_richardson_and_greens_table():
    x = load("galaxies.csv", ["velocity"]) / 1000
    x[77] = 26.96  # as in their copy
    post = gm.sample(x, range(1, 31), prior=gm.Prior.richardson_green())
    shares = np.bincount(post.n_components_drawn.ravel()) / post.n_components_drawn.size
    published = [0.061, 0.128, 0.182, 0.199, 0.160, 0.109, 0.071, 0.040]
    np.testing.assert_allclose(shares[3:11], published, atol=0.02)


@pytest.mark.slow
@pytest.mark.long
def test_the_default_prior_bounds_k_on_a_short_table():
    post = gm.sample(load("galaxies.csv", ["velocity"]), range(1, 21))
    assert post.diagnose().ok and 4 <= np.median(post.n_components_drawn) <= 7


def test_richardson_greens_prior_matches_quadrature_in_any_units():
    """One component: b integrates out in closed form, and the rest on a grid."""
    x = np.array([1.0, 2.0, 2.5, 5.0])
    mean, log_precision = np.meshgrid(np.linspace(-15, 21, 700), np.linspace(-9, 6, 700))
    precision = np.exp(log_precision)
    logs = stats.norm(3, 4).logpdf(mean) + 2 * log_precision - 2.2 * np.log(precision + 10 / 16)
    logs += stats.norm(mean, precision**-0.5).logpdf(x[:, None, None]).sum(0)
    expected = [np.sum(special.softmax(logs) * values) for values in (mean, log_precision)]
    post = gm.sample(1e6 + 1e3 * x, 1, prior=gm.Prior.richardson_green(), n_chains=64, n_draws=1000)
    drawn = np.dstack(
        [(post.means[..., 0] - 1e6) / 1e3, -np.log(post.covariances[..., 0, 0] / 1e6)]
    )
    assert z_scores(drawn.mean(1), expected).max() < 4.5


@pytest.mark.slow
@pytest.mark.long
def test_a_result_describes_the_likeliest_clusters(tmp_path):
    x = pd.DataFrame(blobs([[0, 0], [7, 0], [14, 7]], size=60), columns=["a", "b"])
    post = gm.sample(x, range(1, 11))
    summary = post.summary()
    assert "weight[2]" in summary and "weight[3]" not in summary
    assert "draws with 3 clusters" in " ".join(repr(summary).split())
    assert summary["n_components"].mean == post.n_components_drawn.mean()
    np.testing.assert_allclose(post.average().means, [[0, 0], [7, 0], [14, 7]], atol=0.4)
    np.testing.assert_array_equal(post.predict(x), np.repeat([0, 1, 2], 60))
    np.testing.assert_array_equal(post.partition(), np.repeat([0, 1, 2], 60))
    np.testing.assert_array_equal((post.weights > 0).sum(2), post.n_components_drawn)
    heights = [bar.get_height() for bar in gm.plot.n_components(post).containers[0]]
    assert heights[0] == (post.n_components_drawn == 3).mean()
    post.save(tmp_path / "run")
    again = gm.load(tmp_path / "run")
    assert repr(again.summary()) == repr(summary)
    np.testing.assert_array_equal(again.resume(5).log_likelihood, post.resume(5).log_likelihood)


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ([], {}, "lists no count"),
        (range(3), {}, "at least 1"),
        (range(1, 10**12), {}, "limit"),
        (range(1, 4), {"method": "collapsed"}, "unknown K"),
        (range(1, 4), {"labels": [0] * 5}, "one number of components"),
        (range(1, 4), {"fixed": {"covariances": 1}}, "one number of components"),
        (range(1, 4), {"prior": gm.Prior(None)}, "one concentration"),
        (2, {"prior": gm.Prior(mean_covariance=[1, 2])}, "mean_covariance has shape"),
    ],
)
def test_what_is_not_built_is_refused(counts, options, message):
    with pytest.raises(ValueError, match=message):
        gm.sample(X, counts, **options)


def test_other_calls_refuse_independent_means():
    with pytest.raises(ValueError, match="not both"):
        gm.Prior(mean_precision=1, mean_covariance=1)
    for call in (gm.fit, gm.evidence):
        with pytest.raises(ValueError, match="independent means"):
            call(X, 2, prior=gm.Prior.richardson_green())


@pytest.mark.slow
@pytest.mark.long
def test_a_collapse_onto_ties_is_named():
    with pytest.raises(FloatingPointError, match="tied values"):
        gm.sample(blobs([0], 200).round(), range(1, 13), prior=gm.Prior.richardson_green())


@pytest.mark.slow
@pytest.mark.long
def test_a_table_of_noise_alone_is_described():
    x = np.random.default_rng(0).uniform(size=(200, 2))
    post = gm.sample(x, range(1, 7), noise=True, n_draws=500)
    assert (post.n_occupied == 0).mean() > 0.2 and post.average().noise_weight > 0.9
    assert "0 in" in repr(post.summary())
