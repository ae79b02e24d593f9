"""Analyse tables of the given lengths, and print the results and the compilations of each."""

import json
import sys
import warnings
from hashlib import sha256

import jax
import numpy as np
import pandas as pd

before = dict(jax.config.values)

import jaxgmm as gm  # noqa: E402

events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
warnings.simplefilter("ignore", gm.ConvergenceWarning)


def analyse(n_rows):
    events.clear()
    x = np.random.default_rng(n_rows).normal(size=(n_rows, 2)) + np.arange(n_rows)[:, None] % 2 * 6
    x = pd.DataFrame(x + 1234.5, columns=["private name", "b"])
    fit, post = gm.fit(x, 2), gm.sample(x, 2, n_draws=100)
    results = (
        fit.covariances,
        fit.predict_proba(x),
        post.means,
        post.log_density(x),
        post.predict(x),
    )
    content = b"".join(a.tobytes() for a in results) + repr(post.summary()).encode()
    return {
        "results": sha256(content).hexdigest(),
        "compiled": events.count("/jax/core/compile/backend_compile_duration"),
        "data": [*x.iloc[0], *x.mean(), *x.std(ddof=0), *fit.means[0]],
    }


print(json.dumps([analyse(int(n_rows)) for n_rows in sys.argv[1:]]))
assert dict(jax.config.values) == before
