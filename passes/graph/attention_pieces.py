"""Reads the nodes that lead to a product of weights and values as the pieces of an attention."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npulab.ir import DType, Node, Shape, Value, dims
from npulab.ir.core.dtypes import FLOAT32
from npulab.passes.graph.attention_masks import Masking
from npulab.passes.graph.formulas import DEPTH, moderate
from npulab.passes.graph.matching import HALF_FLOATS, VIEWS, either_order, known_shape, scalar, with_attrs
from npulab.passes.graph.transposes import permutation
from npulab.passes.rewrite import Rewriter


@dataclass(frozen=True)
class Scores:
    product: Node
    shape: Shape  # in which they are masked. It may split the batch or the queries to give heads an axis
    scale: float = 1
    softcap: float = 0
    masking: tuple[Masking, ...] = ()


class Heads(NamedTuple):
    """An operand of one of the two products, as `factor * Transpose(source, perm)`, before heads were repeated."""

    source: Value
    perm: tuple[int, ...]
    factor: float = 1

    @property
    def shape(self) -> Shape:
        return tuple((self.source.shape or ())[axis] for axis in self.perm)


def softmax_of(weights: Value, rw: Rewriter) -> Node | None:
    """The Softmax over the last axis that makes the weights, and nothing else."""
    value, uses = weights, 1
    for _ in range(DEPTH):
        node = rw.producer(value) if rw.uses(value) == uses else None
        if node is None or not value.shape or value.shape[-1] != (weights.shape or ())[-1]:
            return None
        if node.op == "Softmax":
            return node if node.attrs["axis"] in (-1, len(value.shape) - 1) else None
        if _zeroes_nans(node, rw):
            value, uses = node.operands[2], 2
        elif _is_view(node) or (node.op == "Cast" and node.output.dtype == weights.dtype):
            value, uses = node.operands[0], 1
        else:
            return None
    return None


def _zeroes_nans(node: Node, rw: Rewriter) -> bool:
    """PyTorch's way to give zeros for a query that sees no key."""
    test = rw.producer(node.operands[0], "IsNaN", sole_use=True) if node.op == "Where" else None
    return bool(test and test.operands[0] is node.operands[2] and scalar(node.operands[1]) == 0)


def _is_view(node: Node) -> bool:
    """Whether it only regroups the axes before the last."""
    before, after = (known_shape(value) for value in (node.operands[0], node.output)) if node.op in VIEWS else ((), ())
    return bool(before and after and before[-1] == after[-1])


def scores_of(value: Value, rw: Rewriter, depth: int = 2 * DEPTH) -> Scores | None:
    """A product that is scaled, capped and masked, in that order."""
    node = rw.producer(value, sole_use=True) if depth and value.shape else None
    if node is None or value.shape is None:
        return None
    if node.op == "MatMul":
        return Scores(node, value.shape)
    for source, step in _maskings(node):
        if (found := scores_of(source, rw, depth - 1)) and not stretches(step.value.shape, source.shape or ()):
            return replace(found, masking=(*found.masking, step._replace(rank=len(value.shape))))
    source, factor = _scaling(node) or (node.operands[0] if node.operands else value, None)
    is_step = factor or node.op == "Tanh" or _is_view(node) or _is_idle_cast(node) or _widens(node)
    found = scores_of(source, rw, depth - 1) if is_step else None
    if found is None or _is_idle_cast(node):
        return found
    if _is_view(node) and found.product.output.rank == 3:
        return _regrouped(found, value.shape)
    if found.masking or (node.op == "Tanh" and found.softcap):
        return None
    if _widens(node):  # the op keeps its scores in float32 anyway
        return found
    if factor:  # cap * tanh(scale / cap * x), times the factor
        return replace(found, scale=found.scale * factor, softcap=found.softcap * factor)
    return replace(found, softcap=1) if node.op == "Tanh" else replace(found, shape=value.shape)


def _regrouped(scores: Scores, shape: Shape) -> Scores | None:
    """A bmm has batch and heads on one axis. Models part them for a mask, and may join them again."""
    flat = scores.product.output.shape or ()
    if shape == flat:
        return scores
    parts_heads = len(shape) == 4 and shape[2:] == flat[1:] and scores.shape in (flat, shape)
    return replace(scores, shape=shape) if parts_heads else None


def _widens(node: Node) -> bool:
    return node.op == "Cast" and node.operands[0].dtype in HALF_FLOATS and node.output.dtype == FLOAT32


