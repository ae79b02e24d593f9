"""Tests run with array shapes checked, and with JAX's strict dtype and rank promotion."""

import os
import tempfile
from functools import lru_cache

import pytest
import shape_checks

os.environ.setdefault("JAX_NUMPY_DTYPE_PROMOTION", "strict")
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")
# Most of the tests' time is compilation, and this spares a quarter of it.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
)
shape_checks.install()


def pytest_addoption(parser):
    parser.addoption("--as-gpu", action="store_true", help="use a GPU's sizes and passes on a CPU")


def pytest_configure(config):
    """Most of the tests' time is compilation, so workers and subprocesses share it for one run."""
    # In pyproject.toml, this would import the package before its checks are installed.
    config.addinivalue_line("filterwarnings", "error::jaxgmm.ConvergenceWarning")
    if "JAXGMM_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAXGMM_CACHE_DIR"] = folder.name


@pytest.fixture
def fresh_programs(monkeypatch):
    """For planted bugs, which must neither meet compiled programs nor leave any."""
    from jaxgmm.runtime import programs

    monkeypatch.setattr(programs, "_slot", lru_cache(programs._slot.__wrapped__))
    monkeypatch.setenv("JAXGMM_CACHE_DIR", "off")


@pytest.fixture
def loaded(monkeypatch):
    """The rows of each run, as they were laid out: so a test knows which code it reached."""
    from jaxgmm.runtime.placement import Placement

    found, load = [], Placement.load
    monkeypatch.setattr(Placement, "load", lambda *a: found.append(data := load(*a)) or data)
    return found


@pytest.fixture
def as_gpu(monkeypatch):
    from jaxgmm.numerics import hardware

    monkeypatch.setattr(hardware, "CPU", hardware.ACCELERATOR)


@pytest.fixture(autouse=True, scope="session")
def as_gpu_on_request(request):
    if request.config.getoption("--as-gpu"):
        from jaxgmm.numerics import hardware

        hardware.CPU = hardware.ACCELERATOR
