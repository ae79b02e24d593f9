"""Runs that go on until they converge, their checkpoints, and functions of their draws."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import blobs, faithful, load

import jaxgmm as gm
from jaxgmm.results import checkpoints
from jaxgmm.runs import budget
from jaxgmm.runtime import driver
from jaxgmm.sklearn import GibbsGaussianMixture

EASY, SLOW = blobs([0, 9]), blobs([0, 2.5])


def assert_same(a, b):
    assert (a.n_warmup, a.thin) == (b.n_warmup, b.thin)
    np.testing.assert_array_equal(a.log_likelihood, b.log_likelihood)
    np.testing.assert_array_equal(a.covariances, b.covariances)


@pytest.mark.slow
@pytest.mark.long
def test_a_run_goes_on_until_it_converges_and_keeps_its_shape():
    assert not gm.sample(SLOW, 2, n_draws=1000).diagnose().ok
    post = gm.sample(SLOW, 2)
    assert post.diagnose().ok and post.thin > 1 and post.weights.shape == (8, 1000, 2)
    # Thinning as it goes leaves just what those lengths would have kept.
    assert_same(post, gm.sample(SLOW, 2, n_warmup=post.n_warmup, thin=post.thin))
    easy = gm.sample(EASY, 2)
    assert (easy.n_warmup, easy.n_draws, easy.thin) == (500, 1000, 1)


@pytest.mark.parametrize(
    ("given", "expected"),
    [({"n_warmup": 7}, (7, 1000, 1)), ({"n_draws": 9}, (500, 9, 1)), ({"thin": 1}, (500, 1000, 1))],
)
def test_any_stated_length_is_obeyed(given, expected):
    post = gm.sample(SLOW, 2, **given)
    assert (post.n_warmup, post.n_draws, post.thin) == expected


def test_at_its_limit_a_run_warns_and_effort_raises_the_limit(monkeypatch):
    monkeypatch.setattr(budget, "LIMIT", 0)
    monkeypatch.setattr(budget, "LEAST_LIMIT", 2)
    with pytest.warns(gm.ConvergenceWarning, match="Not converged.*Raise effort") as caught:
        assert gm.sample(SLOW, 2).n_draws == 1000
    assert caught[0].filename == __file__
    assert gm.sample(SLOW, 2, effort=50).diagnose().ok


@pytest.mark.slow
@pytest.mark.long
def test_many_tables_and_the_estimator_run_until_they_converge():
    easy, slow = gm.sample_many([EASY, SLOW], 2)
    assert easy.thin == 1 and slow.thin > 1 and easy.diagnose().ok and slow.diagnose().ok
    post = GibbsGaussianMixture(2, random_state=0).fit(SLOW).posterior_
    assert post.thin > 1 and post.diagnose().ok


@pytest.mark.slow
@pytest.mark.long
def test_real_tables_converge_by_default():
    assert gm.sample(faithful(), 3).diagnose().ok
    columns = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
    post = gm.sample(load("penguins.csv", columns), 5)
    assert post.diagnose().ok and post._trace.marginal.moves_in_cycle[1] > 0


class Killed(BaseException):
    pass


def run_with_kills(monkeypatch, path, n_saves, *arguments, **options):
    """Every call dies just after its `n_saves`-th save, so the run goes on from many places."""
    save, n_kills, left = checkpoints.CheckpointFile.save, 0, [0]

    def save_and_die(self, trace):
        save(self, trace)
        self.due, left[0] = 0, left[0] - 1
        if not left[0]:
            raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.CheckpointFile, "save", save_and_die)
        patch.setattr(driver.Driver, "_pace", lambda self, n_groups: driver.Pace(437))
        while n_kills < 200:
            left[0] = n_saves + n_kills // 8
            try:
                return gm.sample(*arguments, checkpoint=path, **options), n_kills
            except Killed:
                n_kills += 1
    pytest.fail("The run makes no progress.")


@pytest.mark.parametrize("options", [{}, {"n_warmup": 1000, "n_draws": 300, "thin": 3}])
def test_a_killed_run_carries_on_as_if_unbroken(options, monkeypatch, tmp_path):
    post, n_kills = run_with_kills(monkeypatch, tmp_path / "run", 3, SLOW, 2, **options)
    assert n_kills > 2
    assert_same(post, gm.sample(SLOW, 2, **options))
    assert_same(post, gm.load(tmp_path / "run"))


@pytest.mark.slow
@pytest.mark.long
def test_kills_do_not_disturb_the_tuning(monkeypatch, tmp_path):
    monkeypatch.setattr(budget, "WORTH_COMPILING", 0)
    x = blobs([0, 2], size=2000)
    post, _ = run_with_kills(monkeypatch, tmp_path / "run", 3, x, 2)
    assert post._trace.marginal is not None
    assert_same(post, gm.sample(x, 2))


@pytest.mark.slow
@pytest.mark.long
def test_a_run_survives_sigkill(tmp_path):
    path, options = tmp_path / "run", {"n_draws": 500, "thin": 400}
    np.save(tmp_path / "x.npy", SLOW)
    code = "import jaxgmm, numpy; x = numpy.load('x.npy')\n"
    code += f"jaxgmm.sample(x, 2, checkpoint='run', **{options})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as process:
        while process.poll() is None and (not path.exists() or path.stat().st_size < 60_000):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and 0 < gm.load(path).n_draws < 500
    assert_same(gm.sample(SLOW, 2, checkpoint=path, **options), gm.sample(SLOW, 2, **options))


@pytest.mark.parametrize(
    "change",
    [
        {"x": EASY + np.eye(200, 1) * 1e-9},
        {"n_components": 3},
        {"prior": gm.Prior(2)},
        {"seed": 1},
        {"n_draws": 11},
        {"sample_weight": np.arange(200) % 3},
        {"covariance_type": "tied"},
        {"method": "collapsed"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_calls_checkpoint_is_refused_and_left(change, tmp_path):
    call = {"x": EASY, "n_components": 2, "n_draws": 10, "checkpoint": tmp_path / "run"}
    gm.sample(**call)
    before = call["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match=f"differs in [^.]*{next(iter(change))}"):
        gm.sample(**call | change)
    assert call["checkpoint"].read_bytes() == before


def test_other_files_are_refused_and_left(tmp_path):
    (tmp_path / "notes").write_text("mine")
    gm.sample(EASY, 2, n_draws=10).save(tmp_path / "result")
    for name, message in [("notes", "not written by jaxgmm"), ("result", "not a checkpoint")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=message):
            gm.sample(EASY, 2, n_draws=10, checkpoint=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(FileNotFoundError, match="does not exist"):
        gm.sample(EASY, 2, checkpoint=tmp_path / "nowhere" / "run")


def test_a_fresh_seed_carries_on_too(tmp_path):
    call = {"n_draws": 10, "seed": None, "checkpoint": tmp_path / "run"}
    assert_same(gm.sample(EASY, 2, **call), gm.sample(EASY.tolist(), 2, **call))


def test_ctrl_c_keeps_an_automatic_runs_draws(monkeypatch):
    advance = driver._Advance.group

    def interrupted(self, step, stop, group):
        if stop > 1500:
            raise KeyboardInterrupt
        return advance(self, step, stop, group)

    monkeypatch.setattr(driver._Advance, "group", interrupted)
    with pytest.warns(gm.ConvergenceWarning, match="Interrupted"):
        assert gm.sample(SLOW, 2).n_draws == 1000


def test_any_function_of_the_draws_is_summarised():
    post = gm.sample(EASY, 2)
    gap = post.means[..., 1, 0] - post.means[..., 0, 0]
    half = np.where(post.weights[..., 0] > 0.5, gap, np.nan)
    summary = post.summarise({"gap": gap, "w": post.weights, "half": half, "far": gap > 9})
    assert summary["w[1]"] == post.summary()["weight[1]"] and summary.diagnosis.ok
    np.testing.assert_allclose(summary["gap"].quantiles[::4], np.quantile(gap, [0.025, 0.975]))
    assert summary["half"].mean == pytest.approx(np.nanmean(half))
    assert summary["half"].ess_bulk == pytest.approx(summary["gap"].ess_bulk / 2, rel=0.15)
    assert not post.summarise(gap + np.arange(8)[:, None]).diagnosis.ok
    # Leaving draws out must not hide that the chains disagree, nor that one has none.
    apart = (gap - gap.mean()) / gap.std() + np.resize([0.25, -0.25], (8, 1))
    is_kept = np.random.default_rng(0).random(gap.shape) < 0.2
    assert post.summarise(np.where(is_kept, apart, np.nan)).diagnosis.rhat > 1.02
    assert not post.summarise(np.where(np.arange(8)[:, None], gap, np.nan)).diagnosis.ok
    with pytest.raises(ValueError, match=r"begins with \(8, 1000\)"):
        post.summarise(gap.ravel())
