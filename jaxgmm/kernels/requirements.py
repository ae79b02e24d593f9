"""What each method can take. docs/methods.md shows this table."""

from collections.abc import Iterable

import numpy as np

from jaxgmm.data.table import Table
from jaxgmm.model.model import Model
from jaxgmm.model.options import Options

LACKS: dict[str, tuple[str, ...]] = {
    "em": ("a learned concentration", "an unknown K", "independent means"),
    "blocked": (),
    "collapsed": (
        'family="t"',
        "noise=True",
        "missing values",
        "sample_weight",
        "fixed covariances",
        "rows on several hosts",
        "an unknown K",
        "independent means",
        "errors",
        "groups",
    ),
    "hmc": (
        'family="t"',
        "noise=True",
        "a learned concentration",
        "an unknown K",
        "independent means",
        "errors",
        "groups",
    ),
}
CLASHES: dict[str, dict[str, str]] = {
    "errors": {'family="t"': "Use Gaussians, with noise=True for outliers."},
    "groups": {
        "an unknown K": "Compare counts with gm.select, or give a small concentration.",
        "a learned concentration": "Give the prior a small one instead.",
        "fixed weights": "Leave the weights free.",
    },
}
"""What no method takes together, and what to do instead."""
_TITLES = {"em": "EM", "collapsed": "Collapsed Gibbs", "hmc": "HMC"}
_MOST_REPEATS = 8


def training_rows(method: str, table: Table) -> Table:
    table = table.informative()
    if table.weights is None or method == "em" or "sample_weight" in LACKS[method]:
        return table
    # Splitting a count costs more than a few labels, and each repeat has its own missing cells
    # and true values.
    is_light = table.total_weight <= _MOST_REPEATS * len(table.values)
    return table.written_out(table.missing.any(1) | is_light | ("errors" in table.extras))


def require_options(
    method: str,
    options: Options,
    extras: Iterable[str],
    has_missing: bool,
    spans_hosts: bool = False,
) -> None:
    prior = options.prior
    if (
        method == "em"
        and prior
        and (prior.concentration is None or np.min(prior.concentration) < 1)
    ):
        raise ValueError(
            "With a concentration that can be below 1 the posterior has no mode, as it grows "
            "without bound when a weight nears 0. Use one of at least 1, or gm.sample."
        )
    present = dict.fromkeys([f'family="{options.family}"', *extras], True) | {
        "noise=True": options.noise,
        "missing values": has_missing,
        "fixed covariances": "scales" in options.fixed_parts,
        "fixed weights": "weights" in options.fixed_parts,
        "a learned concentration": prior is not None and prior.concentration is None,
        "rows on several hosts": spans_hosts,
        "an unknown K": options.counts is not None,
        "independent means": prior is not None and prior.has_independent_means,
    }
    for feature in filter(present.get, CLASHES):
        for other in filter(present.get, CLASHES[feature]):
            raise ValueError(f"{feature} cannot go with {other}. {CLASHES[feature][other]}")
    for feature in filter(present.get, LACKS[method]):
        raise ValueError(f'{_TITLES[method]} cannot take {feature}; method="blocked" can.')


def require_model(method: str, model: Model) -> None:
    held, rounding = model.weights.fixed, model.prior and model.prior.rounding
    if method == "em" and held is not None and held.min() < -700:
        raise ValueError(
            "A fixed weight of 0 leaves its component undetermined; use fewer components."
        )
    if method == "collapsed" and rounding and rounding.relative is not None:
        raise ValueError(
            "Collapsed Gibbs and the evidence cannot take values some 1e10 cluster widths from "
            'the rest; method="blocked" can. If they mark missing values, make them NaN.'
        )
    if method == "collapsed" and rounding and rounding.uneven is not None:
        raise ValueError(
            "Collapsed Gibbs and the evidence cannot take rounded values whose steps a transform "
            'makes so unequal; method="blocked" and criterion="loo" can.'
        )
    if method == "hmc" and not model.n_parameters(max(model.n_components, 2)):
        raise ValueError(
            'Every parameter is fixed, so HMC has nothing to move; use method="blocked".'
        )
