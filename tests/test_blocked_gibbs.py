from dataclasses import dataclass

import exact
import geweke
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    CONJUGATE_TYPES,
    REFERENCES,
    blobs,
    chain_densities,
    load,
    log_density,
    slow_except,
    z_scores,
)

import jaxgmm as gm
from jaxgmm.kernels.blocked import BlockedSweep
from jaxgmm.runs.methods import METHODS

RUN = {"n_chains": 256, "n_warmup": 100, "n_draws": 500}


@pytest.mark.parametrize("covariance_type", slow_except("full", CONJUGATE_TYPES))
def test_matches_enumeration(covariance_type):
    dtype = "float32"  # small runs elsewhere take float64
    post = gm.sample(
        exact.X, 3, covariance_type=covariance_type, prior=exact.PRIOR, dtype=dtype, **RUN
    )
    assert exact.Enumeration(exact.X, 3, exact.PRIOR, covariance_type).worst_z(post) < 4.5


@pytest.mark.slow
def test_matches_enumeration_in_six_columns():
    """Past four columns the linear algebra runs as loops."""
    x = np.random.default_rng(0).normal(size=(5, 6)) @ np.triu(np.ones((6, 6))) / 2
    prior = gm.Prior(1, np.zeros(6), 1.0, 14, 6 * np.eye(6) + 2)
    post = gm.sample(x, 2, prior=prior, **RUN)
    assert exact.Enumeration(x, 2, prior).worst_z(post, x[:3] / 2) < 4.5


@pytest.mark.slow
@pytest.mark.long
def test_enumeration_catches_stale_variances(monkeypatch):
    @dataclass(frozen=True)
    class Stale(BlockedSweep):
        """Draws the labels with fixed variances, not the sampled ones."""

        def step(self, key, state, target, arithmetic):
            whitener = jnp.broadcast_to(1.5 * jnp.eye(2), state.parameters.whitener.shape)
            stale = state._replace(parameters=state.parameters._replace(whitener=whitener))
            new, info = super().step(key, stale, target, arithmetic)
            return new, info._replace(parameters=state.parameters)

    monkeypatch.setitem(METHODS, "blocked", Stale)
    post = gm.sample(exact.X, 3, prior=exact.PRIOR, **RUN)
    assert exact.Enumeration(exact.X, 3, exact.PRIOR).worst_z(post) > 10


@pytest.mark.parametrize("covariance_type", slow_except("full", CONJUGATE_TYPES))
def test_geweke_with_the_learned_prior(covariance_type):
    assert geweke.smallest_p_value(gm.BlockedGibbs(3, covariance_type=covariance_type)) > 1e-4


def test_geweke_with_the_prior_of_format_1():
    assert geweke.smallest_p_value(gm.BlockedGibbs(3), floor=True) > 1e-4


@dataclass(frozen=True)
class Miscounted(BlockedSweep):
    """Lets empty components into the shapes, but not into the rates."""

    def draw_variates(self, key, model, learned, like, statistics):
        statistics = statistics._replace(counts=statistics.counts + 1e-9)
        return super().draw_variates(key, model, learned, like, statistics)


@dataclass(frozen=True)
class Unscaled(BlockedSweep):
    """Judges the degrees of freedom as if no component had a factor of its own."""

    def draw_dof(self, key, model, old, parameters, counts):
        plain = super().draw_dof(key, model, old._replace(factors=None), parameters, counts)
        return plain._replace(factors=old.factors)


@pytest.mark.parametrize("sweep", [Miscounted, Unscaled])
def test_geweke_catches_a_wrong_update_of_the_learned_prior(sweep):
    assert geweke.smallest_p_value(gm.BlockedGibbs(3), sweep=sweep()) < 1e-8


