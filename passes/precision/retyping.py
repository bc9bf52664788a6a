"""One node in a narrower float: which of its operands and results change, and what stays float32."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from npulab.ir import OPS, Array, DType, Graph, Node, TensorType, Trait, Value, has_trait
from npulab.ir.analysis.inference import infer
from npulab.ir.build.builder import completed_attributes
from npulab.ir.core import dtypes
from npulab.ir.core.dtypes import FLOAT32
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.ops.control import static_operands


def rounded(array: Array, dtype: DType) -> Array:
    narrow = dtypes.aligned_empty(array.shape, dtype)
    with np.errstate(all="ignore"):
        narrow[...] = array
    narrow.flags.writeable = False
    return narrow


def retyped(value: Value, dtype: DType) -> Value:
    return Value(value.name, TensorType(dtype, value.shape, value.type.format), marks=value.marks)


def takes_any_float(node: Node) -> bool:
    """Whether the node gives the same type whichever float it reads, so that it never needs a Cast before it."""
    return (node.op == "Cast" or has_trait(node, Trait.SHAPE_ONLY)) and node.output.dtype != FLOAT32


def narrowed_positions(node: Node) -> list[int]:
    """The float32 operands but for those that settle a shape, such as the scales of a Resize."""
    static = static_operands(node)
    return [at for at, value in enumerate(node.inputs) if value and value.dtype == FLOAT32 and at not in static]


def narrowed_node(node: Node, dtype: DType) -> Node:
    """The node, which is no branch or loop, as it would be in the dtype. Raises ShapeError where it cannot be."""
    inputs = list(node.inputs)
    for at in narrowed_positions(node):
        inputs[at] = _narrowed(node.inputs[at], dtype)  # type: ignore[arg-type]
    attrs = dict(node.attrs)
    if node.op in OPS and OPS[node.op].decomposition:
        attrs = dict(completed_attributes(OPS[node.op], inputs, attrs))
        attrs[DECOMPOSITION] = replace(attrs[DECOMPOSITION], marks=node.attrs[DECOMPOSITION].marks)
    elif node.decomposition:
        attrs[DECOMPOSITION] = _throughout(node.decomposition, dtype)
    else:
        if node.op == "ConstantOfShape" and attrs["value"] is None:
            attrs["value"] = np.zeros(1, FLOAT32)
        attrs = {name: _attribute(item, dtype) for name, item in attrs.items()}
    types = infer(node.name, node.op, inputs, attrs)
    outputs = (old if old.dtype == new.dtype else retyped(old, new.dtype) for old, new in zip(node.outputs, types))
    return replace(node, inputs=tuple(inputs), outputs=tuple(outputs), attrs=attrs)


def _narrowed(value: Value, dtype: DType) -> Value:
    """Small constants keep their numbers, which inference may read."""
    if value.dtype != FLOAT32:
        return value
    is_small = value.data is not None and value.elements is not None
    return Value.of(value.name, rounded(value.data, dtype)) if is_small else retyped(value, dtype)  # type: ignore[arg-type]


def _attribute(item: Any, dtype: DType) -> Any:
    if isinstance(item, np.ndarray) and item.dtype == FLOAT32:
        return rounded(item, dtype)
    if isinstance(item, Graph):
        return _throughout(item, dtype)
    return dtype if isinstance(item, np.dtype) and item == FLOAT32 else item


def _throughout(body: Graph, dtype: DType) -> Graph:
    """A body that nothing here can make anew, with every float32 narrowed. A runtime's own op is no less accurate."""
    current = {value.name: _narrowed(value, dtype) for value in body.inputs}
    for name, value in body.constants.items():
        if value.dtype == FLOAT32 and value.data is not None:
            current[name] = Value.of(name, rounded(value.data, dtype))
    nodes = []
    for node in body.nodes:
        narrowed = narrowed_node(node, dtype)
        nodes.append(replace(narrowed, inputs=tuple(value and current.get(value.name, value) for value in node.inputs)))
        current.update((value.name, value) for value in narrowed.outputs)
    inputs, outputs = (tuple(current.get(v.name, v) for v in side) for side in (body.inputs, body.outputs))
    return replace(body, inputs=inputs, nodes=tuple(nodes), outputs=outputs)
