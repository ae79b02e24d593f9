"""The families by name. A new one needs its file, and its entries here."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np

from jaxgmm.data.validation import as_choice
from jaxgmm.model.family import Family
from jaxgmm.model.noise import Noisy
from jaxgmm.model.student_t import StudentT


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class NoisyStudentT(Noisy, StudentT):
    estimated_fields = StudentT.estimated_fields + Noisy.estimated_fields
    plain_type = StudentT


FAMILIES: dict[str, tuple[type[Family], type[Family]]] = {
    "gaussian": (Family, Noisy),
    "t": (StudentT, NoisyStudentT),
}
"""Each without noise, and with it."""


def family_type(name: Any, noise: Any) -> type[Family]:
    if not isinstance(noise, bool | np.bool_):
        raise TypeError(f"noise must be True or False, not {noise!r}.")
    return as_choice(name, "family", FAMILIES)[int(noise)]


def family_name(family: Family) -> str:
    return next(name for name, types in FAMILIES.items() if type(family) in types)


def type_with_fields(names: Iterable[str]) -> type[Family]:
    """The family whose parameters these are."""
    wanted = set(names)
    for types in FAMILIES.values():
        for each in types:
            if {field.name for field in fields(each)} == wanted:
                return each
    raise ValueError(f"No family has just these further parameters: {sorted(wanted)}.")
