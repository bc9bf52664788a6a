"""What a pipeline gives back: a step for each pass."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from npulab.equiv import Verdict
from npulab.equiv.tuning import LARGE_ACCURACY_LOSS
from npulab.hw_model import Estimate, estimate
from npulab.ir import Graph, Shapes
from npulab.ir.core.dtypes import as_dtype
from npulab.passes.precision.report import Conversion
from npulab.support.errors import NpulabError
from npulab.support.text import html_table, printable, spell_bytes, text_table

_HEADER = ("pass", "nodes", "verdict", "largest error", "latency", "peak memory", "time")
_ALIGN = "lrlrrrr"
_NOTES_A_STEP = 5


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A graph along the pipeline. Its cost is estimated when it is first asked for."""

    graph: Graph
    chip: Any
    shapes: Shapes | None
    # The dtype that the graph is yet to be converted to, and in which it is priced meanwhile.
    precision: Any = None

    @cached_property
    def cost(self) -> Estimate | str:
        """The estimate, or why there is none."""
        try:
            return estimate(self.graph, self.chip, self.shapes, precision=self.precision)
        except NpulabError as error:
            return str(error)

    @property
    def estimate(self) -> Estimate | None:
        return None if isinstance(self.cost, str) else self.cost

    def figures(self) -> dict[str, Any]:
        cost = self.estimate
        return {
            "nodes": len(self.graph.nodes),
            "latency_us": cost.latency_us if cost else None,
            "peak_bytes": cost.peak_bytes["gm"] if cost else None,
        }

    def cells(self) -> tuple[str, str]:
        cost = self.estimate
        return (f"{cost.latency_us:,.1f} us", spell_bytes(cost.peak_bytes["gm"])) if cost else ("-", "-")


@dataclass(frozen=True, repr=False)
class Step:
    """One pass. `verdict` is None where checking was off."""

    name: str
    verdict: Verdict | None
    notes: tuple[str, ...]
    seconds: float
    _start: Snapshot
    _end: Snapshot
    # What the pass gave, where the check was inconclusive and the pipeline went on without it.
    rejected: Graph | None = None
    # It may change special values, which the user wants kept.
    skipped: bool = False
    # What the step that converts to 16 bits kept and measured.
    precision: Conversion | None = None

    @property
    def before(self) -> Graph:
        return self._start.graph

    @property
    def graph(self) -> Graph:
        """What the pipeline went on with."""
        return self._end.graph

    @property
    def estimate(self) -> Estimate | None:
        """The cost after the pass, or None where a dimension is unbound."""
        return self._end.estimate

    @property
    def changed(self) -> bool:
        return self.graph is not self.before

    @property
    def rolled_back(self) -> bool:
        return self.rejected is not None

    @property
    def outcome(self) -> str:
        if self.rolled_back or self.skipped:
            return "skipped" if self.skipped else "inconclusive, rolled back"
        if self.precision and self.changed:
            return f"within {self.precision.max_error:g}"
        return "unchanged" if not self.changed else "not checked" if self.verdict is None else self.verdict.status

    def to_dict(self) -> dict[str, Any]:
        return {
            "pass": self.name,
            "outcome": self.outcome,
            **self._end.figures(),
            "verdict": None if self.verdict is None else self.verdict.to_dict(),
            "notes": list(self.notes),
            "seconds": self.seconds,
        }

    def _row(self) -> tuple[object, ...]:
        error = _spell_error(self.verdict) if self.changed else ""
        outcome = self.outcome
        if self.changed and self.verdict is not None and (covered := self.verdict.coverage).regions:
            outcome += f", {covered.proved_regions}/{covered.regions} proved"
            outcome += f", {covered.distinct_regions} distinct" * bool(covered.distinct_regions)
        return self.name, len(self.graph.nodes), outcome, error, *self._end.cells(), f"{self.seconds:.2f} s"

    def _remarks(self) -> list[str]:
        if self.precision:
            return []  # it has a table of its own
        remarks = list(self.notes[:_NOTES_A_STEP])
        if (hidden := len(self.notes) - _NOTES_A_STEP) > 0:
            remarks.append(f"and {hidden} more notes")
        if self.verdict is not None and self.rolled_back:
            remarks.append(self.verdict.reason + (f"; at {self.verdict.location}" if self.verdict.location else ""))
        if self.verdict is not None and self.verdict.accuracy_loss >= LARGE_ACCURACY_LOSS:
            remarks.append(f"the result is {self.verdict.accuracy_loss:,.0f} times less accurate")
        return [f"{self.name}: {remark}" for remark in remarks]

    def __repr__(self) -> str:
        return printable(
            f"<Step {self.name}: {len(self.before.nodes)} to {len(self.graph.nodes)} nodes, {self.outcome}>"
        )


