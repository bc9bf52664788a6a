"""Shape inference over nodes and whole graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from npulab.ir import dims
from npulab.ir.core.definition import find_definition, is_opaque
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.core.layout import infer_stored
from npulab.ir.core.types import TensorType
from npulab.ir.ops.control import with_typed_bodies
from npulab.support.errors import ShapeError


def infer(name: str, op: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> tuple[TensorType, ...]:
    """The types that an op gives. An error names the node."""
    record = find_definition(op, attrs)
    assert record is not None
    try:
        return infer_stored(record, inputs, attrs)
    except ShapeError as error:
        raise ShapeError(f"{op} node {name!r}: {error}") from None


def alike(a: Value | None, b: Value | None) -> bool:
    """Whether inference cannot tell two values apart."""
    if a is b or a is None or b is None:
        return a is b
    return (a.type, a.elements, a.identity) == (b.type, b.elements, b.identity) and a.data is b.data


def with_inputs(node: Node, inputs: Sequence[Value | None]) -> Node:
    """The node on other inputs, with its results inferred again where they may have changed."""
    if len(inputs) == len(node.inputs) and all(new is old for new, old in zip(inputs, node.inputs)):
        return node
    if is_opaque(node) or (len(inputs) == len(node.inputs) and all(map(alike, inputs, node.inputs))):
        return replace(node, inputs=tuple(inputs))
    return reinferred(replace(node, inputs=tuple(inputs)))


def reinferred(node: Node) -> Node:
    if is_opaque(node) or any(value.type.origin for value in (*node.operands, *node.outputs)):
        return node  # the pass that chose a layout also fixed the types
    outputs = []
    for old, inferred in zip(node.outputs, infer(node.name, node.op, node.inputs, node.attrs)):
        new = replace(old, type=old.type.refined(inferred))
        outputs.append(old if alike(old, new) else new)
    return with_typed_bodies(replace(node, outputs=tuple(outputs)))


def map_values(graph: Graph, change: Callable[[Value], Value]) -> Graph:
    """Apply a change, such as a new name or mark, to each value wherever it appears. Nothing is inferred."""
    changed = {name: change(value) for name, value in graph.values.items()}

    def swap(values: Sequence[Value | None]) -> Any:
        return tuple(value and changed[value.name] for value in values)

    nodes = []
    for node in graph.nodes:
        inputs, outputs = swap(node.inputs), swap(node.outputs)
        same = inputs == node.inputs and outputs == node.outputs
        nodes.append(node if same else replace(node, inputs=inputs, outputs=outputs))
    return replace(graph, inputs=swap(graph.inputs), nodes=tuple(nodes), outputs=swap(graph.outputs))


def with_input_types(graph: Graph, types: Sequence[TensorType], sizes: Mapping[str, dims.Known] | None = None) -> Graph:
    """The graph inferred again from new input types. `sizes` also settles symbols that inference cannot reach."""

    def settled(value: Value) -> Value:
        if not sizes or value.shape is None or value.type.is_static:
            return value
        shape = [dims.substitute(size, sizes) for size in value.shape]
        return replace(value, type=replace(value.type, shape=tuple(shape)))

    current = {value.name: replace(value, type=new) for value, new in zip(graph.inputs, types, strict=True)}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(value and current.get(value.name, value) for value in node.inputs)
        node = reinferred(replace(node, inputs=inputs))
        if (outputs := tuple(map(settled, node.outputs))) != node.outputs:
            node = replace(node, outputs=outputs)
        current.update((value.name, value) for value in node.outputs)
        nodes.append(node)
    return replace(
        graph,
        inputs=tuple(current[value.name] for value in graph.inputs),
        nodes=tuple(nodes),
        outputs=tuple(current.get(value.name, value) for value in graph.outputs),
    )
