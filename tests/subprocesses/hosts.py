"""Run twice by test_devices.py, as two hosts on loopback that hold different clusters."""

import sys
from functools import partial

import jax
import numpy as np
from helpers import blobs
from jaxlib import _jax

import jaxgmm as gm

rank, address = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
# Gloo would otherwise listen on whatever address the host name has.
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

whole = blobs([[0, 0], [6, 1], [0, 9]], size=2000) + 1e6
whole[:10, 0] = np.nan  # only the first host has gaps
own = np.split(whole, [2301])[rank]

fit = gm.fit(own, 3, devices=jax.devices())
assert fit.n_rows == 6000
np.testing.assert_allclose(fit.log_likelihood, fit.log_density(whole).sum(), atol=0.01)
np.testing.assert_allclose(fit.weights, 1 / 3, atol=0.005)

post = gm.sample(own, 3, n_chains=3, n_warmup=50, n_draws=300, seed=None, devices=jax.devices())
np.testing.assert_allclose(post.log_likelihood.mean(), fit.log_likelihood - 17 / 2, atol=1)
np.testing.assert_allclose(post.weights.std((0, 1)), np.sqrt(2 / 9 / 6000), rtol=0.15)
np.testing.assert_allclose(post._run.columns.units.scale, np.nanstd(whole, 0))

# Each host has a group that the other lacks, and only the second has errors.
groups = np.where(np.arange(6000) % 2, "both", np.repeat(["one", "another"], [2301, 3699]))
errors = np.repeat([0, 0.5], [2301, 3699])[:, None] * np.ones(2)
own_groups, own_errors = (np.split(a, [2301])[rank] for a in (groups, errors))
options = {"init": fit, "tol": 0, "max_iter": 5, "dtype": "float64"}
spread = gm.fit(own, 3, groups=own_groups, errors=own_errors, devices=jax.devices(), **options)
alone = gm.fit(whole, 3, groups=groups, errors=errors, devices=jax.local_devices()[:1], **options)
assert spread.groups.tolist() == ["another", "both", "one"]
np.testing.assert_allclose(spread.group_weights, alone.group_weights, atol=1e-6)
np.testing.assert_allclose(spread.covariances, alone.covariances, atol=1e-6)
np.testing.assert_allclose(spread.log_likelihood, alone.log_likelihood, rtol=1e-8)
print("all checked")
