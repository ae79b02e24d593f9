import numpy as np
import pandas as pd
import pytest
from helpers import blobs

import jaxgmm as gm
from jaxgmm.runtime.programs import Program

X = blobs([[0, 0], [6, 6]], size=40)
ONE_COLUMN = gm.Mixture([0.5, 0.5], [0, 1], [1, 1])


def spoiled(value):
    x = X.copy()
    x[3, 1] = value
    return x


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(Program, "compile", None)


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize("call", [gm.fit, gm.sample])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": spoiled(np.inf)}, "infinite value in row 3, column 1"),
        ({"x": X * [1, np.nan]}, "column 1 has no observed value"),
        ({"sample_weight": [1, 2]}, "sample_weight has shape"),
        ({"sample_weight": -np.ones(80)}, "not negative"),
        ({"sample_weight": np.zeros(80)}, "zero for every row"),
        ({"labels": np.full(80, 2)}, "labels must be whole numbers from 0 to 1"),
        ({"fixed": {"mean": [0, 1]}}, "fixed must be a dict"),
        ({"fixed": {"weights": [0.2, 0.2]}}, "sum to 1"),
        ({"devices": 99}, "JAX sees"),
        ({"devices": "abacus"}, "not available"),
        ({"x": spoiled(1e200)}, "rescale"),
        ({"x": X * 1e-200}, "rescale"),
        ({"x": X[:0]}, "no rows"),
        ({"x": []}, "no rows"),
        ({"x": X[:, :0]}, "no columns"),
        ({"x": X[None]}, "shape"),
        ({"x": [[1, 2], [3]]}, "unequal length"),
        ({"x": ["1", "2"]}, "text"),
        ({"x": X + 1j}, "complex"),
        ({"x": pd.DataFrame({"a": X[:, 0], "kind": "b"})}, "'kind' holds text"),
        ({"x": pd.DataFrame({"day": pd.date_range("2020", periods=9)})}, "'day' holds dates"),
        ({"effort": 0}, "effort must be a number between"),
        ({"n_components": 10**6}, "the limit for 80 rows is 256"),
        ({"x": np.zeros((3, 10**5))}, "GiB of memory"),
        ({"n_components": 0}, "n_components must be at least 1"),
        ({"n_components": 2.5}, "n_components must be an integer"),
        ({"covariance_type": "round"}, "covariance_type must be one of"),
        ({"dtype": np.float16}, "dtype must be one of"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"prior": {"dof": 3}}, "must be a jaxgmm.Prior"),
        ({"prior": gm.Prior(dof=0.5)}, "dof"),
        ({"prior": gm.Prior(mean=[0, 0, 0])}, "mean has shape"),
        ({"prior": gm.Prior(scale=np.eye(3))}, "scale has shape"),
        ({"prior": gm.Prior(concentration=[1, 1, 1])}, "concentration has shape"),
        ({"init": X}, "must be a Mixture"),
        ({"init": ONE_COLUMN}, "have 1 columns"),
        ({"init": ONE_COLUMN, "x": X[:, 0], "n_components": 3}, "2 weights"),
        (
            {"init": gm.Mixture([0.5, 0.5], X[:2], [[2, 1], [1, 2]]), "covariance_type": "diag"},
            "form",
        ),
    ],
)
def test_bad_input_is_named_before_compiling(call, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(**{"x": X, "n_components": 2} | change)


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gm.sample(X, 2, n_chains=10**6, n_draws=10**6), "GiB of memory"),
        (lambda: gm.sample(X, 2, n_chains=0), "n_chains"),
        (lambda: gm.sample(X, 2, thin=0), "thin"),
        (lambda: gm.sample(X, 2, n_warmup=-1), "n_warmup"),
        (lambda: gm.sample(X, 2, n_warmup=2**31), "at most"),
        (lambda: gm.sample(X, 2, method="magic"), "method"),
        (lambda: gm.sample(X, 2, step_size=0.1), 'only to method="hmc"'),
        (lambda: gm.sample(X, 2, method="hmc", step_size=0.1), "both step_size and n_leapfrog"),
        (lambda: gm.sample(X, 2, method="hmc", prior=gm.Prior(None)), 'method="blocked" can'),
        (lambda: gm.sample(X, 2, sample_weight=np.full(80, 0.5)), "must be whole"),
        (lambda: gm.sample(spoiled(np.nan), 2, method="collapsed"), 'method="blocked" can'),
        (
            lambda: gm.sample(X, 2, method="collapsed", sample_weight=np.full(80, 2)),
            '"blocked" can',
        ),
        (
            lambda: gm.sample(X, 2, method="collapsed", fixed={"covariances": np.eye(2)}),
            '"blocked" can',
        ),
        (lambda: gm.select(X, 3), "must list the counts"),
        (lambda: gm.select(X, [1, 2], criterion="aic"), "criterion"),
        (lambda: gm.evidence(spoiled(np.nan), 2), 'criterion="loo" can'),
        (lambda: gm.fit_many([X, X[:, :1]], 2), "Data set 1 has 1 columns"),
        (lambda: gm.fit_many([X, X[:0]], 2), "Data set 1: x has no rows"),
        (lambda: gm.fit(X, 2, tol=-1), "tol"),
        (lambda: gm.fit(X, 2, n_init=10**12), "GiB of memory"),
        (lambda: gm.fit(X[:, 0], 2, init=ONE_COLUMN, n_init=3), "n_init"),
        (lambda: gm.fit(X, 2, prior=gm.Prior(concentration=0.1)), "no mode"),
        (lambda: gm.fit(X[:4], 5), "4 rows, too few for 5"),
        (lambda: gm.select(X, range(1, 1001)), "the limit for 80 rows"),
        (lambda: gm.select(X, range(1, 10**12)), "the limit for 80 rows"),
        (lambda: gm.fit(X, 10**6, prior=gm.Prior()), "the limit for 80 rows"),
        (lambda: gm.evidence(X, 10**6), "the limit for 80 rows"),
        (lambda: gm.select(X, [1, 2], sample_weight=np.full(80, 1 / 80)), "too small for BIC"),
        (lambda: gm.fit(X, 2, prior=gm.Prior(), sample_weight=np.full(80, 1 / 80)), "Rescale it"),
        (lambda: gm.Prior(concentration=0), "positive"),
        (lambda: gm.Prior(mean=np.nan), "finite"),
        (lambda: gm.Prior(scale=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: gm.Prior(scale=[[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: gm.Mixture([0.5, 0.6], [0, 1], [1, 1]), "sum to 1"),
        (lambda: gm.Mixture([0.5, 0.5], [0, 1], [1, 0]), "positive definite"),
        (lambda: gm.Mixture([0.5, 0.5], [0, 1, 2], [1, 1]), "shape"),
        (lambda: ONE_COLUMN.log_density(X), "2 columns, but the model has 1"),
    ],
)
def test_bad_options_are_named_before_compiling(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_containers_give_the_same_result():
    whole = np.round(10 * X)
    expected = gm.fit(whole, 2).means
    frame = pd.DataFrame(whole, columns=["a", "b"])
    for x in (
        whole.astype(np.int16),
        whole.tolist(),
        np.asfortranarray(whole),
        frame,
        frame.astype("Int64"),
    ):
        np.testing.assert_array_equal(gm.fit(x, 2).means, expected)
    np.testing.assert_array_equal(frame, np.round(10 * X))


def awkward_tables():
    rng = np.random.default_rng(0)
    tied = rng.normal(size=(80, 2))
    tied[:20] = 3
    return {
        "identical rows": (tied, 2),
        "copied column": (X[:, [0, 0]], 2),
        "wide": (rng.normal(size=(4, 10)), 2),
        "few distinct rows": (np.tile([[0, 1], [1, 0], [2, 2], [3, 5]], (20, 1)), 5),
    }


@pytest.mark.parametrize("name", awkward_tables())
@pytest.mark.slow
@pytest.mark.long
def test_degenerate_tables_give_sound_results(name):
    x, k = awkward_tables()[name]
    results = [gm.sample(x, k, n_warmup=100, n_draws=100), gm.fit(x, k, prior=gm.Prior())]
    results.append(gm.fit(x, k))
    assert results[-1].regularised and "regularised" in repr(results[-1])
    assert results[-1].log_likelihood == pytest.approx(results[-1].log_density(x).sum(), abs=1e-3)
    for result in results:
        assert (np.linalg.eigvalsh(result.covariances) > 0).all()
        assert np.isfinite(result.log_density(x)).all()
