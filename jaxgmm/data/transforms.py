"""Columns that are fitted on another scale: log, logit or asinh."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.data.names import find_columns, labels_of
from jaxgmm.data.table import Table
from jaxgmm.numerics.arrays import lift, namespace, pieces, take
from jaxgmm.shapes import Array, Bool, Float, Int, NDArray

KINDS = (None, "log", "logit", "asinh")
_LOG, _LOGIT, _ASINH = 1, 2, 3
_FORMS = '"log", ("log", lower), "logit", ("logit", lower, upper), "asinh" or ("asinh", width)'
_WIDER = {False: '("log", -1) or "asinh"', True: '("logit", -1, 101) for percentages'}


class Transform(NamedTuple):
    """A column's fitted value is a function of ``(x - lower) / width``. Methods take any leading
    axes, and traced values too."""

    kinds: Int[Array, " D"]
    """Positions in `KINDS`."""
    lower: Float[Array, " D"]
    width: Float[Array, " D"]

    @property
    def limits(self) -> tuple[Float[NDArray, " D"], Float[NDArray, " D"]]:
        """Of the user's values, which lie strictly between them."""
        least = np.where(np.isin(self.kinds, [_LOG, _LOGIT]), self.lower, -np.inf)
        return least, np.where(self.kinds == _LOGIT, self.lower + self.width, np.inf)

    def is_outside(self, x: Float[Array, "... D"]) -> Bool[Array, "... D"]:
        least, most = self.limits
        return (x <= lift(least, x)) | (x >= lift(most, x))

    def forward(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        """Values at or beyond a limit become infinite."""
        xp, (least, most) = namespace(x), (lift(limit, x) for limit in self.limits)
        kinds, lower, width = (lift(part, x) for part in self)
        is_outside = self.is_outside(x)
        is_unusable = is_outside | xp.isnan(x)
        # Each function sees only values that it can take, so that gradients stay finite too.
        u = (xp.where(is_unusable, lower + width / 2, x) - lower) / width
        above = xp.where((kinds == _LOG) | (kinds == _LOGIT), u, 1)
        below = xp.where((kinds == _LOGIT) & ~is_unusable, (lower + width - x) / width, 1)
        y = xp.where(kinds == _ASINH, xp.arcsinh(u), xp.log(above) - xp.log(below))
        y = xp.where((kinds == 0) | is_unusable, x, y)
        return xp.where(is_outside, xp.where(x <= least, -np.inf, most + np.inf), y)

    def inverse(self, y: Float[Array, "... D"]) -> Float[Array, "... D"]:
        xp, (kinds, lower, width) = namespace(y), (lift(part, y) for part in self)
        with np.errstate(over="ignore", invalid="ignore"):
            u = xp.exp(xp.where(kinds == _LOG, y, -xp.logaddexp(0, -y)))
            u = xp.where(kinds == _ASINH, xp.sinh(xp.where(kinds == _ASINH, y, 0)), u)
        x = lower + width * u
        return xp.where(kinds == 0, y, xp.where(xp.isinf(y), x, self.inside(x)))

    def inside(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        """Values that rounding has put on a limit, moved just within it."""
        kind, limits = np.finfo(x.dtype), np.array(self.limits)
        gaps = np.maximum(abs(np.nan_to_num(limits, posinf=0, neginf=0)) * kind.eps, kind.tiny)
        least, most = (limits + gaps * [[1], [-1]]).astype(x.dtype)
        return namespace(x).clip(x, lift(least, x), lift(most, x))

    def log_slopes(self, y: Float[Array, "... D"]) -> Float[Array, "..."]:
        """Summed over each row's observed columns."""
        return self.each_log_slope(y).sum(-1)

    def each_log_slope(self, y: Float[Array, "... D"]) -> Float[Array, "... D"]:
        """Of `forward`, at the values that it gave."""
        xp, kinds = namespace(y), lift(self.kinds, y)
        is_seen = xp.isfinite(y)
        y = xp.where(is_seen, y, 0)
        logs = xp.where(kinds == _LOGIT, 2 * xp.logaddexp(y / 2, -y / 2), -y)
        logs = xp.where(kinds == _ASINH, np.log(2).item() - xp.logaddexp(y, -y), logs)
        return xp.where(
            is_seen & (kinds > 0), logs - lift(namespace(self.width).log(self.width), y), 0
        )

    def of_columns(self, columns: Array) -> "Transform | None":
        return take(self, np.array(columns)) if self.kinds[columns].any() else None

    def described(self, labels: tuple[str, ...]) -> dict[str, tuple]:
        """As `read_transform` takes it."""
        numbers = zip(self.lower.tolist(), self.width.tolist(), strict=True)
        forms = [((), (lower,), (lower, lower + width), (width,)) for lower, width in numbers]
        return {
            label: (KINDS[kind], *own[kind])
            for label, kind, own in zip(labels, self.kinds.tolist(), forms, strict=True)
            if kind
        }

    def labelled(self, labels: tuple[str, ...]) -> tuple[str, ...]:
        def named(label: str, kind: int, lower: float, width: float) -> str:
            inner = f"{label} {'-' if lower > 0 else '+'} {abs(lower):g}" if lower else label
            if width != 1:
                inner = f"({inner}) / {width:g}" if lower else f"{inner} / {width:g}"
            return type(label)(f"{KINDS[kind]}({inner})") if kind else label

        return tuple(map(named, labels, *(part.tolist() for part in self)))


def read_transform(given: Any, names: tuple[str, ...] | None, n_columns: int) -> Transform | None:
    """One form for all columns, or a dict of them by name or position."""
    if given is None:
        return None
    forms = dict.fromkeys(range(n_columns), given)
    if isinstance(given, Mapping):
        chosen = find_columns(list(given), labels_of(names, n_columns))
        forms = dict.fromkeys(forms) | dict(zip(chosen, given.values(), strict=True))
    kinds, lower, width = map(np.array, zip(*map(_read_form, forms.values()), strict=True))
    return Transform(kinds, lower, width) if kinds.any() else None


def _read_form(form: Any) -> tuple[int, float, float]:
    name, *rest = form if isinstance(form, tuple | list) and form else (form,)
    is_numeric = all(isinstance(value, Real) and math.isfinite(value) for value in rest)
    match name, list(map(float, rest)) if is_numeric else None:
        case None, []:
            return 0, 0.0, 1.0
        case "log" | "logit" | "asinh", []:
            return KINDS.index(name), 0.0, 1.0
        case "log", [float(lower)]:
            return _LOG, lower, 1.0
        case "logit", [float(lower), float(upper)] if lower < upper:
            width = upper - lower  # which must not let `upper` itself in
            return _LOGIT, lower, math.nextafter(width, 0) if lower + width > upper else width
        case "asinh", [float(width)] if width > 0:
            return _ASINH, 0.0, width
    raise ValueError(f"transform takes {_FORMS}, or a dict of them by column; not {form!r}.")


def transformed(table: Table, transform: Transform | None) -> Table:
    """Refuses a value that the transform cannot take."""
    if transform is None:
        return table
    if "errors" in table.extras:
        raise ValueError("errors cannot go with transform. Give x and errors on the fitted scale.")
    values = np.empty(table.values.shape)
    for part in pieces(values.shape):
        values[part] = transform.forward(table.values[part].astype(float))
        for row, j in np.argwhere(np.isinf(values[part]))[:1]:
            wider = _WIDER[transform.kinds[j] == _LOGIT]
            raise ValueError(
                f"x holds {table.values[part][row, j]:g} in row {part.start + row}, "
                f"{table.column(j)}, but its {KINDS[transform.kinds[j]]} transform needs values "
                f"strictly between {transform.limits[0][j]:g} and {transform.limits[1][j]:g}. A "
                f"model with wider limits would take it, as in {wider}."
            )
    return replace(table, values=values, transform=transform)


def log_jacobian(table: Table) -> float:
    """What the transform adds to the log-likelihood."""
    if table.transform is None:
        return 0.0
    each = np.concatenate(
        [table.transform.log_slopes(table.values[p]) for p in pieces(table.values.shape)]
    )
    return float(each.sum() if table.weights is None else each @ table.weights)
