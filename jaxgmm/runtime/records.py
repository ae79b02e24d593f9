"""Bring a run's kept steps to the host."""

from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from jaxgmm.numerics.arrays import ceil_power_of_two, take
from jaxgmm.runtime.placement import Placement
from jaxgmm.runtime.programs import own_settings
from jaxgmm.shapes import Int, NDArray, PyTree


class Records:
    """An accelerator sends only the filled part of a buffer, and meanwhile fills the next."""

    def __init__(self, record: PyTree, n_kept: int, n_chains: int, placement: Placement) -> None:
        self.arrays = jax.tree.map(
            lambda leaf: np.empty((n_kept, n_chains, *leaf.shape), leaf.dtype), record
        )
        self.courier = ThreadPoolExecutor(1) if placement.hardware.is_accelerator else None
        self.pending: Future | None = None

    def collect(self, buffer: PyTree, slot: int, count: int, chains: Int[NDArray, " G"]) -> None:
        """The first `count` entries of a group's buffer go to `slot` and onwards."""
        if not count:
            return
        if self.courier is None:
            self._store(buffer, slot, count, chains)
            return
        with own_settings():  # lengths are powers of two, so that few slices are compiled
            filled = _head(buffer, ceil_power_of_two(count))
        self._wait()
        self.pending = self.courier.submit(self._store, filled, slot, count, chains)

    def first(self, n_kept: int) -> PyTree:
        """Leaves are `[chain, kept step, ...]`."""
        self._wait()
        return jax.tree.map(lambda leaf: leaf[:n_kept].swapaxes(0, 1), self.arrays)

    def _store(self, buffer: PyTree, slot: int, count: int, chains: NDArray) -> None:
        first, end = chains[0], chains[-1] + 1  # the last chain may be repeated
        for host, part in zip(
            *map(jax.tree.leaves, (self.arrays, jax.device_get(buffer))), strict=True
        ):
            host[slot : slot + count, first:end] = part[:count, : end - first]

    def _wait(self) -> None:
        if self.pending is not None:
            self.pending.result()


@jax.jit(static_argnums=1)
def _head(buffer: PyTree, length: int) -> PyTree:
    return take(buffer, slice(length))
