"""Executables on disk: what finds them again, and what the folder survives."""

import errno
import json
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxgmm.numerics import hardware
from jaxgmm.runtime import executables, programs, store
from jaxgmm.runtime.programs import Program

pytestmark = pytest.mark.skipif(os.name != "posix", reason="nothing is kept elsewhere")
X = np.arange(6.0).reshape(2, 3)
seeded = settings(
    max_examples=30,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def folder(fresh_programs, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(store.SETTING, str(tmp_path / "kept"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "kept"


@pytest.fixture
def compiles(folder, monkeypatch):
    """Runs a program as a new process would, checks its result, and says if it was compiled."""
    made, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *a: made.append(1) or compile_(*a))

    def run(function=jax.lax.neg, x=X, expected=None, static=(), kind=hardware.CPU, **options):
        programs._slot.cache_clear()
        made.clear()
        program = Program(function, static, jax.devices("cpu")[0], kind, **options)
        np.testing.assert_allclose(program(x), -x if expected is None else expected)
        return bool(made)

    return run


@pytest.mark.slow
@pytest.mark.long
def test_a_second_process_compiles_nothing_for_tables_of_similar_length(folder):
    def analyse(*lengths, hash_seed):
        script = Path(__file__).parent / "subprocesses/stored_programs.py"
        own = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, script, *map(str, lengths)]
        return json.loads(subprocess.check_output(command, env=own))

    first, longest = analyse(130, 250, hash_seed="1")
    later = analyse(250, 130, 131, 160, 193, 249, hash_seed="2")
    assert first["compiled"] > 0
    assert [run["compiled"] for run in (longest, *later)] == [0] * 7
    assert later[:2] == [longest, first | {"compiled": 0}]
    content = b"".join(path.read_bytes() for path in folder.iterdir())
    secrets = [np.float64(value).tobytes() for value in first["data"]]
    assert not [secret for secret in (b"private name", *secrets) if secret in content]


def test_a_program_is_found_again_whatever_its_values(compiles):
    assert compiles() and not compiles() and not compiles(x=X + 1)
    with jax.log_compiles(True):
        assert not compiles()


def test_whatever_changes_a_program_changes_its_key(compiles, monkeypatch):
    assert compiles()
    assert compiles(function=jax.lax.abs, expected=X)
    assert compiles(x=X.T) and compiles(x=X.astype(np.float32))
    assert compiles(brief=True) and compiles(threaded=True)
    assert compiles(kind=hardware.CPU._replace(block_rows=8))
    for factor in (2.0, 3.0):
        assert compiles(function=jax.lax.mul, static=(factor,), expected=factor * X)
    with jax.default_matmul_precision("bfloat16"):
        assert compiles()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert compiles()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (executables, "_SOURCES", [*executables._SOURCES[1:], b"edited"]),
        (executables.metadata, "version", lambda _: "99"),
        (executables, "cpu_count", lambda: 999),
        (sys, "version", "4"),
    ],
    ids=["our code", "libraries", "cores", "python"],
)
def test_another_installation_has_programs_of_its_own(owner, name, value, compiles, monkeypatch):
    monkeypatch.setattr(executables, "_machine", executables._machine.__wrapped__)
    assert compiles() and not compiles()
    monkeypatch.setattr(owner, name, value)
    assert compiles()


def test_a_library_without_metadata_stops_nothing(compiles, monkeypatch):
    monkeypatch.setattr(executables, "_machine", executables._machine.__wrapped__)
    monkeypatch.setattr(executables, "_LIBRARIES", ("jax", "copied-in-by-hand"))
    assert compiles() and compiles()


def negated(x):
    return -x


def test_the_users_code_and_values_are_not_kept(compiles, folder):
    assert compiles(function=negated) and compiles(function=lambda x: -x)
    assert compiles(function=partial(jax.lax.mul, X), expected=X**2)
    assert not list(folder.glob("*"))


def test_programs_that_call_lapack_are_not_kept(compiles, folder):
    """A process that had traced none would crash on it."""
    assert compiles(function=jax.lax.linalg.cholesky, x=4 * np.eye(3), expected=2 * np.eye(3))
    assert folder.exists() and not list(folder.iterdir())


def test_a_damaged_or_unsuitable_entry_is_replaced(compiles, folder, monkeypatch):
    def refused(*_):
        raise jax.errors.JaxRuntimeError("not for this machine")

    compiles()
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert compiles() and not compiles()
    monkeypatch.setattr(executables.serialize_executable, "deserialize_and_load", refused)
    assert compiles()


