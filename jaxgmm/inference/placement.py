"""Where chains run: in equal groups, each one call of the same compiled program."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import jax
import numpy as np

from jaxgmm.model.covariance import Structure
from jaxgmm.model.problem import Problem
from jaxgmm.model.table import Table
from jaxgmm.model.tiling import choose_tile, cpu_count
from jaxgmm.numerics.arrays import concatenate, take
from jaxgmm.numerics.programs import Program, in_threads, program
from jaxgmm.shapes import PyTree


@dataclass(frozen=True)
class Placement:
    device: jax.Device
    n_workers: int
    group_size: int
    block_size: int

    def groups(self, n_chains: int) -> list[np.ndarray]:
        """Chain numbers of each group. The last chain is repeated to fill the last group."""
        starts = range(0, n_chains, self.group_size)
        return [np.minimum(np.arange(s, s + self.group_size), n_chains - 1) for s in starts]

    def load(self, problem: Problem, table: Table) -> Problem:
        with jax.enable_x64(True):
            return jax.device_put(problem.with_rows(table, self.block_size), self.device)

    def program(self, function: Callable[..., PyTree], *static: Hashable) -> Program:
        return program(function, *static, threaded=self.n_workers > 1)

    def map(self, compiled: Program, per_chain: PyTree, problem: Problem) -> PyTree:
        """Call ``compiled(per_chain, problem)`` group by group, and join the results."""
        n_chains = len(jax.tree.leaves(per_chain)[0])

        def work(group: np.ndarray) -> PyTree:
            return jax.device_get(compiled(take(per_chain, group), problem))

        results = in_threads(work, self.groups(n_chains), self.n_workers)
        return take(concatenate(results), slice(n_chains))


def place(
    structure: Structure,
    n_components: int,
    shape: tuple[int, ...],
    n_chains: int,
    share_cores: bool = True,
) -> Placement:
    device = jax.config.jax_default_device or jax.local_devices()[0]
    n_workers = min(cpu_count(), n_chains) if device.platform == "cpu" and share_cores else 1
    tile = choose_tile(structure, n_components, shape, n_chains, n_workers, device.platform)
    return Placement(device, n_workers, *tile)
