"""Data, timers and tables that the sections share."""

import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

DATA = Path(__file__).parents[2] / "tests" / "data"


class Shape(NamedTuple):
    n_rows: int
    n_columns: int
    n_components: int
    n_chains: int

    def __str__(self) -> str:
        return "N={:,} D={} K={} x{}".format(*self)


@dataclass(frozen=True)
class Settings:
    seed: int
    repeats: int
    seconds: float
    """Roughly how much longer the long run of a steady measurement is than the short one."""
    tiny: bool
    """Shrink everything, to check that the benchmark runs."""

    def size(self, full: int) -> int:
        return min(full, 600) if self.tiny else full


def clusters(shape: Sequence[int], seed: int, spread: float = 3) -> np.ndarray:
    return labelled_clusters(shape, seed, spread)[0]


def labelled_clusters(
    shape: Sequence[int], seed: Any, spread: float, dof: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Rows from a random mixture with correlated components of unequal weight."""
    n_rows, n_columns, n_components = shape[:3]
    rng = np.random.default_rng(seed)
    labels = rng.choice(n_components, n_rows, p=rng.dirichlet(np.full(n_components, 10)))
    x = rng.standard_normal((n_rows, n_columns))
    if dof is not None:
        x /= np.sqrt(rng.chisquare(dof, (n_rows, 1)) / dof)
    for k in range(n_components):
        a = rng.normal(size=(n_columns, n_columns))
        root = np.linalg.cholesky((a @ a.T / n_columns + np.eye(n_columns)) / 2)
        x[labels == k] = x[labels == k] @ root.T + spread * rng.normal(size=n_columns)
    return x, labels


def public_table(name: str) -> np.ndarray | None:
    path = public_path(name)
    return path and np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)


def public_path(name: str) -> Path | None:
    for folder in (DATA, Path(os.environ.get("JAXGMM_DATA", DATA))):
        if (folder / name).exists():
            return folder / name
    print(f"Not found, so skipped: {name} (set JAXGMM_DATA to its folder)")
    return None


@cache
def found(peer: str) -> bool:
    if peer in ("bayesm", "mclust"):
        probe = ["Rscript", "-e", f"library({peer})"]
        there = (
            bool(shutil.which("Rscript"))
            and not subprocess.run(probe, capture_output=True).returncode
        )
    else:
        there = importlib.util.find_spec(peer) is not None
    if not there:
        print(f"Peer not found, so skipped: {peer}")
    return there


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def warm_seconds(call: Callable[[], Any], settings: Settings) -> float:
    call()
    return statistics.median(timed(call)[0] for _ in range(settings.repeats))


def steady(run: Callable[[int], Any], settings: Settings) -> float:
    """Seconds for one step: the difference between a long and a short run, once compiled.

    `run` may return its own time, as a peer in another process does.
    """

    def seconds(n_steps: int) -> float:
        elapsed, own = timed(lambda: run(n_steps))
        return own if isinstance(own, float) else elapsed

    seconds(1)
    short, extra = seconds(1), 2
    # The difference must also stand clear of the noise in a costly start.
    wanted = max(settings.seconds, short / 2)
    # Twice if need be: a longer run may compile once more, to change its precision.
    while (gap := seconds(1 + extra) - short) < wanted or (
        gap := seconds(1 + extra) - short
    ) < wanted / 2:
        if extra > 10**7:
            raise RuntimeError("Longer runs take no longer, so they must be ending early.")
        extra = int(extra * min(1.3 * wanted / max(gap, 1e-9), 16)) + 1
    gaps = [gap] + [seconds(1 + extra) - seconds(1) for _ in range(settings.repeats - 1)]
    return statistics.median(gaps) / extra


def peak_megabytes() -> float:
    """Unlike getrusage's, this peak is not inherited from the parent process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def fresh_process(
    function: Callable[..., Any], *arguments: Any, cores: int | None = None, cache: str = "off"
) -> dict:
    """Call a section's function in a new Python: its result, wall time and peak memory."""
    code = f"""
import json, os
if {cores}:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
from benchmarks.tools import Settings, Shape, peak_megabytes
from {function.__module__} import {function.__name__} as call
result = call(*{arguments!r})
print(json.dumps({{"result": result, "megabytes": peak_megabytes()}}))
"""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "JAXGMM_CACHE_DIR": cache}
    options = {"cwd": Path(__file__).parents[1], "env": environment, "stdout": subprocess.PIPE}
    seconds, done = timed(
        lambda: subprocess.run([sys.executable, "-c", code], check=True, **options)
    )
    *printed, last = done.stdout.decode().splitlines()
    for line in printed:
        print(line, flush=True)
    return {"seconds": seconds, **json.loads(last)}


def on_one_core(section: Callable[[Settings], None]) -> Callable[[Settings], None]:
    """For a section whose peers use only one."""

    @wraps(section)
    def pinned(settings: Settings) -> None:
        if len(os.sched_getaffinity(0)) == 1:
            section(settings)
        else:
            fresh_process(pinned, settings, cores=1)

    return pinned


def geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: Any) -> None:
    def shown(cell: Any) -> str:
        if not isinstance(cell, float):
            return str(cell)
        return "" if np.isnan(cell) else f"{float(f'{cell:.3g}'):,.10g}"

    print("| " + " | ".join(map(shown, cells)) + " |", flush=True)
