"""Compile a function once for a device, whatever JAX settings the caller has."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax

from jaxgmm.numerics.forks import require_unforked
from jaxgmm.numerics.hardware import Hardware, tracing_for
from jaxgmm.numerics.row_kernel import pallas_for_gpus
from jaxgmm.runtime.executables import load_or_compile
from jaxgmm.shapes import PyTree


@contextmanager
def own_settings() -> Iterator[None]:
    """They are local to a thread, and the caller's own are left as they were.

    Running out of device memory becomes an error that says what to do.
    """
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    try:
        with (
            jax.enable_x64(True),
            jax.set_mesh(None) if has_mesh else nullcontext(),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard_host_to_device("allow"),
        ):
            yield
    except jax.errors.JaxRuntimeError as error:
        # A kernel that asks for too much shared memory has the same status, and no such remedy.
        if "RESOURCE_EXHAUSTED" not in str(error) or "shared memory" in str(error).lower():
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
    device: jax.Device
    hardware: Hardware
    threaded: bool = False
    """Whether our own threads fill the cores."""
    brief: bool = False
    """Whether it runs so briefly that compiling is most of its cost."""

    def compile(self, *arguments: PyTree) -> Callable[..., PyTree]:
        require_unforked()
        leaves, tree = jax.tree.flatten(arguments)
        shapes = tree, *((a.shape, a.dtype) for a in leaves)
        with _registry_lock:
            slot = _slot(self, *shapes)
        with slot.lock:
            slot.compiled = slot.compiled or self._build(shapes, arguments)
            return slot.compiled

    def _build(self, shapes: tuple, arguments: tuple) -> Callable[..., PyTree]:
        if self.hardware.kernel_sums:
            pallas_for_gpus()
        options = self._options()
        jitted = jax.jit(partial(self.function, *self.static), compiler_options=options)
        signature = self.function, self.static, self.hardware, options, shapes
        with (
            own_settings(),
            jax.threefry_partitionable(True),
            jax.transfer_guard("allow"),
            jax.default_device(self.device),
            tracing_for(self.hardware),
        ):
            return load_or_compile(
                signature, self.device, lambda: jitted.lower(*arguments).compile()
            )

    def __call__(self, *arguments: PyTree) -> PyTree:
        with own_settings():
            return jax.block_until_ready(self.compile(*arguments)(*arguments))

    def _options(self) -> dict[str, Any]:
        if self.device.platform != "cpu":
            return dict(self.hardware.compiler_options)
        options: dict[str, Any] = {}
        if self.threaded:
            options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        if self.brief:
            options |= {
                "xla_backend_optimization_level": 1,
                "xla_llvm_disable_expensive_passes": True,
                "xla_cpu_parallel_codegen_split_count": 2,
            }
        return options


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    compiled: Callable[..., PyTree] | None = None


_registry_lock = threading.Lock()


# Each program holds hundreds of memory mappings, and Linux ends a process that has 65,530.
@lru_cache(maxsize=96)
def _slot(*signature: Hashable) -> _Slot:
    return _Slot()
