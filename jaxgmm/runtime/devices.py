"""Which devices do a piece of work: those that the user named, or else the quickest."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgmm.numerics import hardware
from jaxgmm.numerics.forks import require_unforked
from jaxgmm.runtime.hosts import spans_hosts


def choose_device(cpu_nanoseconds: float, latency: float) -> jax.Device:
    """JAX's own default, unless the CPU would be done within an accelerator's `latency`."""
    require_unforked()
    platforms = jax.config.values["jax_platforms"] or "cpu"
    is_free = jax.config.values["jax_default_device"] is None and "cpu" in platforms.split(",")
    if is_free and cpu_nanoseconds < latency:
        return jax.local_devices(backend="cpu")[0]
    return hardware.default_device()


def read_devices(devices: Any) -> tuple[jax.Device, ...] | None:
    """A device, a sequence of them, a count, or a platform's name."""
    if devices is None:
        return None
    if isinstance(devices, str):
        try:
            devices = jax.devices(devices)
        except RuntimeError as error:
            raise ValueError(f"devices={devices!r} is not available: {error}") from None
    elif isinstance(devices, int | np.integer):
        if not 1 <= devices <= jax.device_count():
            raise ValueError(f"devices={devices}, but JAX sees {jax.device_count()}.")
        devices = jax.devices()[:devices]
    devices = tuple(devices) if isinstance(devices, Sequence | np.ndarray) else (devices,)
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise TypeError("devices must be JAX devices, a count, or a platform such as 'gpu'.")
    if len(set(devices)) < len(devices) or len({device.platform for device in devices}) > 1:
        raise ValueError("devices must all be different, and of one platform.")
    if spans_hosts(devices) and set(devices) != set(jax.devices(devices[0].platform)):
        raise ValueError("Across hosts, every process must pass devices=jax.devices().")
    return tuple(sorted(devices, key=lambda device: (device.process_index, device.id)))
