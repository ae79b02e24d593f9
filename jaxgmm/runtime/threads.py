"""Work on all cores of the host."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from threading import Event

from jaxgmm.numerics.container import core_limit
from jaxgmm.numerics.hardware import Hardware

_abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)
"""Set after Ctrl-C, which only the main thread sees. Long work ends at its next round of calls."""


def cpu_count() -> int:
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(seen, core_limit()))


def in_threads[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], n_workers: int
) -> list[Result]:
    """XLA spreads a small loop body over cores poorly; a thread for each core scales well."""
    items, outer = list(items), _abandoned.get()
    if outer is not None and outer.is_set():
        raise CancelledError
    if min(n_workers, len(items)) <= 1:
        return [work(item) for item in items]
    workers, abandoned, context = ThreadPoolExecutor(n_workers), Event(), copy_context()
    context.run(_abandoned.set, abandoned)
    try:
        # Each gets the caller's context, which also holds the progress bar.
        return list(workers.map(lambda item: context.copy().run(work, item), items))
    finally:
        abandoned.set()
        workers.shutdown(cancel_futures=True)


def worker_count(hardware: Hardware) -> int:
    """Two threads keep an accelerator busy, and more would only fill its memory."""
    return min(cpu_count(), 2) if hardware.is_accelerator else cpu_count()
