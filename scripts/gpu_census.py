"""Compile a step for an H100, with no card, and count its launches, waits and bytes.

Needs `pip install ".[gpu-compile]"`. Nothing runs and nothing is autotuned, so there are no times.
"""

import argparse
import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"  # or the CUDA plugin would look for a driver
os.environ["JAXGMM_CACHE_DIR"] = "off"

import jax
import numpy as np
from benchmarks import hlo, tools
from benchmarks.tools import Shape
from jax.experimental import topologies

from jaxgmm.data.reading import read_training_table
from jaxgmm.kernels.momentum import MomentumEM
from jaxgmm.kernels.variational import Variational
from jaxgmm.model.options import Options
from jaxgmm.model.prior import Prior
from jaxgmm.numerics import hardware
from jaxgmm.numerics.arrays import repeat
from jaxgmm.runs.methods import METHODS, create_run
from jaxgmm.runs.sampling import DEFAULT_SCHEDULE
from jaxgmm.runtime.programs import own_settings
from jaxgmm.runtime.run import Run

# NVIDIA's figures for the card, as XLA's target configuration names them.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  clock_rate_ghz: 1.98 core_count: 132 fpus_per_core: 128
  device_memory_size: 85899345920 l2_cache_size: 52428800 memory_bandwidth: 3350000000000
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""


class Census(NamedTuple):
    """Of one step of one group of chains."""

    text: str
    events: list[hlo.Event]
    n_chains: int
    dtype: str
    n_draws: int
    peak_bytes: int

    @property
    def launches(self) -> int:
        return sum(event.times for event in self.events if not event.is_sync)

    @property
    def syncs(self) -> int:
        return sum(event.times for event in self.events if event.is_sync)

    @property
    def bytes_a_draw(self) -> float:
        return sum(event.times * event.n_bytes for event in self.events) / self.n_draws


@cache
def h100() -> jax.Device:
    try:
        layout = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    except RuntimeError as error:
        raise SystemExit(
            f'Cannot compile for CUDA. pip install ".[gpu-compile]" ({error})'
        ) from None
    return layout.devices[0]


def make_run(x: np.ndarray, n_components: int, method: str, dtype: str | None, **model) -> Run:  # noqa: ANN003
    table = read_training_table(x, None, None, n_components)
    if method in METHODS:
        model |= {"n_components": n_components, "prior": None}
        return create_run(method, table, DEFAULT_SCHEDULE.n_warmup, dtype=dtype, **model)
    algorithm, prior = (MomentumEM(), None) if method == "em" else (Variational(), Prior())
    return Run.create(algorithm, Options(n_components, prior=prior, **model), table, dtype)


def take_census(run: Run, n_chains: int) -> Census:
    """The run is laid out on the CPU, in a GPU's sizes, and its loop is compiled for the card."""
    usual, hardware.CPU = (
        hardware.CPU,
        hardware.HOPPER if hardware.runs_kernels(h100()) else hardware.ACCELERATOR,
    )
    try:
        driver = run.stage(n_chains).driver
    finally:
        hardware.CPU = usual
    size, program = driver.placement.group_size, replace(driver.loop(0), device=h100())
    keys, blank = np.zeros((size, 2), np.uint32), repeat(run.model.blank(), size)
    with own_settings():
        begin = jax.vmap(run.algorithm.init, (0, 0, None))
        states = jax.eval_shape(begin, keys, blank, driver.target)
    on_card = jax.sharding.SingleDeviceSharding(h100())
    arguments = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=on_card),
        ((states, keys), driver.target, np.zeros(4, np.int32), np.float64(0)),
    )
    compiled = program.compile(*arguments)
    text, memory = compiled.as_text(), compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    dtype = driver.arithmetics.options[0].dtype
    return Census(text, hlo.Program(text).one_trip(), size, dtype, size * run.n_rows, peak)


def main(argv: list[str] | None = None) -> Census:
    parser = argparse.ArgumentParser(description=__doc__)
    names, whole = ("N", "D", "K", "CHAINS"), lambda text: int(float(text))
    parser.add_argument("--shape", nargs=4, type=whole, metavar=names, required=True)
    parser.add_argument("--hlo", type=Path, metavar="FILE", help="write the optimised program")
    parser.add_argument("--method", choices=[*METHODS, "em", "variational"], default="blocked")
    parser.add_argument("--covariance-type", default="full")
    parser.add_argument("--family", choices=["gaussian", "t"], default="gaussian")
    parser.add_argument("--noise", action="store_true")
    parser.add_argument("--missing", type=float, default=0, help="the share of missing cells")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--list", action="store_true", help="print every launch and wait")
    options = parser.parse_args(argv)
    shape = Shape(*options.shape)
    if min(shape) < 1 or not 0 <= options.missing < 1:
        parser.error("sizes must be at least 1, and the share of missing cells from 0 to under 1")
    x = tools.clusters(shape, 0)
    x[np.random.default_rng(0).random(x.shape) < options.missing] = np.nan
    model = {name: getattr(options, name) for name in ("covariance_type", "family", "noise")}
    census = take_census(make_run(x, shape[2], options.method, options.dtype, **model), shape[3])
    if options.hlo:
        options.hlo.write_text(census.text)
    for (name, result, *_), times, n_bytes, is_sync in census.events if options.list else ():
        cost = "wait" if is_sync else f"{n_bytes / census.n_draws:.2f}"
        print(f"{times:>5} x {cost:>7}  {name}  {re.sub(r'{.*?}', '', result)[:90]}")
    print(f"{options.method} in {census.dtype} on an H100, {census.n_chains:,} chains at once")
    print(f"launches a sweep: {census.launches}")
    print(f"host syncs a sweep: {census.syncs}")
    print(f"bytes written a label draw: {census.bytes_a_draw:.1f}")
    print(f"peak memory: {census.peak_bytes / 1e6:.1f} MB")
    return census


if __name__ == "__main__":
    main()