def _is_idle_cast(node: Node) -> bool:
    return node.op == "Cast" and node.operands[0].dtype == node.output.dtype


def _maskings(node: Node) -> list[tuple[Value, Masking]]:
    if node.op == "Add":
        return [(scores, Masking(mask)) for scores, mask in either_order(node)]
    if node.op != "Where":
        return []
    test, *arms = node.operands
    fills = [at for at in range(2) if scalar(arms[at]) is not None and (arms[at].rank or 0) <= (arms[1 - at].rank or 0)]
    return [(arms[1 - at], Masking(test, arms[at], not at)) for at in fills]


def stretches(other: Shape | None, shape: Shape) -> bool:
    """Whether broadcasting against the other may add an axis to the shape, or grow one that is fixed at 1."""
    if other is None or len(other) > len(shape):
        return True
    return any(own == 1 and size != 1 for size, own in zip(other[::-1], shape[::-1]))


def _scaling(node: Node) -> tuple[Value, float] | None:
    for x, other in either_order(node)[: 1 + (node.op == "Mul")] if node.op in ("Mul", "Div") else ():
        if (number := moderate(other) or 0) > 0 and x.rank == node.output.rank:
            return x, number if node.op == "Mul" else 1 / number
    return None


def heads_of(value: Value, rw: Rewriter, *, is_key: bool = False, scaled: bool = True, shared: bool = True) -> Heads:
    """`scaled` and `shared` say whether a factor and a repeat of heads may be taken off."""
    axes = tuple(range(value.rank or 0))
    heads = Heads(value, (*axes[:-2], axes[-1], axes[-2]) if is_key else axes)
    for _ in range(DEPTH):
        if (node := rw.producer(heads.source)) is None:
            break
        if node.op == "Transpose" and (perm := permutation(node)):
            heads = Heads(node.operands[0], tuple(perm[axis] for axis in heads.perm), heads.factor)
        elif scaled and (scaling := _scaling(node)):
            heads = Heads(scaling[0], heads.perm, heads.factor * scaling[1])
        elif shared and (source := _unrepeated(node, heads.perm[1], rw)):
            heads = heads._replace(source=source)
        else:
            break
    return heads


def unwidened(x: Value, dtype: DType, rw: Rewriter, depth: int = 2 * DEPTH) -> Value | None:
    """x in a narrower dtype, if it was cast from that and has only been moved about since."""
    if x.dtype == dtype:
        return x
    # The rewriter does not yet count this rule's own views among its producers.
    node = rw.producer(x) or next((each for each in rw.nodes if x in each.outputs), None)
    if not node or not depth or node.op not in ("Cast", "Transpose", *VIEWS):
        return None
    if node.op == "Cast":
        return node.operands[0] if node.operands[0].dtype == dtype else None
    source = unwidened(node.operands[0], dtype, rw, depth - 1)
    return source and with_attrs(rw, node, [source, *node.inputs[1:]]).output


def _unrepeated(node: Node, axis: int, rw: Rewriter) -> Value | None:
    """The tensor of which the node repeats each entry along the axis."""
    shape = known_shape(node.output)
    if not shape or type(count := shape[axis]) is not int:
        return None
    if node.op == "Gather" and node.attrs["axis"] in (axis, axis - len(shape)):
        source, places = node.operands
        own = (source.shape or shape)[axis] if places.rank == 1 and places.data is not None else None
        is_repeat = type(own) is int and own and np.array_equal(places.data, np.arange(own).repeat(count // own))  # type: ignore[arg-type]
        return source if is_repeat else None
    copies = rw.producer(node.operands[0], "Expand", "BroadcastTo", "Tile") if node.op == "Reshape" else None
    wide = copies and known_shape(copies.output)
    if not copies or not wide or (*wide[:axis], dims.product(wide[axis : axis + 2]), *wide[axis + 2 :]) != shape:
        return None
    if len(wide) != len(shape) + 1 or copies.operands[0].shape != (*wide[: axis + 1], 1, *wide[axis + 2 :]):
        return None
    view = rw.producer(copies.operands[0], *VIEWS)
    is_source = view and view.operands[0].shape == (*wide[: axis + 1], *wide[axis + 2 :])
    return view.operands[0] if view and is_source else rw.add("Squeeze", [copies.operands[0], [axis + 1]]).output
