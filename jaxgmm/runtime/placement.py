"""Where chains run: in equal groups, each one call of the same compiled program."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from jaxgmm.data.blocks import Data, Spread, make_data, pad_blocks
from jaxgmm.data.columns import Columns, on_one_host
from jaxgmm.data.table import Table
from jaxgmm.kernels.algorithm import Traits
from jaxgmm.model.model import Model
from jaxgmm.model.target import Target
from jaxgmm.numerics.arrays import ceil_div
from jaxgmm.numerics.forks import require_unforked
from jaxgmm.runtime.hosts import gather_from_hosts, is_local, spans_hosts
from jaxgmm.runtime.programs import Program, device_memory_errors
from jaxgmm.runtime.sizes import choose_tile
from jaxgmm.runtime.threads import cpu_count
from jaxgmm.shapes import PyTree

CHAINS, ROWS = "chains", "rows"
_FEWEST_CHAINS_EACH = 4
_FEWEST_ROWS_EACH = 2**14


@dataclass(frozen=True)
class Placement:
    devices: tuple[jax.Device, ...]
    axis: str | None
    """What is spread over several devices: `CHAINS` or `ROWS`."""
    n_workers: int
    group_size: int
    block_size: int

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (self.axis,))

    @property
    def local_devices(self) -> tuple[jax.Device, ...]:
        return tuple(filter(is_local, self.devices))

    def groups(self, n_chains: int) -> list[np.ndarray]:
        """Chain numbers of each group. The last chain is repeated to fill the last group."""
        starts = range(0, n_chains, self.group_size)
        return [np.minimum(np.arange(s, s + self.group_size), n_chains - 1) for s in starts]

    def load(self, columns: Columns, table: Table) -> Data:
        """Lay the rows out, and move them to the devices."""
        if self.axis == ROWS:
            return self._load_spread(columns, table)
        return self.put(make_data(table, columns, self.block_size))

    def put(self, tree: PyTree, *spec: str) -> PyTree:
        """Copy host arrays to the devices: whole, or as this process's part of sharded ones."""
        with jax.enable_x64(True), device_memory_errors():
            if self.axis is None:
                return jax.device_put(tree, self.devices[0])
            build = partial(
                jax.make_array_from_process_local_data, NamedSharding(self.mesh, Spec(*spec))
            )
            return jax.tree.map(lambda leaf: build(np.asarray(leaf)), tree)

    def put_chains(self, tree: PyTree) -> PyTree:
        if self.axis is None:
            return tree  # the call itself copies them, and faster
        return self.put(tree, CHAINS) if self.axis == CHAINS else self.put(tree)

    def program(
        self,
        function: Callable[..., PyTree],
        *static: Hashable,
        outputs: Callable | None = None,
        brief: bool = False,
    ) -> Program:
        """Compile ``function(*static, per_chain, target, *shared)``.

        `outputs` maps the chains' axis name to the result's sharding; by default chains lead.
        """
        if self.axis is None:
            return Program(function, static, threaded=self.n_workers > 1, brief=brief)
        return Program(_sharded, (self.mesh, function, static, outputs), brief=brief)

    def _load_spread(self, columns: Columns, table: Table) -> Data:
        """Each process gives its own rows; all devices get equally many blocks."""
        data = make_data(table, columns, self.block_size, spread=True)
        n_local = len(self.local_devices)
        own = data.total_weight, len(table.values), data.observed_weight, data.log_volume
        *sums, n_blocks = self.gather((*own, ceil_div(len(data.blocks.rows), n_local)))
        weight, n_rows, observed, log_volume = (part.sum(0) for part in sums)
        each = int(n_blocks.max())
        blocks = pad_blocks(
            data.blocks, each * n_local, each * self.devices.index(self.local_devices[0])
        )
        totals = data.without_rows()._replace(
            total_weight=weight,
            rows_per_weight=n_rows / weight,
            observed_weight=observed,
            log_volume=log_volume,
        )
        return self.put(totals)._replace(blocks=self.put(blocks, ROWS), spread=Spread(ROWS))

    def gather(self, tree: PyTree) -> PyTree:
        arrays = jax.tree.map(np.asarray, tree)
        return gather_from_hosts(arrays) if spans_hosts(self.devices) else on_one_host(arrays)


def _sharded(
    mesh: Mesh,
    function: Callable,
    static: tuple,
    outputs: Callable | None,
    per_chain: PyTree,
    target: Target,
    *shared: PyTree,
) -> PyTree:
    (axis,) = mesh.axis_names
    chains = CHAINS if axis == CHAINS else None
    specs = jax.tree.map(lambda _: Spec(), target)
    if axis == ROWS:
        specs = specs._replace(data=specs.data._replace(blocks=Spec(ROWS)))
    return jax.shard_map(
        partial(function, *static),
        mesh=mesh,
        in_specs=(Spec(chains), specs, *[Spec()] * len(shared)),
        out_specs=outputs(chains) if outputs else Spec(chains),
        # The loops' carries do not declare how they vary; tests compare with one device instead.
        check_vma=False,
    )(per_chain, target, *shared)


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


def choose_placement(
    traits: Traits,
    model: Model,
    shape: tuple[int, ...],
    n_chains: int,
    devices: tuple[jax.Device, ...] | None = None,
) -> Placement:
    """Spread rows if chains are few and rows many, or if each host has its own; else chains."""
    require_unforked()
    if devices is None:
        default = jax.config.values["jax_default_device"]
        devices = (
            default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0],
        )
    count, platform = len(devices), devices[0].platform
    tile = partial(choose_tile, model.structure, model.n_components, platform=platform)
    if count == 1:
        n_workers = (
            min(cpu_count(), n_chains) if platform == "cpu" and traits.can_share_cores else 1
        )
        return Placement(devices, None, n_workers, *tile(shape, n_chains, n_workers))
    n_rows = shape[0]
    if spans_hosts(devices):
        n_rows = int(gather_from_hosts(np.int64(n_rows)).sum())
    few_chains = n_chains < _FEWEST_CHAINS_EACH * count and n_rows >= _FEWEST_ROWS_EACH * count
    if spans_hosts(devices) or (few_chains and traits.can_share_rows):
        return Placement(devices, ROWS, 1, *tile((ceil_div(n_rows, count), shape[1]), n_chains))
    group_size, block_size = tile(shape, ceil_div(n_chains, count))
    return Placement(devices, CHAINS, 1, group_size * count, block_size)
