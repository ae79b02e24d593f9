"""Compile a function once, in float64 mode."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax

from jaxgmm.numerics.forks import require_unforked
from jaxgmm.shapes import PyTree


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
