"""A file that follows a sampling run, so that the same call can carry on after a kill."""

import time
from collections.abc import Callable
from dataclasses import astuple
from hashlib import sha256
from os import PathLike
from typing import Any

import jax
import numpy as np

from jaxgmm.data.table import NEUTRAL_EXTRAS
from jaxgmm.kernels.gibbs import Sweep
from jaxgmm.model.prior import Prior
from jaxgmm.results import archive, schema
from jaxgmm.results.migrations import migrate
from jaxgmm.results.posterior import Posterior
from jaxgmm.runs.methods import prior_function
from jaxgmm.runs.sampling import Request
from jaxgmm.runs.trace import Trace
from jaxgmm.runtime.hosts import spans_hosts
from jaxgmm.runtime.run import Run

_LEAST_PAUSE, _PAUSE_A_SECOND = 1.0, 20
"""In seconds between saves, and for each second that the last one took."""


class CheckpointFile:
    """A saved `Posterior`, whose header also has a digest of each argument of the call."""

    def __init__(self, path: Any, run: Run, arguments: dict[str, Any]) -> None:
        if not isinstance(path, str | PathLike):
            raise TypeError(f"checkpoint must be a path, not {path!r}.")
        if spans_hosts(run.devices):
            raise ValueError(
                "checkpoint cannot take rows on several hosts. Run in pieces with resume()."
            )
        self.path, self.run, self.due = archive.locate(path), run, 0.0
        self.call = {name: _digest(value) for name, value in arguments.items()}

    def read(self) -> Trace | None:
        """How far an earlier call came, if there was one."""
        trace = self._restore(*archive.read(self.path)) if self.path.exists() else None
        archive.remove_unfinished(self.path)
        return trace

    def report(self, get: Callable[[], Trace]) -> None:
        """When it saves changes nothing about the draws, so the clock may decide."""
        if time.monotonic() >= self.due:
            self.save(get())

    def save(self, trace: Trace) -> None:
        start = time.monotonic()
        header, arrays = Posterior(self.run, trace).saved_form()
        archive.write(self.path, header | {"call": self.call}, arrays)
        end = time.monotonic()
        self.due = end + max(_LEAST_PAUSE, _PAUSE_A_SECOND * (end - start))

    def _restore(self, header: dict[str, Any], tree: dict[str, Any]) -> Trace:
        advice = "It is left as it is; delete it, or give another path."
        if "call" not in header:
            raise ValueError(f"{self.path} is a saved result, and not a checkpoint. {advice}")
        if others := [name for name in self.call if header["call"].get(name) != self.call[name]]:
            raise ValueError(
                f"The checkpoint {self.path} comes from a call that differs in "
                f"{', '.join(others)}. {advice}"
            )
        migrate(header, tree)
        assert isinstance(self.run.algorithm, Sweep)
        folder = schema.trace_of(header["method"], self.run.algorithm.state_type, header["thin"])
        return folder.restore(tree)


def _digest(value: Any) -> str:
    """Of a pytree of text and numbers, whatever the numbers' types."""
    digest = sha256()
    for path, leaf in jax.tree.leaves_with_path(value):
        is_text = isinstance(leaf, str | bytes)
        content = repr(leaf).encode() if is_text else np.ascontiguousarray(leaf, np.float64).data
        digest.update(f"{jax.tree_util.keystr(path)}{np.shape(leaf)}".encode())
        digest.update(content)
    return digest.hexdigest()


def described_call(
    run: Run,
    request: Request,
    init: Any,
    moves: dict[str, Any],
    is_automatic: bool,
    is_unseeded: bool,
) -> dict[str, Any]:
    """Whatever in a call of `sample` decides its draws, under the names of its arguments."""
    table, function, prior = run.table, prior_function(run), run.options.prior or Prior()
    return {
        "x": (table.values, table.names),
        **{name: table.extras.get(name) for name in NEUTRAL_EXTRAS},
        "groups": (table.extras.get("groups"), repr(np.array(table.groups).tolist())),
        "transform": table.transform,
        **vars(run.options),
        "prior": function.fingerprint if function else (type(prior).__name__, astuple(prior)),
        "init": init
        and (init.weights, init.means, init.compact_scales, init.family_values, init.columns),
        "method": (run.algorithm.traits.method, moves),
        "n_chains": request.n_chains,
        "n_warmup, n_draws or thin": (*request.schedule, is_automatic),
        "effort": request.plan.effort,
        "seed": None if is_unseeded else request.key,
        "dtype": run.dtype,
    }
