"""Student-t components beside studenttmixture, and each family's sweep beside the Gaussian one."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import core, peers, tools
from benchmarks.tools import Settings, Shape, found, heading, row, steady

SHAPES = [
    Shape(272, 2, 3, 64),
    Shape(20_000, 2, 5, 8),
    Shape(20_000, 5, 8, 8),
    Shape(30_000, 16, 6, 4),
]


@tools.on_one_core
def families(settings: Settings) -> None:
    has_peer = found("studenttmixture")
    heading(
        "Families, one core: ns per row, run and step",
        "shape",
        "t EM",
        "studenttmixture",
        "ratio",
        "Gaussian sweep",
        "t sweep, relative",
        "with noise, relative",
    )
    for shape in SHAPES[: 1 if settings.tiny else None]:
        x = tools.labelled_clusters(shape, settings.seed, spread=3, dof=5)[0]
        cost = partial(_nanoseconds, x, shape, settings)
        ours, peer = cost(core.em_steps, family="t"), np.nan
        if has_peer:
            steps = partial(peers.studenttmixture_steps, x, shape.n_components)
            peer = steady(steps, settings) * 1e9 / len(x)
        plain, heavy, noisy = (
            cost(core.gibbs_steps, **options) for options in ({}, {"family": "t"}, {"noise": True})
        )
        row(shape, ours, peer, peer / ours, plain, heavy / plain, noisy / plain)


def _nanoseconds(
    x: np.ndarray, shape: Shape, settings: Settings, steps: Any, **options: Any
) -> float:
    return steady(partial(steps, x, shape, **options), settings) * 1e9 / len(x) / shape.n_chains
