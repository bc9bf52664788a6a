"""What a check of a dump says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from npulab.equiv.layers.rows import Layer, Layers, counted, listed, summary
from npulab.equiv.verdict import Verdict
from npulab.support.text import html_table

FAULTS = ("different", "overflow")
_SHOWN = 10


@dataclass(frozen=True, repr=False)
class DumpVerdict(Verdict):
    """`error` is the most that one layer adds, as a relative L2 error."""

    # A row for each dumped tensor but the inputs.
    layers: Layers = field(default_factory=Layers)
    # The names in the dump that stand for no value of the graph.
    unmatched: tuple[str, ...] = ()
    # The nodes behind the first wrong tensor that no right one vouches for. In a full dump that is one.
    suspects: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        layers = [row.to_dict() for row in self.layers]
        return super().to_dict() | {
            "suspects": list(self.suspects),
            "unmatched": list(self.unmatched),
            "layers": layers,
        }

    def _rows(self) -> list[tuple[str, str]]:
        rows = [("first at", str(self.location))] if self.location else []
        if len(self.suspects) > 1:
            rows.append(("or before", f"no dump shows the results of {listed(self.suspects[-2::-1], 8)}"))
        verdicts = [row.verdict for row in self.layers]
        if set(verdicts) - {"ok"}:
            rows.append(("tensors", ", ".join(f"{verdicts.count(each):,} {each}" for each in dict.fromkeys(verdicts))))
        if ruled := [passes for row in self.layers if (passes := row.passes_cosine_rule) is not None]:
            rule = "the usual rule (over 0.99, and a distance under 0.05) passes"
            rows.append(("cosine", f"{rule} {sum(ruled):,} of {counted(len(ruled), 'tensor')}"))
        if self.unmatched:
            rows.append(("unmatched", listed(self.unmatched)))
        rows += [("note", note) for note in self.notes]
        if len(self.layers) > _SHOWN:
            rows.append(("below", f"the {_SHOWN} gravest of {len(self.layers):,} rows"))
        return rows

    def _gravest(self) -> Layers:
        def gravity(row: Layer) -> tuple[bool, bool, float]:
            return row.verdict in FAULTS, row.verdict != "ok", (row.added or 0) if row.verdict == "ok" else 0

        return self.layers.foremost(_SHOWN, gravity)

    def __str__(self) -> str:
        return summary(f"{self.status}: {self.reason}", self._rows(), self._gravest())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        table = self._gravest()._repr_html_() if self.layers else ""
        return html_table((self.status, self.reason), self._rows()) + table
