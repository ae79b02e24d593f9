"""The pass for one dense covariance, against the one that takes every feature."""

import jax
import numpy as np
import pytest
from helpers import blobs, log_density, log_joint, slow_except
from scipy.special import softmax
from test_skipping import prepared

import jaxgmm as gm
from jaxgmm.rows.allocation import Drawn, Expected
from jaxgmm.rows.arithmetic import DOUBLE, MIXED, SINGLE, TOLERANCE
from jaxgmm.rows.passes import pass_over_rows
from jaxgmm.rows.rounding_bound import rounding_error
from jaxgmm.rows.routes import Route, choose_route

ROWS = np.arange(3 * 101)
CASES = {
    "plain": ({}, Expected()),
    "weights": ({"sample_weight": 10.0 ** (ROWS % 7 - 4)}, Expected()),
    "labels": ({"labels": np.where(ROWS % 5, -1, ROWS % 3)}, Expected()),
    "groups": ({"groups": ROWS % 4}, Expected()),
    "noise": ({"noise": True}, Expected()),
    "drawn repeats": ({"sample_weight": ROWS % 4}, Drawn(np.ones(2, np.uint32))),
}


@pytest.mark.parametrize("case", slow_except("weights", CASES))
def test_totals_are_those_of_every_feature(case):
    rng, (options, way) = np.random.default_rng(0), CASES[case]
    means = rng.normal(size=(3, 4))
    run, target = prepared(blobs(means, 101, rng).round(1), 3, covariance_type="tied", **options)
    assert choose_route(target, DOUBLE, is_linear=True) is Route.LINEAR
    start = run.read_start(gm.Mixture([0.2, 0.3, 0.5], means, np.eye(4) + 0.3))
    totals = jax.jit(lambda d, start: pass_over_rows(target._replace(data=d), DOUBLE, start, way))
    with jax.enable_x64(True):
        own, whole = (totals(d, start) for d in (target.data, target.data._replace(moments=None)))
        for a, b in zip(jax.tree.leaves(own), jax.tree.leaves(whole), strict=True):
            np.testing.assert_allclose(a, b, 1e-9, 1e-9)


@pytest.mark.parametrize(
    ("arithmetic", "far"), [pytest.param(SINGLE, 10, marks=pytest.mark.slow), (MIXED, 1e5)]
)
def test_the_bound_covers_the_real_error(arithmetic, far):
    """Twins share their rows, so their memberships must add up to the last digit."""

    @jax.jit
    def one_pass(target, parameters):
        totals = pass_over_rows(target, arithmetic, parameters, Expected())
        return totals, rounding_error(target, arithmetic, parameters, totals.statistics, parameters)

    rng = np.random.default_rng(0)
    for spread, step in [(far / 3, 1e-9), (far, 1e-9), (far, 0.5), (far * 30, 1e-9)]:
        means = np.repeat(spread * rng.normal(size=(2, 6)), 2, 0) + rng.normal(size=(4, 6)) / 2
        x = (blobs(means, 1000, rng) / step).round() * step
        mixture = gm.Mixture(np.ones(4) / 4, means, np.eye(6))
        run, target = prepared(x, 4, covariance_type="tied")
        target = target._replace(model=target.model.with_prior(rounding=None))
        with jax.enable_x64(True):
            totals, bound = jax.device_get(one_pass(target, run.read_start(mixture)))
        shares = softmax(log_joint(mixture.weights, means, mixture.covariances, x), 1).T
        scatter = sum(own.sum() * np.cov(x.T, aweights=own, ddof=0).diagonal() for own in shares)
        own = totals.statistics.scatter.sum(0).diagonal() * run.columns.units.scale**2
        assert abs(own / scatter - 1).max() < bound
        # The bound is for one row. Only the errors that float32 adds must average out.
        most = bound * (len(x) ** 0.5 if arithmetic is SINGLE else len(x))
        assert abs(totals.log_likelihood - log_density(mixture, x).sum()) < most
        assert bound < TOLERANCE or spread > far or step == 0.5  # whose ties add up
