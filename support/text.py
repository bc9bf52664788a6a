"""Keeps names from a model harmless where people read them."""

import textwrap
from collections.abc import Iterable, Sequence
from html import escape

COLUMNS = 80  # of a terminal


def printable(text: object) -> str:
    """The text with control characters spelled out, so that it cannot steer a terminal."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def wrapped(line: str, indent: int = 2) -> str:
    """A printable line, folded to the terminal with a hanging indent."""
    return textwrap.fill(printable(line), COLUMNS, subsequent_indent=" " * indent)


def fits(text: str) -> bool:
    return max(map(len, text.split("\n"))) <= COLUMNS


def labelled(headline: str, facts: Iterable[tuple[str, str]]) -> str:
    """A line, and under it a line for each fact."""
    return "\n".join(map(printable, [headline, *(f"  {label:<9} {fact}" for label, fact in facts)]))


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Columns padded with spaces. `align` has an "l" or an "r" for each column, and "l" is the default."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    pads = [str.rjust if side == "r" else str.ljust for side in align.ljust(len(widths))]
    return "\n".join("  ".join(pad(c, w) for pad, c, w in zip(pads, row, widths)).rstrip() for row in cells)


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> str:
    sides = ["right" if side == "r" else "left" for side in align.ljust(len(header))]

    def line(tag: str, row: Sequence[object]) -> str:
        cells = (f'<{tag} style="text-align:{s}">{escape(printable(c))}</{tag}>' for s, c in zip(sides, row))
        return f"<tr>{''.join(cells)}</tr>"

    return f"<table><thead>{line('th', header)}</thead><tbody>{''.join(line('td', r) for r in rows)}</tbody></table>"


def spell_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
