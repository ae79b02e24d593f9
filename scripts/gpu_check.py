"""Check the answers on a GPU, time it beside the peers, try other settings, and write the tables.

Needs only jaxgmm's dependencies and pytest, and stops within 10 minutes. With no
GPU it runs the same steps on the CPU, at smaller sizes.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.device import TRIALS

ROOT = Path(__file__).parents[1]
TEST_SECONDS, TOTAL_SECONDS = 240, 570
CHECKS = {
    "blocked Gibbs, enumeration": "tests/test_blocked_gibbs.py::test_matches_enumeration[full]",
    "six columns": "tests/test_blocked_gibbs.py::test_matches_enumeration_in_six_columns",
    "Geweke": "tests/test_blocked_gibbs.py::test_geweke_with_the_learned_prior[full]",
    "collapsed Gibbs, enumeration": "tests/test_collapsed_gibbs.py::test_matches_enumeration",
    "HMC, enumeration": "tests/test_hmc.py::test_matches_enumeration[full]",
    "EM, the posterior's mode": "tests/test_em.py::test_map_is_the_mode_of_the_posterior",
    "far clusters in odd units": "tests/test_precision.py::test_far_clusters_in_odd_units",
    "the rounding bound": "tests/test_precision.py::test_the_bound_covers_float32s_real_error",
    "the Pallas kernel": "tests/test_row_kernel.py",
    "long sums": "tests/test_precision.py::test_counts_and_sums_past_float32s_reach",
}


def run(deadline: float, platform: str, *arguments: str) -> tuple[str, str]:
    # Several processes share the card, so none may claim most of its memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    folders = ROOT, ROOT / "scripts", *filter(None, [os.environ.get("PYTHONPATH")])
    environment["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    environment["JAX_DEFAULT_DEVICE"] = platform  # or the small checks would go to the CPU
    options = {
        "cwd": ROOT,
        "env": environment,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    try:
        done = subprocess.run(
            [sys.executable, "-u", *arguments], timeout=max(deadline - time.time(), 0), **options
        )
    except subprocess.TimeoutExpired as expired:
        return "out of time", (expired.output or b"").decode()
    return "FAILED" if done.returncode else "passed", done.stdout.decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output") / "gpu_check.md")
    path, start = parser.parse_args().output, time.time()
    deadline, probe = start + TEST_SECONDS, "import jax; print(jax.default_backend())"
    ask = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True)
    platform = ask.stdout.split()[-1]
    pytest = "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider"
    test = partial(run, deadline, platform, *pytest, *["--as-gpu"] * (platform == "cpu"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        checks = pool.map(test, CHECKS.values())
        for number in range(len(TRIALS)):
            code = f"from benchmarks import device; device.compile_trial({number})"
            pool.submit(run, deadline, platform, "-c", code)
        results = dict(zip(CHECKS, checks, strict=True))
    benchmark = "scripts/benchmark.py", "device", "variants", "--seconds=0.4"
    results["benchmark"] = run(start + TOTAL_SECONDS, platform, *benchmark)
    lines = [
        "| check | result |",
        "|---|---|",
        *(f"| {name} | {status} |" for name, (status, _) in results.items()),
    ]
    shown = [
        output
        for name, (status, output) in results.items()
        if status != "passed" or name == "benchmark"
    ]
    report = "\n".join([*lines, "", *shown, f"Took {time.time() - start:.0f} s."])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(report + "\n")
    print(report)
    sys.exit(any(status != "passed" for status, _ in results.values()))


if __name__ == "__main__":
    main()
