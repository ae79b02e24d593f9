"""Keep whole executables between processes, which spares their tracing as well as compiling."""

import copyreg
import io
import os
import pickle
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled
from jaxlib import xla_client

from jaxgmm.runtime import store
from jaxgmm.runtime.threads import cpu_count

_LIBRARIES = "jax", "jaxlib", "numpy", "numpyro", "scipy"
_KNOWN_CODE = {*_LIBRARIES, "jaxgmm", "builtins", "copyreg", "functools"}
# Read on import, as the files may change while this process runs.
_SOURCES = [
    sha256(p.read_bytes()).digest() for p in sorted(Path(__file__).parents[1].rglob("*.py"))
]


def _automatic_layout() -> Any:
    return getattr(jax.core.ShapedArray((), np.float32), "layout", None)


# JAX compares this marker by identity, which pickle would lose. A loaded program's results would
# then differ in type from a new program's.
copyreg.pickle(type(_automatic_layout()), lambda _: (_automatic_layout, ()))


def load_or_compile(signature: tuple, device: jax.Device, make: Callable[[], Compiled]) -> Compiled:
    """`signature` must determine the program, given our code, the device and JAX's settings."""
    key = _key(signature, device)
    if (entry := store.entry_for(key) if key else None) is None:
        return make()
    if content := entry.read():
        try:
            code, inputs, outputs = pickle.loads(content)
            load = serialize_executable.deserialize_and_load
            return load(code, inputs, outputs, device.client, [device])
        except jax.errors.JaxRuntimeError:  # it does not suit this machine after all
            pass
    compiled = make()
    try:
        parts = serialize_executable.serialize(compiled)
    except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError):  # not every one can be
        return compiled
    if b"lapack_" not in parts[0]:  # only tracing binds LAPACK, so a process that loads would crash
        entry.write(pickle.dumps(parts))
    return compiled


def _key(signature: tuple, device: jax.Device) -> bytes | None:
    """None if the program depends on the user's own code or values, or on several devices."""
    if not _SOURCES:
        return None
    settings = sorted((name, repr(value)) for name, value in jax.config.values.items())
    settings = [pair for pair in settings if "cache" not in pair[0] and "log" not in pair[0]]
    file = io.BytesIO()
    describer = _Describer(file)
    describer.fast = True  # or the bytes would depend on which equal objects are identical
    try:
        describer.dump((signature, _machine(device), settings, os.environ.get("XLA_FLAGS")))
    except (pickle.PicklingError, AttributeError, TypeError):  # as pickle refuses local functions
        return None
    except metadata.PackageNotFoundError:  # as in a frozen application: the version is unknown
        return None
    return file.getvalue()


class _Describer(pickle.Pickler):
    def persistent_id(self, value: Any) -> None:
        is_code = isinstance(value, type | FunctionType)
        package = (value if is_code else type(value)).__module__.partition(".")[0]
        if package not in _KNOWN_CODE or isinstance(value, np.ndarray | jax.Array | jax.Device):
            raise pickle.PicklingError


@cache
def _machine(device: jax.Device) -> tuple:
    """The fingerprint, by which JAX's own cache goes, covers a processor's instruction sets."""
    fingerprint = xla_client.get_topology_for_devices([device]).fingerprint()
    hardware = device.id, device.device_kind, device.client.platform_version, fingerprint
    return _SOURCES, sys.version, *map(metadata.version, _LIBRARIES), hardware, cpu_count()