@pytest.mark.parametrize(
    "reference",
    REFERENCES["posterior"],
    ids=lambda r: r["file"],
)
@pytest.mark.slow
@pytest.mark.long
def test_matches_bayesm(reference):
    x = load(reference["file"], reference["columns"]) / reference["divide_by"]
    prior = gm.Prior(**reference["prior"])
    post = gm.sample(
        x, reference["n_components"], prior=prior, n_chains=64, n_warmup=3000, n_draws=4000, thin=10
    )
    densities = chain_densities(post, reference["points"])
    assert z_scores(densities, reference["density"], reference["mcse"]).max() < 4.5
    assert z_scores(post.log_likelihood.mean(1), reference["mean_log_likelihood"], 0.01) < 4.5
    # Each end of bayesm's band should be a quantile near 2.5% or 97.5% of our draws.
    wide, narrow = (post.density_band(reference["points"], level=level) for level in (0.96, 0.94))
    assert (wide[0] < reference["lower_95"]).all() and (narrow[0] > reference["lower_95"]).all()
    assert (wide[1] > reference["upper_95"]).all() and (narrow[1] < reference["upper_95"]).all()


# With 0.001, two and three clusters share the mass, and 300 sweeps rightly count as too few.
@pytest.mark.filterwarnings("ignore:The chains disagree:jaxgmm.ConvergenceWarning")
@pytest.mark.parametrize("concentration", [1, 0.001])
@pytest.mark.slow
@pytest.mark.long
def test_vague_prior_gives_no_nan(concentration):
    x = blobs([-4, 0, 4, 5], size=25)
    prior = gm.Prior.normal_gamma(0, 0.05, 0.05, 0.05, concentration)
    post = gm.sample(x, 6, prior=prior, n_chains=256, n_warmup=1, n_draws=300)
    assert (post.n_occupied < 6).any()
    for values in (
        post.weights,
        post.means,
        post.covariances,
        post.log_likelihood,
        post.log_density(x),
    ):
        assert np.isfinite(values).all()


def test_one_component_has_the_student_t_predictive():
    post = gm.sample([-1, 0, 1], 1, prior=gm.Prior(1, 0, 1, 3, 1), **RUN)
    assert z_scores(chain_densities(post, [[0], [3]]), np.exp([-0.725416, -5.008630])).max() < 4.5


def test_log_likelihood_belongs_to_its_draw():
    x = blobs([[0, 0], [3, 1]])
    post = gm.sample(x, 2, n_draws=7, thin=3)
    assert post.weights.shape == (8, 7, 2) and post.covariances.shape == (8, 7, 2, 2, 2)
    for draw in [(0, 0), (7, 6)]:
        mixture = gm.Mixture(post.weights[draw], post.means[draw], post.covariances[draw])
        assert post.log_likelihood[draw] == pytest.approx(log_density(mixture, x).sum())


def test_seeds_warm_up_and_thinning():
    x = blobs([[0, 0], [3, 1]])
    whole = gm.sample(x, 2, n_warmup=0, n_draws=2500, seed=5).log_likelihood
    part = gm.sample(x, 2, n_warmup=100, n_draws=1200, thin=2, seed=5).log_likelihood
    np.testing.assert_array_equal(part, whole[:, 101::2])
    other = gm.sample(x, 2, n_warmup=0, n_draws=2500, seed=6).log_likelihood
    assert len(np.unique([whole[:, 1:], other[:, 1:]])) > 0.999 * 2 * whole.size


def test_chains_are_uncorrelated_when_groups_are_uneven():
    post = gm.sample(blobs([[0, 0], [3, 1]]), 2, n_chains=5, n_draws=4000, thin=5)
    assert abs(np.corrcoef(post.log_likelihood) - np.eye(5)).max() < 0.1


def test_init_is_used_as_it_is():
    start = gm.Mixture([0.3, 0.7], [[0, 1], [2, 0]], [np.eye(2), 2 * np.eye(2)])
    post = gm.sample(blobs([[0, 0], [3, 1]]), 2, init=start, n_warmup=0, n_draws=1)
    np.testing.assert_allclose(post.means - start.means, 0, atol=1e-12)
    np.testing.assert_allclose(post.covariances - start.covariances, 0, atol=1e-12)
