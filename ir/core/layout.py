"""Layouts: where each element of a model's tensor lies in storage.

A value in a layout has the storage shape as its shape, and the model's view as its `origin`. An op on such values
means the op on their origins, with each result stored in the layout that its type names.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npulab.ir import dims
from npulab.ir.core import dtypes
from npulab.ir.core.definition import OpDef, Trait, definition_of
from npulab.ir.core.dtypes import Array, DType, aligned_empty
from npulab.ir.core.graph import DECOMPOSITION, Node, Value
from npulab.ir.core.types import BLOCKED_FORMATS, TensorType
from npulab.support.errors import ExecutionError, GraphError, ShapeError

FRACTAL_ROWS = 16
_JOINTS = ("Concat", "Split", "PhonyConcat", "PhonySplit")
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
# These are elementwise but for their parameters, which stay plain.
PER_CHANNEL = ("BatchNormalization", *QUANTIZERS)
_COPIES = ("Identity", "TensorMove")


@dataclass(frozen=True)
class Blocking:
    """From origin to storage: pad with zeros to `padded`, reshape to `cut`, transpose, and reshape to `stored`."""

    origin: tuple[int, ...]
    padded: tuple[int, ...]
    cut: tuple[int, ...]
    order: tuple[int, ...]
    stored: tuple[int, ...]
    # The origin axis that each axis of `cut` comes from.
    sources: tuple[int, ...]

    @property
    def transposed(self) -> tuple[int, ...]:
        return tuple(self.cut[axis] for axis in self.order)

    @property
    def inverse_order(self) -> tuple[int, ...]:
        return tuple(map(self.order.index, range(len(self.order))))


def default_c0(dtype: DType) -> int:
    """The block size where neither a format nor a chip sets one."""
    return max(16, 256 // dtypes.BITS[dtype])


def has_layout(tensor: TensorType) -> bool:
    """Whether the elements lie in another order than the model sees them in."""
    if tensor.origin is None or tensor.format == tensor.origin.format:
        return False
    return tensor.format in BLOCKED_FORMATS or {tensor.format, tensor.origin.format} == {"NCHW", "NHWC"}


def uses_layouts(node: Node) -> bool:
    return any(value and value.type.origin and has_layout(value.type) for value in (*node.inputs, *node.outputs))


def plain_type(tensor: TensorType) -> TensorType:
    """The origin's shape and format, with the stored dtype."""
    return TensorType(tensor.dtype, tensor.origin_shape, tensor.origin_format) if has_layout(tensor) else tensor


def plain_value(value: Value) -> Value:
    """The value as the model sees it, for inference: a constant in a layout loses its data."""
    return Value(value.name, plain_type(value.type)) if has_layout(value.type) else value


def plain_node(node: Node) -> Node:
    """The same op on the origins of its operands and results."""
    inputs, outputs = [value and plain_value(value) for value in node.inputs], map(plain_value, node.outputs)
    plain = replace(node, inputs=tuple(inputs), outputs=tuple(outputs))
    if (body := node.decomposition) and any(map(uses_layouts, body.nodes)):
        ends = [tuple(map(plain_value, values)) for values in (body.inputs, body.outputs)]
        body = replace(body, inputs=ends[0], nodes=tuple(map(plain_node, body.nodes)), outputs=ends[1])
        return replace(plain, attrs={**node.attrs, DECOMPOSITION: body})
    return replace(plain, op="Identity", attrs={}) if node.op == "TransData" else plain


def stored_as(tensor: TensorType, format: str, c0: int | None = None) -> TensorType:
    """The type of the same tensor in another format. ND stands for the origin's own order."""
    origin = plain_type(tensor)
    if (origin.format, format) == ("ND", "NHWC"):
        raise ShapeError("ND names no axes; declare the tensor NCHW to store it as NHWC")
    if format not in BLOCKED_FORMATS and {format, origin.format} != {"NCHW", "NHWC"}:
        return origin if format == "ND" else replace(origin, format=format)
    plan = _blocking(origin, format, default_c0(origin.dtype) if c0 is None else c0)
    return TensorType(origin.dtype, plan.stored, format, origin.origin or replace(origin, elements=None))


