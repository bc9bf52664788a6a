"""An estimate's tables in 80 columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from textwrap import wrap
from typing import Any

from npulab.support.table import Table
from npulab.support.text import COLUMNS, printable, text_table

_TIMES = ("count", "total us", "%")


def _shapes_as_text(table: Table) -> str:
    """Two lines a kernel: what it does and costs, and then where it is and how it runs."""
    times = [_time_cells(row, "count") for row in table]
    room = _room(times, _TIMES) - 2
    first = min(max(max(len(row["op"]), len(row["where"]) + 2) for row in table), room * 4 // 9)
    rows = []
    for row, cells in zip(table, times):
        rows.append((_clipped(row["op"], first), _clipped(row["shapes"], room - first), *cells))
        rows.append(("  " + _clipped(row["where"], first - 2, start=True), "", "", "", ""))
    lines = text_table(("kernel", "reads", *_TIMES), rows, "llrrr").splitlines()
    # The tiling runs on under the figures.
    for at, row in enumerate(table, 1):
        runs = _clipped(f"{row['dtype']}, {row['bound']}-bound, {row['tiling']}", COLUMNS - first - 2)
        lines[2 * at] = lines[2 * at].ljust(lines[0].index("reads")) + runs
    return "\n".join(lines)


def _layers_as_text(table: Table) -> str:
    header = "kernels", "each us", *_TIMES
    figures = [(str(row["kernels"]), f"{row['each_us']:,.1f}", *_time_cells(row, "count")) for row in table]
    names = (_clipped(row["layer"], _room(figures, header), start=True) for row in table)
    return text_table(("layer", *header), [(name, *cells) for name, cells in zip(names, figures)], "lrrrrr")


def _ops_as_text(table: Table) -> str:
    figures = [_time_cells(row, "kernels") for row in table]
    rows = [(_clipped(row["op"], _room(figures, _TIMES)), *cells) for row, cells in zip(table, figures)]
    return text_table(("op", *_TIMES), rows, "lrrr")


def _trust_as_text(table: Table) -> str:
    header = "%", "kind", "dtype"
    firsts = [(f"{row['percent']:.1f}", row["kind"], row["dtype"]) for row in table]
    rows = [
        (*(("",) * len(cells) if at else cells), line)
        for row, cells in zip(table, firsts)
        for at, line in enumerate(wrap(printable(row["trust"]), _room(firsts, header)))
    ]
    return text_table((*header, "trust"), rows, "rlll")


AS_TEXT = {"shape": _shapes_as_text, "layer": _layers_as_text, "op": _ops_as_text, "trust": _trust_as_text}


def _time_cells(row: Mapping[str, Any], count: str) -> tuple[str, ...]:
    return str(row[count]), f"{row['latency_us']:,.1f}", f"{row['percent']:.1f}"


def _room(rows: Sequence[Sequence[str]], header: Sequence[str]) -> int:
    """What these columns leave of a line for one more."""
    return max(COLUMNS - sum(max(map(len, column)) + 2 for column in zip(header, *rows)), 24)


def _clipped(text: str, width: int, start: bool = False) -> str:
    """A path loses its start, and anything else its end."""
    text = printable(text)
    return text if len(text) <= width else "..." + text[3 - width :] if start else text[: width - 3] + "..."
