"""What a GPU would run, on the CPU. `pytest --as-gpu` runs any other test that way too."""

import pickle
from dataclasses import dataclass

import exact
import geweke
import jax
import numpy as np
import pytest
from helpers import blobs, load, log_density
from scipy import stats

import jaxgmm as gm
from jaxgmm.data.reading import read_table
from jaxgmm.numerics import hardware, random
from jaxgmm.rows.allocation import Drawn
from jaxgmm.runs.methods import create_run
from jaxgmm.runtime import records
from jaxgmm.runtime.placement import choose_placement
from jaxgmm.runtime.programs import Program, own_settings
from jaxgmm.runtime.refinement import Arithmetics

pytestmark = pytest.mark.filterwarnings("ignore::jaxgmm.ConvergenceWarning")
slow = pytest.mark.slow


def enumeration_z():
    options = {"n_chains": 256, "n_warmup": 0, "n_draws": 60, "thin": 10, "dtype": "float32"}
    start = gm.Mixture(np.ones(3) / 3, exact.X[:3], np.eye(2))
    post = gm.sample(exact.X, 3, prior=exact.PRIOR, init=start, **options)
    return exact.Enumeration(exact.X, 3, exact.PRIOR).worst_z(post)


@pytest.mark.slow
def test_matches_enumeration(as_gpu):
    assert enumeration_z() < 4.5


@slow
@pytest.mark.long
def test_enumeration_catches_a_lost_bit_of_the_labels(as_gpu, fresh_programs, monkeypatch):
    def lossy(self, *arguments, whole=Drawn.stored_with):
        drawn, logs = whole(self, *arguments)
        return drawn._replace(drawn=drawn.drawn & 1), logs

    monkeypatch.setattr(Drawn, "stored_with", lossy)
    assert enumeration_z() > 10


@slow
def test_geweke(as_gpu):
    assert geweke.smallest_p_value(gm.BlockedGibbs(3)) > 1e-4


def test_a_fixed_number_of_attempts_gives_the_loops_draws():
    shapes, keys = np.tile([0.01, 1, 1.01, 7], 100), random.subkeys(np.zeros(2, np.uint32), 500)

    def draws(kind):
        with jax.enable_x64(True), hardware.tracing_for(kind):
            return jax.jit(jax.vmap(lambda key: random.variates(key, shapes, 5)))(keys)

    looped, fixed = draws(hardware.CPU._replace(is_accelerator=False)), draws(hardware.ACCELERATOR)
    for ours, theirs in zip(fixed, looped, strict=True):
        assert np.isclose(ours, theirs, rtol=1e-3, atol=1e-3).mean() > 0.9999
    assert stats.kstest(np.exp(fixed[0][:, 1::4]).ravel(), "expon").pvalue > 1e-4


@pytest.mark.parametrize(
    ("n_columns", "options"),
    [
        (2, {}),
        pytest.param(7, {}, marks=slow),
        pytest.param(2, {"covariance_type": "diag", "family": "t", "noise": True}, marks=slow),
    ],
)
@pytest.mark.long
def test_sweeps_equal_the_cpus(n_columns, options, monkeypatch):
    """In several batches of blocks, of which the last overlaps the one before."""
    x = blobs(np.outer([0, 1], np.full(n_columns, 2)), size=3600)
    start = gm.Mixture([0.5, 0.5], x[[0, -1]], np.eye(n_columns))
    options = options | {"init": start, "n_chains": 2, "n_warmup": 0, "dtype": "float64"}
    usual = gm.sample(x, 2, n_draws=4, **options)
    n_features = (n_columns + 1) * (n_columns + 2) // 2
    small = hardware.ACCELERATOR._replace(features=3500 * n_features, record_bytes=1)
    monkeypatch.setattr(hardware, "CPU", small)
    post = gm.sample(x, 2, n_draws=3, **options).resume(1)
    np.testing.assert_allclose(post.log_likelihood, usual.log_likelihood, rtol=1e-7)
    np.testing.assert_allclose(post.means, usual.means, atol=1e-6)


