import json
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import DATA, blobs, slow_except

import jaxgmm as gm
from jaxgmm.runtime import driver

X = pd.DataFrame(blobs([[0, 0], [4, 1]], size=30), columns=["a/b", "ü"])
FUNCTION = gm.hmc.means_only([[0, 0], [4, 1]])
RUN = {"n_chains": 4, "n_warmup": 100, "thin": 2}


def assert_same(a, b):
    assert type(a) is type(b) and a.columns == b.columns and repr(a) == repr(b)
    for name in ("weights", "means", "covariances"):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name))
    np.testing.assert_array_equal(a.log_density(X), b.log_density(X))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sample_weight": np.arange(60) % 40, "labels": [0] + [-1] * 59, "covariance_type": "diag"},
        {"method": "collapsed", "fixed": {"weights": [0.5, 0.5]}},
        {"method": "hmc", "prior": FUNCTION},
    ],
    ids=["default", "weighted", "collapsed", "hmc"],
)
@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(options, tmp_path):
    whole, part = (gm.sample(X, 2, n_draws=n, **RUN, **options) for n in (150, 37))
    assert_same(part.resume(113), whole)
    part.save(tmp_path / "run")
    loaded = gm.load(tmp_path / "run", prior=options.get("prior"))
    assert_same(loaded, part)
    assert repr(loaded.summary()) == repr(part.summary())
    assert_same(loaded.resume(100).resume(13), whole)
    if "prior" in options:
        gm.load(tmp_path / "run").save(tmp_path / "again")
        with pytest.raises(ValueError, match="prior=the_function"):
            gm.load(tmp_path / "again").resume(1)


@pytest.mark.slow
def test_resuming_across_changes_of_precision():
    x = blobs([0, 60, 62.5], size=1000)
    whole = gm.sample(x, 4, n_warmup=0, n_draws=150)
    parts = gm.sample(x, 4, n_warmup=0, n_draws=21).resume(60).resume(69)
    np.testing.assert_array_equal(parts.log_likelihood, whole.log_likelihood)


@pytest.mark.slow
@pytest.mark.long
def test_other_results_round_trip(tmp_path):
    fit, post = gm.fit(X, 3), gm.sample(X, 2, n_draws=37, **RUN)
    for result in (fit, gm.Mixture(fit.weights, fit.means, fit.covariances), post.marginal([1, 0])):
        result.save(tmp_path / "result.npz")
        assert_same(gm.load(tmp_path / "result.npz"), result)
        assert_same(pickle.loads(pickle.dumps(result)), result)
    fit.save(tmp_path / "fit.npz")
    assert list(map(repr, gm.load(tmp_path / "fit.npz").optima)) == list(map(repr, fit.optima))


@pytest.mark.slow
def test_ctrl_c_keeps_the_finished_draws(monkeypatch):
    whole, advance = gm.sample(X, 2, n_draws=150, **RUN), driver._Advance.group

    def interrupted(self, step, stop, group):
        if stop > 200:
            raise KeyboardInterrupt
        return advance(self, step, stop, group)

    with (
        monkeypatch.context() as patch,
        pytest.warns(gm.ConvergenceWarning, match="Interrupted after"),
    ):
        patch.setattr(driver._Advance, "group", interrupted)
        patch.setattr(driver.Driver, "_pace", lambda self, n_groups: driver.Pace(17))
        part = gm.sample(X, 2, n_draws=150, **RUN)
    assert 0 < part.n_draws <= 50
    assert_same(part.resume(150 - part.n_draws), whole)


def test_bad_files_are_named(tmp_path):
    path = tmp_path / "file.npz"
    gm.Mixture([1], [0], [1]).save(path)
    good, arrays = path.read_bytes(), dict(np.load(path))
    for cut in (0, 1, 100, len(good) - 10):
        path.write_bytes(good[:cut])
        with pytest.raises(ValueError, match="truncated"):
            gm.load(path)
    for write in (
        lambda: path.write_text("a,b\n1,2"),
        lambda: np.savez(path, x=[1]),
        lambda: np.savez(path, header=[1, 2]),
    ):
        write()
        with pytest.raises(ValueError, match="not written by jaxgmm"):
            gm.load(path)
    np.savez(path, **arrays | {"header": json.dumps({"format": "jaxgmm", "version": 3})})
    with pytest.raises(ValueError, match="newer"):
        gm.load(path)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    gm.Mixture([1], [0], [1]).save(tmp_path / "file.npz")

    def full_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("no space")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="no space"):
        gm.Mixture([1], [5], [1]).save(tmp_path / "file.npz")
    assert gm.load(tmp_path / "file.npz").means.item() == 0 and len(list(tmp_path.iterdir())) == 1


FORMAT_1 = json.loads((DATA / "format_1" / "expected.json").read_text())


@pytest.mark.filterwarnings("ignore:.*moves diverged:jaxgmm.ConvergenceWarning")
@pytest.mark.parametrize("name", slow_except("blocked", FORMAT_1))
def test_files_of_format_1_predict_and_resume_as_they_did(name, tmp_path):
    """The expected values come from the release that wrote the files."""
    first, expected = gm.load(DATA / "format_1" / f"{name}.npz"), FORMAT_1[name]
    first.save(tmp_path / "again")
    for result in (first, gm.load(tmp_path / "again")):
        assert result.columns == ("a", "b")
        for call in ("log_density", "predict_proba"):
            np.testing.assert_allclose(getattr(result, call)([[0, 0], [3, 2]]), expected[call])
        if "resumed" in expected:
            assert "Prior" in repr(result.summary())
            resumed = result.resume(16).log_likelihood[:, -1]
            np.testing.assert_allclose(resumed, expected["resumed"], rtol=1e-5)


@pytest.mark.parametrize("path", sorted((DATA / "format_2").glob("*.npz")), ids=lambda p: p.stem)
def test_format_2_keeps_its_names(path, tmp_path):
    gm.load(path).save(tmp_path / "again")
    with np.load(path) as old, np.load(tmp_path / "again") as new:
        assert json.loads(old["header"].item()) == json.loads(new["header"].item())
        np.testing.assert_equal(dict(new) | {"header": None}, dict(old) | {"header": None})


def test_redundant_columns_and_a_start_are_saved(tmp_path):
    x = X.assign(constant=3.0, copy=X["ü"])
    start = gm.fit(x, 2)
    start = gm.Mixture(start.weights[::-1], start.means[::-1], start.covariances[::-1])
    whole, part = (gm.sample(x, 2, init=start, n_draws=n, **RUN) for n in (50, 37))
    part.save(tmp_path / "run")
    resumed = gm.load(tmp_path / "run").resume(13)
    np.testing.assert_array_equal(resumed.covariances, whole.covariances)
    np.testing.assert_array_equal(resumed.log_density(x), whole.log_density(x))
    assert resumed.means[..., 0, 0].mean() > 3


def test_a_posterior_on_chosen_devices_pickles():
    post = gm.sample(X, 2, n_draws=37, devices=1, **RUN)
    assert_same(pickle.loads(pickle.dumps(post)).resume(3), post.resume(3))
