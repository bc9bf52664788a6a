"""What a graph requires of its symbolic sizes.

A requirement is only a guide: whether the graph accepts some sizes is always settled by running it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from npulab.ir import dims
from npulab.ir.core.definition import Trait, has_trait
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.core.rule_table import RuleTable
from npulab.ir.dims import Dim, SymDim
from npulab.ir.ops.control import BRANCHES


class Requirement(NamedTuple):
    left: Dim
    relation: Callable[[Any, Any], Any]
    right: Dim

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left, right = (dims.substitute(side, sizes) for side in (self.left, self.right))
        return not (isinstance(left, int) and isinstance(right, int)) or self.relation(left, right)


# A rule is given the node and the graph that holds it.
REQUIREMENTS: RuleTable[Callable[[Node, Graph], Iterable[Requirement]]] = RuleTable()


def fitting_sizes(graph: Graph, given: Mapping[str, int], wish: int) -> dict[str, int]:
    """A size for every symbol: the given one, or the wish, or else the least that the others are seen to call for."""
    needs, sizes = set(requirements(graph)), dict(given)
    for name in (name for name in graph.symbols if name not in given):
        sides = (dims.substitute(side, sizes) for need in needs for side in (need.left, need.right))
        bounds = sorted({side + extra for side in sides if isinstance(side, int) and side > 0 for extra in (0, 1)})
        kept = [need for need in needs if need.holds(sizes)]
        fitting = (size for size in (wish, *bounds) if all(need.holds({**sizes, name: size}) for need in kept))
        sizes[name] = next(fitting, wish)
    return sizes


def requirements(graph: Graph, branches: tuple[str, ...] = ()) -> Iterator[Requirement]:
    """Those of its nodes and loops, and of the named branches of each If."""
    for node in graph.nodes:
        rule = REQUIREMENTS.get(node)
        for need in rule(node, graph) if rule else ():
            if None not in (need.left, need.right) and need.left != need.right and _is_open(need):
                yield need
        for name, body in node.subgraphs.items() if has_trait(node, Trait.CONTROL) else ():
            if name in branches or name not in BRANCHES:
                yield from requirements(body, branches)


def _is_open(need: Requirement) -> bool:
    return isinstance(need.left, SymDim) or isinstance(need.right, SymDim)


def _axis(value: Value, axis: int) -> Dim:
    return value.shape[axis] if value.shape and -len(value.shape) <= axis < len(value.shape) else None


def _equal(a: Dim, b: Dim) -> Requirement:
    return Requirement(a, operator.eq, b)


def _stretches(size: Any, target: Any) -> Any:
    return (size == target) | (size == 1)


@REQUIREMENTS.of("Expand", Trait.ELEMENTWISE)
def _of_broadcast(node: Node, graph: Graph) -> Iterator[Requirement]:
    shapes = [value.shape or () for value in node.operands]
    if node.op == "Expand":
        shapes[1] = node.operands[1].elements or ()
    for shape in shapes:
        for size, target in zip(shape[::-1], (node.output.shape or ())[::-1]):
            if size != 1:
                yield Requirement(size, _stretches, target)


@REQUIREMENTS.of("MatMul", "MatMulInteger")
def _of_matmul(node: Node, graph: Graph) -> Iterator[Requirement]:
    a, b = node.operands[:2]
    yield _equal(_axis(a, -1), _axis(b, -1 if b.rank == 1 else -2))
    for axis in range(-3, -1 - min(a.rank or 0, b.rank or 0), -1):
        yield from (Requirement(_axis(each, axis), _stretches, _axis(node.output, axis)) for each in (a, b))


@REQUIREMENTS.of("Gemm")
def _of_gemm(node: Node, graph: Graph) -> Iterator[Requirement]:
    yield _equal(_axis(node.operands[0], 1 - node.attrs["transA"]), _axis(node.operands[1], node.attrs["transB"]))


@REQUIREMENTS.of(Trait.POOLING, Trait.CONVOLUTION)
def _of_window(node: Node, graph: Graph) -> Iterator[Requirement]:
    yield from (Requirement(size, operator.ge, 1) for size in (node.output.shape or ())[2:])


@REQUIREMENTS.of("Conv", "ConvInteger", "ConvTranspose")
def _of_convolution(node: Node, graph: Graph) -> Iterator[Requirement]:
    x, w = node.operands[:2]
    channels = _axis(w, 0) if node.op == "ConvTranspose" else dims.product([_axis(w, 1), node.attrs["group"]])
    yield _equal(_axis(x, 1), channels)
    yield from _of_window(node, graph)


@REQUIREMENTS.of("BatchNormalization", "InstanceNormalization")
def _of_channel_norm(node: Node, graph: Graph) -> Iterator[Requirement]:
    yield _equal(_axis(node.operands[0], 1), _axis(node.operands[1], 0))


@REQUIREMENTS.of("LayerNormalization", "RMSNormalization")
def _of_layer_norm(node: Node, graph: Graph) -> Iterator[Requirement]:
    yield Requirement(_axis(node.operands[1], -1), _stretches, _axis(node.operands[0], -1))


@REQUIREMENTS.of("LSTM", "GRU", "RNN")
def _of_recurrence(node: Node, graph: Graph) -> Iterator[Requirement]:
    yield _equal(_axis(node.operands[0], -1), _axis(node.operands[1], -1))


@REQUIREMENTS.of("Concat")
def _of_concat(node: Node, graph: Graph) -> Iterator[Requirement]:
    rank = node.output.rank or 0
    for axis in (axis for axis in range(rank) if axis != node.attrs["axis"] % rank):
        yield from (_equal(_axis(value, axis), _axis(node.output, axis)) for value in node.operands)


@REQUIREMENTS.of("Reshape", "Squeeze")
def _of_view(node: Node, graph: Graph) -> Iterator[Requirement]:
    if (given := node.operands[0].shape) is not None and node.output.shape is not None:
        yield _equal(dims.product(given), dims.product(node.output.shape))


@REQUIREMENTS.of("Split")
def _of_split(node: Node, graph: Graph) -> Iterator[Requirement]:
    axis = node.attrs["axis"]
    yield _equal(_axis(node.operands[0], axis), dims.total(_axis(value, axis) for value in node.outputs))


@REQUIREMENTS.of("Pad")
def _of_padding(node: Node, graph: Graph) -> Iterator[Requirement]:
    if node.attrs["mode"] == "reflect":
        for given, made in zip(node.operands[0].shape or (), node.output.shape or ()):
            yield Requirement(given, operator.gt, dims.known(operator.sub, made, given))


@REQUIREMENTS.of("Gather", "GatherElements")
def _of_lookup(node: Node, graph: Graph) -> Iterator[Requirement]:
    table, indices = node.operands
    yield Requirement(_largest(indices, graph), operator.lt, _axis(table, node.attrs["axis"]))


def _largest(value: Value, graph: Graph, depth: int = 16) -> Dim:
    """The largest element of indices that are counted out from sizes."""
    if value.elements:
        is_numbers = all(isinstance(each, int) for each in value.elements)
        return max(value.elements) if is_numbers else value.elements[0] if len(value.elements) == 1 else None
    if not depth or (node := graph.producers.get(value.name)) is None:
        return None
    if node.op == "Range":
        return dims.total([_largest(node.operands[1], graph, depth - 1), -1])
    if node.op in ("Add", "Mul"):
        parts = [_largest(operand, graph, depth - 1) for operand in node.operands]
        return dims.total(parts) if node.op == "Add" else dims.product(parts)
    is_copy = has_trait(node, Trait.VIEW) or node.op in ("Cast", "Expand", "Transpose", "Tile")
    return _largest(node.operands[0], graph, depth - 1) if is_copy else None
