"""One bar for a call, only if it is wanted, and nothing left behind by Ctrl-C."""

import itertools
import sys
import threading

import numpy as np
import pytest
import tqdm.auto
from helpers import blobs, slow_except

import jaxgmm as gm
from jaxgmm.runtime import progress
from jaxgmm.runtime.programs import Program
from jaxgmm.runtime.threads import in_threads

X = blobs([0, 5])
ROUND = gm.Mixture([1], [[2, 2]], scales=np.eye(2), degrees_of_freedom=9)
CALLS = {
    "fit": lambda **options: gm.fit(X, 2, **options),
    "sample": lambda **options: gm.sample(X, 2, **options),
    "resume": lambda **options: gm.sample(X, 2, n_draws=500, progress=False).resume(9, **options),
    "select": lambda **options: gm.select(X, [1, 2], covariance_type="full", **options),
    # This one is scored again once it has been fitted.
    "copied column": lambda **options: gm.fit(np.c_[X, X], 1, family="t", init=ROUND, **options),
}


@pytest.fixture
def bars(monkeypatch, capsys):
    """Those that are shown, when all work counts as long. None may open beside another."""
    shown = []

    class Bar(tqdm.tqdm):
        monitor_interval = 0

        def __init__(self, **options):
            super().__init__(**options)
            if not self.disable:
                assert all(bar.disable for bar in shown)
                shown.append(self)

    monkeypatch.setattr(tqdm.auto, "tqdm", Bar)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    yield shown
    assert all(bar.disable for bar in shown)  # which closing sets


@pytest.fixture
def terminal(monkeypatch, capsys):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)


@pytest.mark.parametrize("name", slow_except("sample", CALLS))
def test_the_option_is_obeyed_throughout_a_call(name, bars, terminal, capsys):
    CALLS[name](progress=False)
    assert [bar.desc for bar in bars] == [] and capsys.readouterr() == ("", "")
    CALLS[name](progress=True)
    written = capsys.readouterr()
    assert bars and bars[0].desc in written.err and not written.out


def test_by_default_only_long_work_on_a_terminal_has_a_bar(bars, request, monkeypatch):
    gm.fit(X, 2)
    assert not bars
    request.getfixturevalue("terminal")
    with monkeypatch.context() as patch:
        patch.setattr(progress, "DELAY_SECONDS", np.inf)
        gm.fit(X, 2)
    assert not bars
    gm.fit(X, 2)
    assert bars


def test_calls_within_a_task_have_no_bar_of_their_own(bars):
    with progress.showing(True):
        for _ in progress.counted("Tables", range(3)):
            gm.fit(X, 2, progress=True).predict(X)
    assert [(bar.desc, bar.n, bar.total) for bar in bars] == [("Tables", 3, 3)]


@pytest.mark.parametrize(
    "name", slow_except("fit", ["fit", "sample", "predict", "impute", "summary"])
)
def test_an_interrupt_propagates_and_leaves_nothing_behind(name, bars, terminal, monkeypatch):
    fit, call = gm.fit(X, 2), Program.__call__
    post = gm.sample(X, 2, n_draws=500)
    work = CALLS | {
        "predict": lambda: post.predict(X),
        "impute": lambda: fit.impute([1, np.nan]),
        "summary": post.summary,
    }

    def interrupted(*arguments):
        call(*arguments)
        raise KeyboardInterrupt

    # As in a notebook, the traceback stays alive, and so does any generator in its frames.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept:
        patch.setattr(Program, "__call__", interrupted)
        work[name]()
    assert kept.tb and all(bar.disable for bar in bars)
    bars.clear()
    np.testing.assert_array_equal(gm.fit(X, 2, progress=False).means, fit.means)
    assert not bars
    assert work[name]() is not None and bars


def test_long_work_on_other_threads_ends_after_an_interrupt():
    has_begun, rounds = threading.Event(), itertools.count()

    def work(is_interrupted):
        if is_interrupted:
            has_begun.wait()
            raise KeyboardInterrupt
        has_begun.set()
        while next(rounds) < 10**8:
            in_threads(abs, [0], 1)

    with pytest.raises(KeyboardInterrupt):
        in_threads(work, [True, False], 2)
    assert next(rounds) < 10**8 and in_threads(abs, [-1, -2], 2) == [1, 2]
