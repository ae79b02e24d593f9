"""`likelihood_ratio_test`: K components, or one more?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from jaxgmm.api.calls import read_policy
from jaxgmm.data.reading import read_training_table
from jaxgmm.data.table import Table
from jaxgmm.data.validation import as_count, as_key
from jaxgmm.kernels.momentum import MomentumEM
from jaxgmm.model.options import Options
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import pieces
from jaxgmm.results.fit import Fit
from jaxgmm.runs.bootstrap import BATCH_VALUES
from jaxgmm.runs.fitting import Fitting
from jaxgmm.runtime.progress import counted, showing
from jaxgmm.runtime.run import Run
from jaxgmm.runtime.stages import run_alone, run_together
from jaxgmm.shapes import Float, NDArray

_MAX_ITER, _GAIN = 500, 1e-4
_SEEDS = 8


@dataclass(frozen=True, repr=False)
class RatioTest:
    """What `likelihood_ratio_test` found.

    Attributes
    ----------
    statistic : float
        Twice the log-likelihood that one more component gains, and at least 0.
    replicates : array of shape (n_replicates,)
        The statistic of each table that was simulated from `null`.
    null, alternative : Fit
    """

    statistic: float
    replicates: Float[NDArray, " replicates"]
    null: Fit
    alternative: Fit

    @property
    def p_value(self) -> float:
        """The share of the replicates, and of the data themselves, that reach the statistic."""
        return float(np.mean(np.r_[self.replicates, np.inf] >= self.statistic))

    def __repr__(self) -> str:
        count = self.null.n_components
        return (
            f"K={count} against K={count + 1} ({self.null.covariance_type}): statistic "
            f"{self.statistic:.2f}, p = {self.p_value:.3g} by {len(self.replicates):,} replicates"
        )


def likelihood_ratio_test(
    x: Any,
    n_components: int,
    *,
    covariance_type: str = "full",
    family: str = "gaussian",
    noise: bool = False,
    sample_weight: Any = None,
    transform: Any = None,
    n_replicates: int = 199,
    effort: float = 1,
    seed: Any = 0,
    progress: bool | None = None,
) -> RatioTest:
    """Test K components against K + 1, by the parametric bootstrap (McLachlan, 1987).

    The table and every replicate get the same search, from eight seeds and then by moves.

    Parameters
    ----------
    x, covariance_type, family, noise, transform, effort, seed, progress
        As for `fit`. Replicates lack the cells that `x` lacks.
    n_components : int
        K under the null hypothesis.
    sample_weight : array of shape (N,), optional
        Whole numbers.
    n_replicates : int
        The least possible p-value is ``1 / (n_replicates + 1)``.

    Returns
    -------
    RatioTest

    Examples
    --------
    >>> gm.likelihood_ratio_test(x, 1, n_replicates=19).p_value
    0.05
    """
    count, n_replicates = (
        as_count(n_components, "n_components"),
        as_count(n_replicates, "n_replicates"),
    )
    options = Options(count + 1, covariance_type=covariance_type, family=family, noise=noise)
    plan, (key, rows_key) = read_policy(effort, _SEEDS), random.subkeys(as_key(seed), 2)
    table = read_training_table(x, sample_weight, None, count, transform=transform).informative()
    table = table.copy() if table.weights is None else table.written_out()

    def fittings(rows: Table) -> list[Fitting]:
        run, tol = Run.create(MomentumEM(), options, rows), _GAIN / len(rows.values)
        return [
            Fitting(run.with_alive(k), key, plan, _MAX_ITER, tol, True) for k in (count, count + 1)
        ]

    with showing(progress):
        observed = fittings(table)
        null, alternative = (Fit.from_optima(f, run_alone(f.work()).optima) for f in observed)
        simulated, logs = _simulated(null, observed[0].run, np.random.default_rng(rows_key)), []
        for part in counted("Replicates", pieces((n_replicates, table.values.size), BATCH_VALUES)):
            tables = islice(simulated, len(range(n_replicates)[part]))
            works = [fitting.work() for rows in tables for fitting in fittings(rows)]
            logs += [fitted.optima[0].log_likelihood for fitted in run_together(works)]
    pairs = np.reshape([null.log_likelihood, alternative.log_likelihood, *logs], (-1, 2))
    statistics = 2 * np.maximum(pairs[:, 1] - pairs[:, 0], 0)
    return RatioTest(float(statistics[0]), statistics[1:], null, alternative)


def _simulated(null: Fit, run: Run, rng: np.random.Generator) -> Iterator[Table]:
    """Without redundant columns, which add the same to both fits of the real table."""
    like, kept = run.rows, run.is_kept
    model = null.on_fitted_scale()
    while True:
        values = model.simulate(len(like.values), seed=int(rng.integers(2**31)))[:, kept]
        yield replace(like, values=np.where(like.missing, np.nan, values), transform=None)
