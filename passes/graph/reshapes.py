"""Joins chains of Reshape, Flatten, Squeeze and Unsqueeze."""

from __future__ import annotations

from dataclasses import dataclass

from npulab.ir import Node, Trait, Value, has_trait
from npulab.ir.ops.rules import int_list, normal_axes
from npulab.passes.graph.doubtful_sizes import sizes_hold
from npulab.passes.graph.matching import VIEWS, operand, reshape_target, same_shape, with_attrs
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter


@dataclass(frozen=True)
class Reshapes(TensorRewrite):
    """Join views into one, cancel a pair round an elementwise op, and let a reduction keep the axes put back."""

    name = "reshapes"
    exact = True

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        inner = rw.producer(node.operands[0]) if node.op in VIEWS else None
        if inner is None or not sizes_hold(node, rw):
            return None
        if inner.op in VIEWS:
            return _joined(inner.operands[0], inner, node, rw)
        if rw.uses(inner.output) > 1:
            return None
        if has_trait(inner, Trait.ELEMENTWISE) and all(value.rank == 0 for value in inner.operands[1:]):
            first = rw.producer(inner.operands[0], *VIEWS)
            if first and same_shape(first.operands[0], node.output):
                return with_attrs(rw, inner, [first.operands[0], *inner.inputs[1:]]).output
        if has_trait(inner, Trait.REDUCTION) and inner.attrs.get("keepdims") == 0:
            kept = with_attrs(rw, inner, inner.inputs, keepdims=1).output
            return kept if same_shape(kept, node.output) else None
        return None


def _joined(x: Value, inner: Node, node: Node, rw: Rewriter) -> Replacement:
    if same_shape(x, node.output):
        return x
    if node.op == inner.op and (axes := _joined_axes(inner, node)):
        return rw.add(node.op, [x, axes])
    if node.op == "Reshape" and _ignores_input_shape(node):
        return with_attrs(rw, node, [x, node.inputs[1]])
    found = None if node.output.shape is None else reshape_target(x, node.output.shape)
    return found and rw.op("Reshape", x, found[0], allowzero=found[1])


def _ignores_input_shape(reshape: Node) -> bool:
    target = int_list(reshape.operands[1])
    return bool(reshape.attrs["allowzero"]) or (target is not None and 0 not in target)


def _joined_axes(inner: Node, outer: Node) -> list[int] | None:
    """The axes of two Squeezes or two Unsqueezes, counted in the tensor of the highest rank."""
    if outer.op == "Squeeze":
        high, low, rank = inner, outer, inner.operands[0].rank
    elif outer.op == "Unsqueeze":
        high, low, rank = outer, inner, outer.output.rank
    else:
        return None
    high_axes, low_axes = ((axes := operand(each, 1)) and int_list(axes) for each in (high, low))
    if rank is None or not high_axes or not low_axes:
        return None
    taken = normal_axes(high_axes, rank)
    others = [axis for axis in range(rank) if axis not in taken]
    return sorted([*taken, *(others[axis] for axis in low_axes)])