def stored_like(tensor: TensorType, model: TensorType) -> TensorType:
    """The type of a tensor in the layout that `model` has."""
    if not has_layout(model):
        return plain_type(tensor)
    return stored_as(replace(plain_type(tensor), format=model.origin_format), model.format, model.static_shape[-1])


def layout_of(tensor: TensorType) -> tuple[str, int] | None:
    """The format and its block size, or None for the model's own order."""
    if not has_layout(tensor):
        return None
    return tensor.format, tensor.static_shape[-1] if tensor.format in BLOCKED_FORMATS else 1


def blocking(tensor: TensorType) -> Blocking:
    """How a tensor with a layout is stored."""
    return _blocking(plain_type(tensor), tensor.format, tensor.static_shape[-1] if tensor.rank else 0)


def _blocking(origin: TensorType, format: str, c0: int) -> Blocking:
    if not origin.is_static:
        raise ShapeError(f"{format} needs a fixed shape, not {dims.spell(origin.shape)}")
    if c0 < 1 and format in BLOCKED_FORMATS:
        raise ShapeError(f"C0 must be positive, not {c0}")
    shape = origin.static_shape
    rank = len(shape)
    n, c, h, w = (0, 3, 1, 2) if origin.format == "NHWC" else (0, 1, 2, 3)
    # Storage axes, outermost first. An origin axis that is cut into blocks appears twice.
    blocks: dict[int, int]
    if format == "FRACTAL_NZ" and rank >= 2:
        rows, columns = rank - 2, rank - 1
        blocks, axes = {rows: FRACTAL_ROWS, columns: c0}, (*range(rows), columns, rows, rows, columns)
    elif format == "FRACTAL_Z" and rank == 2:
        blocks, axes = {0: c0, 1: FRACTAL_ROWS}, (0, 1, 1, 0)
    elif format == "FRACTAL_Z" and rank == 4:
        blocks, axes = {n: FRACTAL_ROWS, c: c0}, (c, h, w, n, n, c)
    elif format == "NC1HWC0" and rank == 4:
        blocks, axes = {c: c0}, (n, c, h, w, c)
    elif format in ("NCHW", "NHWC") and rank == 4:
        blocks, axes = {}, (n, c, h, w) if format == "NCHW" else (n, h, w, c)
    else:
        raise ShapeError(f"{format} cannot hold a tensor of rank {rank}")
    padded = tuple(size + -size % blocks.get(axis, 1) for axis, size in enumerate(shape))
    sources = tuple(sorted(axes))
    cut = tuple(
        part
        for axis, size in enumerate(padded)
        for part in ((size // blocks[axis], blocks[axis]) if axis in blocks else (size,))
    )
    order = tuple(sources.index(axis) + axes[:place].count(axis) for place, axis in enumerate(axes))
    stored = tuple(cut[axis] for axis in order)
    if format == "FRACTAL_Z" and rank == 4:
        stored = (stored[0] * stored[1] * stored[2], *stored[3:])
    return Blocking(shape, padded, cut, order, stored, sources)


def to_origin(array: Array, tensor_type: TensorType) -> Array:
    """A stored array as the model sees it. The dtype is left alone."""
    if not has_layout(tensor_type):
        return array
    plan = blocking(tensor_type)
    _require_shape(array, plan.stored, tensor_type)
    padded = array.reshape(plan.transposed).transpose(plan.inverse_order).reshape(plan.padded)
    return padded[tuple(map(slice, plan.origin))]


def to_storage(array: Array, tensor_type: TensorType) -> Array:
    """An array of the model in the layout of a type."""
    if not has_layout(tensor_type):
        return array
    plan = blocking(tensor_type)
    _require_shape(array, plan.origin, tensor_type)
    if plan.padded != plan.origin:
        array, unpadded = np.zeros(plan.padded, array.dtype), array
        array[tuple(map(slice, plan.origin))] = unpadded
    stored = aligned_empty(plan.stored, array.dtype)
    stored.reshape(plan.transposed)[...] = array.reshape(plan.cut).transpose(plan.order)
    return stored


def _require_shape(array: Array, shape: tuple[int, ...], tensor_type: TensorType) -> None:
    if array.shape != shape:
        raise ExecutionError(f"an array of shape {dims.spell(array.shape)} does not fit {tensor_type}")


def infer_stored(op: OpDef, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> tuple[TensorType, ...]:
    """An op's result types, inferred on origins. Where the op can, its results keep the layout of its data."""
    laid_out = [value for value in inputs if value and value.type.origin and has_layout(value.type)]
    if not laid_out:
        return op.result_types(inputs, attrs)
    types = op.result_types([value and plain_value(value) for value in inputs], attrs)
    model = laid_out[0].type
    follows = _shares_one_layout(op) or (_reads_any_layout(op) and laid_out[0] is inputs[0])
    if op.name == "TransData" or not follows:
        return types
    rank = plain_type(model).rank
    return tuple(stored_like(each, model) if each.is_static and each.rank == rank else each for each in types)


def _shares_one_layout(op: OpDef) -> bool:
    return Trait.ELEMENTWISE in op.traits or op.name in _JOINTS + _COPIES


def _reads_any_layout(op: OpDef) -> bool:
    is_windowed = bool(op.traits & (Trait.MATMUL | Trait.CONVOLUTION | Trait.POOLING | Trait.DECOMPOSED))
    return is_windowed or op.name in PER_CHANNEL or op.level != "graph"


def verify_layouts(node: Node) -> None:
    """Raise GraphError unless each storage shape follows from its origin, and the op can work in those layouts."""
    if not uses_layouts(node):
        return
    ports = (*node.operands, *node.outputs)
    for value in ports:
        if has_layout(value.type):
            try:
                stored = blocking(value.type).stored
            except ShapeError as error:
                raise ShapeError(f"{node!r}: {value.name!r}: {error}") from None
            if stored != value.shape:
                raise ShapeError(f"{node!r}: {value!r} must have the storage shape {dims.spell(stored)}")
    if node.op == "TransData":
        _verify_conversion(node)
    elif (record := definition_of(node)) and not _reads_any_layout(record):
        _verify_one_layout(node, record, ports)


def _verify_conversion(node: Node) -> None:
    source, result, wanted = node.operands[0].type, node.output.type, node.attrs
    if wanted["src_format"] not in (None, source.format):
        raise GraphError(f"{node!r}: its src_format is {wanted['src_format']}, but it reads {source}")
    c0 = wanted["c0"] or (result.static_shape[-1] if result.format in BLOCKED_FORMATS else None)
    if layout_of(stored_as(source, wanted["dst_format"], c0)) != layout_of(result):
        raise GraphError(f"{node!r}: its dst_format is {wanted['dst_format']}, but it writes {result}")


def _verify_one_layout(node: Node, record: OpDef, ports: Sequence[Value]) -> None:
    first = next(value for value in ports if has_layout(value.type))
    if not _shares_one_layout(record):
        raise GraphError(f"{node!r}: it cannot work on {first.name!r} in {first.type.format}; it needs a TransData")
    for value in (node.operands[0], *node.outputs) if node.op == "Split" else ports:
        is_scalar = Trait.ELEMENTWISE in record.traits and value.type.is_static and value.type.size == 1
        if layout_of(value.type) != layout_of(first.type) and not is_scalar:
            raise GraphError(f"{node!r}: {first!r} and {value!r} differ in layout; it needs a TransData")
