"""Groups of rows that share the components, beside enumeration and Geweke's test."""

import itertools

import exact
import geweke
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, log_joint, path_of, z_scores
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from test_marginal_moves import MovesAlone

import jaxgmm as gm
from jaxgmm.data.groups import group_numbers, in_runs, read_labels
from jaxgmm.model import groups as sharing
from jaxgmm.numerics import hardware

slow = pytest.mark.slow


def simulated(sizes, concentration, seed=0):
    """Rows in no order, their groups, and those groups' true weights."""
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(concentration * np.array([0.5, 0.3, 0.2]), len(sizes))
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    labels = (rng.random((len(groups), 1)) > weights.cumsum(1)[groups]).sum(1)
    return (
        np.array([[0, 0], [4, 0], [8, 3]])[labels] + rng.normal(size=(len(groups), 2)),
        groups,
        weights,
    )


@pytest.fixture(scope="module")
def fitted():
    x, numbers, weights = simulated([900, 400, 3], 5)
    groups = np.array(["a", "b $x$", "c"])[numbers]
    return gm.fit(x, 3, groups=groups), x, groups, weights


def test_a_fit_finds_each_groups_weights_and_scores_by_them(fitted):
    fit, x, groups, weights = fitted
    assert fit.groups.tolist() == ["a", "b $x$", "c"] and np.diff(fit.history).min() > -1e-6
    errors = np.sqrt(weights * (1 - weights) / np.array([[900], [400], [3]]))
    assert (abs(fit.group_weights - weights) < 3.5 * errors)[:2].all()  # the third borrows
    np.testing.assert_allclose(fit.group_weights.sum(1), 1)
    counts, masses = (
        fit.predict_proba(x[groups == "c"], groups="c").sum(0),
        fit.group_concentration * fit.weights,
    )
    np.testing.assert_allclose(
        fit.group_weights[2], (counts + masses) / (3 + masses.sum()), atol=0.01
    )
    logs = log_joint([1, 1, 1], fit.means, fit.covariances, x)
    own = special.logsumexp(logs, 1, fit.group_weights[np.searchsorted(fit.groups, groups)])
    np.testing.assert_allclose(fit.log_density(x, groups=pd.Categorical(groups)), own)
    assert fit.log_likelihood == pytest.approx(own.sum())
    for unseen in (None, "ab", "z"):
        common = special.logsumexp(logs, 1, fit.weights)
        np.testing.assert_allclose(fit.log_density(x, groups=unseen), common)
    np.testing.assert_allclose(fit.for_group("a").weights, fit.group_weights[0])


def test_files_and_marginals_keep_the_groups(fitted, tmp_path):
    fit = fitted[0]
    for model in (fit, fit.marginal(0)):
        model.save(tmp_path / "model.npz")
        loaded = gm.load(tmp_path / "model.npz")
        np.testing.assert_array_equal(loaded.groups, fit.groups)
        np.testing.assert_array_equal(loaded.group_weights, fit.group_weights)
        assert repr(loaded) == repr(model)
    legend = gm.plot.group_weights(fit).get_legend().get_texts()
    assert [t.get_text() for t in legend] == ["common", "a", "b $x$", "c"]
    assert not any(t.get_parse_math() for t in legend)


def enumeration_z():
    """Labellings are listed, and the common weight and the concentration lie on a grid."""
    prior = gm.Prior([0.7, 2], [[-1, 0], [1, 5]], 0.4, 4.5, exact.PRIOR.scale)
    groups, middles = np.array([0, 0, 0, 1, 1, 1]), (np.arange(400) + 0.5) / 400
    common, total = np.meshgrid(stats.beta(0.7, 2).ppf(middles), middles**-2 - 1)
    masses, logs, values = total * [common, 1 - common], [], []
    for labels in map(np.array, itertools.product([0, 1], repeat=6)):
        counts = np.bincount(labels[groups == 0], minlength=2), np.bincount(labels[3:], minlength=2)
        own = sum(
            special.betaln(*masses + n[:, None, None]) - special.betaln(*masses) for n in counts
        )
        pooled = special.betaln(*sum(counts) + prior.concentration)
        logs.append(own + exact.log_marginal(exact.X, labels, 2, prior, "full") - pooled)
        values.append(
            [*((masses[0] + n[0]) / (total + 3) for n in counts), common, 1 / (1 + total)]
        )
    expected = np.einsum("lij,lvij->v", special.softmax(logs), values)
    start = gm.Mixture([0.5, 0.5], prior.mean, np.eye(2))
    lengths = {"n_chains": 128, "n_warmup": 100, "n_draws": 600}
    post = gm.sample(exact.X, 2, groups=groups, prior=prior, init=start, **lengths)
    drawn = [post.group_weights[..., 0], post.weights[..., 0], 1 / (1 + post.group_concentration)]
    return z_scores(np.dstack(drawn).mean(1), expected).max()


