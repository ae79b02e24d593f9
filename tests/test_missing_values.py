"""Missing cells, in each of their layouts, against NumPy and SciPy and against enumeration."""

from functools import cache

import exact
import numpy as np
import pytest
from helpers import COVARIANCE_TYPES, observed_log_joint, slow_except
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import jaxgmm as gm
from jaxgmm.data import patterns
from jaxgmm.rows.allocation import Drawn

slow = pytest.mark.slow
N_ROWS, N_COLUMNS = 600, 9
WEIGHTS = np.random.default_rng(2).gamma(2, size=N_ROWS) * (np.arange(N_ROWS) % 50 > 0)


def constrained(covariances, weights, covariance_type):
    variances = np.diagonal(covariances, axis1=1, axis2=2)[:, None]
    return {
        "full": covariances,
        "tied": np.average(covariances, 0, weights) + 0 * covariances,
        "diag": variances * np.eye(N_COLUMNS),
        "spherical": variances.mean(2, keepdims=True) * np.eye(N_COLUMNS),
    }[covariance_type]


def mixture(covariance_type):
    """Its components overlap, so that memberships are far from 0 and 1."""
    rng, weights = np.random.default_rng(0), [0.35, 0.65]
    roots = rng.normal(size=(N_COLUMNS, 12)) + rng.normal(size=(2, N_COLUMNS, 12)) / 3
    roots *= np.geomspace(0.3, 3, N_COLUMNS)[:, None]
    means = 40 + roots[..., 0]
    return gm.Mixture(weights, means, constrained(roots @ roots.mT, weights, covariance_type))


def gaps(kind, rng):
    ranks = rng.random((N_ROWS, N_COLUMNS)).argsort(1)
    many = ranks < rng.integers(N_COLUMNS + 1, size=(N_ROWS, 1))
    few = (ranks[:4] < np.c_[[0, 1, 3, 8]])[rng.integers(4, size=N_ROWS)]
    mix = np.where(rng.random((N_ROWS, 1)) < 0.6, few, many)
    most = ranks >= rng.integers(3, size=(N_ROWS, 1))
    return {"many": many, "few": few, "mix": mix, "nearly all": most}[kind]


def conditionals(model, x):
    """Log densities [N], memberships [N, K], and each row's means and covariances given those."""
    joint = np.array([observed_log_joint(model, row) for row in x])
    means = np.zeros((len(x), *model.means.shape))
    covariances = np.zeros((len(x), *model.covariances.shape))
    for n, row in enumerate(x):
        seen = ~np.isnan(row)
        for k, (mean, covariance) in enumerate(zip(model.means, model.covariances, strict=True)):
            slopes = np.linalg.solve(covariance[seen][:, seen], covariance[seen]).T
            means[n, k] = mean + slopes @ (row - mean)[seen]
            covariances[n, k] = covariance - slopes @ covariance[seen]
    return special.logsumexp(joint, 1), special.softmax(joint, 1), means, covariances


def check_predictions(model, x, expected):
    logs, shares, means, _ = expected
    np.testing.assert_allclose(model.log_density(x), logs, atol=1e-8)
    np.testing.assert_allclose(model.predict_proba(x), shares, atol=1e-8)
    np.testing.assert_allclose(model.impute(x), np.einsum("nk,nkd->nd", shares, means), atol=1e-8)


def check_em_step(start, x, expected, covariance_type, weights):
    options = {"covariance_type": covariance_type, "sample_weight": weights, "dtype": "float64"}
    fit = gm.fit(x, 2, init=start, tol=0, max_iter=1, **options)
    logs, shares, rows, spreads = expected
    weights = ~np.isnan(x).all(1) * (1 if weights is None else weights)
    shares = shares * weights[:, None]
    counts = shares.sum(0)
    means = np.einsum("nk,nkd->kd", shares / counts, rows)
    squares = spreads + (rows - means)[..., None] * (rows - means)[..., None, :]
    covariances = np.einsum("nk,nkij->kij", shares / counts, squares)
    assert fit.history[0] == pytest.approx(weights @ logs, rel=1e-10)
    np.testing.assert_allclose(fit.weights, counts / counts.sum(), atol=1e-10)
    np.testing.assert_allclose(fit.means, means, atol=1e-8)
    np.testing.assert_allclose(
        fit.covariances, constrained(covariances, counts, covariance_type), atol=1e-8
    )


@cache
def problem(covariance_type, kind):
    model, rng = mixture(covariance_type), np.random.default_rng(1)
    k = rng.choice(2, N_ROWS, p=model.weights)
    noise = np.linalg.cholesky(model.covariances)[k] @ rng.normal(size=(N_ROWS, N_COLUMNS, 1))
    x = np.where(gaps(kind, rng), np.nan, model.means[k] + noise[..., 0])
    return model, x, conditionals(model, x)


@pytest.fixture
def by_pattern(monkeypatch):
    """However short the table, and whatever it costs."""
    cheapest = patterns._by_pattern
    monkeypatch.setattr(patterns, "_FEW_ROWS", 0)
    monkeypatch.setattr(patterns, "_by_pattern", lambda *a: cheapest(*a[:-1], np.inf))


@pytest.mark.parametrize("kind", slow_except("many", ["many", "mix", "nearly all"]))
@pytest.mark.parametrize("covariance_type", slow_except("full", COVARIANCE_TYPES))
@pytest.mark.long
def test_row_by_row(covariance_type, kind, loaded):
    check_em_step(*problem(covariance_type, kind), covariance_type, WEIGHTS)
    check_predictions(*problem(covariance_type, kind))
    assert not loaded[0].blocks.pattern.is_shared


