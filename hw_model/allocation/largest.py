"""The most that a size can be, where the data decide it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from npulab.ir import Node, Value
from npulab.ir.core.rule_table import RuleTable

# From a node whose operands have static shapes, the bound on every open size of its results.
LARGEST: RuleTable[Callable[[Node], int]] = RuleTable()


def _slices(node: Node) -> int:
    x, axis = node.operands[0].type, node.attrs.get("axis")
    return x.size if axis is None else x.static_shape[axis]


LARGEST.of("NonZero", "Unique", "TopK")(_slices)


@LARGEST.of("Compress")
def _compressed(node: Node) -> int:
    return min(_slices(node), node.operands[1].type.size)


@LARGEST.of("NonMaxSuppression")
def _boxes_kept(node: Node) -> int:
    batch, classes, boxes = node.operands[1].type.static_shape
    return batch * classes * min(boxes, _limit(node.inputs[2:3], boxes))


def _limit(given: Sequence[Value | None], unknown: int) -> int:
    """Without a limit no box is kept."""
    if not given or given[0] is None or not given[0].type.size:
        return 0
    (limit,) = given[0].elements or (None,)
    return max(limit, 0) if isinstance(limit, int) else unknown
