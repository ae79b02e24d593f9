"""The scripts at a small size, and the examples in the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(*arguments, cwd=ROOT):
    environment = os.environ | {"MPLBACKEND": "agg"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.long
def test_quickstart(tmp_path):
    assert "Converged" in run("scripts/quickstart.py", "--output", tmp_path)
    assert (tmp_path / "faithful.png").stat().st_size > 10_000


@pytest.mark.parametrize(("script", "n_files"), [("em_versus_gibbs", 2), ("hmc_within_gibbs", 5)])
@pytest.mark.long
def test_experiments(script, n_files, tmp_path):
    run(f"scripts/{script}.py", "--chains=2", "--draws=50", "--device=cpu", "--output", tmp_path)
    assert sum(path.stat().st_size > 100 for path in tmp_path.iterdir()) == n_files


@pytest.mark.long
def test_calibration():
    assert "consistent with uniform" in run(
        "scripts/calibration.py", "--data-sets=200", "--automatic"
    )


@pytest.mark.long
def test_benchmark():
    assert "N=272" in run(
        "scripts/benchmark.py", "gibbs", "--tiny", "--repeats=1", "--seconds=0.05"
    )


@pytest.mark.every_case
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python\n" in p.read_text()], ids=lambda p: p.name
)
def test_examples_in_the_docs(page, tmp_path):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    run(
        "-c",
        "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)),
        cwd=tmp_path,
    )