@slow
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_few_patterns(covariance_type, by_pattern, loaded):
    check_em_step(*problem(covariance_type, "few"), covariance_type, None)
    check_predictions(*problem(covariance_type, "few"))
    assert loaded[0].blocks.pattern.is_shared


@slow
@pytest.mark.parametrize(
    ("covariance_type", "kind", "weights"),
    [("full", "many", None), ("tied", "few", WEIGHTS), ("diag", "mix", None)],
)
@pytest.mark.long
def test_with_a_gpus_sizes(covariance_type, kind, weights, as_gpu, loaded, monkeypatch):
    monkeypatch.setattr(patterns, "_FACTOR_VALUES", 2**12)  # several blocks in each section
    check_em_step(*problem(covariance_type, kind), covariance_type, weights)
    check_predictions(*problem(covariance_type, kind))
    sections = loaded[0].sections
    assert sections is None if covariance_type == "diag" else len(sections.ends) == 3
    assert loaded[0].blocks.pattern.is_shared == (kind == "few")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(1, 700), st.sampled_from([1, 2, 8, 9, 17, 255, 256])),
    n_patterns=st.sampled_from([1, 3, 1000]),
    share=st.floats(0, 1),
    is_dense=st.booleans(),
)
def test_blocks_hold_each_row_once_and_list_its_gaps(shape, n_patterns, share, is_dense):
    rng = np.random.default_rng(0)
    chances = share * rng.random((n_patterns, 1))
    missing = (rng.random((n_patterns, shape[1])) < chances)[
        rng.integers(n_patterns, size=shape[0])
    ]
    arrangement = patterns.arrange(missing, is_dense, patterns.halvings(256), 256, shape[0] + 9)
    is_real = arrangement.numbers >= 0
    rows = arrangement.numbers[is_real]
    assert sorted(rows) == list(range(shape[0]))
    assert (is_real[:, :-1] >= is_real[:, 1:]).all()  # raw blocks keep only a count of real rows
    pattern = arrangement.pattern((missing[arrangement.numbers] & is_real[..., None]).mT)

    def of_rows(values):
        return np.broadcast_to(values.mT, (*is_real.shape, values.shape[1]))[is_real]

    np.testing.assert_array_equal(of_rows(pattern.is_missing), missing[rows])
    if is_dense or pattern.is_shared:
        for block, columns, row in zip(
            is_real.nonzero()[0], of_rows(pattern.columns), missing[rows], strict=True
        ):
            assert np.trim_zeros(columns, "b").tolist() == (1 + np.flatnonzero(row)).tolist()
            assert row.sum() <= pattern.count[block]


ROOT = np.triu(np.ones((4, 4)))
COMPLETE = np.random.default_rng(0).normal(size=(6, 4)) @ ROOT
# Rows lack up to three columns, which are strongly correlated. In Geweke's test they lack only one.
NESTED = np.where(np.c_[[0, 0, 1, 2, 3, 3]] > [1, 3, 0, 2], np.nan, COMPLETE)
REPEATS = [1, 1, 1, 2, 1, 1]
PRIOR = gm.Prior(0.8, np.arange(4) / 4, 0.4, 8, 5 * ROOT.T @ ROOT)


@cache
def enumeration(covariance_type):
    result = exact.Enumeration(np.repeat(NESTED, REPEATS, 0), 2, PRIOR, covariance_type)
    result.density = cache(result.density)
    return result


def gibbs_z(covariance_type):
    options = {"covariance_type": covariance_type, "prior": PRIOR, "sample_weight": REPEATS}
    options |= {"n_chains": 128, "n_warmup": 100, "n_draws": 400}
    post = gm.sample(NESTED, 2, init=gm.Mixture([0.5, 0.5], NESTED[:2], np.eye(4)), **options)
    return enumeration(covariance_type).worst_z(post, list(map(tuple, 0.7 * COMPLETE[:4])))


@slow
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_gibbs_row_by_row_matches_enumeration(covariance_type, loaded):
    assert gibbs_z(covariance_type) < 4.5
    assert not loaded[-1].blocks.pattern.is_shared


@slow
def test_gibbs_by_pattern_matches_enumeration(by_pattern, loaded):
    assert gibbs_z("full") < 4.5
    assert loaded[-1].blocks.pattern.is_shared


@slow
def test_gibbs_with_a_gpus_sizes_matches_enumeration(as_gpu, loaded):
    assert gibbs_z("full") < 4.5
    assert loaded[-1].sections.rooms == (3,)


@slow
@pytest.mark.filterwarnings("ignore::jaxgmm.ConvergenceWarning")
def test_enumeration_catches_one_normal_for_all_of_a_rows_gaps(fresh_programs, monkeypatch):
    def repeated(self, *arguments, whole=Drawn.noise):
        return lambda numbers: whole(self, *arguments)(0 * numbers)

    monkeypatch.setattr(Drawn, "noise", repeated)
    assert gibbs_z("full") > 10


@slow
@pytest.mark.filterwarnings("ignore::jaxgmm.ConvergenceWarning")
def test_enumeration_catches_a_degree_too_many_in_diagonal_cells(fresh_programs, monkeypatch):
    whole = Drawn.errors_of_cells
    monkeypatch.setattr(
        Drawn, "errors_of_cells", lambda self, n: whole(self, n + (n > 0).astype(n.dtype))
    )
    assert gibbs_z("diag") > 10