@slow
def test_matches_enumeration():
    assert enumeration_z() < 4.5


@slow
@pytest.mark.filterwarnings("ignore::jaxgmm.ConvergenceWarning")
@pytest.mark.long
def test_enumeration_catches_a_concentration_without_its_jacobian(fresh_programs, monkeypatch):
    of_total = sharing._of_total
    monkeypatch.setattr(sharing, "_of_total", lambda log, counts: of_total(log, counts) - log / 4)
    assert enumeration_z() > 10


@slow
@pytest.mark.parametrize("options", [{}, {"sweep": MovesAlone(), "kinds": (1, 2), "n_rounds": 6}])
def test_geweke(options):
    assert geweke.smallest_p_value(gm.BlockedGibbs(3), groups=geweke.GROUPS, **options) > 1e-4


@slow
@pytest.mark.long
def test_intervals_cover_for_a_thousand_groups_of_all_sizes(tmp_path):
    x, groups, weights = simulated(np.r_[2000, np.resize([1, 3, 10], 999)], 4)
    post = gm.sample(x, 3, groups=groups, checkpoint=tmp_path / "run.npz")
    low, high = np.quantile(post.group_weights[:, ::4], [0.05, 0.95], (0, 1))
    # The share varies between tables with an sd of 0.01.
    assert post.diagnose().ok and abs(((low < weights) & (weights < high)).mean() - 0.9) < 0.035
    row = post.summary()["group_concentration"]
    assert abs(row.mean - 4) < 3 * row.sd < 1.5
    gap = post.group_difference(0, 3)["difference[1]"]
    assert gap.mean == pytest.approx(-np.diff(post.group_weights[:, :, [0, 3], 1]).mean())
    assert len(post.group_summary([5, 7])) == 6 and "group_weight[0, 2]" in post.summary()
    np.testing.assert_allclose(post.average().group_weights, post.group_weights.mean((0, 1)))
    assert post.to_arviz().posterior.group_weights.dims[2:] == ("group", "component")
    again = gm.load(tmp_path / "run.npz").resume(2)
    np.testing.assert_allclose(again.log_likelihood, post.resume(2).log_likelihood)
    with pytest.raises(ValueError, match="differs in groups"):
        gm.sample(x, 3, groups=groups + 1, checkpoint=tmp_path / "run.npz")


@slow
@pytest.mark.long
def test_groups_tell_apart_what_pooled_rows_cannot():
    x, groups = blobs([[0, 0], [1, 0]], size=400), np.repeat([True, False], 400)
    result = gm.select(x, range(1, 4), groups=groups)
    assert result.n_components == 2 and result.best.bic == pytest.approx(result.choice.score)
    row = result.best.group_difference(True, False, n_replicates=50)["difference[0]"]
    assert row.lower > 0.3


@slow
def test_every_layout_and_device_gives_the_same_steps(monkeypatch):
    x, groups, _ = simulated([700, 500, 100, 1], 3)
    start = gm.Mixture(np.ones(3) / 3, x[:3], np.eye(2))
    options = {"groups": groups, "errors": abs(x) / 9, "init": start, "tol": 0, "max_iter": 4}
    options |= {"noise": True, "dtype": "float64"}
    in_order = gm.fit(x, 3, **options)
    monkeypatch.setattr("jaxgmm.data.layout.in_runs", lambda *_: None)
    np.testing.assert_allclose(gm.fit(x, 3, **options).history, in_order.history)
    monkeypatch.setattr(
        hardware, "CPU", hardware.ACCELERATOR._replace(block_rows=256, scores=2**16)
    )
    np.testing.assert_allclose(gm.fit(x, 3, **options).history, in_order.history)


