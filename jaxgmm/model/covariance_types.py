"""The fourteen covariance models, by mclust's names and by scikit-learn's."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.data.validation import as_choice
from jaxgmm.model import structures
from jaxgmm.model.constraint import Constraint
from jaxgmm.model.structures import Structure


class CovarianceType(NamedTuple):
    """Each part is Equal in all components, or Variable, or the Identity."""

    volume: str
    shape: str
    orientation: str

    @property
    def name(self) -> str:
        return "".join(self)

    @property
    def is_conjugate(self) -> bool:
        return not {"E", "V"} <= set(self)

    @property
    def free(self) -> "CovarianceType":
        """With every part variable."""
        return CovarianceType(*self.name.replace("E", "V"))

    @property
    def conjugate(self) -> "CovarianceType":
        """The nearest that contains it, and has a conjugate prior."""
        return self if self.is_conjugate else self.free

    @property
    def structure(self) -> Structure:
        return _STRUCTURES[self.conjugate.name]

    @property
    def has_own_axes(self) -> bool:
        return self.orientation not in ("I", self.shape)

    def constraint(self, n_components: int, n_columns: int) -> Constraint:
        """On the covariances of `free`."""
        axes = np.tile(np.eye(n_columns), (n_components, 1, 1)) if self.has_own_axes else None
        volume, shape, orientation = (np.bool_(part == "E") for part in self)
        return Constraint(volume, shape, orientation, axes)


_STRUCTURES: dict[str, Structure] = {
    "EII": structures.TiedSpherical(),
    "VII": structures.Spherical(),
    "EEI": structures.TiedDiagonal(),
    "VVI": structures.Diagonal(),
    "EEE": structures.Tied(),
    "VVV": structures.Full(),
}
ALL = [
    CovarianceType(volume, shape, orientation)
    for orientation, shape, volume in product("IEV", "IEV", "EV")
    if shape != "I" or orientation == "I"
]
_BY_NAME = {_STRUCTURES[name].name: CovarianceType(*name) for name in ("VVV", "EEE", "VVI", "VII")}
_BY_NAME |= {each.name: each for each in ALL}


def read_type(name: Any) -> CovarianceType:
    return as_choice(name, "covariance_type", _BY_NAME)


def distinct_names(n_rows: int, n_columns: int) -> list[str]:
    """Those that differ from each other, and that so many rows can estimate."""
    if n_columns == 1:
        return ["EEE", "VVV"]
    return [each.name for each in ALL if n_rows > n_columns or each.orientation == "I"]
