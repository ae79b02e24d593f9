"""Bring a run's kept steps to the host."""

from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax import lax

from jaxgmm.numerics.arrays import ceil_power_of_two
from jaxgmm.runtime.placement import Placement
from jaxgmm.runtime.programs import own_settings
from jaxgmm.runtime.threads import cpu_count
from jaxgmm.shapes import Array, Int, NDArray, PyTree

_PIECE_BYTES = 2**24
_MOST_COURIERS = 8


class Records:
    """An accelerator sends only the filled part of a buffer, and meanwhile fills the next.

    It goes in pieces, on several threads, since one core cannot copy as fast as a card can draw.
    """

    def __init__(self, record: PyTree, n_kept: int, n_chains: int, placement: Placement) -> None:
        self.arrays = jax.tree.map(
            lambda leaf: np.empty((n_kept, n_chains, *leaf.shape), leaf.dtype), record
        )
        self.longest = _PIECE_BYTES // (max(record_bytes(record), 1) * placement.group_size) or 1
        self.couriers = None
        if placement.hardware.is_accelerator:
            self.couriers = ThreadPoolExecutor(min(cpu_count(), _MOST_COURIERS))
        self.pending: list[Future] = []

    def collect(self, buffer: PyTree, slot: int, count: int, chains: Int[NDArray, " G"]) -> None:
        """The first `count` entries of a group's buffer go to `slot` and onwards."""
        if not count or not jax.tree.leaves(buffer):
            return
        if self.couriers is None:
            self._store(buffer, slot, count, chains)
            return
        capacity = len(jax.tree.leaves(buffer)[0])
        length = min(ceil_power_of_two(count), self.longest, capacity)  # so that few are compiled
        self._wait()
        for start in np.minimum(np.arange(0, count, length), capacity - length).tolist():
            with own_settings():
                piece = _piece(buffer, start, length)
            where = slot + start, min(length, count - start), chains
            self.pending.append(self.couriers.submit(self._store, piece, *where))

    def first(self, n_kept: int) -> PyTree:
        """Leaves are `[chain, kept step, ...]`."""
        self._wait()
        return jax.tree.map(lambda leaf: leaf[:n_kept].swapaxes(0, 1), self.arrays)

    def _store(self, buffer: PyTree, slot: int, count: int, chains: NDArray) -> None:
        first, end = chains[0], chains[-1] + 1  # the last chain may be repeated
        for host, part in zip(jax.tree.leaves(self.arrays), _on_host(buffer), strict=True):
            host[slot : slot + count, first:end] = part[:count, : end - first]

    def _wait(self) -> None:
        for sending in self.pending:
            sending.result()
        self.pending = []


def _on_host(buffer: PyTree) -> list[NDArray]:
    return jax.device_get(jax.tree.leaves(buffer))


def record_bytes(record: PyTree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(record))


@jax.jit(static_argnums=2)
def _piece(buffer: PyTree, start: Int[Array, ""], length: int) -> PyTree:
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, length), buffer)
