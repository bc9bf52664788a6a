"""What a pipeline gives back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from npulab.ir import Graph

if TYPE_CHECKING:
    from npulab.equiv import Verdict


@dataclass(frozen=True)
class Step:
    """One pass. `graph` is what the pipeline went on with."""

    name: str
    before: Graph
    graph: Graph
    verdict: Verdict | None
    estimate: Any
    notes: tuple[str, ...]
    seconds: float
    rolled_back: bool = False


@dataclass(frozen=True)
class Result:
    graph: Graph
    steps: tuple[Step, ...]
