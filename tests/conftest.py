"""Tests run with array shapes checked, and with JAX's strict dtype and rank promotion."""

import os
import tempfile
import zlib
from collections import defaultdict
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
    parser.addoption("--few-cases", action="store_true", help="run a quarter of each test's cases")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each case compiles programs of its own. The choice goes by name, so it is always the same,
    and different tests take different covariance types."""
    if not config.getoption("--few-cases"):
        return
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        cases[item.function].append(item)
    kept = {item for own in cases.values() for item in own[::4]}
    kept |= {item for item in items if item.get_closest_marker("every_case")}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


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
