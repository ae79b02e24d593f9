"""Numbers and tables as plain text and HTML."""

from collections.abc import Sequence
from html import escape

import numpy as np

GROUPS_NOTE = (
    "Each weight is the common one, around which the groups' own are drawn; "
    "see group_summary() and group_difference()."
)


def number(value: float, spread: float) -> str:
    """Enough digits to show a hundredth of `spread`, however large the offset."""
    ratio = abs(value) / spread if 0 < spread < np.inf and np.isfinite(value) else 1
    return f"{value:.{int(np.clip(np.log10(max(ratio, 1e-9)) + 3, 4, 16))}g}"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def listing(items: Sequence[str], most: int = 16) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def vector(values: np.ndarray, digits: int = 4) -> str:
    shown = np.array2string(
        np.squeeze(values),
        formatter={"all": lambda v: f"{float(f'{v:.{digits}g}'):g}"},
        separator=", ",
        threshold=16,
    )
    return " ".join(shown.split())


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", cells) for cells in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def html_page(parts: Sequence[str | tuple]) -> str:
    """Paragraphs, and tables given as a header and rows."""
    body = "".join(
        "<p>" + escape(part).replace("\n", "<br>") + "</p>"
        if isinstance(part, str)
        else html_table(*part)
        for part in parts
    )
    # The classes keep MathJax from reading dollar signs in column names.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def table(header: Sequence[str], rows: Sequence[Sequence[str]], n_left: int = 1) -> str:
    """Align columns: the first `n_left` to the left, and the numbers after them to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if j < n_left else cell.rjust(width)
            for j, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in (header, *rows)
    )
