"""The kernels that one node launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.kernel_cost import KernelCost
from npulab.hw_model.templates.work import Tiling, Work
from npulab.ir import Node, Value
from npulab.ir.core.rule_table import RuleTable


@dataclass(frozen=True)
class Launch:
    kind: str  # one of its template's kinds, or "other"
    work: Work
    reads: Sequence[Value | None]  # the value behind each read of the work, so that L2 can be followed
    tiling: Tiling | None = None  # where the graph has fixed it
    caveat: str = ""  # what had to be guessed
    part: str = ""  # the op of a helper kernel, where a node launches more than its own
    runs: int = 1
    cost: Callable[[Chip], KernelCost] | None = None  # for a kernel whose loop nest is not one of ours


Describer: TypeAlias = Callable[[Node], Sequence[Launch]]
DESCRIBERS: RuleTable[Describer] = RuleTable()
describes = DESCRIBERS.of


def logical(value: Value) -> tuple[int, ...]:
    """The shape that the model sees, whatever the layout."""
    return (value.type.origin or value.type).static_shape


def named(node: Node, names: Sequence[str], *wanted: str) -> Value | None:
    """The first operand that is present under one of the wanted names."""
    return next((value for name, value in zip(names, node.inputs) if name in wanted and value), None)
