"""What a pass is, and how engines hook passes into the stages of a pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar

from npulab.ir import LEVELS, Graph, Shapes
from npulab.passes.allowance import Allowance
from npulab.support.errors import InputError, NpulabError

if TYPE_CHECKING:
    from npulab.equiv import Verdict
    from npulab.passes.result import Result


class Stage(IntEnum):
    """Every engine finishes one stage before any starts the next."""

    INITIALIZE = 0
    ORIGINAL_GRAPH = 1
    JUDGE_INSERT = 2
    FUSED_GRAPH = 3
    WHOLE_GRAPH = 4
    FINALIZE = 5


@dataclass(frozen=True)
class Context:
    """What a pass may know beside its graph."""

    chip: Any = "910b2"
    shapes: Shapes | None = None
    notes: list[str] = field(default_factory=list)
    # Shared by the passes of a pipeline. A pass that is run on its own has none.
    allowance: Allowance | None = None
    special_values: bool = False  # whether NaN, infinity and the sign of zero must come out as they did

    def note(self, text: str) -> None:
        """Tell the user something, such as why a node was left alone."""
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class Pass:
    """A function from a graph to a graph, with what it promises. Fields of a subclass are its options."""

    name: ClassVar[str]
    # It gives the very same values, not only the same up to rounding.
    exact: ClassVar[bool] = False
    # It may trade accuracy away, as a change of precision does.
    loses_accuracy: ClassVar[bool] = False
    # It may change what happens to NaN, infinity or the sign of zero.
    changes_special_values: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" not in cls.__dict__:
            cls.name = cls.__name__

    def precheck(self, graph: Graph, context: Context) -> None:
        """Raise GraphError if the graph is not one that this pass may be given."""

    def run(self, graph: Graph, context: Context) -> Graph:
        raise NotImplementedError(f"{type(self).__name__} must define run")

    def postcheck(self, graph: Graph, context: Context) -> None:
        """Raise GraphError if the result lacks what this pass ensures."""


@dataclass(frozen=True)
class Engine:
    """Passes, by the stage at which they run. It takes part in pipelines that go down to `level` or further."""

    name: str
    hooks: Mapping[Stage, Sequence[Pass]]
    level: str = "graph"

    def __post_init__(self) -> None:
        if self.level not in LEVELS:
            raise InputError(f"an engine's level must be one of {', '.join(LEVELS)}, not {self.level!r}")


def schedule(engines: Sequence[Engine]) -> list[Pass]:
    return [each for stage in Stage for engine in engines for each in engine.hooks.get(stage, ())]


class PassError(NpulabError):
    """A pass failed. `graph` is the last good graph, and `steps` led to it.

    Where it got as far as the comparison, `rejected` is the graph that it gave and `verdict` what the checker said.
    """

    def __init__(
        self, pass_name: str, reason: str, result: Result, verdict: Verdict | None = None, rejected: Graph | None = None
    ) -> None:
        super().__init__(pass_name, reason, result, verdict, rejected)
        self.pass_name = pass_name
        self.reason = reason
        self.result = result
        self.graph = result.graph
        self.steps = result.steps
        self.verdict = verdict
        self.rejected = rejected

    def __str__(self) -> str:
        return f"pass {self.pass_name!r} {self.reason}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class PrecheckError(PassError):
    """A pass refused the graph that it was given."""


class PostcheckError(PassError):
    """A pass gave a graph that the verifier or its own postcheck refuses."""


class EquivalenceError(PassError):
    """A pass changed the results, or lost accuracy without declaring it."""


class PrecisionError(PassError):
    """No conversion to the precision meets the error. The message says what can be met."""


class InconclusiveError(PassError):
    """In a strict run, a pass could be shown neither right nor wrong."""
