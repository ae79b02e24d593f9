"""Where chains run: in equal groups, each one call of the same compiled program."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from jaxgmm.data.blocks import Data, Spread
from jaxgmm.data.columns import Columns, on_one_host
from jaxgmm.data.layout import Layout, make_data, pad_blocks
from jaxgmm.data.table import Table
from jaxgmm.kernels.algorithm import Traits
from jaxgmm.model.model import Model
from jaxgmm.model.target import Target
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import ceil_div
from jaxgmm.numerics.hardware import Hardware
from jaxgmm.runtime.devices import choose_device
from jaxgmm.runtime.hosts import gather_from_hosts, is_local, spans_hosts
from jaxgmm.runtime.programs import Program, own_settings
from jaxgmm.runtime.sizes import choose_tile, largest_group, length_class, step_cost, step_latency
from jaxgmm.runtime.threads import cpu_count
from jaxgmm.shapes import PyTree

CHAINS, ROWS = "chains", "rows"
_FEWEST_CHAINS_EACH = 4
_FEWEST_ROWS_EACH = 2**14
_FEW_CELLS = 2**20
"""Smaller tables are held in float64 whatever their type, and so share their programs."""


@dataclass(frozen=True)
class Placement:
    devices: tuple[jax.Device, ...]
    axis: str | None
    """What is spread over several devices: `CHAINS` or `ROWS`."""
    hardware: Hardware
    n_workers: int
    group_size: int
    block_size: int
    length: int = 0
    """To so many rows a table is padded, unless its rows are spread."""
    spare_size: int = 0
    """The largest group, on an accelerator that could take more chains at once."""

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

    def widened(self, n_chains: int) -> "Placement":
        """For work that has a program of its own. Sizes go by fours, so that few are compiled."""
        size = self.group_size
        while size < n_chains and 4 * size <= self.spare_size:
            size *= 4
        return replace(self, group_size=size)

    def load(
        self, columns: Columns, table: Table, is_dense: bool, wants_moments: bool = False
    ) -> Data:
        """Lay the rows out, and move them to the devices."""
        if self.axis == ROWS:
            return self._load_spread(
                columns, table, Layout(self.block_size, is_dense, is_part=True)
            )
        is_raw = table.values.dtype == np.float32 and table.values.size > _FEW_CELLS
        layout = Layout(
            self.block_size, is_dense, self.length, is_raw=is_raw, wants_moments=wants_moments
        )
        data = make_data(table, columns, layout)
        return self.put(data.with_sections() if self.hardware.is_accelerator else data)

    def put(self, tree: PyTree, *spec: str) -> PyTree:
        """Copy host arrays to the devices: whole, or as this process's part of sharded ones."""
        with own_settings():
            if self.axis is None:
                return jax.device_put(tree, self.devices[0])
            build = partial(
                jax.make_array_from_process_local_data, NamedSharding(self.mesh, Spec(*spec))
            )
            return jax.tree.map(lambda leaf: build(np.asarray(leaf)), tree)

    def put_chains(self, tree: PyTree) -> PyTree:
        if self.axis is None and not self.hardware.is_accelerator:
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
        if self.axis is not None:
            function, static = _sharded, (self.mesh, function, static, outputs)
        each = self.group_size // (len(self.devices) if self.axis == CHAINS else 1)
        room = self.hardware.for_one_of(each)
        return Program(function, static, self.local_devices[0], room, self.n_workers > 1, brief)

    def _load_spread(self, columns: Columns, table: Table, layout: Layout) -> Data:
        """Each process gives its own rows; all devices get equally many blocks."""
        data = make_data(table, columns, layout)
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


def choose_placement(
    traits: Traits,
    model: Model,
    shape: tuple[int, ...],
    n_chains: int,
    devices: tuple[jax.Device, ...] | None = None,
    most_chains: int = 0,
    is_complete: bool = True,
) -> Placement:
    """Spread rows if chains are few and rows many, or if each host has its own; else chains.

    An accelerator's group has room for `most_chains`, since idle ones cost it little.
    """
    cost = n_chains * step_cost(traits, model, shape[0])
    n_workers = min(cpu_count(), n_chains) if traits.can_share_cores else 1
    devices = devices or (choose_device(cost / n_workers, step_latency(traits, shape[0])),)
    count, kind = len(devices), hardware.of_device(next(filter(is_local, devices)))
    sizes = kind.for_one_of(max(model.error_entries, 1)), model.structure, model.n_components
    tile = partial(choose_tile, *sizes, is_complete=is_complete)
    padded = length_class(shape[0], n_chains), shape[1]
    if count == 1 and kind.is_accelerator:
        group = tile(padded, max(n_chains, most_chains))
        return Placement(devices, None, kind, 1, *group, padded[0], largest_group(*sizes, padded))
    if count == 1:
        return Placement(
            devices, None, kind, n_workers, *tile(padded, n_chains, n_workers), padded[0]
        )
    n_rows = shape[0]
    if spans_hosts(devices):
        n_rows = int(gather_from_hosts(np.int64(n_rows)).sum())
    few_chains = n_chains < _FEWEST_CHAINS_EACH * count and n_rows >= _FEWEST_ROWS_EACH * count
    if spans_hosts(devices) or (few_chains and traits.can_share_rows):
        return Placement(
            devices, ROWS, kind, 1, *tile((ceil_div(n_rows, count), shape[1]), n_chains)
        )
    group_size, block_size = tile(padded, ceil_div(n_chains, count))
    return Placement(devices, CHAINS, kind, 1, group_size * count, block_size, padded[0])
