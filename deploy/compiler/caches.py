"""Finds the writes to a cache that need not copy it."""

from __future__ import annotations

from dataclasses import replace

from npulab.hw_model.allocation.sizes import is_view, known_values
from npulab.ir import Graph, Node, Trait, Value, has_trait
from npulab.ir.core.definition import RESULTS
from npulab.ir.core.marks import IN_PLACE


def with_caches_in_place(graph: Graph) -> Graph:
    """Mark the writes to a cache whose old contents nothing needs afterwards, so that its buffer can be the result."""
    writes = {node: found for node in graph.nodes if _is_sized(node) and (found := _caches(node, graph))}
    if not writes:
        return graph
    last_read = {_buffer(value, graph): node for node in graph.nodes for value in node.operands}
    kept = known_values(graph) | {_buffer(value, graph) for value in graph.outputs}

    def marked(node: Node) -> Node:
        buffers = [_buffer(value, graph) for value in node.operands]
        pairs = [
            (node.inputs.index(cache), node.outputs.index(result))
            for cache, result in writes[node]
            if last_read[buffer := _buffer(cache, graph)] is node and buffer not in kept and buffers.count(buffer) == 1
        ]
        return replace(node, marks={**node.marks, IN_PLACE: pairs}) if pairs else node

    return replace(graph, nodes=tuple(marked(node) if node in writes else node for node in graph.nodes))


def _caches(node: Node, graph: Graph) -> list[tuple[Value, Value]]:
    """Each operand that the node gives back with some new rows, and that result."""
    if has_trait(node, Trait.ATTENTION):
        results = dict(zip(node.attrs.get(RESULTS, (0,)), node.outputs))
        return [(past, results[at]) for at, past in enumerate(node.inputs[4:6], 1) if past and at in results]
    scatters = node.op == "TensorScatter" or (node.op == "ScatterND" and node.attrs["reduction"] == "none")
    return [(node.operands[0], node.output)] if scatters or (node.op == "Concat" and _appends(node, graph)) else []


def _appends(concat: Node, graph: Graph) -> bool:
    """What comes in as the past and goes out longer is one buffer with room to grow."""
    past, *new = concat.operands
    rank = len(past.type.static_shape)
    if len(new) != 1 or concat.attrs["axis"] % rank == rank - 1 or _buffer(past, graph) in graph.producers:
        return False
    is_state = bool(graph.consumers[concat.output.name]) or past.type.size > new[0].type.size
    return is_state and any(_buffer(value, graph) == concat.output.name for value in graph.outputs)


def _buffer(value: Value, graph: Graph) -> str:
    while (maker := graph.producers.get(value.name)) and _is_sized(maker) and is_view(maker):
        value = maker.operands[0]
    return value.name


def _is_sized(node: Node) -> bool:
    return all(value.type.is_static for value in (*node.operands, *node.outputs))
