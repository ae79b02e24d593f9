"""Blocked Gibbs with Student-t components and noise, against exact answers."""

import itertools

import exact
import geweke
import numpy as np
import pytest
from helpers import COVARIANCE_TYPES, z_scores
from scipy import special, stats

import jaxgmm as gm
from jaxgmm.model import student_t
from jaxgmm.model.noise import Noisy
from jaxgmm.rows.allocation import Drawn

MISSING = np.array([[0, 0], [1, 0], [0, 1], [0, 0], [0, 1]], bool)
RUN = {"n_chains": 128, "n_warmup": 100, "n_draws": 400}


@pytest.fixture
def heavy_tails(monkeypatch):
    """Under the real prior, five rows are all but Gaussian, and would hide most faults."""
    monkeypatch.setattr(student_t, "PRIOR_RATE", 0.6)


@pytest.mark.usefixtures("heavy_tails")
@pytest.mark.slow
def test_geweke_with_both():
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, family="t", noise=True)) > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "missing"),
    [
        *(
            ({"covariance_type": name, "family": "t", "noise": True}, MISSING)
            for name in COVARIANCE_TYPES
        ),
        ({"family": "t"}, None),
        ({"noise": True}, None),
    ],
)
@pytest.mark.usefixtures("heavy_tails")
def test_geweke(options, missing):
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, **options), missing) > 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("heavy_tails")
def test_geweke_catches_a_move_without_its_jacobian(monkeypatch):
    monkeypatch.setattr(student_t._EvenScale, "rate", lambda self, dof: 1 + 0 * dof)
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, family="t")) < 1e-8


@pytest.mark.slow
@pytest.mark.usefixtures("heavy_tails")
def test_geweke_catches_multipliers_that_ignore_their_rows(monkeypatch):
    gammas = Drawn.gammas

    def from_the_prior(self, scored, shares, shapes, rates):
        return gammas(self, scored, shares, shapes, shapes + 0 * rates)

    monkeypatch.setattr(Drawn, "gammas", from_the_prior)
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, family="t")) < 1e-8


@pytest.mark.slow
def test_geweke_catches_noise_that_is_counted_among_the_components(monkeypatch):
    draw = Noisy.draw
    monkeypatch.setattr(
        Noisy,
        "draw",
        lambda self, key, sums, counts: draw(self, key, sums, counts + sums["noise_count"] / 3),
    )
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, noise=True)) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [1, 12], ids=["rows", "split counts"])
@pytest.mark.long
def test_one_heavy_tailed_component_matches_integration(repeats):
    x = np.array([-9, -1.2, -0.6, -0.3, -0.1, 0, 0.2, 0.5, 0.9, 2.5, 30])
    weights = repeats * np.array([1, 1, 2, 1, 3, 1, 2, 1, 1, 1, 1])
    mean, variance, dof = np.meshgrid(
        np.linspace(-1.5, 1.5, 121),
        np.geomspace(0.01, 30, 90),
        np.geomspace(0.5, 40, 401)[1::2],
        sparse=True,
    )
    logs = stats.norm(0.5, np.sqrt(variance / 0.3)).logpdf(mean) + np.log(variance * dof)
    logs = logs + stats.invgamma(2, scale=1).logpdf(variance) + stats.gamma(2, scale=10).logpdf(dof)
    for row, weight in zip(x, weights, strict=True):
        logs = logs + weight * stats.t(dof, mean, np.sqrt(variance)).logpdf(row)
    masses = special.softmax(logs)
    post = gm.sample(
        x, 1, family="t", prior=gm.Prior(1, 0.5, 0.3, 4, 2), sample_weight=weights, **RUN
    )
    for drawn, grid in [
        (post.means, mean),
        (np.log(post.scales), np.log(variance)),
        (np.log(post.degrees_of_freedom), np.log(dof)),
    ]:
        for power in (1, 2):
            assert (
                z_scores((drawn**power).reshape(128, -1).mean(1), (masses * grid**power).sum())
                < 4.5
            )


@pytest.mark.slow
def test_noise_matches_enumeration_with_a_known_label_and_unequal_priors():
    prior = gm.Prior([0.5, 2], [[-1, 0], [1, 5]], 0.4, 4.5, exact.PRIOR.scale)
    known, logs, weights = np.array([0, -1, -1, -1, -1, -1]), [], []
    # Six rows span few steps of their resolution, so each side of the box is a step longer.
    sides = np.ptp(exact.X, axis=0) + np.array([0.5, 0.9])
    for rest in itertools.product([-1, 0, 1], repeat=5):
        labels = np.array([0, *rest])
        n_noise, own = (labels < 0).sum(), labels >= 0
        background = special.betaln(1 + n_noise, 7 - n_noise) - n_noise * np.log(sides.prod())
        logs.append(background + exact.log_marginal(exact.X[own], labels[own], 2, prior, "full"))
        masses = np.bincount(labels[own], minlength=2) + prior.concentration
        weights.append(masses / masses.sum() * (7 - n_noise) / 8)
    post = gm.sample(exact.X, 2, noise=True, prior=prior, labels=known, **RUN)
    np.testing.assert_allclose(np.ptp(post.noise_bounds[0, 0], axis=0), sides, rtol=1e-5)
    assert z_scores(post.weights.mean(1), special.softmax(logs) @ weights).max() < 4.5


@pytest.mark.slow
@pytest.mark.long
def test_degrees_of_freedom_follow_their_rows_through_swaps():
    """Equal priors but for a trifle, so swaps are always accepted and must change nothing."""
    truth = gm.Mixture([0.5, 0.5], [0, 40], scales=[1, 1], degrees_of_freedom=[1.5, 50])
    x, means = truth.simulate(200, seed=0), []
    for concentration in (1, [1, 1 + 1e-9]):
        post = gm.sample(x, 2, family="t", prior=gm.Prior(concentration), **RUN)
        left = post.means[..., 0].argmin(-1)[..., None]
        means.append(np.log(np.take_along_axis(post.degrees_of_freedom, left, -1)).mean((1, 2)))
    assert 0.3 < left.mean() < 0.7
    assert z_scores(means[1], means[0].mean(), means[0].std() / np.sqrt(128)) < 4.5
