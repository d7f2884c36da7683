"""Tables that print well in a terminal and in a notebook."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """With control characters escaped, so that text from a file cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


class Table(str):
    """Aligned text, which a notebook shows as HTML. `alignment` has "<" or ">" for each column."""

    _html: str

    def __new__(
        cls, header: Sequence[str], rows: Sequence[Sequence[str]], alignment: str, notes: Sequence[str] = ()
    ) -> Table:
        cells = [[printable(cell) for cell in row] for row in [header, *rows]]
        notes = list(map(printable, notes))
        widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
        lines: list[str] = []
        marked_up: list[str] = []
        for row in cells:
            gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
            columns = list(zip(row, gaps, alignment, strict=True))
            lines.append(
                "  ".join(cell + gap if side == "<" else gap + cell for cell, gap, side in columns).rstrip()
            )
            tag = "td" if marked_up else "th"
            marked_up.append(
                "".join(
                    f'<{tag} style="text-align:{"left" if side == "<" else "right"}">{html.escape(cell)}</{tag}>'
                    for cell, _, side in columns
                )
            )
        table = super().__new__(cls, "\n".join([*lines, *notes]))
        table._html = "<table>" + "".join(f"<tr>{row}</tr>" for row in marked_up) + "</table>"
        table._html += "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        return table

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html
