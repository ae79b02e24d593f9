"""Known errors of measurement: a standard error for each value, or a covariance for each row."""

from dataclasses import dataclass, field

import jax
import numpy as np

from jaxgmm.data.table import LARGEST_VALUE, Table
from jaxgmm.numerics.arrays import lift, namespace, pieces
from jaxgmm.shapes import Array, Bool, Float, NDArray

_LEEWAY = 1e-5
"""In correlations, for matrices that have been rounded."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ErrorSizes:
    """Standard errors of each column's observed values, in standard units."""

    least: Float[Array, " D"]
    typical: Float[Array, " D"]
    greatest: Float[Array, " D"]
    are_correlated: bool = field(metadata={"static": True})


def with_errors(table: Table, errors: NDArray) -> Table:
    """Errors that are all zero leave the table as it is."""
    n_rows, n_columns = shape = table.values.shape
    if n_columns == 1 and errors.shape == (n_rows,):
        errors = errors[:, None]
    elif errors.shape in ((), (n_columns,)):
        errors = np.broadcast_to(errors, shape)
    if errors.shape not in (shape, (*shape, n_columns)):
        raise ValueError(
            f"errors must be standard errors of shape {shape}, or covariances of shape "
            f"{(*shape, n_columns)}, but has shape {errors.shape}."
        )
    has_any = False
    for part in pieces(errors.shape):
        own = where_observed(errors[part].astype(float), ~np.isnan(table.values[part]))
        _require_valid(own, part.start, table)
        has_any |= bool(own.any())
    return table.with_extras(errors=errors) if has_any else table


def where_observed(errors: Float[Array, "N D ..."], observed: Bool[Array, "N D"]) -> Array:
    """With zeros for whatever stood beside a missing value."""
    return namespace(observed).where(observed if errors.ndim == 2 else _pairs(observed), errors, 0)


def standard_errors(table: Table) -> Float[NDArray, "N D"]:
    """NaN where a value is missing."""
    errors = table.extras["errors"]
    own = where_observed(errors, ~(missing := np.isnan(table.values))).astype(float)
    return np.where(missing, np.nan, own if own.ndim == 2 else own.diagonal(0, 1, 2) ** 0.5)


def rescaled(errors: Float[Array, "blocks D ..."], factors: Float[Array, " D"]) -> Array:
    """Of blocks, whose rows are on the last axis."""
    return errors * lift((factors if errors.ndim == 3 else _pairs(factors))[..., None], errors)


def _pairs(values: Array) -> Array:
    return values[..., :, None] * values[..., None, :]


def _require_valid(errors: Float[NDArray, "N D ..."], first_row: int, table: Table) -> None:
    def refuse(flags: NDArray, fault: str, advice: str = "") -> None:
        if flags.any():
            row, *columns = np.argwhere(flags)[0]
            place = f"row {first_row + row}" + "".join(f", {table.column(j)}" for j in columns[:1])
            raise ValueError(f"errors {fault} in {place}.{advice}")

    advice = " Give 0 for an exact value, or make the value NaN."
    refuse(np.isnan(errors), "is missing beside an observed value", advice)
    refuse(abs(errors) > LARGEST_VALUE ** (errors.ndim - 1), "is infinite or too large", advice)
    if errors.ndim == 2:
        return refuse(errors < 0, "is negative")
    variances = errors.diagonal(0, 1, 2)
    refuse(variances < 0, "has a negative variance")
    with np.errstate(
        divide="ignore", invalid="ignore"
    ):  # only zeros may lie beside a variance of 0
        correlations = np.clip(np.nan_to_num(errors / _pairs(variances**0.5)), -2, 2)
    refuse((abs(correlations - correlations.mT) > _LEEWAY).any((1, 2)), "is not symmetric")
    correlations += _LEEWAY * np.eye(errors.shape[1])
    try:
        np.linalg.cholesky(correlations)
    except np.linalg.LinAlgError:
        refuse(np.linalg.eigvalsh(correlations)[:, 0] <= 0, "is not positive semidefinite")
    return None
