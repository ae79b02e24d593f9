import exact
import numpy as np
import pytest
from helpers import REFERENCES, blobs, faithful, load
from scipy import special

import jaxgmm as gm
from jaxgmm.runtime.programs import Program

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("covariance_type", ["full", "spherical"])
def test_evidence_matches_enumeration(covariance_type):
    value, error = gm.evidence(exact.X, 3, covariance_type=covariance_type, prior=exact.PRIOR)
    truth = exact.Enumeration(exact.X, 3, exact.PRIOR, covariance_type).log_evidence
    assert abs(value - truth) < min(0.05, 6 * error)


def test_evidence_under_a_learned_mean_precision():
    """The exact answer integrates enumerations over that one number's Gamma prior."""
    nodes, weights = np.polynomial.legendre.leggauss(40)
    logs = -6 + 8 * nodes
    density = np.sqrt(5 * np.exp(logs) / np.pi) * np.exp(-5 * np.exp(logs))
    fixed = {"mean": exact.PRIOR.mean, "dof": 4.5, "scale": exact.PRIOR.scale}
    each = [
        exact.Enumeration(exact.X, 2, gm.Prior(mean_precision=np.exp(v), **fixed)).log_evidence
        for v in logs
    ]
    truth = special.logsumexp(each, b=8 * weights * density)
    assert gm.evidence(exact.X, 2, prior=gm.Prior(**fixed)).log_evidence == pytest.approx(
        truth, abs=0.05
    )


@pytest.mark.parametrize(
    "reference",
    [REFERENCES["posterior"][0], REFERENCES["posterior"][1]],
    ids=lambda r: r["file"],
)
@pytest.mark.long
def test_selection_by_evidence_matches_the_references(reference):
    x = load(reference["file"], reference["columns"]) / reference["divide_by"]
    expected = {int(k): value for k, value in reference["log_evidence"].items() if k in "2356"}
    result = gm.select(x, expected, criterion="evidence", prior=gm.Prior(**reference["prior"]))
    assert result.scores == pytest.approx(expected, abs=0.3)
    assert isinstance(result.best, gm.Posterior) and result.best.n_components == result.n_components
    if reference["file"] == "galaxies.csv":
        assert not result.settled and "do not settle" in repr(result)


@pytest.mark.long
def test_bic_matches_separate_fits_and_compiles_once(monkeypatch):
    x, compiled, compile_ = faithful(), set(), Program.compile
    monkeypatch.setattr(Program, "compile", lambda *a: compiled.add(found := compile_(*a)) or found)
    result = gm.select(x, range(1, 6), covariance_type=["full", "tied"])
    assert len(compiled) <= 8
    assert (result.covariance_type, result.n_components, result.best.n_components) == ("tied", 3, 3)
    assert result.best.bic == result.scores[3] == pytest.approx(2314.2957, abs=0.01)
    assert result.best.log_density(x).sum() == pytest.approx(-1126.3159, abs=0.01)
    assert [c.score for c in result.candidates[1:3]] == pytest.approx(
        [2322.1917, 2333.7267], abs=0.01
    )


@pytest.mark.long
def test_icl_prefers_separate_clusters():
    x = blobs([0, 2.5, 12], size=7000)
    assert gm.select(x, range(1, 5)).n_components == 3
    result = gm.select(x, range(1, 5), criterion="icl")
    assert result.n_components == 2 and result.settled


@pytest.mark.long
def test_leave_one_out_matches_the_closed_form():
    """The clusters are far enough apart that only the obvious labelling counts."""
    x, prior = blobs([[0, 0], [14, 9]], size=60), gm.Prior(1, [7, 4], 0.02, 4, np.eye(2))
    result = gm.select(x, [1, 2], criterion="loo", prior=prior)
    for k, score in result.scores.items():
        labels = np.repeat([0, k - 1], 60)
        rest = [
            exact.log_marginal(np.delete(x, i, 0), np.delete(labels, i), k, prior, "full")
            for i in range(120)
        ]
        assert score == pytest.approx(
            120 * exact.log_marginal(x, labels, k, prior, "full") - sum(rest), abs=0.3
        )
    assert result.settled and result.n_components == 2
