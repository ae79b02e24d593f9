"""The limits of this process's control group, and of any group that holds it."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


@cache
def memory_limit(root: Path = _ROOT) -> float:
    """In bytes."""
    return _lowest(root, "memory", ["memory.limit_in_bytes"], ["memory.max"], int)


@cache
def core_limit(root: Path = _ROOT) -> float:
    def cores(quota: str, period: str) -> float:
        return int(quota) / int(period) if int(quota) > 0 else math.inf

    return _lowest(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"], cores)


def _lowest(
    root: Path, controller: str, old: list[str], new: list[str], read: Callable[..., float]
) -> float:
    """`read` takes the words in the `old` files of version 1, or the `new` ones of version 2."""
    limit = math.inf
    for folder, is_old in _groups(root, controller):
        with suppress(OSError, ValueError):  # no such group, or a limit of "max"
            text = " ".join((folder / name).read_text() for name in (old if is_old else new))
            limit = min(limit, read(*text.split()))
    return limit


def _groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # Version 2 has one hierarchy, which names no controllers.
        if not controllers or controller in controllers.split(","):
            # A container may see its own group at the top of the mount, whatever the path says.
            group = PurePosixPath(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder, bool(controllers)