@slow
@pytest.mark.long
def test_missing_values_give_the_cpus_answers(monkeypatch):
    x = blobs([[0, 0, 0, 0], [2, 1, 3, 0]], size=300)
    x[np.random.default_rng(0).random(x.shape) < 0.15] = np.nan
    start = gm.Mixture([0.5, 0.5], [[0, 0, 0, 0], [1, 1, 1, 1]], np.eye(4))

    def answers():
        fit = gm.fit(x, 2, init=start, tol=0, max_iter=5)
        return fit.history, fit.covariances, fit.impute(x), fit.log_density(x)

    usual = answers()
    monkeypatch.setattr(hardware, "CPU", hardware.ACCELERATOR)
    for ours, theirs in zip(answers(), usual, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10)


@slow
@pytest.mark.long
def test_collapsed_gibbs_resumes_where_rows_are_padded_otherwise(monkeypatch):
    options = {"method": "collapsed", "n_chains": 2, "n_warmup": 0, "n_draws": 2}
    post = gm.sample(blobs([0, 3], size=1501), 2, init=gm.Mixture([0.5, 0.5], [0, 3], 1), **options)
    usual = post.resume(2)
    monkeypatch.setattr(hardware, "CPU", hardware.CPU._replace(block_rows=430))
    moved = post.resume(2)
    assert len({p._trace.checkpoint.states.labels.shape for p in (usual, moved)}) == 2
    np.testing.assert_allclose(moved.means, usual.means, atol=1e-6)


