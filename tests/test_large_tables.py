"""Large float32 tables are held as they were given, and the caller's array is only borrowed."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, slow_except

import jaxgmm as gm
from jaxgmm.runtime import placement

# Far from zero, where any arithmetic in float32 would show.
X = (blobs([[0, 0], [4, 2]], size=333) * [1, 1e-3] + [1e4, 7]).astype(np.float32)
START = gm.Mixture([0.5, 0.5], X[[0, -1]], np.diag([1, 1e-6]))
RUN = {"init": START, "n_chains": 2, "n_warmup": 0, "n_draws": 5}
GAPPY = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)
EXTRAS = {"sample_weight": np.arange(len(X)) % 3, "labels": np.r_[0, 0, np.full(len(X) - 2, -1)]}


@pytest.fixture(autouse=True)
def all_tables_are_large(monkeypatch):
    monkeypatch.setattr(placement, "_FEW_CELLS", 0)


def em(x, **options):
    fit = gm.fit(x, 2, init=START, tol=0, max_iter=5, **options)
    return fit.history, fit.means, fit.covariances


def searched(x):
    fit = gm.fit(x, 2)
    return fit.history, fit.means, fit.covariances, fit.log_density(x), fit.predict_proba(x)


def gibbs(x, **options):
    post = gm.sample(x, 2, **RUN, **options)
    return post.log_likelihood, post.means, post.covariances


CASES = {
    "em": (em, X, {}),
    "gaps, weights and labels": (em, GAPPY, EXTRAS),
    "search": (searched, X, {}),
    "blocked": (gibbs, X, {}),
    "collapsed": (gibbs, X, {"method": "collapsed"}),
}


def check_against_float64(name, loaded):
    call, x, options = CASES[name]
    narrow = call(x, **options)
    assert {data.blocks.rows.dtype for data in loaded} == {np.dtype(np.float32)}
    for ours, theirs in zip(narrow, call(x.astype(np.float64), **options), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)
    assert loaded[-1].blocks.rows.dtype == np.float64


@pytest.mark.parametrize("name", slow_except("em", CASES))
@pytest.mark.long
def test_float32_rows_give_the_answer_of_float64(name, loaded):
    check_against_float64(name, loaded)


@pytest.mark.slow
@pytest.mark.long
def test_they_do_so_with_a_gpus_sizes(loaded, as_gpu):
    check_against_float64("gaps, weights and labels", loaded)


@pytest.mark.parametrize("order", "CF")
def test_a_read_only_mapped_file_serves(order, tmp_path):
    np.save(tmp_path / "x.npy", np.asarray(X, order=order))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert not mapped.flags.writeable
    np.testing.assert_equal(em(mapped), em(X))
    np.testing.assert_array_equal(START.predict_proba(mapped), START.predict_proba(X))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["array", "frame", "mapped"])
def test_later_changes_to_the_callers_array_change_no_result(form, tmp_path):
    def results(post):
        post.save(tmp_path / "post.npz")
        saved = gm.load(tmp_path / "post.npz")
        return post.resume(3).means, saved.resume(3).means, post.coclustering()

    own = np.memmap(tmp_path / "x", X.dtype, "w+", shape=X.shape) if form == "mapped" else X.copy()
    own[:] = X
    given = pd.DataFrame(own, copy=False) if form == "frame" else own
    assert np.shares_memory(given, own)
    post = gm.sample(given, 2, **RUN)
    np.testing.assert_array_equal(own, X)
    own[:] = 0
    np.testing.assert_equal(results(post), results(gm.sample(X, 2, **RUN)))
