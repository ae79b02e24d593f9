"""The public `init` and `step`, under the user's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import blobs, faithful

import jaxgmm as gm
from jaxgmm.inference import loop

pytestmark = pytest.mark.slow

KERNELS = [gm.EM, gm.BlockedGibbs, gm.CollapsedGibbs]


def run(kernel, key, data, n_steps=60, start=None):
    def step(state, key):
        return kernel.step(key, state, data)

    init_key, key = jax.random.split(key)
    return jax.lax.scan(step, kernel.init(init_key, data, start), jax.random.split(key, n_steps))


@pytest.mark.parametrize("kernel_type", KERNELS)
def test_vmap_over_keys_and_raw_data_sets(kernel_type):
    kernel = kernel_type(2)
    data = jnp.array([blobs([0, separation], size=200) for separation in (10, 20, 3000)])

    def means(key, x):
        return kernel.unpack(run(kernel, key, x)[0].parameters, x)[1:]

    over_keys = jax.vmap(means, (0, None))
    found, variances = jax.jit(jax.vmap(over_keys, (None, 0)))(
        jax.random.split(jax.random.key(0), 4), data
    )
    expected = np.array([[0, 10], [0, 20], [0, 3000]])[:, None]
    assert abs(np.sort(found[..., 0]) - expected).max() < 0.4
    assert abs(variances - 1).max() < 0.5


def test_em_kernel_is_what_fit_runs():
    x, kernel = faithful(), gm.EM(2)
    start = gm.Mixture([0.5, 0.5], [[2, 50], [4, 85]], 9 * np.eye(2))
    _, info = jax.jit(lambda data: run(kernel, jax.random.PRNGKey(0), data, 11, start))(
        kernel.prepare(x)
    )
    history = gm.fit(x, 2, init=start, tol=0, max_iter=10).history
    np.testing.assert_allclose(info.log_likelihood, history, rtol=1e-5)


def test_new_values_and_lengths_compile_nothing(monkeypatch):
    gm.sample(blobs([0, 5]), 2, prior=gm.Prior(1, 0, 1, 3, 1), n_draws=20)
    gm.fit(blobs([0, 5]), 2)
    monkeypatch.setattr(loop.lax, "while_loop", None)  # any new trace of the loop would fail
    post = gm.sample(
        blobs([1, 7], seed=1),
        2,
        prior=gm.Prior(2, 1, 3, 4, 5),
        n_draws=3000,
        n_warmup=7,
        thin=2,
        seed=1,
    )
    assert post.n_draws == 3000
    assert gm.fit(blobs([1, 7], seed=1), 2, max_iter=777, tol=1e-7, seed=1).converged
