"""How many chains and rows the pass takes at a time, and roughly how long it takes."""

from typing import NamedTuple

import jax

from jaxgmm.kernels.algorithm import Traits
from jaxgmm.model.model import Model
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import ceil_div
from jaxgmm.rows.products import quickest_products


class Budget(NamedTuple):
    """Sizes, in array elements, that suit a kind of device."""

    scores: int
    features: int
    fewest_rows: int
    most_rows: int
    parameters: int


# A CPU's block should stay in its L2 cache. An accelerator needs few, large launches instead.
_CPU = Budget(
    scores=2**16 + 2**15, features=2**17, fewest_rows=256, most_rows=2048, parameters=2**20
)
_ACCELERATOR = Budget(
    scores=2**27, features=2**27, fewest_rows=256, most_rows=2**16, parameters=2**25
)


class Tile(NamedTuple):
    group_size: int
    block_size: int


def choose_tile(
    structure: Structure,
    n_components: int,
    shape: tuple[int, ...],
    n_chains: int,
    n_workers: int = 1,
    platform: str | None = None,
) -> Tile:
    """Split chains into equal groups, as many for each worker, and rows into equal blocks."""
    n_rows, n_columns = max(shape[0], 1), shape[1]
    budget = _CPU if (platform or jax.default_backend()) == "cpu" else _ACCELERATOR
    n_features = structure.n_features(n_columns)
    copied = n_columns * quickest_products(structure, n_components, n_columns).n_forms(n_components)
    largest_group = min(
        budget.scores // (n_components * min(n_rows, budget.fewest_rows)),
        budget.parameters // (n_components * n_features),
        budget.features // (copied * budget.fewest_rows) if copied else n_chains,
    )
    n_groups = n_workers * ceil_div(n_chains, n_workers * max(largest_group, 1))
    group_size = ceil_div(n_chains, n_groups)
    # Forms are unpacked for every block, which is worth blocks four times as large.
    height = ceil_div(group_size * copied, 4) or n_features
    most_rows = min(budget.scores // (group_size * n_components), budget.features // height)
    most_rows = max(min(most_rows, budget.most_rows), budget.fewest_rows)
    n_blocks = max(round(n_rows / most_rows), 1)
    # All tiny tables share one shape, and so one compilation.
    return Tile(group_size, max(8 * ceil_div(n_rows, 8 * n_blocks), 32))


def step_cost(traits: Traits, model: Model, n_rows: int) -> float:
    """Nanoseconds for one step of one chain on one core. Only speed may depend on it."""
    n_features = model.structure.n_features(model.n_columns)
    update = 150 + n_features * (20 + model.structure.width(model.n_columns) / 4)
    rows = n_rows * (2 + n_features / 20)
    return model.n_components * (traits.row_cost * rows + traits.update_cost * update)


def runs_briefly(traits: Traits, model: Model, n_rows: int, n_chains: int) -> bool:
    """Whether a usual run of one group takes far less time than compiling it."""
    if traits.brief_rows is not None:
        return n_rows <= traits.brief_rows
    return n_rows * n_chains * model.n_components * (model.n_columns + 1) < 2**16
