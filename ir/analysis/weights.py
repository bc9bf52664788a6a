"""Graphs whose weights have a type and no data. Everything but running works on them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from npulab.ir.analysis.inference import map_values
from npulab.ir.core import dtypes
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.core.marks import RECIPE
from npulab.ir.core.types import MAX_CARRIED, TensorType
from npulab.ir.ops.control import CONTROL_OPS
from npulab.support.errors import InputError

# A longer table of indices is data that no shape depends on.
_LONGEST_LIST = 256
# A mask's contents tell whether an attention is causal.
_LARGEST_MASK = 2**24
SAVING_AS_ONNX = "an ONNX file, unlike a .npug,"


def is_weight(tensor: TensorType) -> bool:
    """Tells weights from the settings that a graph needs for its shapes and its patterns: sizes, axes, an epsilon."""
    if tensor.dtype == dtypes.BOOL:
        return tensor.size > _LARGEST_MASK
    if tensor.dtype in dtypes.INDICES:
        return tensor.size > _LONGEST_LIST
    return tensor.size > (MAX_CARRIED if (tensor.rank or 0) < 2 else 1)


def without_weights(graph: Graph) -> Graph:
    def emptied(value: Value) -> Value:
        if value.data is None or not is_weight(value.type):
            return value
        kind, identity = replace(value.type, elements=None), Value.of(value.name, value.type).identity
        return replace(value, type=kind, data=None, identity=identity)

    graph = map_values(graph, emptied)
    nodes = [
        replace(node, attrs={**node.attrs, **{name: without_weights(body) for name, body in node.subgraphs.items()}})
        if node.op in CONTROL_OPS
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=tuple(nodes))


def folded(constant: Value, nodes: Sequence[Node], result: Value) -> Value:
    """`constant` as a new one without data, which stands for the `result` that the nodes make of other constants."""
    recipe = Graph(constant.name, (), tuple(replace(node, after=()) for node in nodes), (result,))
    return Value(constant.name, constant.type, None, {RECIPE: recipe}, Value.of(constant.name, constant.type).identity)


def lacking_data(graph: Graph) -> Iterator[Value]:
    """The constants without data, at any depth, once for each read."""
    yield from (value for value in graph.outputs if value.identity)
    for node in graph.nodes:
        yield from (value for value in node.operands if value.identity)
        for body in node.subgraphs.values():
            yield from lacking_data(body)


def require_weights(graph: Graph, purpose: str) -> None:
    if lacking := next(lacking_data(graph), None):
        raise InputError(f"{purpose} needs the weights, but {lacking.name!r} has a type and no data")
