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
from jaxgmm.inference.loop import run_steps
from jaxgmm.inference.methods import sampler_type
from jaxgmm.inference.task import Task
from jaxgmm.model.precision import SINGLE
from jaxgmm.model.reading import read_table
from jaxgmm.numerics.programs import Program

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


@pytest.mark.parametrize("spread", ["chains", "rows"])
def test_three_devices(spread):
    finish(launch("devices.py", spread, n_devices=3))


def test_two_hosts():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    finish(*(launch("hosts.py", rank, port, n_devices=2) for rank in range(2)))


@pytest.mark.parametrize("method", ["em", "blocked", "gaps", "collapsed", "hmc"])
def test_cuda_lowering_has_no_tf32_and_no_callback(method):
    x = blobs([np.zeros(6), np.full(6, 4)])
    x[0, 0] = np.nan if method == "gaps" else 0
    table = read_table(x)
    options = {"covariance_type": "full", "prior": None}
    kernel = (
        gm.EM(2)
        if method == "em"
        else sampler_type(method.replace("gaps", "blocked")).create(2, table, 10, {}, **options)
    )
    runner = Task.create(kernel, table).stage(4).driver
    keys = np.zeros((4, 2), np.uint32)
    with jax.enable_x64(True):
        states = jax.eval_shape(jax.vmap(kernel.init, (0, None)), keys, runner.problem)
        loop = jax.jit(partial(run_steps, kernel, SINGLE, 8, None))
        traced = loop.trace((states, keys), runner.problem, np.zeros(4, np.int32), np.float64(0))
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
