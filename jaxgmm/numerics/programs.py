"""Compile a function once, in float64 mode, and run it from several threads."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, TypeVar

import jax

from jaxgmm.shapes import PyTree

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], n_workers: int
) -> list[Result]:
    """XLA spreads a small loop body over cores poorly; a thread for each core scales almost fully."""
    items = list(items)
    if min(n_workers, len(items)) <= 1:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(n_workers)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def device_memory_errors() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(
            "The device ran out of memory. It holds the rows and each chain's state, but not the "
            "kept draws. Lower n_chains or n_init, use fewer rows, columns or components, or "
            "spread the run with devices=."
        ) from error


class Program:
    """A jitted function whose first call with each shape compiles while other threads wait."""

    def __init__(self, function: Callable[..., PyTree], options: dict[str, Any]) -> None:
        self._jitted = jax.jit(function, compiler_options=options)
        self._lock = threading.Lock()
        self._compiled: dict[Hashable, Callable[..., PyTree]] = {}

    def compile(self, *arguments: PyTree) -> Callable[..., PyTree]:
        leaves, tree = jax.tree.flatten(arguments)
        signature = tree, *((a.shape, a.dtype, getattr(a, "sharding", None)) for a in leaves)
        with self._lock, jax.enable_x64(True):
            if signature not in self._compiled:
                self._compiled[signature] = self._jitted.lower(*arguments).compile()
            return self._compiled[signature]

    def __call__(self, *arguments: PyTree) -> PyTree:
        # The setting is local to a thread, and the caller's own is left as it was.
        with jax.enable_x64(True), device_memory_errors():
            return jax.block_until_ready(self.compile(*arguments)(*arguments))


_registry_lock = threading.Lock()


def program(function: Callable[..., PyTree], *static: Hashable, threaded: bool = False) -> Program:
    """`function` with its leading arguments bound. `threaded` says that we fill the cores."""
    with _registry_lock:
        return _program(function, static, threaded)


@lru_cache(maxsize=256)
def _program(function: Callable[..., PyTree], static: tuple, threaded: bool) -> Program:
    options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if threaded else {}
    return Program(partial(function, *static), options)
