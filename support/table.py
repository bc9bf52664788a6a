"""Rows of results."""

from __future__ import annotations

import csv
from typing import Any

from npulab.support.files import PathLike, replacing
from npulab.support.text import html_table, printable, text_table


class Table(list[dict[str, Any]]):
    """A list of dicts that prints as a table. `pandas.DataFrame(table)` takes it as it is."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self for name in row))

    def to_csv(self, path: PathLike) -> None:
        with replacing(path) as scratch, scratch.open("w", encoding="utf-8-sig", newline="") as file:
            columns = self.columns
            rows: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in self)]
            csv.writer(file).writerows(map(_inert, row) for row in rows)

    def _cells(self) -> tuple[list[str], list[list[str]], str]:
        columns = self.columns
        is_number = [any(isinstance(row.get(name), int | float) for row in self) for name in columns]
        cells = [[_spell(row.get(name)) for name in columns] for row in self]
        return columns, cells, "".join("r" if flag else "l" for flag in is_number)

    def __repr__(self) -> str:
        return text_table(*self._cells()) if self else "(no rows)"

    def _repr_html_(self) -> str:
        return html_table(*self._cells())


def _spell(item: Any) -> str:
    if isinstance(item, float):
        return f"{item:,.1f}" if abs(item) >= 1 or not item else f"{item:.2g}"
    return "" if item is None else str(item)


def _inert(item: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if item is None or isinstance(item, int | float):
        return item
    text = printable(item)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
