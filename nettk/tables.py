"""Tables that print well in a terminal and in a notebook."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Iterator, Sequence


def printable(text: str) -> str:
    """With control characters escaped, so that text from a file cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _aligned(rows: Sequence[Sequence[str]], alignment: str) -> Iterator[str]:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        columns = zip(row, alignment, widths, strict=True)
        yield "  ".join(f"{x:{side}{width + len(x) - _width(x)}}" for x, side, width in columns).rstrip()


def _as_html(rows: Sequence[Sequence[str]], alignment: str) -> str:
    styles, text = [f"text-align:{'left' if side == '<' else 'right'}" for side in alignment], ""
    for row in rows:
        tag, columns = "td" if text else "th", zip(row, styles, strict=True)
        cells = (f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell, style in columns)
        text += f"<tr>{''.join(cells)}</tr>"
    return f"<table>{text}</table>"


class Table(str):
    """Aligned text, which a notebook shows as HTML. `alignment` has "<" or ">" for each column."""

    _html: str

    def __new__(
        cls, header: Sequence[str], rows: Sequence[Sequence[str]], alignment: str, notes: Sequence[str] = ()
    ) -> Table:
        cells = [[printable(cell) for cell in row] for row in [header, *rows]]
        notes = list(map(printable, notes))
        table = super().__new__(cls, "\n".join([*_aligned(cells, alignment), *notes]))
        table._html = _as_html(cells, alignment) + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        return table

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html
