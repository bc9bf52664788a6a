"""Removes Expand and BroadcastTo where they stretch nothing, or where the reader would broadcast by itself."""

from __future__ import annotations

from dataclasses import dataclass

from npulab.ir import Node, Trait, Value, has_trait
from npulab.ir.ops.rules import broadcast
from npulab.passes.graph.doubtful_sizes import sizes_hold
from npulab.passes.graph.matching import known_shape, same_shape, with_attrs
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter

BROADCASTS = ("Expand", "BroadcastTo")
# Their operands do not broadcast both ways.
_ONE_WAY = ("Clip", "PRelu")


@dataclass(frozen=True)
class Broadcasts(TensorRewrite):
    """Drop redundant broadcasts, join chains of them, and give a constant target to those that need no other."""

    name = "broadcasts"
    exact = True

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op in BROADCASTS:
            return _shortened(node, rw) if sizes_hold(node, rw) else None
        if has_trait(node, Trait.ELEMENTWISE) and len(node.inputs) > 1 and node.op not in _ONE_WAY:
            return _implicit(node, rw)
        return None


def _shortened(node: Node, rw: Rewriter) -> Replacement:
    x, shape = node.operands[0], known_shape(node.output)
    if same_shape(x, node.output):
        return x
    inner = rw.producer(x, *BROADCASTS)
    source = inner.operands[0] if inner else x
    if shape is None or source.shape is None:
        return None
    is_computed = any(target.data is None for target in node.operands[1:])
    own = (1,) * (len(shape) - len(source.shape)) + source.shape
    if (inner or is_computed) and all(type(size) is int or size == have for size, have in zip(shape, own)):
        keep = 1 if node.op == "Expand" else -1
        return rw.add(node.op, [source, [size if type(size) is int else keep for size in shape]])
    if inner and len(node.operands) > 1 and node.operands[1].elements == shape:
        return with_attrs(rw, node, [source, node.operands[1]])
    return None


def _implicit(node: Node, rw: Rewriter) -> Replacement:
    shape = known_shape(node.output)
    inputs = list(node.operands)
    for index, value in enumerate(node.operands):
        maker = rw.producer(value, *BROADCASTS, "ConstantOfShape")
        if maker is None or shape is None or not sizes_hold(node, rw):
            continue
        small = maker.operands[0] if maker.op in BROADCASTS else _fill(maker, rw)
        trial = [*inputs[:index], small, *inputs[index + 1 :]]
        if broadcast(*(each.shape for each in trial)) == shape:
            inputs = trial
    return None if tuple(inputs) == node.operands else with_attrs(rw, node, inputs)


def _fill(node: Node, rw: Rewriter) -> Value:
    value = node.attrs["value"]
    return rw.constant(0 if value is None else value.reshape(()), node.output.dtype)
