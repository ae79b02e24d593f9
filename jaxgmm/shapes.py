"""Array annotations in the jaxtyping style, such as ``Float[Array, "K D"]``.

Axis names: C chains, S draws, N rows, B rows of one block, K components, D columns,
F features, G covariance groups (K, or 1 when tied).
"""

from typing import Annotated as Bool
from typing import Annotated as Float
from typing import Annotated as Int
from typing import Any, TypeAlias

import numpy as np

# The model layer's arithmetic runs on JAX arrays, tracers and NumPy arrays alike.
Array: TypeAlias = Any
NDArray: TypeAlias = np.ndarray
PyTree: TypeAlias = Any

__all__ = ["Array", "Bool", "Float", "Int", "NDArray", "PyTree"]