@dataclass(frozen=True, repr=False)
class Result:
    """`verdict` compares the last graph with the first; it is None where checking was off."""

    steps: tuple[Step, ...]
    verdict: Verdict | None
    _start: Snapshot
    # What held the passes back, and how to allow more.
    notes: tuple[str, ...] = ()

    @property
    def graph(self) -> Graph:
        return self.steps[-1].graph if self.steps else self.original

    @property
    def original(self) -> Graph:
        return self._start.graph

    @property
    def precision(self) -> Conversion | None:
        """The nodes that stay float32 and the error, where a precision was asked for."""
        return next((step.precision for step in self.steps if step.precision), None)

    @property
    def original_estimate(self) -> Estimate | None:
        return self._start.estimate

    def to_dict(self) -> dict[str, Any]:
        return {
            "original": self._start.figures(),
            "steps": [step.to_dict() for step in self.steps],
            "notes": list(self.notes),
            "verdict": None if self.verdict is None else self.verdict.to_dict(),
            **({"precision": self.precision.to_dict()} if self.precision else {}),
        }

    def _rows(self) -> list[tuple[object, ...]]:
        rows = [("(original)", len(self.original.nodes), "", "", *self._start.cells(), ""), *map(Step._row, self.steps)]
        if self.verdict is not None and self.graph is not self.original:
            total = f"{sum(step.seconds for step in self.steps):.2f} s"
            lossy = (step.outcome for step in self.steps if step.precision and step.verdict is self.verdict)
            ends = next(lossy, self.verdict.status), _spell_error(self.verdict), *self.steps[-1]._end.cells()
            rows.append(("(first against last)", len(self.graph.nodes), *ends, total))
        return rows

    def _remarks(self) -> list[str]:
        pricing = [f"no estimate: {self._start.cost}"] if isinstance(self._start.cost, str) else []
        if pricing and self.precision and self.precision.latency_us is not None:
            pricing = [f"only the conversion has an estimate, at its largest sample: {self._start.cost}"]
        if self._start.precision is not None and not pricing:
            pricing = [f"until the conversion, all of float32 is priced as {as_dtype(self._start.precision).name}"]
        is_made_up = any(step.verdict is not None and step.verdict.made_up_weights for step in self.steps)
        checking = ["the graph has no weights, so each distinct changed region was checked on made-up weights"]
        remarks = [remark for step in self.steps for remark in step._remarks()]
        return pricing + checking * is_made_up + remarks + list(self.notes)

    def __str__(self) -> str:
        converted = ["", str(self.precision)] if self.precision else []
        return "\n".join([text_table(_HEADER, self._rows(), _ALIGN), *map(printable, self._remarks()), *converted])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        remarks = [(remark,) for remark in self._remarks()]
        tables = html_table(_HEADER, self._rows(), _ALIGN) + (html_table(("notes",), remarks) if remarks else "")
        return tables + (self.precision._repr_html_() if self.precision else "")


def _spell_error(verdict: Verdict | None) -> str:
    return "" if verdict is None else f"{verdict.error:.1e}" if verdict.error else "0"
