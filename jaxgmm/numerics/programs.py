"""Compile a function once, in float64 mode, and run it from several threads."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar

import jax
from jax._src.xla_bridge import backends_are_initialized

from jaxgmm.shapes import PyTree

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class _Forks:
    """A fork copies JAX's state but not its threads, so work given to them would never end."""

    jax_had_started: bool = False
    threads_are_lost: bool = False

    def before(self) -> None:
        self.jax_had_started = backends_are_initialized()

    def in_child(self) -> None:
        self.threads_are_lost = self.jax_had_started


_forks = _Forks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_forks.before, after_in_child=_forks.in_child)


def require_unforked() -> None:
    if _forks.threads_are_lost:
        raise RuntimeError(
            "This process was forked after its parent had used JAX, which cannot run in such a "
            'copy. Start workers with "spawn", as in multiprocessing.get_context("spawn").Pool(), '
            "or use gm.fit_many or gm.sample_many."
        )


def in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], n_workers: int
) -> list[Result]:
    """XLA spreads a small loop body over cores poorly; a thread for each core scales well."""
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


@dataclass(frozen=True)
class Program:
    """A function with its leading arguments bound, compiled once for each shape of the rest."""

    function: Callable[..., PyTree]
    static: tuple[Hashable, ...]
    threaded: bool = False
    """Whether our own threads fill the cores."""
    brief: bool = False
    """Whether it runs so briefly that compiling is most of its cost."""

    def compile(self, *arguments: PyTree) -> Callable[..., PyTree]:
        require_unforked()
        leaves, tree = jax.tree.flatten(arguments)
        with _registry_lock:
            slot = _slot(
                self, tree, *((a.shape, a.dtype, getattr(a, "sharding", None)) for a in leaves)
            )
        with slot.lock, jax.enable_x64(True):
            if slot.compiled is None:
                jitted = jax.jit(
                    partial(self.function, *self.static), compiler_options=self._options()
                )
                slot.compiled = jitted.lower(*arguments).compile()
            return slot.compiled

    def __call__(self, *arguments: PyTree) -> PyTree:
        # The setting is local to a thread, and the caller's own is left as it was.
        with jax.enable_x64(True), device_memory_errors():
            return jax.block_until_ready(self.compile(*arguments)(*arguments))

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.threaded:
            options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        if self.brief and jax.default_backend() == "cpu":
            options |= {
                "xla_backend_optimization_level": 1,
                "xla_cpu_parallel_codegen_split_count": 1,
            }
            if jax.__version_info__ < (0, 11):  # later versions lack this quicker code generator
                options["xla_cpu_use_fusion_emitters"] = False
        return options


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    compiled: Callable[..., PyTree] | None = None


_registry_lock = threading.Lock()


# Each program holds hundreds of memory mappings, and Linux ends a process that has 65,530.
@lru_cache(maxsize=40)
def _slot(*signature: Hashable) -> _Slot:
    return _Slot()
