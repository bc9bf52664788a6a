"""Removes nodes that hand on their operand unchanged."""

from __future__ import annotations

import math
from dataclasses import dataclass

from npulab.ir import Node, Trait, Value, has_trait
from npulab.ir.core import dtypes
from npulab.ir.ops.rules import int_list
from npulab.passes.graph.doubtful_sizes import sizes_hold
from npulab.passes.graph.matching import either_order, keeps_shape, operand, same_shape, uniform
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter

# The operand that changes nothing. Of the two float zeros only one does, since -0 + 0 is +0.
_NEUTRAL = {"Add": -0.0, "Sub": 0.0, "Mul": 1, "Div": 1, "And": 1, "Or": 0, "Xor": 0, "BitwiseOr": 0, "BitwiseXor": 0}
_SELF_INVERSE = ("Neg", "Not", "BitwiseNot")
_IDEMPOTENT = ("Abs", "Relu", "Floor", "Ceil", "Round", "Sign")


@dataclass(frozen=True)
class Identities(TensorRewrite):
    """Remove Identity, casts to the same type, moves that move nothing, `x * 1`, `-(-x)` and the like."""

    name = "identities"
    exact = True

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if not node.operands or any(map(rw.uses, node.outputs[1:])):
            return None
        x = node.operands[0]
        if _always_copies(node) or (_copies_at_this_size(node) and sizes_hold(node, rw)):
            return x
        if node.op in _SELF_INVERSE and (inner := rw.producer(x, node.op)):
            return inner.operands[0]
        if node.op in _IDEMPOTENT and rw.producer(x, node.op):
            return x
        if node.op == "Where" and (choice := uniform(x)) is not None:
            chosen, other = node.operands[1:][:: 1 if choice else -1]
            fits = keeps_shape(chosen, other) or (same_shape(chosen, other) and sizes_hold(node, rw))
            return chosen if fits and keeps_shape(chosen, x) else None
        return _beside_neutral(node) if node.op in _NEUTRAL else None


def _always_copies(node: Node) -> bool:
    x, second = node.operands[0], operand(node, 1)
    match node.op:
        case "Identity":
            return True
        case "Cast":
            # Saturation turns the infinity of a float8 into a number.
            return x.dtype == node.output.dtype and x.dtype not in dtypes.FLOATS - dtypes.REALS
        case "Dropout":
            training = operand(node, 2)
            return training is None or uniform(training) is False
        case "Concat" | "Sum" | "Mean" | "Max" | "Min":
            return len(node.operands) == 1
        case "Split":
            return len(node.outputs) == 1
        case "Transpose":
            perm = node.attrs["perm"]
            return x.rank in (0, 1) if perm is None else list(perm) == sorted(perm)
        case "Pad" | "Tile":
            return second is not None and uniform(second) == (node.op == "Tile")
    return False


def _copies_at_this_size(node: Node) -> bool:
    if node.op == "Slice":
        steps = operand(node, 4)
        return same_shape(node.operands[0], node.output) and (steps is None or set(int_list(steps) or [0]) == {1})
    is_view = has_trait(node, Trait.VIEW) and node.operands[0].dtype == node.output.dtype
    return is_view and same_shape(node.operands[0], node.output)


def _beside_neutral(node: Node) -> Value | None:
    neutral = _NEUTRAL[node.op]
    for x, other in either_order(node)[: 2 if has_trait(node, Trait.COMMUTATIVE) else 1]:
        number = uniform(other) if keeps_shape(x, other) else None
        if number == neutral and (
            x.dtype not in dtypes.FLOATS or math.copysign(1, number) == math.copysign(1, neutral)
        ):
            return x
    return None
