"""What a pipeline gives back: a step for each pass."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from npulab.equiv import Verdict
from npulab.hw_model import Estimate, estimate
from npulab.ir import Graph, Shapes
from npulab.passes import summary
from npulab.passes.precision.report import Conversion
from npulab.support.errors import NpulabError
from npulab.support.text import printable


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A graph along the pipeline. Its cost is estimated when it is first asked for."""

    graph: Graph
    chip: Any
    shapes: Shapes | None

    @cached_property
    def cost(self) -> Estimate | str:
        """The estimate, or why there is none."""
        try:
            return estimate(self.graph, self.chip, self.shapes)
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
    # A pass failed, and these are the steps before it.
    stopped: bool = False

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

    def __str__(self) -> str:
        return summary.as_text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return summary.as_html(self)
