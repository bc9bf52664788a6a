"""Works out what is known beforehand, from types alone: nothing is evaluated, so JAX never starts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from npulab.hw_model.fused_nodes.loading import is_packed
from npulab.ir import Graph, Node, Trait, Value, has_trait
from npulab.ir.analysis.effects import is_repeatable
from npulab.ir.analysis.order import without_dead_nodes
from npulab.passes.graph.fold_constants import is_foldable, lacks_data


def folded(graph: Graph) -> Graph:
    """Sizes and scalars become the constants that inference found, and what is made of weights without data a weight.

    Whatever else follows from constants alone stays a node, which an estimate counts as free.
    """
    constants: dict[str, Value] = {}
    nodes = []
    for node in graph.nodes:
        if any(value.name in constants for value in node.operands):
            node = replace(node, inputs=tuple(value and constants.get(value.name, value) for value in node.inputs))
        if results := _results(node, graph):
            constants.update((value.name, value) for value in results)
        else:
            nodes.append(node)
    outputs = tuple(constants.get(value.name, value) for value in graph.outputs)
    return without_dead_nodes(replace(graph, nodes=tuple(nodes), outputs=outputs))


def _results(node: Node, graph: Graph) -> list[Value]:
    if node.name in graph.pinned or not all(value.type.is_static for value in node.outputs):
        return []
    if all(map(_is_spelled_out, node.outputs)) and is_repeatable(node):
        return [Value.of(v.name, np.array(v.elements, v.dtype).reshape(v.type.static_shape)) for v in node.outputs]
    if not all(value.is_constant for value in node.operands) or not lacks_data(node):
        return []
    if node.op != "QuantizeLinear" and (not is_foldable(node) or _needs_weight_as_it_is(node, graph)):
        return []
    return [Value.of(value.name, value.type) for value in node.outputs]


def _is_spelled_out(value: Value) -> bool:
    return value.elements is not None and all(isinstance(element, int | float) for element in value.elements)


def _needs_weight_as_it_is(node: Node, graph: Graph) -> bool:
    """Quantized weights stay packed, and a table that another layer reads too, as tied embeddings are, is held once."""
    if not has_trait(node, Trait.MOVEMENT):
        return any(map(is_packed, node.operands))
    is_shared = len(graph.consumers[node.operands[0].name]) > 1
    return is_shared and (node.op == "Transpose" or has_trait(node, Trait.VIEW))
