"""What a campaign gives back."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from npulab.equiv import Verdict
from npulab.equiv.verdict import Status
from npulab.fuzz.bug_report import save_report
from npulab.ir import Graph
from npulab.support.files import PathLike
from npulab.support.text import html_table, printable, text_table

_HEADER = ("finding", "pass", "cases", "nodes", "what happened")


@dataclass(frozen=True, repr=False)
class Finding:
    """One distinct failure. `kind` is different, less accurate, invalid, crash, lost or inconclusive."""

    kind: str
    pass_name: str
    reason: str
    # The reduced input on which the passes fail.
    graph: Graph
    # The cases that failed in this way; `graph` comes from the first.
    cases: tuple[int, ...]
    # Failures with the same key count as one.
    key: tuple[str, ...]
    # Where it came to a comparison, the reduced pair round the pass, and its verdict.
    before: Graph | None = None
    after: Graph | None = None
    verdict: Verdict | None = None

    @property
    def name(self) -> str:
        """The same in every campaign that finds it, and fit to name a folder."""
        ops = self.key[2:] if self.verdict is not None else ()
        words = re.findall("[A-Za-z0-9]+", " ".join([self.kind, *ops]))[:5]
        return "-".join([*words, hashlib.sha256(repr(self.key).encode()).hexdigest()[:6]])

    def save(self, folder: PathLike) -> None:
        """Write the input as graph.onnx and graph.npug, a report, and the pair and its counterexample if any."""
        graphs = {"graph": self.graph, "before": self.before, "after": self.after}
        save_report(folder, {name: each for name, each in graphs.items() if each is not None}, self.verdict, str(self))

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "pass": self.pass_name,
            "reason": self.reason,
            "cases": list(self.cases),
            "ops": [node.op for node in self.graph.nodes],
            "verdict": None if self.verdict is None else self.verdict.to_dict(),
        }

    def __str__(self) -> str:
        subject = f"pass {self.pass_name!r} " if self.pass_name else ""
        parts = [printable(f"{self.kind}, in case {self.cases[0]}: {subject}{self.reason}"), f"given: {self.graph}"]
        if self.verdict is not None:
            parts += [str(self.verdict), f"before: {self.before}", f"after: {self.after}"]
        return "\n\n".join(parts)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"


@dataclass(frozen=True, repr=False)
class Campaign:
    seed: int
    planned: int
    # How many cases ended as equivalent, unchanged or skipped, or with each kind of finding.
    counts: Mapping[str, int]
    findings: tuple[Finding, ...]
    folder: Path | None = None
    interrupted: bool = False

    @property
    def cases(self) -> int:
        return sum(self.counts.values())

    @property
    def status(self) -> Status:
        """Any failure makes it "different". A campaign in which no graph was changed shows nothing."""
        if any(finding.kind != "inconclusive" for finding in self.findings):
            return "different"
        is_shown = self.counts.get("equivalent") and not self.findings and not self.interrupted
        return "equivalent" if is_shown else "inconclusive"

    def __bool__(self) -> bool:
        """So that `assert run_campaign(...)` cannot pass by accident."""
        return self.status == "equivalent"

    def to_dict(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "seed": self.seed,
            "planned": self.planned,
            "cases": self.cases,
            "interrupted": self.interrupted,
            "counts": dict(self.counts),
            "folder": None if self.folder is None else str(self.folder),
            "findings": [finding.to_dict() for finding in self.findings],
        }

    def _summary(self) -> str:
        ran = f"interrupted after {self.cases:,} of {self.planned:,}" if self.interrupted else f"{self.cases:,}"
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in self.counts.items())
        text = f"{ran} cases with seed {self.seed}" + (f": {counts}" if counts else "")
        if not self.findings:
            return text + ("; no failure" if self.counts.get("equivalent") else "; no graph was changed or checked")
        return f"{text}; {len(self.findings)} distinct" + (f", saved in {self.folder}" if self.folder else "")

    def _rows(self) -> list[tuple[object, ...]]:
        return [(f.name, f.pass_name, len(f.cases), len(f.graph.nodes), f.reason) for f in self.findings]

    def __str__(self) -> str:
        table = [text_table(_HEADER, self._rows(), "llrrl")] if self.findings else []
        return "\n".join([*table, printable(self._summary())])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        table = html_table(_HEADER, self._rows(), "llrrl") if self.findings else ""
        return f"{table}<p>{escape(self._summary())}</p>"
