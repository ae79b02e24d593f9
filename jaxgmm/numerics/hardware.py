"""What suits each kind of device. It changes the speed of a job, and never the job."""

import math
from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

import jax


class Hardware(NamedTuple):
    """Sizes are in array elements, for all the chains of one call."""

    is_accelerator: bool
    """Whether each operation is a launch, and each data-dependent loop a wait for the host."""
    scores: int
    features: int
    parameters: int
    block_rows: int
    """The most that one sum takes in the type of the pass."""
    fused_features: int
    fused_components: int
    """Up to so many, scores are written out term by term, and so need not be stored."""
    record_bytes: int
    """Of draws that one call can bring back."""
    skipping_columns: float = math.inf
    skipping_rows: int = 512
    """In blocks of at least so many columns and rows, the pass skips negligible memberships."""
    kernel_sums: int = 0
    """Up to so many sums for a chain, counted in float32s, the pass is one Pallas kernel."""
    kernel_programs: int = 1584
    """Into so many parts it is cut. An H100 runs 2, 3, 4 or 6 at once on each of its 132 units."""
    compiler_options: tuple[tuple[str, str], ...] = ()

    def for_one_of(self, n_chains: int) -> "Hardware":
        """What code for one chain may use, when `vmap` runs it for so many."""
        return self._replace(scores=self.scores // n_chains)


# A CPU's block should stay in its L2 cache. An accelerator needs few, large launches instead.
CPU = Hardware(False, 2**16 + 2**15, 2**17, 2**20, 2048, 0, 0, 2**22, skipping_columns=40)
ACCELERATOR = Hardware(True, 2**28, 2**28, 2**25, 1024, 28, 32, 2**28)
HOPPER = ACCELERATOR._replace(kernel_sums=200)
_FULL_BYTES = 2**35
"""A card with less memory gets sizes in proportion."""

_traced = jax.make_user_context(None)


def default_device() -> jax.Device:
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def of_device(device: jax.Device) -> Hardware:
    if device.platform == "cpu":
        return CPU
    divisor = 2 ** ((_FULL_BYTES - 1) // _memory_bytes(device)).bit_length()
    sizes = "scores", "features", "parameters", "record_bytes"
    kind = HOPPER if runs_kernels(device) else ACCELERATOR
    return kind._replace(**{name: getattr(kind, name) // divisor for name in sizes})


def runs_kernels(device: jax.Device) -> bool:
    """Only on the kind of card on which they have been run, since Pallas differs between them."""
    return getattr(device, "compute_capability", None) == "9.0"


@cache
def _memory_bytes(device: jax.Device) -> int:
    return (device.memory_stats() or {}).get("bytes_limit") or _FULL_BYTES


def tracing_for(hardware: Hardware) -> AbstractContextManager:
    return _traced(hardware)


def traced() -> Hardware:
    """That for which code is being traced. A user's own `jit` may yet send it anywhere."""
    return _traced.value or of_device(default_device())._replace(kernel_sums=0)