@seeded
@given(content=st.binary(min_size=1), place=st.integers(0, 10**6), bit=st.integers(0, 7))
def test_no_damage_goes_unseen(folder, content, place, bit):
    entry, other = store.entry_for(b"a"), store.entry_for(b"b")
    entry.write(content)
    assert entry.read() == content
    whole = entry.path.read_bytes()
    flipped, place = bytearray(whole), place % len(whole)
    flipped[place] ^= 1 << bit
    for damaged in (flipped, whole[:place], whole + b"\0"):
        entry.path.write_bytes(damaged)
        assert not entry.read()
    entry.write(content)
    entry.path.replace(other.path)
    assert other.read() is None


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, "home/.cache/jaxgmm"),
        ({"XDG_CACHE_HOME": "{}/other"}, "other/jaxgmm"),
        ({"XDG_CACHE_HOME": "relative"}, "home/.cache/jaxgmm"),
        ({store.SETTING: "~/a/b", "XDG_CACHE_HOME": "{}/other"}, "home/a/b"),
        ({store.SETTING: ""}, None),
        ({store.SETTING: "off"}, None),
    ],
)
def test_the_setting_moves_it_or_turns_it_off(variables, place, compiles, tmp_path, monkeypatch):
    monkeypatch.delenv(store.SETTING)
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    assert compiles() and compiles() == (place is None)
    written = [path.parent for path in tmp_path.rglob("*") if path.is_file()]
    assert written == ([tmp_path / place] if place else [])


def test_the_tests_keep_out_of_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    store.entry_for(b"a")
    assert not list(tmp_path.iterdir())


def test_it_is_private_under_any_umask(folder):
    usual = os.umask(0)
    try:
        (entry := store.entry_for(b"a")).write(b"code")
    finally:
        os.umask(usual)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry.path)] == [0o700, 0o600]


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_what_others_can_write_to_is_not_used(mode, compiles, folder, caplog):
    compiles()
    (path,) = folder.iterdir()
    path.chmod(mode)
    assert compiles() and not compiles()
    folder.chmod(mode)
    assert compiles() and compiles(x=X.T) and list(folder.iterdir()) == [path]
    assert caplog.text.count(f"others can write to {folder}") == 1


def test_what_another_user_owns_is_not_used(folder, monkeypatch):
    (entry := store.entry_for(b"a")).write(b"code")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert entry.read() is None and store.entry_for(b"a") is None


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 3500)
    entries = [store.entry_for(bytes([i])) for i in range(4)]
    for age, entry in enumerate(entries[:3]):
        entry.write(bytes(1000))
        os.utime(entry.path, (age + 1, age + 1))
    abandoned, foreign = Path(f"{entries[0].path}.{'0' * 16}"), folder / "notes.jaxgmm"
    for path in (abandoned, foreign):
        path.write_bytes(bytes(5000))
        os.utime(path, (0, 0))
    entries[0].read()
    entries[3].write(bytes(1000))
    assert set(folder.iterdir()) == {foreign, *(entries[i].path for i in (0, 2, 3))}


@seeded
@given(st.lists(st.tuples(st.binary(max_size=1), st.integers(0, 1500)), max_size=12))
def test_its_size_is_bounded(folder, monkeypatch, writes):
    monkeypatch.setattr(store, "MOST_BYTES", 1000)
    for key, size in writes:
        store.entry_for(key).write(bytes(size))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 1000


def test_an_entry_that_could_never_fit_drives_out_no_other(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 1000)
    (small := store.entry_for(b"a")).write(b"code")
    os.utime(small.path, (0, 0))
    store.entry_for(b"b").write(bytes(1000))
    assert list(folder.iterdir()) == [small.path]


def test_concurrent_writers_leave_only_whole_entries(folder):
    """The store has no lock or state in memory, so threads stand for processes."""
    versions = [bytes([i]) * 200_000 for i in range(4)]

    def work(content):
        entry = store.entry_for(b"a")
        return all(entry.write(content) or entry.read() in versions for _ in range(20))

    with ThreadPoolExecutor(4) as workers:
        assert all(workers.map(work, versions))
    assert len(list(folder.iterdir())) == 1


def test_a_disk_that_fills_midway_is_left_clean(compiles, folder):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
    try:
        compiled = compiles()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert compiled and not list(folder.iterdir())
    assert compiles() and not compiles()


def test_a_read_only_disk_still_serves_what_it_has(compiles, folder, monkeypatch):
    """Permissions would not stop root."""

    def refused(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    compiles()
    with monkeypatch.context() as patch:
        for name in ("mkdir", "open", "utime", "unlink"):
            patch.setattr(os, name, refused)
        assert not compiles() and compiles(x=X.T) and compiles(x=X.T)
        patch.setenv(store.SETTING, str(folder / "new"))
        assert compiles()


def test_a_loaded_programs_results_have_the_type_of_a_new_ones(folder):
    def result():
        programs._slot.cache_clear()
        return Program(jax.lax.neg, (), jax.devices("cpu")[0], hardware.CPU)(X)

    with jax.enable_x64(True):
        assert jax.typeof(result()) == jax.typeof(result()) and any(folder.iterdir())
