"""Refuse, at once, results that could never fit in memory."""

import os


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    if not hasattr(os, "sysconf"):
        return  # Windows refuses an oversized allocation itself, at once.
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if n_bytes > 0.8 * total:
        raise ValueError(
            f"{what} would need {n_bytes / 2**30:,.1f} GiB of memory, and this machine has "
            f"{total / 2**30:,.1f} GiB. {advice}"
        )
