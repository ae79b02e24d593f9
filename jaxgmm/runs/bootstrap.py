"""A fit's estimator on resampled rows, many replicates at a time."""

from dataclasses import replace

import numpy as np

from jaxgmm.data.table import Table
from jaxgmm.model.parameters import Parameters
from jaxgmm.numerics import random
from jaxgmm.numerics.arrays import pieces, stack
from jaxgmm.runs.fitting import Fitting, Optimum
from jaxgmm.runtime.progress import counted
from jaxgmm.runtime.stages import run_together

BATCH_VALUES = 2**22
"""Of the replicates' rows that are held at once."""


def refit_resamples(fitting: Fitting, optimum: Optimum, count: int, key: random.Key) -> Parameters:
    """Each begins at the fit, and so stays in its basin."""
    run, rng, ends = fitting.run, np.random.default_rng(key), []
    if run.n_rows != len(run.rows.values):
        raise ValueError(
            'The bootstrap cannot take rows on several hosts; method="information" can.'
        )
    for part in counted("Replicates", pieces((count, run.rows.values.size), BATCH_VALUES)):
        works = []
        for _ in range(count)[part]:
            rows = _resampled(run.rows, rng)
            own = replace(
                run,
                rows=rows,
                overview=rows,
                n_rows=len(rows.values),
                total_weight=rows.total_weight,
            )
            works.append(replace(fitting, run=own).work_like(optimum))
        ends += [end.parameters for end in run_together(works)]
    return stack(ends)


def _resampled(table: Table, rng: np.random.Generator) -> Table:
    if table.weights is None:
        rows = table.take(rng.integers(len(table.values), size=len(table.values)))
    else:
        counts = rng.multinomial(round(table.total_weight), table.weights / table.total_weight)
        rows = table.with_extras(sample_weight=counts.astype(float)).take(counts > 0)
    return replace(rows, missing_elsewhere=table.has_missing)
