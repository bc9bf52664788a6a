"""One row for each compared value, and their table."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from npulab.equiv.layers import tuning
from npulab.equiv.layers.measures import Distance, Fit
from npulab.support.files import PathLike
from npulab.support.table import Table
from npulab.support.text import COLUMNS, html_table, printable, text_table


@dataclass(frozen=True)
class Layer:
    """A value, and the nodes that lead to it from the nearest compared ones. What is not known is None."""

    value: str
    node: str
    op: str
    dtype: str
    # Of a dump: ok, different, overflow, follows, drowned or unjudged.
    verdict: str | None = None
    # Relative L2 errors: of this layer alone, given the same operands on both sides, and of all that led here.
    added: float | None = None
    error: float | None = None
    # Of a dump: the noise band that `added` was held to, measured alike. A larger fault would have shown.
    band: float | None = None
    # Like `error`, these compare with a run of the reference from its inputs.
    cosine: float | None = None
    max_abs_error: float | None = None
    mean_abs_error: float | None = None
    rmse: float | None = None
    low: float | None = None
    high: float | None = None
    # Shares of the elements.
    overflow: float | None = None
    underflow: float | None = None
    saturated: float | None = None
    # Of a diff: the place inside a fused op, a branch or a loop, and what stands for this value in the reference.
    inner: str | None = None
    reference_value: str | None = None
    reference_node: str | None = None
    note: str = ""

    @property
    def label(self) -> str:
        return "/".join(filter(None, (self.node, self.inner))) or self.value

    @property
    def passes_cosine_rule(self) -> bool | None:
        """What the usual rule says: a cosine over 0.99 and a relative distance under 0.05."""
        if self.cosine is None or self.error is None:
            return None
        return self.cosine > tuning.USUAL_COSINE and self.error < tuning.USUAL_DISTANCE

    def measured(self, added: Distance | None, so_far: Distance | None, fit: Fit | None) -> Layer:
        row = self if added is None else replace(self, added=added.relative)
        if so_far is not None:
            count = so_far.count or 1
            sizes = so_far.largest_error, so_far.errors / count, math.sqrt(so_far.error_squares / count)
            largest, mean, rmse = (math.inf,) * 3 if so_far.unlike else sizes
            row = replace(row, error=so_far.relative, cosine=so_far.cosine)
            row = replace(row, max_abs_error=largest, mean_abs_error=mean, rmse=rmse)
        if fit is not None:
            over, under, saturated = (n / (fit.count or 1) for n in (fit.overflows, fit.underflows, fit.saturations))
            row = replace(row, overflow=over, underflow=under, saturated=saturated)
            row = replace(row, low=fit.low, high=fit.high) if fit.low <= fit.high else row
        return row

    def to_dict(self) -> dict[str, Any]:
        if self.verdict is None:  # a diff measures, and judges nothing
            return {name: item for name, item in asdict(self).items() if name != "verdict"}
        return asdict(self) | {"passes_cosine_rule": self.passes_cosine_rule}


def spell_error(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}" if error else "0"


def _spell_share(share: float | None) -> str:
    return "" if not share else "<0.1%" if share < 0.001 else f"{share:.1%}" if share < 0.1 else f"{share:.0%}"


def _spell_range(row: Layer) -> str:
    return "" if row.low is None or row.high is None else f"{row.low:.3g} to {row.high:.3g}"


def _spell_losses(row: Layer) -> str:
    """The worst alone, where there is room for one."""
    losses = {"over": row.overflow, "sat": row.saturated, "under": row.underflow}
    return next((f"{_spell_share(share)} {kind}" for kind, share in losses.items() if share), "")


# Each column's side, and how it spells a row.
_COLUMNS: dict[str, tuple[str, Callable[[Layer], str]]] = {
    "node": ("l", lambda row: row.label),
    "op": ("l", lambda row: row.op),
    "dtype": ("l", lambda row: row.dtype),
    "verdict": ("l", lambda row: row.verdict or ""),
    "added": ("r", lambda row: spell_error(row.added)),
    "band": ("r", lambda row: spell_error(row.band)),
    "so far": ("r", lambda row: spell_error(row.error)),
    "cosine": ("r", lambda row: "" if row.cosine is None else f"{row.cosine:.5f}"),
    "max abs": ("r", lambda row: spell_error(row.max_abs_error)),
    "mean abs": ("r", lambda row: spell_error(row.mean_abs_error)),
    "rmse": ("r", lambda row: spell_error(row.rmse)),
    "range": ("r", _spell_range),
    "overflow": ("r", lambda row: _spell_share(row.overflow)),
    "underflow": ("r", lambda row: _spell_share(row.underflow)),
    "saturated": ("r", lambda row: _spell_share(row.saturated)),
    "reference": ("l", lambda row: row.reference_node or ""),
    "note": ("l", lambda row: row.note),
    "lost": ("r", _spell_losses),
}
_IN_A_TERMINAL = ("node", "verdict", "added", "band", "so far", "cosine", "lost")
_IN_A_PAGE = tuple(name for name in _COLUMNS if name != "lost")


class Layers(list[Layer]):
    """Rows in running order. It prints as a table, and `pandas.DataFrame(layers)` takes it as it is."""

    def to_csv(self, path: PathLike) -> None:
        Table(row.to_dict() for row in self).to_csv(path)

    def foremost(self, count: int, rank: Callable[[Layer], Any]) -> Layers:
        """The rows of the highest rank, still in running order."""
        chosen = sorted(range(len(self)), key=lambda place: rank(self[place]), reverse=True)[:count]
        return Layers(self[place] for place in sorted(chosen))

    def _cells(self, names: Sequence[str]) -> tuple[list[str], list[list[str]], str]:
        columns = {name: [printable(_COLUMNS[name][1](row)) for row in self] for name in names}
        header = [name for name, cells in columns.items() if name == "node" or any(cells)]
        rows = [list(cells) for cells in zip(*(columns[name] for name in header))]
        return header, rows, "".join(_COLUMNS[name][0] for name in header)

    def __repr__(self) -> str:
        if not self:
            return "(no rows)"
        header, rows, sides = self._cells(_IN_A_TERMINAL)
        room = COLUMNS - sum(2 + max(map(len, column)) for column in list(zip(header, *rows))[1:])
        return text_table(header, [[_shortened(name, room), *rest] for name, *rest in rows], sides)

    def _repr_html_(self) -> str:
        return html_table(*self._cells(_IN_A_PAGE))


def _shortened(name: str, room: int) -> str:
    """The layer's number is near a name's start, and the op at its end."""
    if len(name) <= room:
        return name
    number = next((place for place, letter in enumerate(name) if letter.isdigit()), 0)
    if (start := name.rfind("/", 0, number)) > len(".."):
        name = f"..{name[start:]}"
    return name if len(name) <= room else f"{name[: room // 2 - 1]}..{name[-(room - room // 2 - 1) :]}"


def summary(headline: str, facts: Iterable[tuple[str, str]], rows: Layers) -> str:
    """For a terminal. A name is never broken, so that it can be copied."""

    def wrapped(text: str, start: str, indent: int) -> str:
        wrapper = textwrap.TextWrapper(COLUMNS, start, " " * indent, break_long_words=False, break_on_hyphens=False)
        return wrapper.fill(printable(text))

    lines = [wrapped(headline, "", 2), *(wrapped(text, f"  {label:<9} ", 12) for label, text in facts)]
    return "\n".join([*lines, "", repr(rows)] if rows else lines)


def listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
