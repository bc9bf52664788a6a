"""Runs ops on tensors in a layout. Such a value's array always has the storage shape, with zeros as padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from npulab.ir import Array, Emitter, Graph, Node, TensorType, Value
from npulab.ir.core.layout import blocking, has_layout, plain_node, to_origin, to_storage, uses_layouts

RunNode = Callable[[Node, Sequence[Array | None], bool], tuple[Array, ...]]
# Compiled calls are remembered by node, so each node keeps one plain twin.
_PLAIN: WeakKeyDictionary[Node, Node] = WeakKeyDictionary()


def run_in_layouts(run: RunNode, node: Node, operands: Sequence[Array | None], wide: bool) -> tuple[Array, ...]:
    """One node's stored results from its stored operands, where `run` knows plain tensors only."""
    if node not in _PLAIN:
        _PLAIN[node] = plain_node(node)
    plain = [to_origin(each, v.type) if v and each is not None else None for v, each in zip(node.inputs, operands)]
    return tuple(to_storage(each, value.type) for value, each in zip(node.outputs, run(_PLAIN[node], plain, wide)))


def without_layouts(graph: Graph) -> Graph:
    """A graph that gives the same stored arrays, with each conversion spelled out in ordinary ops for jit mode."""
    if not any(map(uses_layouts, graph.nodes)):
        return graph
    emitter = Emitter(graph.values, [node.name for node in graph.nodes])
    stored = {
        name: replace(value, type=TensorType(value.dtype, value.shape)) if has_layout(value.type) else value
        for name, value in graph.values.items()
    }
    for node in graph.nodes:
        if not uses_layouts(node):
            emitter.append(node)
            continue
        plain = plain_node(node)
        inputs = [value and _unblocked(emitter, stored[value.name], value.type) for value in node.inputs]
        outputs = [replace(value, name=emitter.value_names.fresh(value.name)) for value in plain.outputs]
        emitter.append(replace(plain, inputs=tuple(inputs), outputs=tuple(outputs)))
        for value, result in zip(node.outputs, outputs):
            blocked = _blocked(emitter, result, value.type)
            emitter.append(Node(emitter.node_names.fresh(node.name), "Identity", (blocked,), (stored[value.name],)))
    inputs_now, outputs_now = (tuple(stored[value.name] for value in ends) for ends in (graph.inputs, graph.outputs))
    return replace(graph, inputs=inputs_now, nodes=tuple(emitter.nodes), outputs=outputs_now)


def _reshaped(emitter: Emitter, x: Value, shape: tuple[int, ...]) -> Value:
    return emitter.add("Reshape", [x, list(shape)], {"allowzero": 1}).output


def _unblocked(emitter: Emitter, x: Value, tensor_type: TensorType) -> Value:
    if not has_layout(tensor_type):
        return x
    plan = blocking(tensor_type)
    cut = emitter.op("Transpose", _reshaped(emitter, x, plan.transposed), perm=plan.inverse_order)
    return emitter.add("Slice", [_reshaped(emitter, cut, plan.padded), [0] * len(plan.origin), plan.origin]).output


def _blocked(emitter: Emitter, x: Value, tensor_type: TensorType) -> Value:
    if not has_layout(tensor_type):
        return x
    plan = blocking(tensor_type)
    for axis, (size, padded) in enumerate(zip(plan.origin, plan.padded)):
        if padded > size:
            zeros = np.zeros((*plan.padded[:axis], padded - size, *plan.origin[axis + 1 :]), x.dtype)
            x = emitter.op("Concat", x, zeros, axis=axis)
    return _reshaped(emitter, emitter.op("Transpose", _reshaped(emitter, x, plan.cut), perm=plan.order), plan.stored)
