import exact
import numpy as np
import pytest
from scipy import special

import jaxgmm as gm
from jaxgmm.data.ordering import neighbourhoods, stratified_order
from jaxgmm.runs import guide


@pytest.mark.parametrize("n_rows", [1, 2, 7, 100])
def test_orders_hold_every_row_once(n_rows):
    rng = np.random.default_rng(0)
    for x in (rng.normal(size=(n_rows, 3)), np.zeros((n_rows, 2))):
        np.testing.assert_array_equal(np.sort(stratified_order(x, rng)), np.arange(n_rows))
        groups = neighbourhoods(x, 4)
        np.testing.assert_array_equal(np.sort(np.concatenate(groups)), np.arange(n_rows))
        assert all(0 < len(group) <= 4 for group in groups)


def test_the_first_rows_of_a_stratified_order_cover_every_quantile():
    x = np.arange(256.0)[:, None]
    orders = [stratified_order(x, np.random.default_rng(seed)) for seed in range(5)]
    assert len({order[0] for order in orders}) > 1
    for order in orders:
        np.testing.assert_array_equal(np.sort(order[:16] // 16), np.arange(16))


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
@pytest.mark.long
def test_few_particles_are_unbiased_and_know_their_error(covariance_type):
    options = {"covariance_type": covariance_type, "prior": exact.PRIOR, "n_particles": 256}
    values, errors = np.array([gm.evidence(exact.X, 3, seed=s, **options) for s in range(60)]).T
    truth = exact.Enumeration(exact.X, 3, exact.PRIOR, covariance_type).log_evidence
    assert abs(special.logsumexp(values - truth) - np.log(60)) < 4 * values.std() / np.sqrt(60)
    assert 0.7 < values.std() / np.sqrt(np.mean(errors**2)) < 1.4


@pytest.mark.slow
@pytest.mark.long
def test_the_guide_leaves_the_evidence_as_it_is(monkeypatch, capsys):
    """Stages of several blocks, with a guide that is strong on so few rows, and with none."""
    x = np.random.default_rng(0).normal(size=(80, 1)) + np.repeat([0, 4], 40)[:, None]
    monkeypatch.setattr(guide, "_HALVING_ROWS", 20)
    guided = gm.evidence(x, 2, n_particles=2**15, progress=True)
    assert "Evidence" in capsys.readouterr().err
    monkeypatch.setattr(guide, "_MOST_SHAPE", 1e-9)
    plain = gm.evidence(x, 2, n_particles=2**15, seed=1)
    assert abs(guided[0] - plain[0]) < 4 * np.hypot(guided[1], plain[1]) < 0.3
