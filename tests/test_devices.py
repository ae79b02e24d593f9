"""Several devices and hosts, simulated on the CPU, and what the kernels become for CUDA."""

import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import blobs

import jaxgmm as gm
from jaxgmm.data.reading import read_table
from jaxgmm.kernels.em import EMStep
from jaxgmm.model.options import Options
from jaxgmm.numerics.arrays import repeat
from jaxgmm.rows.arithmetic import SINGLE
from jaxgmm.runs.methods import METHODS, create_run
from jaxgmm.runtime.loop import run_steps
from jaxgmm.runtime.programs import Program
from jaxgmm.runtime.run import Run

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "subprocesses"


def launch(script, *arguments, n_devices):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(n_devices),
        "PYTHONPATH": str(SCRIPTS.parent),
    }
    environment = {k: v for k, v in environment.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, SCRIPTS / script, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(*processes):
    try:
        for process in processes:
            output = process.communicate(timeout=400)[0]
            assert process.returncode == 0 and "all checked" in output, output[-3000:]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("spread", ["chains", "collapsed", "rows"])
@pytest.mark.long
def test_three_devices(spread):
    finish(launch("devices.py", spread, n_devices=3))


@pytest.mark.long
def test_two_hosts():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    finish(*(launch("hosts.py", rank, port, n_devices=2) for rank in range(2)))


@pytest.mark.parametrize("method", ["em", "blocked", "missing", "t", "collapsed", "hmc"])
def test_cuda_lowering_has_no_tf32_and_no_callback(method):
    x = blobs([np.zeros(6), np.full(6, 4)])
    x[0, 0] = np.nan if method == "missing" else 0
    table = read_table(x)
    if method == "em":
        run = Run.create(EMStep(), Options(2), table)
    else:
        options = {"family": "t", "noise": True} if method == "t" else {}
        name = method if method in METHODS else "blocked"
        run = create_run(name, table, 10, n_components=2, prior=None, **options)
    target, keys = run.stage(4).driver.target, np.zeros((4, 2), np.uint32)
    with jax.enable_x64(True):
        begin = jax.vmap(run.algorithm.init, (0, 0, None))
        states = jax.eval_shape(begin, keys, repeat(run.model.blank(), 4), target)
        loop = jax.jit(partial(run_steps, run.algorithm, SINGLE, 8, None, None))
        traced = loop.trace((states, keys), target, np.zeros(4, np.int32), np.float64(0))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line and "f32>" in line]
    assert len(products) >= 2 and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert not re.findall("callback|infeed|outfeed", text)
    assert set(re.findall(r"custom_call @(\w+)", text)) <= {"AllocateBuffer"}  # from jnp.empty


def test_running_out_of_device_memory_says_what_to_reduce(monkeypatch):
    def exhausted(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(Program, "compile", exhausted)
    with pytest.raises(MemoryError, match="Lower n_chains"):
        gm.sample(blobs([0, 5]), 2)
