"""Keeps rewrites from trusting what an ONNX file only says about sizes.

Two axes that share a label ought to be equally long, but no runtime holds a caller to that, and exporters label the
lengths of an encoder and a decoder alike. So what is saved must be right for sizes that differ. The sizes that
it declares for the results of an opaque node may be stale too.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import count
from weakref import WeakKeyDictionary

from npulab.ir import dims
from npulab.ir.analysis.inference import alike, reinferred, with_inputs
from npulab.ir.core.definition import is_opaque
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.core.marks import ONNX
from npulab.ir.core.types import TensorType
from npulab.ir.ops.control import inferred_afresh
from npulab.ir.ops.rules import unknown_dims

_UNTIED: WeakKeyDictionary[Graph, Graph | None] = WeakKeyDictionary()


def untied_types(types: list[TensorType]) -> list[TensorType]:
    """The types with a symbol of its own for each axis."""
    uses = Counter(size for each in types for size in each.shape or () if isinstance(size, dims.SymDim))
    # Short, since inference gives up on a long expression.
    unused = (dims.symbol(name) for number in count() if (name := f"_{number}") not in uses)
    return [
        replace(each, shape=tuple(next(unused) if uses[size] > 1 else size for size in each.shape))  # type: ignore[index]
        if each.shape
        else each
        for each in types
    ]


def untied(graph: Graph) -> Graph:
    """The graph as inferred without taking two input axes for equal, or an opaque node's sizes as declared.

    What a builder was told is a promise, and stays.
    """
    if ONNX not in graph.marks:
        return graph
    if graph not in _UNTIED:
        types = [value.type for value in graph.inputs]
        loose, is_open = untied_types(types), any(map(is_opaque, graph.walk()))
        # None stands for the graph itself, which an entry of its own would keep alive.
        _UNTIED[graph] = inferred_afresh(_undeclared(graph), loose) if is_open or loose != types else None
    return _UNTIED[graph] or graph


def _undeclared(graph: Graph) -> Graph:
    def ranked(value: Value) -> Value:
        return replace(value, type=TensorType(value.dtype, unknown_dims(value.rank)))

    def blurred(node: Node) -> Node:
        if is_opaque(node):
            return replace(node, outputs=tuple(map(ranked, node.outputs)))
        bodies = {
            name: inferred_afresh(_undeclared(body), [value.type for value in body.inputs])
            for name, body in node.subgraphs.items()
            if any(map(is_opaque, body.walk()))
        }
        return replace(node, attrs={**node.attrs, **bodies}) if bodies else node

    return replace(graph, nodes=tuple(map(blurred, graph.nodes)))


def retied(rewritten: Graph, source: Graph) -> Graph:
    """What was made of `untied(source)`, under the source's own labels. Untouched nodes are the source's."""
    loose = untied(source)
    if rewritten is loose or loose is source:
        return source if rewritten is loose else rewritten
    twins = dict(zip(loose.nodes, source.nodes))
    current = {value.name: value for value in source.inputs}

    def known_before(value: Value) -> Value:
        old = source.values.get(value.name)
        return old if old and alike(old, value) else value

    nodes = []
    for node in rewritten.nodes:
        inputs = tuple(value and current.get(value.name, value) for value in node.inputs)
        if node in twins or is_opaque(node):
            node = with_inputs(source.node(node.name), inputs)
        else:
            blank = tuple(replace(value, type=TensorType(value.dtype, None)) for value in node.outputs)
            node = reinferred(replace(node, inputs=inputs, outputs=blank))
            node = replace(node, outputs=tuple(map(known_before, node.outputs)))
        current.update((value.name, value) for value in node.outputs)
        nodes.append(node)
    outputs = tuple(current.get(value.name, value) for value in rewritten.outputs)
    result = replace(rewritten, inputs=source.inputs, nodes=tuple(nodes), outputs=outputs)
    _UNTIED[result] = rewritten
    return result
