"""Run by test_devices.py with three simulated devices."""

import sys
from dataclasses import replace

import jax
import numpy as np
from helpers import blobs

import jaxgmm as gm
from jaxgmm.runtime.programs import Program

assert jax.device_count() == 3

if sys.argv[1] == "chains":
    x = blobs([[0, 0], [3, 1]])
    one, three = (gm.sample(x, 2, n_chains=7, n_warmup=10, n_draws=40, devices=n) for n in (1, 3))
    assert three._run.stage(7).driver.placement.axis == "chains"
    np.testing.assert_allclose(three.log_likelihood, one.log_likelihood)
    assert len(np.unique(three.log_likelihood[:, -1])) == 7
    np.testing.assert_allclose(three.resume(5).means, one.resume(5).means)
    fits = [gm.fit(x, 2, n_init=5, devices=devices) for devices in (1, jax.devices())]
    np.testing.assert_allclose(fits[1].history, fits[0].history)
    # Stages of one run may go to different devices, and then must not share their rows.
    stage = one._run.stage(7)
    for device in jax.devices()[:2]:
        rows = replace(stage, devices=(device,)).driver.target.data.blocks.rows
        assert rows.devices() == {device}
    used, call, last = set(), Program.__call__, jax.devices()[2]

    def watched(self, *arguments):
        result = call(self, *arguments)
        used.update(jax.tree.leaves(result)[0].devices())
        return result

    Program.__call__ = watched
    gm.sample(x, 2, n_chains=7, n_warmup=10, n_draws=40, devices=last).predict(x)
    fit = gm.Mixture([0.5, 0.5], [[0, 0], [3, 1]], np.eye(2))
    with jax.default_device(last):
        fit.predict(x)
    assert used == {last}
    fit.predict(x)
    assert used == {last, jax.devices()[0]}
elif sys.argv[1] == "collapsed":
    x, options = blobs([[0, 0], [3, 1]]), {"method": "collapsed", "n_warmup": 10, "n_draws": 40}
    one, three = (gm.sample(x, 2, n_chains=7, devices=n, **options) for n in (1, 3))
    np.testing.assert_allclose(three.log_likelihood, one.log_likelihood)
    assert len(np.unique(three.log_likelihood[:, -1])) == 7
else:
    x = blobs([[0, 0], [2, 1]], size=25_001)
    start = gm.Mixture([0.4, 0.6], [[0, 0], [3, 1]], np.eye(2))
    one, three = (
        gm.fit(x, 2, init=start, tol=0, max_iter=10, dtype="float64", devices=n) for n in (1, 3)
    )
    np.testing.assert_allclose(three.history, one.history, rtol=1e-10)
    np.testing.assert_allclose(three.covariances, one.covariances, atol=1e-10)
    options = {"family": "t", "noise": True, "tol": 0, "max_iter": 10, "dtype": "float64"}
    options["groups"] = np.arange(len(x)) // 7000
    one, three = (gm.fit(x, 2, init=start, devices=n, **options) for n in (1, 3))
    np.testing.assert_allclose(three.history, one.history, rtol=1e-10)
    # With identical components a label depends only on its uniform, so shards that shared their
    # draws would make the weights take steps that are too long.
    fixed = {"means": [[0, 0], [0, 0]], "covariances": np.eye(2)}
    post = gm.sample(x, 2, fixed=fixed, init=start, n_chains=2, n_warmup=0, n_draws=1500, devices=3)
    assert post._run.stage(2).driver.placement.axis == "rows"
    weights = np.exp(post._trace.draws.parameters.log_weights[..., 0])
    steps = np.diff(weights) / np.sqrt(2 * weights * (1 - weights) / len(x))[:, :-1]
    assert abs(steps.std() - 1) < 0.06, steps.std()
print("all checked")
