import re

import arviz as az
import exact
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, faithful, log_density
from scipy import signal

import jaxgmm as gm
from jaxgmm.analysis.convergence import assess
from jaxgmm.analysis.least_loss import LOSSES
from jaxgmm.search.chains import Agreement

THREE = blobs([0, 10, 20])


def joined(*posts):
    """One posterior from the chains of several."""
    draws, states = jax.tree.map(
        lambda *a: np.concatenate(a), *[(p._trace.draws, p._trace.checkpoint.states) for p in posts]
    )
    trace = posts[0]._trace
    return gm.Posterior(
        posts[0]._run,
        trace._replace(draws=draws, checkpoint=trace.checkpoint._replace(states=states)),
    )


@pytest.fixture(scope="module")
def old_faithful():
    return gm.sample(pd.DataFrame(faithful(), columns=["<b>$a$", "waiting"]), 2)


@pytest.mark.parametrize("shape", [(4, 1000), (2, 101), (200, 9), (3, 4)])
@pytest.mark.parametrize("memory", [-0.6, 0, 0.9, 0.999])
def test_equal_to_arviz(shape, memory):
    draws = signal.lfilter([1], [1, -memory], np.random.default_rng(0).standard_t(3, shape))
    for values in (draws, np.round(draws / draws.std() * 3)):
        expected = (
            az.rhat(values),
            az.ess(values),
            az.ess(values, method="tail", prob=(0.05, 0.95)),
            az.mcse(values),
        )
        np.testing.assert_allclose(
            assess(values, np.arange(shape[0]))[:4], np.hstack(expected), rtol=1e-8
        )


def test_a_healthy_default_run(old_faithful):
    diagnosis, summary = old_faithful.diagnose(), old_faithful.summary()
    assert (
        diagnosis.ok
        and diagnosis.rhat < 1.01
        and diagnosis.ess > 2000
        and not diagnosis.trapped_chains
    )
    waits = old_faithful.means[..., 1, 1]
    assert (
        summary["mean[1, waiting]"].mean
        == pytest.approx(waits.mean())
        == pytest.approx(80, abs=0.2)
    )
    assert summary["mean[1, waiting]"].ess_bulk == pytest.approx(az.ess(waits))
    assert all(
        part in " ".join(repr(summary).split())
        for part in ("97.5%", "mean [3.488, 70.9]", "scale learned", "waiting 1.", "Converged")
    )
    assert "&lt;b&gt;$a$" in summary._repr_html_() and "<b>" not in summary._repr_html_()


@pytest.mark.slow
def test_equal_means_are_aligned_by_their_variances():
    x = blobs([0, 0], size=1000) * np.repeat([1, 5], 1000)[:, None]
    starts = gm.Mixture([0.5, 0.5], [0, 0], [1, 25]), gm.Mixture([0.5, 0.5], [0, 0], [25, 1])
    post = joined(
        *(gm.sample(x, 2, init=start, seed=seed, thin=4) for seed, start in enumerate(starts))
    )
    assert post.diagnose().rhat < 1.01
    np.testing.assert_allclose(np.sort(post.covariances.mean((0, 1)).ravel()), [1, 25], rtol=0.15)
    assert post.predict([0.0])[0] != post.predict([9.0])[0]


def test_a_trapped_chain_is_named():
    good, merged = (
        gm.Mixture(np.ones(3) / 3, [0, 10, 20], [1, 1, 1]),
        gm.Mixture([0.6, 0.2, 0.2], [5, 19.5, 20.5], [26, 1, 1]),
    )
    x, options = blobs([0, 10, 20], size=1000), {"n_chains": 2, "n_warmup": 20, "n_draws": 100}
    post = joined(
        *(
            gm.sample(x, 3, init=start, seed=seed, **options)
            for seed, start in enumerate([good, merged, good])
        )
    )
    assert post.diagnose().trapped_chains == [2, 3] and not post.diagnose().ok
    with pytest.warns(gm.ConvergenceWarning, match="Chains 2, 3 are trapped"):
        post.checked(100)
    assert "init unset" in post.diagnose().verdict
    searched = gm.Posterior(
        post._run, post._trace._replace(agreement=Agreement(4, 4, np.arange(6)))
    )
    advised = re.search(r"init=post.draw\((\d), -1\)", searched.diagnose().verdict)
    again = gm.sample(x, 3, init=searched.draw(int(advised[1]), -1), **options)
    assert again.log_likelihood.mean() == pytest.approx(post.log_likelihood[0].mean(), abs=2)


@pytest.mark.slow
@pytest.mark.long
def test_many_short_chains():
    x = blobs([0, 3.5], size=50)
    settled = gm.sample(x, 2, n_chains=2048, n_warmup=500, n_draws=10).diagnose()
    assert settled.ok and settled.rhat > 1.1 and settled.nested_rhat < 1.01
    start = gm.Mixture([0.5, 0.5], [1.5, 2], [4, 4])
    assert not gm.sample(x, 2, init=start, n_chains=2048, n_warmup=0, n_draws=10).diagnose().ok


@pytest.mark.slow
@pytest.mark.long
def test_empty_components_do_not_spoil_the_summary():
    post = gm.sample(
        THREE, 6, prior=gm.Prior.normal_gamma(10, 0.05, 0.05, 0.05, concentration=0.01)
    )
    summary = post.summary()
    assert [round(summary[f"mean[{k}, x0]"].mean) for k in range(3)] == [0, 10, 20]
    assert (
        "weight[3]" not in summary
        and "nan" not in repr(summary)
        and "usually empty: 3" in repr(summary)
    )


@pytest.mark.slow
@pytest.mark.long
def test_coclustering_and_partitions_match_enumeration():
    post = gm.sample(exact.X, 3, prior=exact.PRIOR, n_chains=256, n_draws=500)
    truth = exact.Enumeration(exact.X, 3, exact.PRIOR)
    np.testing.assert_allclose(post.coclustering(), truth.coclustering(), atol=0.01)
    np.testing.assert_allclose(
        post.coclustering([4, 0]), post.coclustering()[np.ix_([4, 0], [4, 0])]
    )
    members = np.eye(6)[truth.labellings]
    for loss, term in LOSSES.items():

        def expected_loss(labels, term=term):
            overlaps = np.eye(6)[labels].T @ members
            return term(np.bincount(labels) * 1.0).sum() - 2 * truth.probabilities @ term(
                overlaps
            ).sum((1, 2))

        assert (
            expected_loss(post.partition(loss=loss))
            < min(map(expected_loss, truth.labellings)) + 0.02
        )


@pytest.mark.slow
@pytest.mark.long
def test_large_tables_are_partitioned_but_not_coclustered():
    x = blobs([0, 7], size=150_000)
    post = gm.sample(x, 2, n_chains=2, n_warmup=10, n_draws=10)
    assert np.mean(post.partition() == np.repeat([0, 1], 150_000)) > 0.999
    with pytest.raises(ValueError, match="subset"):
        post.coclustering()


def test_arviz_export(old_faithful):
    data = old_faithful.to_arviz(log_likelihood=True)
    assert data.posterior["means"].dims == ("chain", "draw", "component", "feature")
    assert float(
        data.posterior["means"].sel(feature="waiting", component=1).mean()
    ) == pytest.approx(80, abs=0.2)
    np.testing.assert_allclose(data.log_likelihood["x"].sum("row"), old_faithful.log_likelihood)
    loo = az.loo(data)
    elpd = loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd
    assert elpd == pytest.approx(log_density(gm.fit(faithful(), 2), faithful()).sum() - 11, abs=1.5)
