"""Work on all cores of the host."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from itertools import repeat

from jaxgmm.numerics.container import core_limit
from jaxgmm.numerics.hardware import Hardware


def cpu_count() -> int:
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(seen, core_limit()))


def in_threads[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], n_workers: int
) -> list[Result]:
    """XLA spreads a small loop body over cores poorly; a thread for each core scales well."""
    items = list(items)
    if min(n_workers, len(items)) <= 1:
        return [work(item) for item in items]
    workers = ThreadPoolExecutor(n_workers)
    try:
        # Each gets the caller's context, which holds the progress bar.
        contexts = [copy_context() for _ in items]
        return list(workers.map(Context.run, contexts, repeat(work), items))
    finally:
        workers.shutdown(cancel_futures=True)


def worker_count(hardware: Hardware) -> int:
    """Two threads keep an accelerator busy, and more would only fill its memory."""
    return min(cpu_count(), 2) if hardware.is_accelerator else cpu_count()
