"""Refusals and protections: frozen results, files, forks, memory, and odd cells."""

import copy
import os
import pickle
import stat
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import DATA

import jaxgmm as gm
from jaxgmm.data.reading import read_table
from jaxgmm.numerics import container, memory
from jaxgmm.results import archive
from jaxgmm.runtime import threads

MIXTURE = gm.Mixture([0.5, 0.5], [0, 1], [1, 1])
posix = pytest.mark.skipif(os.name != "posix", reason="needs file modes and fork")


@pytest.mark.parametrize("name", ["mixture", "fit", "mixtures", "blocked"])
def test_results_and_their_copies_cannot_be_changed(name):
    result = gm.load(DATA / "format_1" / f"{name}.npz")
    public = [attribute for attribute in dir(result) if not attribute.startswith("_")]

    def check(model):
        for attribute in public:
            with pytest.raises(AttributeError, match="cannot be changed"):
                setattr(model, attribute, None)
            with pytest.raises(AttributeError, match="cannot be changed"):
                delattr(model, attribute)
            value = getattr(model, attribute, None)
            assert not (isinstance(value, np.ndarray) and value.flags.writeable), attribute

    check(result)  # which also fills the caches that the copies take along
    check(copy.deepcopy(result))
    check(pickle.loads(pickle.dumps(result, protocol=4)))


def test_an_unnamed_model_can_be_named_once():
    model = copy.copy(MIXTURE)
    with pytest.raises(ValueError, match="2 column names"):
        model.columns = ("a", "b")
    model.columns = ["a"]
    with pytest.raises(AttributeError, match="cannot be changed"):
        model.columns = ["b"]
    assert model.columns == model.column_labels == ("a",)


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o666])
def test_saving_keeps_the_mode(mode, tmp_path, monkeypatch):
    MIXTURE.save(path := tmp_path / "model.npz")
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(mode)
    seen, real_open = [], os.open

    def watched_open(*arguments):
        seen.append(stat.S_IMODE(os.fstat(descriptor := real_open(*arguments)).st_mode))
        return descriptor

    monkeypatch.setattr(os, "open", watched_open)
    MIXTURE.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode and not seen[0] & ~mode


def flipped(good, stride):
    for bit in range(0, 8 * len(good), stride):
        bad = bytearray(good)
        bad[bit // 8] ^= 1 << bit % 8
        yield bad


def test_every_cut_and_every_flipped_bit_is_noticed(tmp_path):
    MIXTURE.save(path := tmp_path / "model.npz")
    good = path.read_bytes()
    for bad in (*(good[:cut] for cut in range(len(good))), *flipped(good, 1), good + b"\n"):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=r"damaged\.$"):
            gm.load(path)


def test_a_file_without_a_seal_is_refused_or_read_as_it_was(tmp_path):
    source, path = DATA / "format_1" / "mixture.npz", tmp_path / "model.npz"
    expected = archive.read(source)
    for bad in flipped(source.read_bytes(), 5):
        path.write_bytes(bad)
        try:
            np.testing.assert_equal(archive.read(path), expected)
        except ValueError as error:
            assert str(error).endswith("damaged.")


@posix
def test_a_fork_works_before_jax_has_run_and_is_refused_after():
    code = """
import multiprocessing, jaxgmm as gm
model, rows = gm.Mixture([1], [0], [1]), [1.0, 2.0, 4.0]
def forked(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(timeout=60)
assert forked(model.log_density, rows)[0] == model.log_density(rows)[0]
for call in [(model.log_density, rows), (gm.fit, rows, 1), (gm.sample, rows, 1)]:
    try:
        forked(*call)
    except RuntimeError as error:
        assert "spawn" in str(error)
    else:
        raise AssertionError(call)
model.log_density(rows)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@posix
@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 2**28}),
        ("0::/pod/job", {"pod/memory.max": 2**28, "pod/job/memory.max": "max"}),
        ("4:memory:/docker/1\n1:cpu:/", {"memory/memory.limit_in_bytes": 2**28}),
        (
            "4:memory:/job\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 2**28,
            },
        ),
        ("0::/", {"memory.max": "max"}),
    ],
)
def test_the_memory_limit_is_the_containers(groups, limits, tmp_path, monkeypatch):
    write_groups(tmp_path, groups, limits)
    monkeypatch.setattr(memory, "memory_limit", lambda: container.memory_limit(tmp_path))
    memory.require_memory(2**27, "It", "")
    is_limited = 2**28 in limits.values()
    with pytest.raises(ValueError, match="container has 0.2 GiB" if is_limited else "machine has"):
        memory.require_memory(2**28 if is_limited else 2**60, "It", "")


@pytest.mark.parametrize(
    ("groups", "limits", "count"),
    [
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("2:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": 400_000}, 4),
        ("2:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": -1}, 64),
    ],
)
def test_threads_follow_the_containers_quota(groups, limits, count, tmp_path, monkeypatch):
    write_groups(tmp_path, groups, limits | {"cpu,cpuacct/cpu.cfs_period_us": 100_000})
    monkeypatch.setattr(threads, "core_limit", lambda: container.core_limit(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert threads.cpu_count() == count


def write_groups(root, groups, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4])
def test_narrow_number_types_are_read(dtype):
    x = np.array([[1, 2], [3, 4]])
    for given in (x.astype(dtype), jnp.asarray(x.astype(dtype)), list(x.astype(dtype))):
        np.testing.assert_array_equal(read_table(given).values, x)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (pd.DataFrame({"a": ["1.5", None, "2,5", "3"]}), "'a' holds text, such as '2,5' in row 2;"),
        (pd.Series([1.5, "n/a", 2]), "'n/a' in row 1;"),
        ([[1, 2], [3, "?"]], r"'\?' in row 1, column 1;"),
        ([1, 2, "3"], "'3' in row 2;"),
    ],
)
def test_the_cell_that_holds_text_is_shown(x, message):
    with pytest.raises(ValueError, match=message):
        read_table(x)
