"""The public `init` and `step`, under the user's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import blobs, faithful

import jaxgmm as gm
from jaxgmm.runtime import loop

pytestmark = pytest.mark.slow

KERNELS = [gm.EM, gm.BlockedGibbs, gm.CollapsedGibbs]


def run(kernel, key, data, n_steps=60, start=None):
    def step(state, key):
        return kernel.step(key, state, data)

    init_key, key = jax.random.split(key)
    return jax.lax.scan(step, kernel.init(init_key, data, start), jax.random.split(key, n_steps))


@pytest.mark.parametrize("kernel_type", KERNELS)
@pytest.mark.long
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


@pytest.mark.long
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


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"fixed": {"means": [[2, 55], [4, 80]]}},
        {"prior": gm.Prior(5, [3, 70], 2, 9, [1, 50])},
        {"covariance_type": "spherical", "family": "t", "noise": True},
    ],
    ids=["fixed", "prior", "form"],
)
@pytest.mark.long
def test_a_kernels_own_options_count_on_data_that_another_prepared(options, is_traced):
    x, kernel = faithful(), gm.BlockedGibbs(2, **options)

    def last_draw(data):
        return kernel.unpack(run(kernel, jax.random.key(0), data, 3)[0].parameters, data)

    with jax.enable_x64(True):
        own = last_draw(kernel.prepare(x))
        other = (jax.jit(last_draw) if is_traced else last_draw)(gm.EM(5).prepare(x))
    for a, b in zip(own, other, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3)


def test_prepared_data_that_a_kernel_cannot_take_are_refused():
    x, key = faithful(), jax.random.key(0)
    with pytest.raises(ValueError, match="a sampler must read itself"):
        gm.BlockedGibbs(2).init(key, gm.EM(2).prepare(x, sample_weight=np.full(272, 0.5)))
    with pytest.raises(ValueError, match="the label 2"):
        gm.EM(2).init(key, gm.EM(3).prepare(x, labels=np.arange(272) % 3))
    x[0, 0] = np.nan
    with pytest.raises(ValueError, match="missing values"):
        gm.CollapsedGibbs(2).init(key, gm.EM(2).prepare(x))
