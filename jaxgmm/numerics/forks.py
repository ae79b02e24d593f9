"""Refuse to run in a forked process, where JAX would hang."""

import os
from dataclasses import dataclass

from jax._src.xla_bridge import backends_are_initialized


@dataclass
class _Forks:
    """A fork copies JAX's state but not its threads, so work given to them would never end."""

    jax_had_started: bool = False
    threads_are_lost: bool = False

    def before(self) -> None:
        self.jax_had_started = backends_are_initialized()

    def in_child(self) -> None:
        self.threads_are_lost = self.jax_had_started


_forks = _Forks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_forks.before, after_in_child=_forks.in_child)


def require_unforked() -> None:
    if _forks.threads_are_lost:
        raise RuntimeError(
            "This process was forked after its parent had used JAX, which cannot run in such a "
            'copy. Start workers with "spawn", as in multiprocessing.get_context("spawn").Pool(), '
            "or use gm.fit_many or gm.sample_many."
        )
