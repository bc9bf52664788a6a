"""Floats that stand for whole numbers. Those grow with the input, and float16 counts only to 2,048."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from npulab.ir import Node, Trait, Value, has_trait
from npulab.ir.core.dtypes import BOOL, FLOAT32, INDICES, INTEGERS
from npulab.ir.core.rule_table import RuleTable
from npulab.passes.precision.dataflow import LOCAL, Dataflow
from npulab.passes.precision.hazards.masks import Masks


class Counting:
    """`nodes` compute on positions, sizes or other integers."""

    def __init__(self, flow: Dataflow, masks: Masks) -> None:
        self.flow, self.holds_flags, self.flags = flow, masks.holds_flags, _flags(flow, masks)
        self.nodes: dict[Node, None] = {}
        # The values that are made of counts alone, and those into which a count comes element for element.
        self.counts: set[Value] = set()
        self.mixed: set[Value] = set()
        for node in flow.reads:
            read = [value for value in flow.floats_read(node) if not value.is_constant]
            if (rule := _RULES.get(node)) and rule(self, node, read):
                self.nodes[node] = None
                self.counts.update(node.outputs)
            if node in self.nodes or (has_trait(node, LOCAL) and not self.mixed.isdisjoint(read)):
                self.mixed.update(node.outputs if rule is not _wraps else ())


# Given a node's float operands other than constants, whether it gives counts.
_RULES: RuleTable[Callable[[Counting, Node, list[Value]], bool]] = RuleTable()


@_RULES.of("Einsum", LOCAL)
def _hands_on(counting: Counting, node: Node, read: list[Value]) -> bool:
    return bool(read) and counting.counts.issuperset(read)


@_RULES.of("Cast")
def _casts(counting: Counting, node: Node, read: list[Value]) -> bool:
    if node.operands[0].dtype not in INDICES:
        return _hands_on(counting, node, read)
    return counting.flow.source(node.operands[0]) not in counting.flags or not counting.holds_flags(node.output)


@_RULES.of("Range")
def _counts_up(counting: Counting, node: Node, read: list[Value]) -> bool:
    return True


@_RULES.of("CumSum")
def _accumulates(counting: Counting, node: Node, read: list[Value]) -> bool:
    return all(value in counting.counts or counting.holds_flags(value) for value in read)


@_RULES.of("MatMul")
def _multiplies_out(counting: Counting, node: Node, read: list[Value]) -> bool:
    """Positions times frequencies."""
    return (node.operands[0].shape or (0,))[-1] == 1 and not counting.counts.isdisjoint(read)


@_RULES.of("Sin", "Cos", "Tan")
def _wraps(counting: Counting, node: Node, read: list[Value]) -> bool:
    """An angle must be right to a share of a turn, however large it is. What comes out is no count."""
    flow, mixed = counting.flow, counting.mixed
    way = flow.behind(mixed.intersection(read), lambda maker: mixed.intersection(flow.floats_read(maker)))
    counting.nodes |= dict.fromkeys([node, *(flow.makers[value] for value in way)] if way else ())
    return False


def _flags(flow: Dataflow, masks: Masks) -> set[Value]:
    """The values that the graph treats as flags: copies of booleans, and of what switches a mask on and off."""

    def elements_read(node: Node) -> list[Value]:
        operands = node.operands if has_trait(node, Trait.ELEMENTWISE) else node.operands[: has_trait(node, LOCAL)]
        return [] if node.output.dtype == BOOL else [value for value in operands if not value.is_constant]

    flags = flow.behind(masks.switches, elements_read)
    for node in flow.nodes:
        read = list(map(flow.source, elements_read(node))) if node.outputs else []
        if len(read) == 1 and (read[0] in flags or read[0].dtype == BOOL) and has_trait(node, LOCAL):
            flags.update(node.outputs)
    return flags


def index_nodes(flow: Dataflow) -> Iterator[Node]:
    """The elementwise arithmetic that ends in a shape or in a cast to integers."""
    exact = {value for value in flow.needed_wide if value.dtype == FLOAT32}
    for node in reversed(flow.nodes):
        truncates = has_trait(node, Trait.ELEMENTWISE) and node.output.dtype in INTEGERS
        if truncates or (has_trait(node, LOCAL) and not exact.isdisjoint(node.outputs)):
            exact.update(flow.floats_read(node))
            yield node
