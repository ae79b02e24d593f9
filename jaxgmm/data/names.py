"""How users refer to columns: by name, or by position."""

from typing import Any


class StandIn(str):
    """A label such as "x0" for a column that has no name. Nothing is matched against it."""


def labels_of(names: tuple[str, ...] | None, n_columns: int) -> tuple[str, ...]:
    return names or tuple(StandIn(f"x{j}") for j in range(n_columns))


def find_columns(columns: list, labels: tuple[str, ...]) -> list[int]:
    places = {label: position for position, label in enumerate(labels)}
    positions = [_position(column, labels, places.get(str(column))) for column in columns]
    if len(set(positions)) < len(positions):
        raise ValueError(f"A column appears twice in {columns}.")
    return positions


def _position(column: Any, names: tuple[str, ...], by_name: int | None) -> int:
    if isinstance(column, str) or column not in range(-len(names), len(names)):
        if by_name is None:
            raise ValueError(f"The model has no column {column!r}; it has {list(names)}.")
        return by_name
    position = int(column) % len(names)
    if by_name not in (None, position):
        raise ValueError(
            f"Column {column} is ambiguous: write {str(column)!r} for the column of that "
            f"name, or {names[position]!r} for the one at that position."
        )
    return position
