"""How many chains and rows the pass takes at a time, and roughly how long it takes."""

from typing import NamedTuple

from jaxgmm.kernels.algorithm import Traits
from jaxgmm.model.model import Model
from jaxgmm.model.structures import Structure
from jaxgmm.numerics.arrays import ceil_div, ceil_power_of_two
from jaxgmm.numerics.hardware import Hardware
from jaxgmm.rows import skipping
from jaxgmm.rows.products import quickest_products

_FEWEST_ROWS = 256
_FEW_CHAINS = 64
_LAUNCH_NANOSECONDS = 4000


class Tile(NamedTuple):
    group_size: int
    block_size: int


def largest_group(
    hardware: Hardware, structure: Structure, n_components: int, shape: tuple[int, ...]
) -> int:
    n_rows, n_columns = max(shape[0], 1), shape[1]
    copied = _copies(structure, n_components, n_columns)
    most = min(
        hardware.scores // (n_components * min(n_rows, _FEWEST_ROWS)),
        hardware.parameters // (n_components * structure.n_features(n_columns)),
    )
    return max(min(most, hardware.features // (copied * _FEWEST_ROWS)) if copied else most, 1)


def choose_tile(
    hardware: Hardware,
    structure: Structure,
    n_components: int,
    shape: tuple[int, ...],
    n_chains: int,
    n_workers: int = 1,
    is_complete: bool = False,
) -> Tile:
    """Split chains into equal groups, as many for each worker, and rows into equal blocks."""
    n_rows, n_columns = max(shape[0], 1), shape[1]
    if is_complete and skipping.pays(hardware, structure, n_components, shape):
        return Tile(1, _block_size(n_rows, hardware.block_rows))  # chains then share no work
    largest = largest_group(hardware, structure, n_components, shape)
    group_size = ceil_div(n_chains, n_workers * ceil_div(n_chains, n_workers * largest))
    # Forms are unpacked for every block, which is worth blocks four times as large.
    height = ceil_div(group_size * _copies(structure, n_components, n_columns), 4)
    height = height or structure.n_features(n_columns)
    most_rows = min(hardware.scores // (group_size * n_components), hardware.features // height)
    return Tile(
        group_size, _block_size(n_rows, max(min(most_rows, hardware.block_rows), _FEWEST_ROWS))
    )


def _block_size(n_rows: int, usual: int) -> int:
    n_blocks = max(round(n_rows / usual), 1)
    return max(8 * ceil_div(n_rows, 8 * n_blocks), 32)


def length_class(n_rows: int, n_chains: int) -> int:
    """Tables are padded to this, so that those of similar length share compiled programs.

    That adds at most 6%; or up to 127 rows, which cost few chains far less than compiling would.
    """
    whole = ceil_power_of_two(n_rows)
    step = max(whole // 32, min(whole, 128) if n_chains <= _FEW_CHAINS else 8)
    return max(step * ceil_div(n_rows, step), 32)


def _copies(structure: Structure, n_components: int, n_columns: int) -> int:
    """Of a column, for each chain."""
    return n_columns * quickest_products(structure, n_components, n_columns).n_forms(n_components)


def step_cost(traits: Traits, model: Model, n_rows: int) -> float:
    """Nanoseconds for one step of one chain on one core. Only speed may depend on it."""
    n_features = model.structure.n_features(model.n_columns)
    update = 150 + n_features * (20 + model.structure.width(model.n_columns) / 4)
    rows = pass_cost(model.structure, model.n_components, model.n_columns, n_rows)
    rows += model.n_components * model.further_cost(n_rows)
    return traits.row_cost * rows + traits.update_cost * model.n_components * update


def pass_cost(structure: Structure, n_components: int, n_columns: int, n_rows: int) -> float:
    return n_components * n_rows * (2 + structure.n_features(n_columns) / 20)


def step_latency(traits: Traits, n_rows: int) -> float:
    """The least nanoseconds for a step on an accelerator, however few the chains."""
    return _LAUNCH_NANOSECONDS * (traits.launches + traits.launches_a_row * n_rows)


def runs_briefly(traits: Traits, model: Model, n_rows: int, n_chains: int) -> bool:
    """Whether a usual run of one group takes far less time than compiling it."""
    if traits.brief_rows is not None:
        return n_rows <= traits.brief_rows
    each = max(model.n_columns + 1, model.error_entries)
    return n_rows * n_chains * model.n_components * each < 2**16
