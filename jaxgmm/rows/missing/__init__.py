"""Missing cells: integrated out of the scores, and then supplied to the sums."""

from jaxgmm.data.blocks import Block
from jaxgmm.model.structures import Structure
from jaxgmm.rows.contraction import Origin
from jaxgmm.rows.missing import dense, diagonal, shared
from jaxgmm.rows.missing.conditional import Conditional
from jaxgmm.shapes import Array, Float


def marginalise(
    structure: Structure, coefficients: Float[Array, "K F"], origin: Origin, block: Block
) -> tuple[Float[Array, "K B"], Conditional]:
    """Log densities of the observed cells, and the distribution of the others given those."""
    assert block.pattern is not None
    way = shared if block.pattern.is_shared else dense if structure.is_dense else diagonal
    return way.marginalise(structure, coefficients, origin, block)
