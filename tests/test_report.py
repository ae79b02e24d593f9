"""Standard errors, the test of K, and merged components."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, faithful, log_joint, slow_except
from scipy import special, stats
from sklearn.metrics import adjusted_rand_score

import jaxgmm as gm

slow = pytest.mark.slow
TRUTH = gm.Mixture([0.4, 0.6], [[0, 0], [3, 1.5]], [[[1, 0.5], [0.5, 1]], [[2, 0.3], [0.3, 0.5]]])


def delta_method(log_likelihood, outputs, theta, step=1e-3):
    """Standard errors from second differences."""
    steps = step * np.eye(len(theta))
    hessian = [
        [
            sum(s * t * log_likelihood(theta + s * a + t * b) for s in (-1, 1) for t in (-1, 1))
            for a in steps
        ]
        for b in steps
    ]
    slopes = np.array([outputs(theta + a) - outputs(theta - a) for a in steps])
    return np.sqrt((slopes * np.linalg.solve(-np.array(hessian), slopes)).sum(0))


@pytest.mark.parametrize("name", slow_except("VVV", ["VVV", "EII", "EVI", "VEE", "EVE", "VEV"]))
@pytest.mark.long
def test_the_information_matches_second_differences_in_other_coordinates(name):
    x = TRUTH.simulate(272, seed=1)
    fit = gm.fit(x, 2, covariance_type=name, tol=1e-13)
    (a, b), (_, c) = np.moveaxis(fit.covariances, 0, -1)
    angles = np.arctan(2 * b / (a - c + 1e-300)) / 2
    first = a * np.cos(angles) ** 2 + b * np.sin(2 * angles) + c * np.sin(angles) ** 2
    volumes = np.log(a * c - b**2) / 2
    parts = np.array([volumes, np.log(first) - volumes, angles])
    if name[1:] == "EV" and parts[1].prod() < 0:  # the same shape, with its axes exchanged
        parts[1:, 1] = -parts[1, 1], parts[2, 1] + np.pi / 2
    shifts = [{"V": np.eye(2), "E": np.ones((2, 1)), "I": np.ones((2, 0))}[part] for part in name]
    ends = np.cumsum([5, *(shift.shape[1] for shift in shifts)])

    def mixture(theta):
        volume, shape, angle = parts + list(map(np.dot, shifts, np.split(theta, ends)[1:4]))
        axes = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        covariances = np.einsum(
            "iak,ak,jak->kij", axes, np.exp([volume + shape, volume - shape]), axes
        )
        return (
            fit.weights + theta[0] * np.array([1, -1]),
            fit.means + theta[1:5].reshape(2, 2),
            covariances,
        )

    expected = delta_method(
        lambda theta: special.logsumexp(log_joint(*mixture(theta), x), 1).sum(),
        lambda theta: np.concatenate(mixture(theta), axis=None),
        np.zeros(ends[-1]),
        1e-4,
    )
    errors = fit.standard_errors()
    found = np.concatenate([errors.weights, errors.means, errors.covariances], axis=None)
    assert errors.method == "information"
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-9)


@slow
@pytest.mark.long
def test_the_information_with_heavy_tails_noise_gaps_and_weights():
    rng = np.random.default_rng(0)
    x = np.r_[rng.standard_t(4, (900, 2)), rng.uniform(-40, 40, (100, 2))]
    x[::7, 0], weights = np.nan, rng.integers(1, 4, 1000)
    options = {"family": "t", "noise": True, "sample_weight": weights, "tol": 1e-13}
    fit, is_whole = gm.fit(x, 1, covariance_type="diag", **options), ~np.isnan(x[:, 0])
    sides = np.ptp(fit.noise_bounds, axis=0)

    def log_likelihood(theta):
        mean, scales, (dof, noise) = np.split(theta, 3)
        both = stats.multivariate_t(mean, np.diag(scales), dof).pdf(np.nan_to_num(x))
        own = np.where(is_whole, both, stats.t(dof, mean[1], scales[1] ** 0.5).pdf(x[:, 1]))
        return weights @ np.log((1 - noise) * own + noise / sides[1] / sides[0] ** is_whole)

    def flat(each):
        return np.r_[
            each.means[0], np.diag(each.scales[0]), each.degrees_of_freedom, each.noise_weight
        ]

    expected = delta_method(log_likelihood, lambda theta: theta, flat(fit))
    np.testing.assert_allclose(flat(fit.standard_errors()), expected, rtol=2e-3)


@slow
@pytest.mark.long
def test_limits_and_fixed_values_leave_the_other_errors_as_they_are():
    x = np.random.default_rng(0).uniform(size=500)
    plain, tails = (gm.fit(x, 1, family=name).standard_errors() for name in ("gaussian", "t"))
    assert tails.method == "information" and tails.degrees_of_freedom > 1000
    assert plain.means.item() == pytest.approx(x.std() / 500**0.5, rel=1e-5)
    assert tails.means.item() == pytest.approx(plain.means.item(), rel=0.01)
    held = gm.fit(x, 1, fixed={"means": [0.5]}).standard_errors()
    assert held.means == 0 and held.variances.item() == pytest.approx(
        np.mean((x - 0.5) ** 2) / 250**0.5, rel=1e-4
    )


@slow
@pytest.mark.parametrize(("method", "n_tables"), [("information", 200), ("bootstrap", 60)])
@pytest.mark.long
def test_intervals_cover_the_truth(method, n_tables):
    truth = {"weight[0]": 0.4, "mean[0, x0]": 0, "mean[1, x1]": 1.5, "sd[1, x0]": 2**0.5}
    truth |= {"sd[0, x1]": 1, "corr[0, x0, x1]": 0.5, "corr[1, x0, x1]": 0.3}
    hits = []
    for seed in range(n_tables):
        fit = gm.fit(TRUTH.simulate(1000, seed=seed), 2, init=TRUTH)
        summary = fit.summary(method, level=0.8, n_replicates=100, seed=seed)
        hits.append([summary[q].lower < value < summary[q].upper for q, value in truth.items()])
    each = np.mean(hits, 1)
    assert abs(each.mean() - 0.8) < 3.5 * stats.sem(each)


@slow
@pytest.mark.long
def test_a_regularised_fit_is_bootstrapped_by_its_own_estimator():
    x = np.r_[np.zeros(150), np.random.default_rng(0).normal(8, 1, 250)]
    fit = gm.fit(x, 2)
    summary = fit.summary(n_replicates=200)
    assert fit.regularised and "200 bootstrap" in repr(summary)
    assert summary["weight[0]"].standard_error == pytest.approx(
        (0.375 * 0.625 / 400) ** 0.5, rel=0.2
    )
    assert summary["mean[1, x0]"].standard_error == pytest.approx(250**-0.5, rel=0.2)
    estimate, _, lower, upper = summary["sd[0, x0]"]
    assert estimate / 2 < lower <= estimate <= upper < 2 * estimate
    with pytest.raises(ValueError, match="regularised"):
        fit.standard_errors("information")


def test_the_summary_keeps_its_rows_and_shows_names_as_text(tmp_path):
    x = faithful()
    frame = pd.DataFrame(x.copy(), columns=["<b>", "waiting"])
    fit, plain = gm.fit(frame, 2), gm.fit(x, 2)
    x[:] = 0
    summary, shares = pickle.loads(pickle.dumps(fit)).summary(), fit.predict_proba(frame)
    np.testing.assert_allclose(plain.summary().to_frame(), summary.to_frame())
    assert summary["mean[1, waiting]"][:2] == pytest.approx(
        (fit.means[1, 1], fit.standard_errors().means[1, 1])
    )
    assert summary.classification.counts.tolist() == [97, 175]
    np.testing.assert_allclose(
        summary.classification.probabilities[0], shares[shares[:, 0] > 0.5].mean(0)
    )
    assert "<b>" not in summary._repr_html_() and "mean[0, <b>]" in repr(summary)
    fit.save(tmp_path / "fit.npz")
    with pytest.raises(ValueError, match="holds no rows"):
        gm.load(tmp_path / "fit.npz").standard_errors()
    with pytest.raises(ValueError, match="method"):
        fit.standard_errors("sandwich")


@slow
@pytest.mark.long
def test_the_test_of_k_holds_its_level_and_finds_a_second_cluster():
    rng = np.random.default_rng(0)
    tests = [
        gm.likelihood_ratio_test(rng.normal(size=60), 1, n_replicates=9, seed=s) for s in range(40)
    ]
    for level in (0.2, 0.5):
        count = sum(test.p_value <= level for test in tests)
        assert stats.binomtest(count, len(tests), level).pvalue > 0.001
    x = blobs([0, 5], size=30)
    test = gm.likelihood_ratio_test(x, 1, n_replicates=9)
    expected = 2 * (gm.fit(x, 2).log_likelihood - stats.norm(x.mean(), x.std()).logpdf(x).sum())
    assert test.p_value == 0.1 and test.statistic == pytest.approx(expected, abs=0.01)
    assert test.alternative.n_components == 2 and "K=1 against K=2" in repr(test)


@slow
@pytest.mark.long
def test_merging_joins_the_arms_of_two_crosses():
    arms = [np.diag([4, 0.1]), np.diag([0.1, 4])] * 2
    crosses = gm.Mixture(np.ones(4) / 4, [[0, 0], [0, 0], [14, 5], [14, 5]], arms)
    x, labels = crosses.simulate_labelled(800, seed=0)
    fit = gm.fit(x, 4)
    merged = fit.merge_components()
    assert merged.elbow == 2 and merged.clusters[2] == ((0, 1), (2, 3)) and "0+1" in repr(merged)
    assert adjusted_rand_score(labels // 2, merged.predict(x, 2)) == 1
    for count, entropy in merged.entropies.items():
        assert special.entr(merged.predict_proba(x, count)).sum() == pytest.approx(
            entropy, abs=1e-6
        )
    with pytest.raises(ValueError, match="only 4"):
        merged.predict(x, 5)


@pytest.mark.filterwarnings("ignore::jaxgmm.ConvergenceWarning")
@pytest.mark.slow
def test_the_information_is_refused_short_of_the_maximum():
    x, rough = blobs([0, 6], size=200), gm.Mixture([0.3, 0.7], [0.2, 5.8], [1, 1])
    with pytest.raises(ValueError, match="at no maximum"):
        gm.fit(x, 2, init=rough, max_iter=0).standard_errors("information")
