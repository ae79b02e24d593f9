"""Refuse, at once, results that could never fit in memory."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    if not hasattr(os, "sysconf"):
        return  # Windows refuses an oversized allocation itself, at once.
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    total = min(machine, _container_limit(_ROOT))
    if n_bytes > 0.8 * total:
        raise ValueError(
            f"{what} would need {n_bytes / 2**30:,.1f} GiB of memory, and this "
            f"{'machine' if total == machine else 'container'} has {total / 2**30:,.1f} GiB. "
            f"{advice}"
        )


@cache
def _container_limit(root: Path) -> float:
    """The lowest limit on this process's control group, or on any group that holds it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    limit = math.inf
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 2 has one hierarchy, which names no controllers.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # A container may see its own group at the top of the mount, whatever the path says.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such group, or a limit of "max"
                file = root / "sys/fs/cgroup" / controllers / folder / name
                limit = min(limit, int(file.read_text()))
    return limit
