"""Results inside the user's own JAX and NumPyro programs."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from helpers import blobs
from numpyro import distributions as dist
from numpyro import infer
from scipy import stats

import jaxgmm as gm

PARTS = {"means": [[0, 0], [2, 1]], "scales": [np.eye(2), [[1, 0.5], [0.5, 2]]]}
MODELS = {
    "plain": lambda: gm.Mixture([0.4, 0.6], **PARTS),
    "t and noise": lambda: gm.Mixture(
        [0.4, 0.5], **PARTS, degrees_of_freedom=4, noise_weight=0.1, noise_bounds=[[-9, -9], [9, 9]]
    ),
    "transformed": lambda: gm.Mixture([0.4, 0.6], **PARTS, transform={0: "log", 1: "logit"}),
    **{
        name: lambda name=name: gm.sample(
            blobs([[0, 0], [2, 1]]), 2, covariance_type=name, n_draws=30
        )
        for name in ("full", "diag", "tied")
    },
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
@pytest.mark.long
def test_jit_vmap_and_grad_give_the_plain_answers(name):
    model = MODELS[name]()
    x = model.simulate(4, seed=0)
    np.testing.assert_allclose(jax.jit(model.log_density)(x), model.log_density(x), 1e-4)
    x[0, 1] = np.nan
    assert type(model.log_density(jnp.asarray(x))) is np.ndarray
    np.testing.assert_allclose(jax.jit(model.log_density)(x), model.log_density(x), 1e-4)
    np.testing.assert_allclose(jax.vmap(model.predict_proba)(x), model.predict_proba(x), atol=1e-5)
    with jax.enable_x64():
        slopes = np.array(jax.jit(jax.vmap(jax.grad(model.log_density)))(x))
    steps = 1e-3 * np.eye(2)
    expected = [(model.log_density(x + h) - model.log_density(x - h)) / 2e-3 for h in steps]
    np.testing.assert_allclose(slopes, np.transpose(expected), 5e-3, 2e-3)


@pytest.mark.slow
def test_one_column_takes_bare_values_and_traced_errors():
    model = gm.Mixture([1], [1], [4])
    assert jax.grad(model.log_density)(3.0) == pytest.approx(-0.5)
    blurred = jax.jit(lambda error: model.log_density(np.ones(3), errors=error))(1.5)
    np.testing.assert_allclose(blurred, [stats.norm(0, 2.5).logpdf(0)] * 3, 1e-5)
    with pytest.raises(ValueError, match="2 columns"):
        jax.jit(MODELS["plain"]().log_density)(np.zeros((4, 3)))


@pytest.mark.slow
@pytest.mark.long
def test_second_derivatives_under_vmap_are_the_precision():
    model, x = gm.Mixture([1], [[0, 0]], PARTS["scales"][1]), np.eye(3, 2)
    for outer in (jax.jacfwd, jax.jacrev):
        bends = jax.vmap(outer(jax.grad(model.log_density)))(x)
        np.testing.assert_allclose(bends, [-np.linalg.inv(PARTS["scales"][1])] * 3, 1e-4)


def test_float32_copes_with_nearly_copied_columns():
    model = gm.Mixture([1], [[0, 0]], [[1, 0.99999], [0.99999, 1]])
    x = model.simulate(100, seed=0)
    np.testing.assert_allclose(jax.jit(model.log_density)(x), model.log_density(x), atol=1e-3)


def test_noise_is_no_distribution():
    with pytest.raises(ValueError, match=r"numpyro\.factor"):
        MODELS["t and noise"]().to_numpyro()


@pytest.mark.slow
def test_a_numpyro_distribution_has_the_models_density_and_draws():
    model = MODELS["transformed"]()
    law = model.to_numpyro()
    draws = jax.jit(lambda key: law.sample(key, (500, 2)))(jax.random.key(0))
    assert draws.shape == (500, 2, 2) and law.support(draws).all()
    assert stats.kstest(np.ravel(draws[..., 1]), model.marginal(1).cdf).pvalue > 1e-3
    np.testing.assert_allclose(law.log_prob(draws)[0], model.log_density(draws[0]), 1e-4)


@pytest.mark.slow
@pytest.mark.long
def test_nuts_recovers_a_prior_and_uses_a_likelihood():
    prior = gm.Mixture([0.3, 0.7], [0, 1], [0.3, 0.3], transform="log")
    noise = gm.Mixture([0.5, 0.5], [-1, 1], [0.2, 0.2])
    y = 3 + noise.simulate(200, seed=0)

    def program():
        numpyro.sample("size", prior.to_numpyro())
        shift = numpyro.sample("shift", dist.Uniform(2.5, 3.5))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", noise.to_numpyro(), obs=y - shift)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        run = infer.MCMC(infer.NUTS(program), num_warmup=300, num_samples=4000, progress_bar=False)
        run.run(jax.random.key(0))
    draws = jax.device_get(run.get_samples())
    assert (draws["size"] < prior.quantile(0.25)).mean() == pytest.approx(0.25, abs=0.04)
    grid = np.linspace(2.7, 3.3, 121)
    logs = np.array([noise.log_density(y - shift).sum() for shift in grid])
    exact = np.average(grid, weights=np.exp(logs - logs.max()))
    assert draws["shift"].mean() == pytest.approx(exact, abs=0.004)
