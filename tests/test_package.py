import ast
import subprocess
import sys
from pathlib import Path

from helpers import blobs

import jaxgmm as gm

LAYERS = [
    "shapes",
    "numerics",
    "model",
    "inference",
    "search",
    "runs",
    "analysis",
    "results",
    "api",
    "plot",
    "hmc",
    "sklearn",
]


def test_import_is_light_and_a_call_leaves_jax_as_it_was():
    code = """
import sys, jax
before = dict(jax.config.values)
import jaxgmm
heavy = {"matplotlib", "numpyro", "sklearn", "arviz", "pandas"} & set(sys.modules)
assert not heavy, heavy
jaxgmm.fit([1, 2, 3], 1)
assert dict(jax.config.values) == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_layers_import_only_from_those_before_them():
    root = Path(gm.__file__).parent
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = LAYERS.index(path.relative_to(root).with_suffix("").parts[0])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxgmm"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert LAYERS.index(name) <= own, f"{path.name} imports {name}"


def test_progress_bar_is_shown_on_request_only(capsys):
    gm.sample(blobs([0, 5]), 2, n_draws=500)
    assert not capsys.readouterr().err
    gm.sample(blobs([0, 5]), 2, n_draws=500, progress=True)
    assert "/1000" in capsys.readouterr().err
