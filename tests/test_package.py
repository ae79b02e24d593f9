import ast
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs

import jaxgmm as gm
from jaxgmm.data.units import Units
from jaxgmm.kernels import requirements
from jaxgmm.model.options import Options

LAYERS = [
    "shapes",
    "numerics",
    "data",
    "model",
    "rows",
    "kernels",
    "runtime",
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


def test_annotations_are_checked():
    with pytest.raises(TypeError, match="points"):
        Units(np.zeros(2), np.ones(2)).standardise(np.zeros(2, bool))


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


def test_the_table_of_methods_is_true():
    x, page = blobs([0, 5], size=10), (Path(__file__).parents[1] / "docs/methods.md").read_text()
    uses = {
        'family="t"': {"family": "t"},
        "noise=True": {"noise": True},
        "missing values": {"has_missing": True},
        "sample_weight": {"extras": ["sample_weight"]},
        "errors": {"extras": ["errors"]},
        "groups": {"extras": ["groups"]},
        "fixed covariances": {"fixed": {"covariances": 1}},
        "a learned concentration": {"prior": gm.Prior(None)},
        "rows on several hosts": {"spans_hosts": True},
        "an unknown K": {"counts": (1, 2)},
        "independent means": {"prior": gm.Prior(mean_covariance=1)},
    }
    table = {
        cells[1].strip(" `"): [cell.strip() == "yes" for cell in cells[2:-1]]
        for cells in (line.split("|") for line in page.splitlines() if "| yes |" in line)
    }
    assert set(table) == set(uses) == set().union(*requirements.LACKS.values())
    for feature, options in uses.items():
        facts = {"extras": [], "has_missing": False, "spans_hosts": False}
        facts = {name: options.pop(name, value) for name, value in facts.items()}
        for method, is_taken in zip(
            ["em", "blocked", "collapsed", "hmc"], table[feature], strict=True
        ):
            with (
                nullcontext()
                if is_taken
                else pytest.raises(ValueError, match=r"blocked|gm\.sample")
            ):
                requirements.require_options(method, Options(2, **options), **facts)
    with pytest.raises(ValueError, match="cannot take noise=True"):
        gm.sample(x, 2, method="hmc", noise=True)
