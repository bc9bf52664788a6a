"""What a check of a dump says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from npulab.equiv.layers.dumps.blame import Blame
from npulab.equiv.layers.noise.observed import Observed
from npulab.equiv.layers.noise.wrong import spell_wrong
from npulab.equiv.layers.rows import Layer, Layers, counted, listed, spell_error, summary
from npulab.equiv.verdict import Coverage, Verdict
from npulab.ir import Graph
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
    # The nodes behind the first wrong tensor that lead to no right one. In a full dump that is one.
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
        banded = [row for row in self.layers if row.verdict == "ok" and row.band]
        if banded and self.status != "different":
            widest = max(banded, key=lambda row: row.band or 0)
            rows.append(("band", f"a relative error of up to {spell_error(widest.band)} could hide in {widest.label}"))
        if ruled := [passes for row in self.layers if (passes := row.passes_cosine_rule) is not None]:
            rule = "the usual rule (over 0.99, and a distance under 0.05) passes"
            rows.append(("cosine", f"{rule} {sum(ruled):,} of {counted(len(ruled), 'tensor')}"))
        if self.unmatched:
            rows.append(("unmatched", listed(self.unmatched)))
        rows += [("note", note) for note in self.notes]
        if len(self.layers) > _SHOWN:
            rows.append(("table", f"the {_SHOWN} worst of {len(self.layers):,} rows"))
        return rows

    def _worst(self) -> Layers:
        def severity(row: Layer) -> tuple[bool, bool, float]:
            return row.verdict in FAULTS, row.verdict != "ok", (row.added or 0) if row.verdict == "ok" else 0

        return self.layers.foremost(_SHOWN, severity)

    def __str__(self) -> str:
        return summary(f"{self.status}: {self.reason}", self._rows(), self._worst())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        table = self._worst()._repr_html_() if self.layers else ""
        return html_table((self.status, self.reason), self._rows()) + table


def verdict_of(
    graph: Graph, dumped: Observed, blame: Blame, unmatched: Sequence[str], notes: Sequence[str]
) -> DumpVerdict:
    rows, absent = blame.rows, [value.name for value in graph.outputs if value.name not in dumped.dtypes]
    notes = (*notes, *[f"the dump does not reach the output {listed(absent)}"] * bool(rows and absent))
    error = max((row.added or 0 for row in rows if row.verdict in ("ok", *FAULTS)), default=0.0)
    verdict = DumpVerdict(
        "inconclusive", "", error=error, notes=notes, coverage=Coverage(1), layers=rows, unmatched=tuple(unmatched)
    )
    if blame.location and (difference := blame.location.difference):
        verdict = replace(verdict, status="different", reason=spell_wrong(difference), difference=difference)
        feeds = {name: array.astype(graph.values[name].dtype) for name, array in dumped.inputs.items()}
        return replace(verdict, location=blame.location, suspects=blame.suspects, counterexample=feeds or None)
    if doubts := blame.doubts:
        more = f", nor could {len(doubts) - 1:,} more" * (len(doubts) > 1)
        return replace(verdict, reason=f"{doubts[0].value} could not be judged{more}: {doubts[0].note}")
    right = [row for row in rows if row.verdict == "ok" and row.node and row.low is not None]
    if unmatched and (absent or not right):
        missed = f"the output {absent[0]} is not in the dump, and " if absent else ""
        return replace(verdict, reason=f"{missed}no value goes by {listed(unmatched, 2)}")
    if not right:
        return replace(verdict, reason="no number in the dump is the result of one of the graph's nodes")
    kinds = " and ".join(sorted({row.dtype for row in right if "float" in row.dtype}))
    reason = f"{kinds} rounding explains" if kinds else "nothing is wrong in"
    return replace(verdict, status="equivalent", reason=f"{reason} {counted(len(right), 'tensor')}")
