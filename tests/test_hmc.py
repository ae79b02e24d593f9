import exact
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from helpers import CONJUGATE_TYPES, REFERENCES, blobs, chain_densities, z_scores
from numpyro import distributions as dist

import jaxgmm as gm
from jaxgmm.runs.prior_functions import read_function

pytestmark = pytest.mark.slow

THREE = REFERENCES["three_clusters"]
RUN = {"method": "hmc", "n_chains": 32, "n_warmup": 300, "n_draws": 1000}
MEANS_ONLY = gm.hmc.means_only([[-2, -2], [2, 2]])
some_divergences = pytest.mark.filterwarnings("ignore:.*moves diverged:jaxgmm.ConvergenceWarning")


def assert_matches(post, reference):
    spread = reference["largest_spread_of_means_over_3_runs"]
    assert z_scores(post.means.mean(1), reference["posterior_mean_of_means"], spread).max() < 4.5
    swapped = post.means[..., 0, 0] > post.means[..., 1, 0]
    assert z_scores(swapped.mean(1), reference["p_first_mean_right_of_second"], 0.0005) < 4.5
    density = np.array(reference["predictive_density"])
    assert z_scores(chain_densities(post, THREE["points"]), density, 0.002 * density).max() < 4.5


@some_divergences
@pytest.mark.parametrize("covariance_type", CONJUGATE_TYPES)
def test_matches_enumeration(covariance_type):
    post = gm.sample(exact.X, 2, covariance_type=covariance_type, prior=exact.PRIOR, **RUN)
    assert exact.Enumeration(exact.X, 2, exact.PRIOR, covariance_type).worst_z(post) < 4.5


@some_divergences
@pytest.mark.long
def test_a_function_with_one_site_per_component_matches_enumeration():
    centres = np.array([-1.0, 2.0])

    def prior():
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(2)))
        variances = [numpyro.sample(f"v{k}", dist.InverseGamma(3.0, 2.0)) for k in range(2)]
        means = [
            numpyro.sample(f"m{k}", dist.Normal(centres[k], jnp.sqrt(variances[k] / 0.2)))
            for k in range(2)
        ]
        return weights, jnp.array(means), jnp.array(variances)

    x = np.array([[-5.1], [-4.0], [-4.6], [6.0], [5.2], [6.9], [5.5]])
    post = gm.sample(x, 2, prior=prior, **RUN)
    truth = exact.Enumeration(x, 2, gm.Prior(1, centres[:, None], 0.2, 6, [[4]]))
    assert truth.worst_z(post, [[-4], [0], [6]]) < 4.5
    assert z_scores(post.weights.mean(1), truth.mean_weights()).max() < 4.5


def test_means_only_model_has_its_swapped_mode():
    post = gm.sample(THREE["x"], 2, prior=MEANS_ONLY, **RUN)
    assert_matches(post, THREE["model_1"])
    assert post.divergences.shape == (32,) and post.acceptance.min() > 0.6


@pytest.mark.long
def test_means_only_model_by_blocked_gibbs():
    fixed = {"weights": [0.5, 0.5], "covariances": np.eye(2)}
    prior = gm.Prior(mean=[[-2, -2], [2, 2]], mean_precision=0.1)
    assert_matches(
        gm.sample(THREE["x"], 2, prior=prior, fixed=fixed, n_chains=64), THREE["model_1"]
    )


@some_divergences
@pytest.mark.long
def test_wishart_model():
    prior = gm.hmc.wishart_covariances([[-1, -1], [1, 1]])
    # A rare state makes the chains' averages so skewed that 32 misjudge their own spread.
    post = gm.sample(THREE["x"], 2, prior=prior, **RUN | {"n_chains": 96, "n_draws": 2000})
    assert_matches(post, THREE["model_2"])


@pytest.mark.long
def test_fixed_steps_are_really_taken():
    """With one component and next to no force, two leapfrog steps of 0.1 move by 0.2 momenta."""
    prior = gm.hmc.means_only([[0.0]], prior_variance=1e12, covariances=[1e12])
    post = gm.sample(
        [0.0, 1.0], 1, prior=prior, step_size=0.1, n_leapfrog=2, **RUN | {"n_draws": 150}
    )
    assert np.diff(post.means[..., 0, 0]).std() == pytest.approx(0.2, rel=0.05)


@pytest.mark.long
def test_a_stuck_chain_is_not_silent():
    x = blobs([[-3, -3], [3, 3]], size=1500)
    with pytest.warns(gm.ConvergenceWarning, match="stuck"):
        post = gm.sample(
            x, 2, method="hmc", prior=MEANS_ONLY, step_size=0.1, n_leapfrog=2, n_draws=50
        )
    assert not post.diagnose().ok and "stuck" in post.diagnose().verdict


def test_repeated_rows_under_a_wishart_are_flagged():
    with pytest.raises(gm.ConvergenceWarning, match="improper"):
        gm.sample(
            THREE["x"] * 2, 2, method="hmc", prior=gm.hmc.wishart_covariances([[-1, -1], [1, 1]])
        )


@pytest.mark.long
def test_default_prior_agrees_with_blocked_gibbs():
    x = blobs([[0, 0], [5, 1]], size=30) * [1e4, 1e-3]
    hmc, blocked = gm.sample(x, 2, **RUN), gm.sample(x, 2, n_chains=256)
    expected = chain_densities(blocked, x[::10])
    assert (
        z_scores(chain_densities(hmc, x[::10]), expected.mean(0), expected.std(0) / 16).max() < 4.5
    )


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (lambda: numpyro.sample("m", dist.Normal()), "must return"),
        (lambda: ([0.5, 0.5], np.zeros((2, 2)), np.eye(2)), "nothing is random"),
        (lambda: numpyro.sample("z", dist.Bernoulli(0.5)), "discrete"),
        (gm.hmc.means_only([[0, 0], [1, 1], [2, 2]]), "must return shapes"),
    ],
)
def test_bad_prior_functions_are_named(prior, message):
    with pytest.raises(ValueError, match=message):
        gm.sample(exact.X, 2, method="hmc", prior=prior)


def test_a_function_is_read_afresh_and_its_symmetry_found():
    def prior():
        means = numpyro.sample("means", dist.Uniform(-bound, bound).expand([2, 2]).to_event())
        return (
            jnp.full(2, 0.5),
            means,
            jnp.diag(numpyro.sample("shared", dist.HalfNormal(np.ones(2)))),
        )

    bound = 5.0
    first = read_function(prior, 2, 2)
    assert first.exchangeable and first == read_function(prior, 2, 2)
    bound = 9.0
    assert read_function(prior, 2, 2).fingerprint != first.fingerprint
