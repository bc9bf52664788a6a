"""When a concat or a split can do without a kernel, and the marks that say that it does."""

from __future__ import annotations

import math
from dataclasses import replace

from npulab.ir import Graph, Node, TensorType, Value, dims
from npulab.ir.core import dtypes, marks
from npulab.ir.core.layout import blocking, has_layout, layout_of, plain_type
from npulab.ir.ops.cann import CONCATS, SPLITS, joint_axis
from npulab.support.errors import GraphError

PHONY = ("PhonyConcat", "PhonySplit")
PIECE_ALIGNMENT = 32


def marked(node: Node) -> Node:
    side = marks.CONTINUOUS_INPUT if node.op in CONCATS else marks.CONTINUOUS_OUTPUT
    wanted = {marks.NO_TASK: True, side: True, marks.OUTPUT_REUSES_INPUT: True, marks.REUSE_DIM: 0}
    return node if wanted.items() <= node.marks.items() else replace(node, marks={**node.marks, **wanted})


def is_group(node: Node) -> bool:
    """Whether the node's pieces share one block of memory."""
    return node.op in CONCATS + SPLITS and bool(node.marks.get(marks.NO_TASK))


def check_legality(graph: Graph) -> None:
    """Raise GraphError for a phony op or a no-task node, in subgraphs too, whose pieces cannot lie back to back."""
    for node in graph.walk():
        if (node.op in PHONY or is_group(node)) and (reason := obstacle(node)):
            raise GraphError(f"{node!r} cannot run in place: {reason}")


def obstacle(node: Node) -> str | None:
    """Why laying the pieces back to back does not do the node's job, or None if it does."""
    whole, pieces = (node.output, node.operands) if node.op in CONCATS else (node.operands[0], node.outputs)
    for value in (*pieces, whole):
        if not value.type.is_static:
            return f"{value.name!r} has no fixed shape, but {dims.spell(value.shape)}"
        if layout_of(value.type) != layout_of(whole.type):
            return f"{value.name!r} and {whole.name!r} differ in layout"
    if len(pieces) == 1:
        return None
    axis = joint_axis(node.attrs) % len(whole.type.origin_shape or ())
    if (runs := _extent_before(whole.type, axis)) > 1:
        stored = f"{dims.spell(whole.type.origin_shape)}{f' in {whole.type.format}' if has_layout(whole.type) else ''}"
        return f"axis {axis} of {stored} is an inner axis, so each piece would lie in {runs} separate runs"
    if node.op in PHONY and len({piece.type.origin_shape for piece in pieces}) > 1:
        return "the pieces of a phony op must have one shape; an ordinary Concat takes unequal ones"
    return next(filter(None, (_misfit(node, piece, axis) for piece in pieces)), None)


def _extent_before(tensor: TensorType, axis: int) -> int:
    """The product of the storage sizes that lie outside an origin axis."""
    if not has_layout(tensor):
        return math.prod(tensor.static_shape[:axis])
    plan = blocking(tensor)
    return math.prod(plan.transposed[: plan.order.index(plan.sources.index(axis))])


def _misfit(node: Node, piece: Value, axis: int) -> str | None:
    extent, size = plain_type(piece.type).static_shape[axis], piece.type.nbytes
    if has_layout(piece.type) and (padded := blocking(piece.type).padded[axis]) != extent:
        return f"{piece.type.format} pads axis {axis} of {piece.name!r} from {extent} to {padded}"
    if node.op in CONCATS and (size == 0 or size % PIECE_ALIGNMENT):
        return f"{piece.name!r} has {size} bytes, and alignment needs a positive multiple of {PIECE_ALIGNMENT}"
    if piece.type.size * dtypes.BITS[piece.dtype] % 8:
        return f"{piece.name!r} ends inside a byte"
    return None
