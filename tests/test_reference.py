"""Every public name is in the reference, with a docstring whose examples are true."""

import doctest
import inspect
import pkgutil
import re
from functools import cached_property
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxgmm as gm
from jaxgmm.model.options import Options

PAGE = (Path(__file__).parents[1] / "docs/reference.md").read_text()
LISTED = [pkgutil.resolve_name(name) for name in re.findall(r"   ~?(jaxgmm\S+)", PAGE)]


def public_things():
    """Each with whether it is called. A kernel's options keep the methods that build its model."""
    things = {thing: inspect.isfunction(thing) for thing in LISTED}
    for owner in {base for thing in LISTED for base in getattr(thing, "__mro__", ())} - {Options}:
        for name, member in vars(owner).items():
            own = getattr(member, "fget", None) or getattr(member, "func", None) or member
            own = getattr(own, "__func__", own)
            is_ours = inspect.isfunction(own) and own.__module__.startswith("jaxgmm")
            if is_ours and name[0] != "_" and ":meta private:" not in (own.__doc__ or ""):
                things[own] = not isinstance(member, property | cached_property)
    return things


def test_the_reference_lists_every_public_name():
    for module in (gm, gm.plot, gm.sklearn):
        assert {getattr(module, name) for name in module.__all__} <= set(LISTED)


def test_docstrings_have_their_sections():
    faults = []
    for thing, is_called in public_things().items():
        text, wanted = thing.__doc__ or "", []
        if is_called:
            signature = inspect.signature(thing)
            names = set(signature.parameters) - {"self", "cls"}
            described = "".join(re.findall(r"Parameters\n-+\n(.*?)\n\n", text, re.DOTALL))
            faults += [(thing, name) for name in names if not re.search(rf"\b{name}\b", described)]
            wanted = ["Examples\n"] + ["Returns\n"] * (signature.return_annotation is not None)
        faults += [(thing, part) for part in [".", *wanted] if part not in text]
    assert not faults


@pytest.mark.slow
def test_the_examples_in_the_docstrings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```py\n(.*?)```", PAGE, re.DOTALL)[1], names := {})
    runner = doctest.DocTestRunner(verbose=False)
    for thing in sorted(public_things(), key=lambda thing: thing.__qualname__):
        test = doctest.DocTestParser().get_doctest(
            thing.__doc__, names, thing.__qualname__, None, 0
        )
        runner.run(test)
        plt.close("all")
    assert runner.tries > 100 and not runner.failures