@slow
def test_the_difference_in_effector_cells_between_two_patients():
    cells = pd.read_csv(path_of("hipc_two_patients.csv"))
    fit = gm.fit(x := cells.iloc[:, 1:8], 10, groups=cells.patient)
    shares, is_effector = fit.predict_proba(x, groups=cells.patient), cells.label == "CD8 Effector"
    weights = fit.group_weights[:, is_effector @ shares > shares.sum(0) / 2].sum(1)
    np.testing.assert_allclose(weights, is_effector.groupby(cells.patient).mean(), atol=0.03)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 700), min_size=1, max_size=20), st.sampled_from([32, 200, 1024]))
def test_each_run_holds_one_group_and_each_row_comes_once(sizes, block_size):
    numbers = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    if arrangement := in_runs(numbers, block_size):
        runs = arrangement.numbers.reshape(-1, arrangement.run_length)
        assert sorted(runs[runs >= 0]) == list(range(len(numbers)))
        assert (numbers[runs] == numbers[runs[:, :1]])[runs >= 0].all()
        assert (np.diff((runs < 0).astype(int)) >= 0).all()
    else:
        assert np.mean(sizes) < 8 or len(numbers) < block_size


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "b"],
        pd.Series(["b", "a", "b"], dtype="category"),
        pd.Series([7, 2, 7], dtype="Int64"),
        np.array([2.5, -1, 2.5]),
        np.array(["2021", "2020", "2021"], "datetime64[Y]"),
        pd.Series(pd.to_datetime(["2021", "2020", "2021"])),
    ],
)
def test_labels_of_any_kind_are_read_without_objects(labels):
    read = read_labels(labels, 3)
    assert read.dtype != object and read[1] < read[0] == read[2]
    for label in (read[0], next(iter(labels))):
        assert group_numbers(read_labels([label], 1), np.unique(read)) == [1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", None, "b"], "missing in row 1"),
        ([1, 2, np.nan], "missing in row 2"),
        (pd.Series(["a", None, "b"], dtype="category"), "missing in row 1"),
        (pd.Series([1, 2, None], dtype="Int64"), "missing in row 2"),
        (np.ma.masked_equal([1, 2, 3], 2), "missing in row 1"),
        (["1", 1, 2], "only strings or only numbers"),
        ([1, 2], "x has 3 rows"),
        ("patient", "a label for each row"),
    ],
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gm.fit([1, 2, 4], 1, groups=labels)


def test_mistaken_requests_are_named(fitted):
    fit, x, groups, _ = fitted
    with pytest.raises(TypeError, match="another type"):
        fit.predict(x, groups=1)
    with pytest.raises(ValueError, match="no group 'd'"):
        fit.group_difference("a", "d")
    with pytest.raises(ValueError, match="no weights by group"):
        fit.for_group("a").predict(x, groups="a")
    with pytest.raises(ValueError, match=r"unknown K.*gm\.select"):
        gm.sample(x, range(1, 4), groups=groups)


@slow
def test_the_kernel_in_float32_is_not_trapped_by_groups_that_are_alike():
    kernel = gm.BlockedGibbs(2)
    data = kernel.prepare(blobs([0, 10], size=50), groups=np.arange(100) % 5)

    @jax.jit
    def chain(keys):
        return jax.lax.scan(
            lambda s, key: kernel.step(key, s, data), kernel.init(keys[0], data), keys
        )

    weights = kernel.unpack(chain(jax.random.split(jax.random.key(0), 3000))[1].parameters, data)[0]
    assert abs(weights[:, 0].mean() - 0.5) < 0.02 and 0.04 < weights[:, 0].std() < 0.09
