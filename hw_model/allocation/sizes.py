"""Gives every tensor a size, so that it can be priced and placed, and says where a size had to be assumed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from npulab.hw_model.allocation.largest import LARGEST
from npulab.hw_model.memo import Memo, signature
from npulab.ir import Graph, Node, Shapes, TensorType, Trait, Value, bind_symbols, dims, has_trait, input_shapes
from npulab.ir.analysis.defaults import with_frozen_defaults
from npulab.ir.analysis.inference import reinferred
from npulab.ir.core.definition import definition_of
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.ops.control import with_typed_bodies
from npulab.ir.sharding import on_one_device
from npulab.support.errors import ShapeError

_RESULT_TYPES: Memo[tuple[TensorType, ...]] = Memo()


def at_shapes(graph: Graph, shapes: Shapes | None) -> tuple[Graph, frozenset[str]]:
    """Like `specialize` and then `settle`, in one walk. An input without a given shape takes its default value."""
    graph, shapes = on_one_device(graph, shapes)
    graph = with_frozen_defaults(graph, but=shapes or ())
    fixed = input_shapes(graph, shapes)
    return settle(graph, [replace(v.type, shape=fixed[v.name]) for v in graph.inputs], bind_symbols(graph, fixed))


def settle(
    graph: Graph, inputs: Sequence[TensorType], symbols: Mapping[str, int] | None = None
) -> tuple[Graph, frozenset[str]]:
    """The graph with static shapes, and the names of the values whose shapes rest on an assumption."""
    if all(value.type.is_static for value in graph.values.values()):
        return graph, frozenset()
    assumed: set[str] = set()
    current: dict[str, Value] = {}
    for value, given in zip(graph.inputs, inputs):
        given = value.type if value.type.is_static else given
        current[value.name] = _assume(replace(value, type=given), (), False)
        if not given.is_static:
            assumed.add(value.name)
    nodes = []
    for node in graph.nodes:
        operands = tuple(value and current.get(value.name, value) for value in node.inputs)
        is_doubtful = bool(assumed) and any(value.name in assumed for value in node.operands)
        results = []
        for index, (value, inferred) in enumerate(zip(node.outputs, _result_types(node, operands, is_doubtful))):
            if not inferred.is_static and symbols and inferred.shape:
                inferred = replace(inferred, shape=tuple(dims.substitute(size, symbols) for size in inferred.shape))
            if not inferred.is_static or (is_doubtful and not value.type.is_static):
                assumed.add(value.name)
            if not inferred.is_static:
                inferred = _at_most(replace(node, inputs=operands), index, inferred)
            if inferred is not value.type or not inferred.is_static:
                value = Value(value.name, inferred, None, value.marks)
                current[value.name] = value = _assume(value, [v for v in operands if v], has_trait(node, Trait.VIEW))
            results.append(value)
        if operands != node.inputs or tuple(results) != node.outputs:
            node = Node(node.name, node.op, operands, tuple(results), node.attrs, node.after, node.marks)
            with suppress(ShapeError):  # an assumed shape need not suit a body
                node = with_typed_bodies(node) if node.decomposition else node
        nodes.append(node)
    ends = [tuple(current.get(value.name, value) for value in values) for values in (graph.inputs, graph.outputs)]
    return replace(graph, inputs=ends[0], nodes=tuple(nodes), outputs=ends[1]), frozenset(assumed)


def _result_types(node: Node, operands: tuple[Value | None, ...], is_doubtful: bool) -> tuple[TensorType, ...]:
    declared = tuple(value.type for value in node.outputs)
    if operands == node.inputs:
        return declared
    try:
        key = signature(node, operands)
        return _RESULT_TYPES.get(key, lambda: tuple(v.type for v in reinferred(replace(node, inputs=operands)).outputs))
    except ShapeError:
        if is_doubtful:  # two assumed sizes may disagree
            return declared
        raise


def _at_most(node: Node, index: int, result: TensorType) -> TensorType:
    """A result's largest type, by the op's rule or else by its decomposition."""
    if (rule := LARGEST.get(node)) and result.shape is not None:
        return replace(result, shape=tuple(size if isinstance(size, int) else rule(node) for size in result.shape))
    if node.decomposition:
        with suppress(ShapeError):  # an assumed shape need not suit a body
            body, _ = settle(with_typed_bodies(node).attrs[DECOMPOSITION], [value.type for value in node.operands])
            return replace(result, shape=body.outputs[index].shape)
    return result


def _assume(value: Value, operands: Sequence[Value], is_view: bool) -> Value:
    """A size that no rule bounds is taken to be the most that the first operand allows."""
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
        record = definition_of(node)
        if record is None or record.level in ("kernel", "tile") or node.op == "TensorMove":
            continue
        if has_trait(node, Trait.SHAPE_ONLY) or all(value.name in known for value in node.operands):
            known.update(value.name for value in node.outputs)
    return known
