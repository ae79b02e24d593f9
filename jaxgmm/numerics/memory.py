"""Large arrays on the host."""

import math
import os

import numpy as np

from jaxgmm.numerics.container import memory_limit
from jaxgmm.shapes import NDArray

_ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
    """A CPU device can use such an array where it lies, and would copy any other."""
    n_bytes = math.prod(shape) * dtype.itemsize
    room = np.empty(n_bytes + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:n_bytes].view(dtype).reshape(shape)


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    """Refuse, at once, what could never fit."""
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
