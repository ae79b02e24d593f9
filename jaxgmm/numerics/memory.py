"""Refuse, at once, results that could never fit in memory."""

import os

from jaxgmm.numerics.container import memory_limit


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    if not hasattr(os, "sysconf"):
        return  # Windows refuses an oversized allocation itself, at once.
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    total = min(machine, memory_limit())
    if n_bytes > 0.8 * total:
        raise ValueError(
            f"{what} would need {n_bytes / 2**30:,.1f} GiB of memory, and this "
            f"{'machine' if total == machine else 'container'} has {total / 2**30:,.1f} GiB. "
            f"{advice}"
        )
