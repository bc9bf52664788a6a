"""Keeps rewrites from trusting the labels of an ONNX file's input axes.

Two axes that share a label ought to be equally long, but no runtime holds a caller to that, and exporters label the
lengths of an encoder and a decoder alike. So what is saved must be right for sizes that differ.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import count
from weakref import WeakKeyDictionary

from npulab.ir import dims
from npulab.ir.analysis.inference import alike, reinferred, with_inputs
from npulab.ir.core.definition import is_opaque
from npulab.ir.core.graph import Graph, Value
from npulab.ir.core.marks import ONNX
from npulab.ir.core.types import TensorType
from npulab.ir.ops.control import inferred_afresh

_UNTIED: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()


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
    """The graph as inferred without taking any two input axes for equal. A builder's symbols are promises, and stay."""
    types = [value.type for value in graph.inputs]
    if ONNX not in graph.marks or (loose := untied_types(types)) == types:
        return graph
    if graph not in _UNTIED:
        _UNTIED[graph] = inferred_afresh(graph, loose)
    return _UNTIED[graph]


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
