"""How the pass gets a block's scores and sums. All routes give the same totals."""

import enum

from jaxgmm.model.target import Target
from jaxgmm.numerics import hardware
from jaxgmm.rows import skipping
from jaxgmm.rows.arithmetic import Arithmetic
from jaxgmm.rows.products import is_fused


class Route(enum.Enum):
    FEATURES = enum.auto()
    """Two products with all of a row's features."""
    SKIPPING = enum.auto()
    """A negligible membership's score may be only an upper bound; see `rows/skipping.py`."""
    LINEAR = enum.auto()
    """Scores lack the quadratic term that their components share; see `rows/shared_form.py`."""


def skips(target: Target) -> bool:
    model, blocks = target.model, target.data.blocks
    sizes = model.structure, model.n_components, (blocks.rows.shape[-1], model.n_columns)
    return blocks.is_complete and skipping.pays(hardware.traced(), *sizes)


def has_own_origins(target: Target, arithmetic: Arithmetic) -> bool:
    """Whether rows are taken about each component's mean."""
    model = target.model
    fuses = is_fused(model.structure, model.n_components, model.n_columns)
    return arithmetic.centred or model.components.errors is not None or fuses or skips(target)


def choose_route(target: Target, arithmetic: Arithmetic, is_linear: bool) -> Route:
    """`is_linear` if the caller could do with that route."""
    data, structure = target.data, target.model.structure
    if skips(target):
        return Route.SKIPPING
    is_linear &= structure.has_one_form and data.moments is not None and data.span is None
    return Route.LINEAR if is_linear and not has_own_origins(target, arithmetic) else Route.FEATURES