@slow
@pytest.mark.parametrize("kind", ["many chains", "rounded rows", "far clusters"])
def test_ordinary_data_stay_in_float32_and_keep_their_precision(kind, as_gpu, monkeypatch):
    x, k, n_chains = {
        "many chains": (load("galaxies.csv"), 6, 4096),
        "rounded rows": (blobs([[0, 0], [25, 9], [9, 40]], size=50_000).round(1), 3, 2),
        "far clusters": (blobs([[0, 0], [900, 500]], size=5000), 2, 2),
    }[kind]
    monkeypatch.setattr(Arithmetics, "finer", lambda *_: pytest.fail("left float32"))
    rows = np.reshape(x, (len(x), -1))
    start = gm.Mixture(
        np.ones(k) / k,
        rows[len(x) // (2 * k) :: len(x) // k][:k],
        np.eye(rows.shape[1]) * (1e6 if k == 6 else 1),
    )
    post = gm.sample(x, k, init=start, n_chains=n_chains, n_warmup=0, n_draws=2, thin=50)
    assert not post._trace.checkpoint.levels.any()
    last = gm.Mixture(post.weights[0, -1], post.means[0, -1], post.covariances[0, -1])
    exact_sum = log_density(last, rows).sum()
    assert post.log_likelihood[0, -1] == pytest.approx(exact_sum, abs=1e-5 * len(x))


@slow
def test_only_kept_draws_leave_the_device(as_gpu, monkeypatch):
    lengths, on_host = [], []
    store, call = records.Records._store, Program.__call__

    def counted_store(self, buffer, *rest):
        lengths.append(len(buffer.log_likelihood))
        store(self, buffer, *rest)

    def watched_call(self, chains, *rest):
        on_host.extend(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(chains))
        return call(self, chains, *rest)

    monkeypatch.setattr(records.Records, "_store", counted_store)
    monkeypatch.setattr(Program, "__call__", watched_call)
    start = gm.Mixture([0.5, 0.5], [0, 3], 1)
    gm.sample(blobs([0, 3]), 2, init=start, n_warmup=20_000, n_draws=7, thin=3000)
    assert 7 <= sum(lengths) < 14 and on_host and not any(on_host)


@slow
@pytest.mark.long
def test_analysis_takes_few_calls_and_little_padding(monkeypatch):
    x, start = load("faithful.csv"), gm.Mixture([0.5, 0.5], [[2, 55], [4, 80]], np.diag([0.1, 30]))
    post = gm.sample(x, 2, init=start, n_chains=16, n_warmup=0, n_draws=1000)
    copy, blocks, call = pickle.loads(pickle.dumps(post)), [], Program.__call__
    usual = post.means, post.log_density(x), post.predict_proba(x)

    def watched_call(self, *arguments):
        blocks.extend(a.rows.size // 3 for a in arguments if hasattr(a, "rows"))
        return call(self, *arguments)

    monkeypatch.setattr(hardware, "CPU", hardware.ACCELERATOR)
    monkeypatch.setattr(Program, "__call__", watched_call)
    for ours, theirs in zip(
        (copy.means, copy.log_density(x), copy.predict_proba(x)), usual, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-12)
    assert len(blocks) <= 6 and max(blocks) < 2 * len(x)


@slow
@pytest.mark.long
def test_many_tables_are_taken_in_groups_that_fit(monkeypatch):
    tables, sizes, call = [blobs([0, gap]) for gap in (4, 6, 8)], set(), Program.__call__
    usual = [gm.fit(x, 2, n_init=4).log_likelihood for x in tables]

    def watched_call(self, first, second, *rest):
        if hasattr(second, "model"):
            sizes.add(second.data.blocks.rows.size)
        return call(self, first, second, *rest)

    monkeypatch.setattr(hardware, "CPU", hardware.ACCELERATOR._replace(features=2**13))
    monkeypatch.setattr(Program, "__call__", watched_call)
    fits = gm.fit_many(tables, 2, n_init=4)
    np.testing.assert_allclose([fit.log_likelihood for fit in fits], usual, atol=1e-4)
    assert 0 < max(sizes) < 2**13 / 2


@dataclass(frozen=True)
class Card:
    n_bytes: int = 60 * 2**30
    platform: str = "gpu"
    process_index: int = 0

    def memory_stats(self):
        return {"bytes_limit": self.n_bytes}


@pytest.mark.parametrize(
    ("method", "n_rows", "n_chains", "platform"),
    [
        ("blocked", 272, 8, "cpu"),
        ("blocked", 272, 65_536, "gpu"),
        ("blocked", 10**6, 8, "gpu"),
        ("collapsed", 10**5, 8, "cpu"),
        ("collapsed", 100, 2**20, "gpu"),
        ("hmc", 272, 8, "cpu"),
    ],
)
def test_small_serial_runs_go_to_the_cpu(method, n_rows, n_chains, platform, monkeypatch):
    run = create_run(method, read_table(blobs([0, 3])), 10, n_components=2, prior=None)
    job = run.algorithm.traits, run.model, (n_rows, 1), n_chains
    monkeypatch.setattr(hardware, "default_device", Card)
    assert choose_placement(*job).devices[0].platform == platform
    named = choose_placement(*job, (Card(),))
    assert named.devices == (Card(),) and named.group_size > min(n_chains - 1, 2**16)


def test_sizes_follow_the_cards_memory():
    large, small = map(hardware.of_device, (Card(), Card(6 * 2**30)))
    assert large == hardware.ACCELERATOR
    assert (small.scores, small.block_rows) == (large.scores // 8, large.block_rows)


def test_too_much_shared_memory_is_not_blamed_on_the_user():
    message = "RESOURCE_EXHAUSTED: Shared memory size limit exceeded"
    with pytest.raises(jax.errors.JaxRuntimeError, match="Shared"), own_settings():
        raise jax.errors.JaxRuntimeError(message)


@slow
@pytest.mark.long
def test_the_callers_settings_do_not_leak_in(as_gpu, fresh_programs):
    x = blobs([0, 3])
    with (
        jax.set_mesh(jax.make_mesh((1,), ("own",))),
        jax.transfer_guard("disallow"),
        jax.debug_nans(True),
        jax.disable_jit(True),
    ):
        post = gm.sample(x, 2, n_draws=20)
        results = post.means, post.log_density(x)
    post = gm.sample(x, 2, n_draws=20)
    for ours, theirs in zip(results, (post.means, post.log_density(x)), strict=True):
        np.testing.assert_array_equal(ours, theirs)
