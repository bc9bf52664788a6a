"""Makes a large matrix up as the product of two thin ones, which is never formed.

`x @ (U @ V)` is run as `(x @ U) @ V`. Every element of such a weight is random and reaches the result, so a rewrite
that misplaces one shows as it would on any other, and a head of 600 million elements takes the room of 10 million.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.weightless.draws import DRAW, Draw
from npulab.ir import Emitter, Graph, Node, TensorType, Value
from npulab.ir.analysis.weights import lacking_data
from npulab.ir.core import dtypes
from npulab.ir.core.graph import Origin
from npulab.ir.core.layout import has_layout, plain_type
from npulab.ir.core.rule_table import RuleTable

FACTOR = "factor"  # the mark of a weight that is one


@dataclass(frozen=True)
class Factors:
    """A stack of matrices as (..., rows, rank) times (..., rank, columns)."""

    left: Value
    right: Value
    weights: frozenset[str | None]  # the identities of those that it stems from


Operand: TypeAlias = Any  # Factors, a value, or None where it is absent
# A rule gives a node's results from operands of which one or more are factored, or None where it cannot.
ON_FACTORS: RuleTable[Callable[[Emitter, Node, Sequence[Operand]], Sequence[Factors | Value] | None]] = RuleTable()


def weight_count(graphs: Sequence[Graph]) -> int:
    return sum({value.identity: value.type.size for graph in graphs for value in lacking_data(graph)}.values())


def factored(before: Graph, after: Graph) -> tuple[Graph, Graph]:
    """Both graphs with their large weights factored, but for those that either reads in a way that has no rule."""
    graphs = before, after
    if weight_count(graphs) <= tuning.WHOLE_WEIGHTS:
        return graphs
    large = {v.identity: v for graph in graphs for v in graph.constants.values() if _is_large_matrix(v)}
    sides = sum(value.type.size * sum(1 / size for size in value.type.static_shape[-2:]) for value in large.values())
    rank = next((r for r in tuning.FACTOR_RANKS if r * sides <= tuning.FACTORED_WEIGHTS), tuning.FACTOR_RANKS[-1])
    chosen = {identity for identity, value in large.items() if 4 * rank <= min(value.type.static_shape[-2:])}
    while True:
        (first, refused), (second, others) = (_rewritten(graph, chosen, rank) for graph in graphs)
        if chosen.isdisjoint(refused | others):
            return first, second
        chosen -= refused | others


def _is_large_matrix(value: Value) -> bool:
    if not value.identity or (value.rank or 0) < 2 or has_layout(value.type) or value.type.size <= tuning.PROBED_MATRIX:
        return False
    return (value.marks[DRAW].kind in ("matrix", "table") and value.dtype in dtypes.REALS) or value.dtype == np.int8


def _rewritten(graph: Graph, chosen: Collection[str | None], rank: int) -> tuple[Graph, set[str | None]]:
    """The graph, and the weights that must stay whole for it to be right."""
    b = Emitter(graph.values, [node.name for node in graph.nodes])
    held = {name: _factors_of(v, rank, b) for name, v in graph.constants.items() if v.identity and v.identity in chosen}
    refused = {v.identity for node in graph.nodes for body in node.subgraphs.values() for v in lacking_data(body)}
    for node in graph.nodes:
        read = [held[value.name] for value in node.operands if value.name in held]
        rule, count = ON_FACTORS.get(node), len(b.nodes)
        results = (
            rule(b, node, [value and held.get(value.name, value) for value in node.inputs]) if read and rule else None
        )
        if results is None:
            refused.update(*(each.weights for each in read))
            b.append(node)
            continue
        for own, result in zip(node.outputs, results):
            if isinstance(result, Factors):
                held[own.name] = result
            else:
                _given_as(own, result, b)
        b.nodes[count:] = [replace(each, origin=Origin(node.name, node.op, "")) for each in b.nodes[count:]]
    refused.update(*(held[value.name].weights for value in graph.outputs if value.name in held))
    return replace(graph, nodes=tuple(b.nodes)), refused


def _factors_of(weight: Value, rank: int, b: Emitter) -> Factors:
    *stack, rows, columns = weight.type.static_shape
    draw: Draw = weight.marks[DRAW]
    draws = Draw("signed", 1 / math.sqrt(rank)), draw
    if weight.dtype in dtypes.INTEGERS:  # each row is the sum of two codes, so the product is a matrix of codes too
        draws = Draw("selection"), Draw("codes", dtypes.info(weight.dtype).max // 2)

    def factor(side: str, draw: Draw, *shape: int) -> Value:
        name, tensor = b.value_names.fresh(f"{weight.name}/{side}"), TensorType(weight.dtype, (*stack, *shape))
        return Value(name, tensor, None, {DRAW: draw, FACTOR: True}, f"{weight.identity}/{side}")

    left, right = factor("left", draws[0], rows, rank), factor("right", draws[1], rank, columns)
    return Factors(left, right, frozenset([weight.identity]))


def _given_as(own: Value, result: Value, b: Emitter) -> None:
    """Rounds the result once, and stores it as the node did."""
    result = b.op("Cast", result, to=own.dtype) if result.dtype != own.dtype else result
    name, attrs = b.node_names.fresh(own.name), {"dst_format": own.type.format, "src_format": None, "c0": None}
    if has_layout(own.type):
        b.append(Node(name, "TransData", (result,), (own,), attrs | {"c0": own.type.static_shape[-1]}))
    else:
        b.append(Node(name, "Identity", (result,), (own,)))


def _summable(b: Emitter, x: Value) -> Value:
    """A plain tensor in the dtype that a product of it is summed in."""
    x = b.op("TransData", x, dst_format="ND") if has_layout(x.type) else x
    wide = dtypes.INT32 if x.dtype in dtypes.INTEGERS else dtypes.FLOAT32 if x.dtype.itemsize < 4 else x.dtype
    return x if x.dtype == wide else b.add("Cast", [x], {"to": wide}).output


def _only_at(place: int, operands: Sequence[Operand]) -> bool:
    return [index for index, each in enumerate(operands) if isinstance(each, Factors)] == [place]


def _turned(b: Emitter, w: Factors, stack: Sequence[int], swaps: bool) -> Factors:
    ends = (len(stack) + 1, len(stack)) if swaps else (len(stack), len(stack) + 1)
    left, right = (b.op("Transpose", each, perm=(*stack, *ends)) for each in (w.left, w.right))
    return Factors(*((right, left) if swaps else (left, right)), w.weights)


@ON_FACTORS.of("MatMul", "MatMulInteger", "Gemm")
def _product(b: Emitter, node: Node, operands: Sequence[Operand]) -> list[Value] | None:
    x, w, *rest = operands
    if not _only_at(1, operands) or (node.op != "Gemm" and (any(rest) or (x.rank or 0) < 2)):
        return None
    w = _turned(b, w, (), True) if node.attrs.get("transB") else w
    x = _summable(b, x)
    thin = b.op("MatMul", b.op("Transpose", x) if node.attrs.get("transA") else x, _summable(b, w.left))
    if node.op != "Gemm":
        return [b.op("MatMul", thin, _summable(b, w.right))]
    factors = {name: node.attrs[name] for name in ("alpha", "beta")}
    return [b.op("Gemm", thin, *(_summable(b, each) for each in (w.right, *rest) if each), **factors)]


@ON_FACTORS.of("Identity", "TransData")
def _same(b: Emitter, node: Node, operands: Sequence[Operand]) -> Sequence[Factors] | None:
    """An op means the same in any layout."""
    return operands if plain_type(node.output.type).shape == plain_type(node.operands[0].type).shape else None


@ON_FACTORS.of("Shape")
def _shape(b: Emitter, node: Node, operands: Sequence[Operand]) -> list[Value] | None:
    return [b.constant(np.array(node.output.elements, np.int64))] if node.output.elements else None


@ON_FACTORS.of("Cast")
def _cast(b: Emitter, node: Node, operands: Sequence[Operand]) -> list[Factors] | None:
    (w,), to = operands, node.output.dtype
    if (to not in dtypes.REALS and to not in dtypes.INDICES) or (to in dtypes.INDICES and w.left.dtype in dtypes.REALS):
        return None
    return [Factors(b.op("Cast", w.left, to=to), b.op("Cast", w.right, to=to), w.weights)]


@ON_FACTORS.of("Transpose")
def _transposed(b: Emitter, node: Node, operands: Sequence[Operand]) -> list[Factors] | None:
    rank = node.output.rank or 0
    *stack, rows, columns = (axis % rank for axis in node.attrs["perm"] or range(rank)[::-1])
    return [_turned(b, operands[0], stack, rows > columns)] if min(rows, columns) == rank - 2 else None


@ON_FACTORS.of("Mul")
def _scaled(b: Emitter, node: Node, operands: Sequence[Operand]) -> list[Factors] | None:
    """By one number for each row, or for each column."""
    w, scale = operands if _only_at(0, operands) else operands[::-1]
    if isinstance(scale, Factors) or w.left.dtype not in dtypes.REALS or has_layout(node.output.type):
        return None
    if scale.shape is None or (node.output.shape or ())[:-2] != w.left.shape[:-2]:
        return None
    rows, columns = (1, 1, *scale.shape)[-2:]
    if rows == 1:
        return [replace(w, right=b.op("Mul", w.right, scale))]
    return [replace(w, left=b.op("Mul", w.left, scale))] if columns == 1 else None


def _cut(b: Emitter, node: Node, operands: Sequence[Operand], axes: Sequence[int]) -> list[Factors] | None:
    """The node applied to the factors that have its axes."""
    w, rank = operands[0], operands[0].left.rank
    from_end = {axis % rank - rank for axis in axes}
    if not _only_at(0, operands) or (len(from_end) > 1 and max(from_end) > -3):
        return None

    def pieces(factor: Value, other_axis: int) -> Sequence[Value]:
        if other_axis in from_end:
            return [factor] * len(node.outputs)
        return b.add(node.op, [factor, *operands[1:]], node.attrs, outputs=len(node.outputs)).outputs

    return [Factors(left, right, w.weights) for left, right in zip(pieces(w.left, -1), pieces(w.right, -2))]


@ON_FACTORS.of("Split")
def _split(b: Emitter, node: Node, operands: Sequence[Operand]) -> list[Factors] | None:
    return _cut(b, node, operands, [node.attrs["axis"]])


@ON_FACTORS.of("Slice")
def _sliced(b: Emitter, node: Node, operands: Sequence[Operand]) -> list[Factors] | None:
    listed = (*node.inputs, None)[3]
    axes = listed.elements if listed else range(node.operands[1].type.size if node.operands[1].type.is_static else 0)
    return _cut(b, node, operands, axes) if axes and all(isinstance(axis, int) for axis in axes) else None


@ON_FACTORS.of("Gather")
def _gathered(b: Emitter, node: Node, operands: Sequence[Operand]) -> Sequence[Factors | Value] | None:
    if not _only_at(0, operands):
        return None
    (w, indices), rank = operands, operands[0].left.rank
    axis = node.attrs["axis"] % rank
    if axis < rank - 2:
        return _cut(b, replace(node, attrs={"axis": axis}), operands, [axis])
    if (rank, axis) != (2, 0):
        return None
    return [b.op("MatMul", _summable(b, b.op("Gather", w.left, indices)), _summable(b, w.right))]


@ON_FACTORS.of("Concat")
def _joined(b: Emitter, node: Node, operands: Sequence[Operand]) -> list[Factors] | None:
    """Matrices side by side have their left factors side by side, and their right ones along a diagonal."""
    if not all(isinstance(each, Factors) for each in operands) or len({w.left.shape[-1] for w in operands}) > 1:
        return None
    rank = operands[0].left.rank
    axis, weights = node.attrs["axis"] % rank - rank, frozenset().union(*(w.weights for w in operands))
    lefts, rights = [w.left for w in operands], [w.right for w in operands]
    if axis < -2:
        return [Factors(b.op("Concat", *lefts, axis=axis), b.op("Concat", *rights, axis=axis), weights)]
    spread = rights if axis == -1 else lefts
    if not all(each.type.is_static for each in spread):
        return None
    ends = np.cumsum([0, *(each.shape[axis] for each in spread)]).tolist()
    spread[:] = [b.op("Pad", x, [ends[at], ends[-1] - ends[at + 1]], None, [axis]) for at, x in enumerate(spread)]
    return [Factors(b.op("Concat", *lefts, axis=-1), b.op("Concat", *rights, axis=-2), weights)]
