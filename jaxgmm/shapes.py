"""Array annotations, such as ``Float[Array, "K D"]``. They are jaxtyping's, and tests check them.

Axis names: C chains, S draws, N rows, B rows of one block, K components, D columns,
E = 1 + D, F features,
G distinct covariances (K, or 1 when tied), V variances of one covariance that can differ.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped
from jaxtyping import Integer as Int

# The model's arithmetic runs on JAX arrays, tracers and NumPy arrays alike.
Array = Any
NDArray = np.ndarray
PyTree = Any

__all__ = ["Array", "Bool", "Float", "Int", "NDArray", "PyTree", "Shaped"]
