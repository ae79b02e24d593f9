"""Budgets for a sweep that is compiled for an H100. They need the `gpu-compile` extra."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks import hlo

SCRIPT = Path(__file__).parents[1] / "scripts" / "gpu_census.py"
TEXT = """
%update (a: f32[9,4], b: f32[1,4], i: s32[]) -> f32[9,4] {
  %a = f32[9,4]{1,0} parameter(0)
  %b = f32[1,4]{1,0} parameter(1)
  ROOT %d = f32[9,4]{1,0} dynamic-update-slice(%a, %b, %i, %i)
}
%test (t: (s32[])) -> pred[] {
  ROOT %less = pred[] compare(%i, %n), direction=LT
}
%inner (t: (s32[])) -> (s32[]) {
  %product = (f64[2,3]{1,0}, s8[4096]{0}) custom-call(%x), custom_call_target="__cublas$gemm"
}
%sweep (t: (s32[])) -> (s32[]) {
  %x = f32[9,4]{1,0} get-tuple-element(%t), index=0
  %kept = f32[9,4]{1,0} fusion(%x, %y), kind=kLoop, calls=%update
  %rows = (s32[]) while(%t), condition=%test, body=%inner, config={"known_trip_count":{"n":"5"}}
  %retries = (s32[]) while(%t), condition=%test, body=%inner
  %choice = (s32[]) conditional(%p, %t, %t), branch_computations={%test, %inner}
}
ENTRY %main (t: (s32[])) -> (s32[]) {
  %outside = u8[1000]{0} copy(%x)
  ROOT %loop = (s32[]) while(%t), condition=%test, body=%sweep
}
"""


def test_a_trip_is_counted_with_its_loops_and_updates():
    events = hlo.Program(TEXT).one_trip()
    n_tests = (hlo.ASSUMED_TRIPS + 1) + 1 + 1  # the retries', the first branch, the sweep's own
    n_products = 5 + hlo.ASSUMED_TRIPS
    assert sum(e.times for e in events if not e.is_sync) == 1 + n_products + n_tests
    assert sum(e.times for e in events if e.is_sync) == n_tests
    assert sum(e.times * e.n_bytes for e in events) == 16 + 48 * n_products + n_tests


def census(shape, *options):
    command = [sys.executable, SCRIPT, "--shape", *shape.split(), *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert f"float32 on an H100, {int(shape.split()[-1]):,} chains at once" in done.stdout
    return [float(value) for value in re.findall(r": ([\d.]+)", done.stdout)]


@pytest.mark.census
@pytest.mark.parametrize(
    ("shape", "most_bytes", "most_launches"),
    [
        ("100 1 6 65536", 35, 60),
        ("97 1 7 60001", 35, 60),
        ("1e6 2 8 64", 10, 100),
        ("1200007 3 9 57", 10, 100),
        ("1e5 16 16 16", 234, 100),
        ("100003 17 15 13", 234, 100),
    ],
)
def test_budgets(shape, most_bytes, most_launches, tmp_path):
    launches, syncs, n_bytes, _ = census(shape, "--hlo", tmp_path / "sweep.hlo")
    assert 10 < launches <= most_launches and 0 < n_bytes <= most_bytes and syncs == 1
    assert " conditional(" not in (tmp_path / "sweep.hlo").read_text()


@pytest.mark.census
@pytest.mark.parametrize(
    ("option", "most_launches"), [("--missing=0.1", 800), ("--method=em", 100)]
)
def test_other_steps_wait_only_once(option, most_launches):
    launches, syncs, *_ = census("1e5 16 16 16", option)
    assert launches <= most_launches and syncs == 1
