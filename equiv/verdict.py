"""What a check says."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from npulab.equiv.tuning import LARGE_ACCURACY_LOSS
from npulab.ir import Array, Graph
from npulab.ir.formats.npz import save_arrays
from npulab.support.errors import InputError
from npulab.support.files import PathLike
from npulab.support.text import html_table, labelled

Status = Literal["equivalent", "different", "inconclusive"]


@dataclass(frozen=True)
class Difference:
    """How one tensor differs. `kind` is value, inexact, accuracy, overflow, special, signature, error or memory."""

    kind: str
    detail: str = ""
    name: str = ""
    index: tuple[int, ...] | None = None
    before: float | None = None
    after: float | None = None
    # How far rounding alone could have moved this element.
    band: float | None = None

    def __str__(self) -> str:
        parts = []
        if self.index is not None:
            before, after = (f"{x:.9g}" if isinstance(x, float) else str(x) for x in (self.before, self.after))
            band = "" if self.band is None else f" (noise band {self.band:.2g})"
            parts.append(f"{self.name}{list(self.index) or ''} is {before} before and {after} after{band}")
        elif self.name:
            parts.append(self.name)
        if self.kind == "inexact":
            parts.append("the very same values were promised")
        if self.kind == "accuracy" and self.index is not None:  # the element is only an example of the loss
            return "; ".join([self.detail, *parts])
        return ": ".join([*parts, self.detail] if self.detail else parts)


@dataclass(frozen=True)
class Location:
    """The first node that went wrong: `node` in the second graph, in the place of `before_node` in the first."""

    node: str
    op: str = ""
    value: str = ""
    before_node: str | None = None
    before_op: str = ""
    # Where the node holds a graph, the node in there.
    inner: str | None = None
    # The next tensor that the two graphs should agree on, and how it differs.
    difference: Difference | None = None

    def __str__(self) -> str:
        facts = [self.op] if self.op else []
        facts += [f"giving {self.value}"] if self.value and not self.value.startswith(self.node) else []
        text = f"{self.node} ({', '.join(facts)})" if facts else self.node
        text += f", inside at {self.inner}" if self.inner else ""
        if self.before_node not in (None, self.node):
            text += f", where the first graph has {self.before_node} ({self.before_op})"
        return text


@dataclass(frozen=True)
class Coverage:
    """What a check covered, and what it left out."""

    # How many sets of graph inputs were compared, and each symbol's least and greatest size among them.
    inputs: int = 0
    sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    # The changed branches and loop bodies that ran.
    branches: tuple[str, ...] = ()
    # The bounds, of the graphs or of the user, that no trial could afford to reach.
    untried: tuple[str, ...] = ()
    # How many regions changed, and how many of them were proved equal.
    regions: int = 0
    proved_regions: int = 0
    # The changed branches and loop bodies that, as the solver shows, no input within the user's bounds reaches.
    unreachable: tuple[str, ...] = ()
    # Without weights: how many of the regions were decided, each for all that have its form.
    distinct_regions: int = 0

    def rows(self) -> list[tuple[str, str]]:
        spans = [f"{name}={low}" + f":{high}" * (high > low) for name, (low, high) in self.sizes.items()]
        proofs = [f"{self.proved_regions} of {self.regions} changed regions"] if self.proved_regions else []
        lists = {"sizes": spans, "branches": self.branches, "proved": proofs, "untried": self.untried}
        lists["never run"] = [f"{body}, which no input reaches" for body in self.unreachable]
        return [(label, ", ".join(items)) for label, items in lists.items() if items]


@dataclass(frozen=True, repr=False)
class Verdict:
    status: Status
    # One line: what was tried, what differs, or why nothing can be said.
    reason: str
    counterexample: Mapping[str, Array] | None = None
    location: Location | None = None
    difference: Difference | None = None
    # The kind of input that showed the difference.
    input_kind: str | None = None
    # The largest difference on ordinary inputs, and on the counterexample, as a share of the largest value.
    error: float = 0.0
    # How many times further from the float64 result the second graph lands than the first.
    accuracy_loss: float = 1.0
    notes: tuple[str, ...] = field(default=())
    # Every changed region is equal for all inputs and sizes, and the trials for overflow and lost accuracy passed.
    proved: bool = False
    coverage: Coverage = Coverage()
    # The graphs have no weights, so the checker made some up.
    made_up_weights: bool = False
    # With a counterexample on made-up weights: both graphs with those filled in, so that they can be run on it.
    graphs: tuple[Graph, Graph] | None = None
    # The user allowed an error, and it was met, so a loss of accuracy is no news.
    loss_accepted: bool = False

    def __bool__(self) -> bool:
        """So that `assert check(a, b)` cannot pass by accident."""
        return self.status == "equivalent"

    def save_counterexample(self, path: PathLike) -> None:
        """Write the inputs that show the difference as an .npz file, which `npulab run --inputs` replays."""
        if self.counterexample is None:
            raise InputError(f"the verdict is {self.status}, and has no counterexample")
        save_arrays(self.counterexample, path)

    def to_dict(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "reason": self.reason,
            "location": self.location and asdict(self.location),
            "difference": self.difference and asdict(self.difference),
            "input_kind": self.input_kind,
            "error": self.error,
            "accuracy_loss": self.accuracy_loss,
            "proved": self.proved,
            "made_up_weights": self.made_up_weights,
            "coverage": asdict(self.coverage),
            "notes": list(self.notes),
        }

    def _rows(self) -> list[tuple[str, str]]:
        rows = []
        if self.location:
            is_rounding = self.difference and self.difference.kind == "accuracy"
            rows.append(("adds most" if is_rounding else "first at", str(self.location)))
            if self.location.difference and str(self.location.difference) not in self.reason:
                rows.append(("shows in", str(self.location.difference)))
        if self.input_kind:
            rows.append(("shown by", self.input_kind))
        if self.status == "equivalent" and self.error:
            rows.append(("error", f"at most {self.error:.1e} of the largest value, on ordinary inputs"))
        elif self.difference and self.difference.index is None and 0 < self.error < math.inf:
            rows.append(("error", f"{self.error:.1e} of the largest value"))
        rows += self.coverage.rows() if self.status != "different" else []
        if self.accuracy_loss >= LARGE_ACCURACY_LOSS and not self.loss_accepted:
            rows.append(("warning", f"the second graph is {self.accuracy_loss:,.0f} times less accurate"))
        return rows + [("note", note) for note in self.notes]

    def __str__(self) -> str:
        return labelled(f"{self.status}: {self.reason}", self._rows())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html_table((self.status, self.reason), self._rows())
