import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import special, stats

from jaxgmm.model.covariance_types import read_type
from jaxgmm.numerics import linalg, random
from jaxgmm.rows import products
from jaxgmm.rows.allocation import draw_labels
from jaxgmm.rows.features import features_of
from jaxgmm.rows.scores import normalise

KEY = np.array([7, 11], np.uint32)
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@quick
@given(st.lists(st.integers(0, 2**32 - 1), min_size=4, max_size=4))
def test_cipher_is_jaxs_threefry(words):
    words = np.array(words, np.uint32)
    ours = random.threefry(words[:2, None], words[2:3], words[3:])
    np.testing.assert_array_equal(np.ravel(ours), threefry_2x32(words[:2], words[2:]))


@pytest.mark.parametrize("shape", [0.001, 0.05, 0.9, 1, 2.5, 12, 400, 1e8])
def test_gamma_normal_and_uniform_draws(shape):
    draw = jax.vmap(random.variates, (0, None, None))
    with jax.enable_x64(True):
        drawn = jax.jit(draw, static_argnums=2)(
            random.subkeys(KEY, 200), np.full(1000, shape, float), 500
        )
    log_gammas, normals, uniforms = (np.asarray(values, float).ravel() for values in drawn)
    assert np.isfinite(log_gammas).all()
    assert stats.kstest(log_gammas, stats.loggamma(shape).cdf).pvalue > 1e-4
    assert stats.kstest(normals, "norm").pvalue > 1e-4
    assert stats.kstest(uniforms, "uniform").pvalue > 1e-4
    assert abs(np.corrcoef(normals**2, uniforms)[0, 1]) < 4.5 / np.sqrt(len(normals))
    error = np.sqrt(special.polygamma(1, shape) / len(log_gammas))
    assert abs(log_gammas.mean() - special.digamma(shape)) < 4.5 * error


def test_nan_shape_ends_the_loop():
    assert np.isnan(random.variates(KEY, jnp.array([np.nan, 2.0]), 1)[0]).tolist() == [True, False]


@quick
@given(st.sampled_from([1, 2, 4, 5, 17, 37]), st.integers(0, 2**32 - 1))
def test_factor_and_solve(size, seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(3, size, size + 2)) * 10.0 ** rng.integers(-6, 6, (size, 1))
    matrix, b = a @ a.swapaxes(1, 2), rng.normal(size=(3, size))
    with jax.enable_x64(True):
        whitener = np.asarray(jax.jit(linalg.inverse_cholesky)(matrix))
        solution = np.asarray(jax.jit(linalg.solve_lower)(whitener, b))
        assert np.isnan(jax.jit(linalg.inverse_cholesky)(-matrix)).any()
    assert not np.triu(whitener, 1).any()
    np.testing.assert_allclose(
        whitener @ matrix @ whitener.swapaxes(1, 2) - np.eye(size), 0, atol=1e-8
    )
    np.testing.assert_allclose((whitener @ solution[..., None])[..., 0], b, atol=1e-8)


def test_extreme_uniforms_never_pick_an_impossible_label():
    log_joint = np.random.default_rng(0).normal(size=(7, 100_000)).astype(np.float32)
    log_joint[[0, -1]] = -60
    draw = jax.jit(lambda joint, u: draw_labels(normalise(joint), u))
    for bits, expected in [(0, 1), (2**32 - 1, 5)]:
        uniforms = random._open_unit(jnp.full(100_000, bits, jnp.uint32))
        assert (draw(log_joint, uniforms) == expected).all()


@pytest.mark.parametrize(
    ("covariance_type", "way"),
    [
        ("full", products.ALL_PAIRS),
        ("full", products.FORMS),
        ("tied", products.SHARED_FORM),
        ("diag", products.SQUARES),
        ("diag", products.SQUARES_APART),
    ],
)
def test_products_equal_those_with_written_out_features(covariance_type, way):
    structure, rng = read_type(covariance_type).structure, np.random.default_rng(0)
    rows, shares = np.vstack([np.ones(7), rng.normal(size=(3, 7))]), rng.random((2, 7))
    left, right = features_of(structure).pairs(3)
    features, coefficients = rows[left] * rows[right], rng.normal(size=(2, len(left)))
    if covariance_type == "tied":
        coefficients[1, 4:] = coefficients[0, 4:]
    scores, sums = jax.jit(way.evaluate)(coefficients, rows), jax.jit(way.accumulate)(shares, rows)
    np.testing.assert_allclose(scores, coefficients @ features, atol=1e-5)
    errors = sums - shares @ features.T
    assert abs(errors[:, :4]).max() < 1e-5 and abs(structure.pool(errors[:, 4:])).max() < 1e-5
