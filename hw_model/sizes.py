"""Gives every tensor a size, so that it can be priced and placed, and says where a size had to be assumed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from npulab.ir import OPS, Graph, Node, ShapeError, TensorType, Trait, Value, has_trait
from npulab.ir.inference import with_inputs


def settle(graph: Graph, inputs: Sequence[TensorType] | None = None) -> tuple[Graph, frozenset[str]]:
    """The graph with static shapes, and the names of the values whose shapes rest on an assumption."""
    if all(value.type.is_static for value in graph.values.values()):
        return graph, frozenset()
    assumed: set[str] = set()
    current: dict[str, Value] = {}
    for index, value in enumerate(graph.inputs):
        given = inputs[index] if inputs and not value.type.is_static else value.type
        current[value.name] = _assume(replace(value, type=given), (), False)
        if not given.is_static:
            assumed.add(value.name)
    nodes = []
    for node in graph.nodes:
        operands = [value and current.get(value.name, value) for value in node.inputs]
        declared = node.outputs
        with suppress(ShapeError):  # two assumed sizes may disagree
            node = with_inputs(node, operands)
        node = replace(node, inputs=tuple(operands))
        if not all(value.type.is_static for value in node.outputs):
            assumed.update(value.name for value in node.outputs if not value.type.is_static)
            results = (_assume(value, node.operands, has_trait(node, Trait.VIEW)) for value in node.outputs)
            node = replace(node, outputs=tuple(results))
        if any(value.name in assumed for value in node.operands):
            assumed.update(value.name for value in declared if not value.type.is_static)
        current.update((value.name, value) for value in node.outputs)
        nodes.append(node)
    ends = [tuple(current.get(value.name, value) for value in values) for values in (graph.inputs, graph.outputs)]
    return replace(graph, inputs=ends[0], nodes=tuple(nodes), outputs=ends[1]), frozenset(assumed)


def _assume(value: Value, operands: Sequence[Value], is_view: bool) -> Value:
    """A size that depends on data is taken to be the most that the first operand allows."""
    if value.type.is_static:
        return value
    source = operands[0].type.static_shape if operands else ()
    shape = source if value.shape is None else value.shape
    known = [size for size in shape if isinstance(size, int)]
    if len(shape) == len(source) and all(a == b for a, b in zip(shape, source) if isinstance(a, int)):
        sizes = source
    else:
        spare = iter([math.prod(source) // max(math.prod(known), 1) if is_view else math.prod(source)])
        sizes = tuple(size if isinstance(size, int) else next(spare, 1) for size in shape)
    return replace(value, type=TensorType(value.dtype, sizes, value.type.format))


def is_view(node: Node) -> bool:
    """Whether the result is the first operand's own bytes."""
    return has_trait(node, Trait.VIEW) and node.operands[0].type.nbytes == node.output.type.nbytes


def known_values(graph: Graph, given: Sequence[str] = ()) -> set[str]:
    """The names of the values that a compiler can work out before any input arrives."""
    known = {*graph.constants, *given}
    for node in graph.nodes:
        if node.op not in OPS or OPS[node.op].level in ("kernel", "tile") or node.op == "TensorMove":
            continue
        if has_trait(node, Trait.SHAPE_ONLY) or all(value.name in known for value in node.operands):
            known.update(value.name for value in node.outputs)
    return known
