"""The Pallas kernel: on a card that runs it, and otherwise in Pallas's interpreter."""

from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import blobs
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu

import jaxgmm as gm
from jaxgmm.numerics import hardware, row_kernel

pytestmark = pytest.mark.filterwarnings("ignore::jaxgmm.ConvergenceWarning")
slow = pytest.mark.slow


def interpreted(body, *, out_type, grid, grid_names, compiler_params):
    def thread(*memory):
        with mock.patch("jax.lax.axis_index", lambda n: pallas.program_id(grid_names.index(n))):
            body(*memory)

    return pallas.pallas_call(thread, out_type, grid=grid, interpret=True)


@pytest.fixture
def both_ways(monkeypatch):
    """A call's result from the kernel, and from the CPU's own pass."""
    if not hardware.runs_kernels(jax.devices()[0]):
        monkeypatch.setattr(mosaic_gpu, "kernel", interpreted)
        monkeypatch.setattr(mosaic_gpu, "layout_cast", lambda values, _: values)
        monkeypatch.setattr(mosaic_gpu, "load", lambda source, **_: source[...])

    def compare(call, **sizes):
        with jax.default_device("cpu"):
            usual = call()
        runs, run = [], row_kernel._Kernel.run
        monkeypatch.setattr(row_kernel._Kernel, "run", lambda *a: runs.append(1) or run(*a))
        for name in ("CPU", "HOPPER"):
            monkeypatch.setattr(hardware, name, hardware.HOPPER._replace(**sizes))
        with jax.default_device(jax.devices()[0]):
            ours = call()
        assert runs
        return ours, usual

    return compare


def near(x, n_components=2):
    rows = x[:: len(x) // n_components][:n_components]
    return gm.Mixture(np.ones(n_components) / n_components, rows, np.eye(x.shape[1]))


@pytest.mark.parametrize(
    ("size", "n_chains", "options"),
    [
        (3600, 3, {}),
        pytest.param(21, 131, {}, marks=slow),
        pytest.param(700, 2, {"covariance_type": "diag", "family": "t", "noise": True}, marks=slow),
    ],
)
@pytest.mark.long
def test_sweeps_equal_the_cpus(size, n_chains, options, both_ways):
    """With rows or chains across the threads, and in batches of which the last overlaps."""
    x = blobs([[0, 0], [2, 2]], size=size).round(1)
    options = options | {"init": near(x), "n_chains": n_chains, "n_warmup": 0, "dtype": "float64"}
    sizes = {"scores": 1500 * n_chains, "block_rows": 1024 if size < 100 else 600}
    ours, usual = both_ways(partial(gm.sample, x, 2, n_draws=3, **options), **sizes)
    np.testing.assert_allclose(ours.log_likelihood, usual.log_likelihood, rtol=1e-6)
    np.testing.assert_allclose(ours.means, usual.means, atol=1e-5)


@slow
def test_em_with_weights_and_labels_equals_the_cpus_in_float32(both_ways):
    x, rng = blobs([[0, 0, 0], [2, 1, 2]], size=2500), np.random.default_rng(0)
    labels = np.where(rng.random(len(x)) < 0.1, np.arange(len(x)) // 2500, -1)
    extras = {"sample_weight": rng.uniform(0, 2, len(x)), "labels": labels}
    options = {"init": near(x), "tol": 0, "max_iter": 4, "dtype": "float32"}
    ours, usual = both_ways(partial(gm.fit, x, 2, **extras, **options))
    np.testing.assert_allclose(ours.history, usual.history, rtol=1e-6)
    np.testing.assert_allclose(ours.covariances, usual.covariances, atol=1e-5)


@slow
@pytest.mark.long
def test_each_of_many_tables_keeps_its_own_rows(both_ways):
    tables = [blobs([0, gap], size=size) for gap, size in ((4, 60), (6, 90), (8, 75))]
    ours, usual = both_ways(lambda: [f.log_likelihood for f in gm.fit_many(tables, 2, n_init=2)])
    np.testing.assert_allclose(ours, usual, atol=1e-3)


@slow
@pytest.mark.long
def test_the_search_of_an_untidy_table_equals_the_cpus(both_ways):
    """Clipped, rounded and vast values each add terms to the pass."""
    x = np.vstack([blobs([[0, 0], [6, 6]], size=30).clip(-0.5, 6.5).round(1), [[1e13, 0]]])
    ours, usual = both_ways(partial(gm.fit, x, 3, n_init=2))
    np.testing.assert_array_equal(ours.predict(x), usual.predict(x))
