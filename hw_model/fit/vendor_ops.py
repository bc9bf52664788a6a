"""Turns a measured kernel, named as CANN names it, into the work that `estimate` would price for it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, product, repeat
from typing import Any

import numpy as np

from npulab.hw_model.fit import profiled_shapes as shapes
from npulab.hw_model.fit.measurements import Measurement
from npulab.hw_model.templates.vector.work import Stream, VectorKernel
from npulab.hw_model.workloads.describe import describe
from npulab.hw_model.workloads.launch import Launch
from npulab.hw_model.workloads.movement import copy, fill
from npulab.ir import OPS, Emitter, Node, TensorType, Trait, Value
from npulab.ir.core.dtypes import FLOATS
from npulab.ir.core.types import BLOCKED_FORMATS, PLAIN_FORMATS
from npulab.support.errors import UnsupportedError

_RENAMED = {
    "Maximum": "Max", "Minimum": "Min", "RealDiv": "Div", "Muls": "Mul", "Adds": "Add", "Select": "Where",
    "GreaterEqual": "GreaterOrEqual", "LessEqual": "LessOrEqual", "NotEqual": "Equal", "LogicalNot": "Not",
    "LogicalAnd": "And", "LogicalOr": "Or", "Silu": "Swish", "Square": "Mul", "Rsqrt": "Sqrt", "FastGelu": "Gelu",
    "RmsNorm": "RMSNormalization", "LayerNorm": "LayerNormalization", "GroupNorm": "GroupNormalization",
    "Conv2D": "Conv", "Tril": "Trilu", "Triu": "Trilu",
}  # fmt: skip
_COPIES = ("Copy", "TensorMove", "Slice", "StridedSlice", "Concat", "Split", "SplitV", "Pack", "AsStrided")
_FILLS = ("ZerosLike", "OnesLike", "Fill", "Range", "BroadcastTo")


def launch_of(row: Measurement) -> Launch:
    """Raises an NpulabError for a kernel that the row does not pin down, or that has no counterpart here."""
    op = row.op if row.op in OPS or row.op in _RENAMED else re.sub(r"(V\d)?D?$", "", row.op)
    op, attrs = _RENAMED.get(op, op), json.loads(row.attrs)
    if not all(size > 0 for shape in (*row.input_shapes, *row.output_shapes) for size in shape):
        raise UnsupportedError("empty or unknown shapes")
    inputs = _values("x", row.input_shapes, row.input_dtypes, row.input_formats)
    outputs = _values("y", row.output_shapes, row.output_dtypes or row.input_dtypes[:1], row.output_formats)
    if not inputs or not outputs:
        raise UnsupportedError("tensors without a dtype")
    if op in _READ_LAYOUTS:
        return _own_launch(row, _READ_LAYOUTS[op](inputs, outputs, attrs))
    # Any other kernel works on the storage as it would on a plain tensor.
    inputs, outputs = ([_retyped(value, value.dtype) for value in values] for values in (inputs, outputs))
    if op == "SwiGlu":
        return _swiglu(inputs[0], outputs[0])
    if op in _COPIES:
        data = (
            [value for value in inputs if value.dtype == outputs[0].dtype] if op in ("Concat", "Pack") else inputs[:1]
        )
        return copy(Node(op, "Concat", tuple(data), tuple(outputs)))[0]
    if op in _FILLS:
        return fill(Node(op, "Concat", tuple(inputs[:1]) if op == "BroadcastTo" else (), tuple(outputs[:1])))[0]
    if op not in OPS:
        raise UnsupportedError(row.op)
    node = _node(op, inputs, outputs[0], attrs)
    if math.prod(node.output.type.static_shape) != outputs[0].type.size:
        raise shapes.UnclearError(row.op)
    return _own_launch(row, node)


def _own_launch(row: Measurement, node: Node) -> Launch:
    """Helper kernels have rows of their own."""
    launch = next(launch for launch in describe(node) if not launch.part)
    if launch.caveat:
        raise UnsupportedError(row.op)
    return launch


def _values(
    prefix: str, sizes: Sequence[tuple[int, ...]], dtypes: Sequence[str], formats: Sequence[str]
) -> list[Value]:
    """The tensors as they are listed. After a format's name may come its number of groups."""
    values = []
    for index, (shape, dtype, format) in enumerate(zip(sizes, dtypes, chain(formats, repeat("")))):
        name, _, groups = format.removeprefix("FORMAT_").partition(":")
        if name == "FRACTAL_Z" and groups not in ("", "0", "1"):
            raise UnsupportedError("filters that are stored in groups")
        if "undefined" not in dtype:
            known = name if name in PLAIN_FORMATS + BLOCKED_FORMATS else "ND"
            values.append(Value(f"{prefix}{index}", TensorType(dtype, shape, known)))
    return values


def _retyped(value: Value, dtype: Any) -> Value:
    return Value(value.name, TensorType(dtype, value.shape))


def _padded(value: Value) -> tuple[int, ...]:
    return shapes.padded_shape(value.type.static_shape, value.type.format)


def _laid_out(value: Value, origin: Sequence[int]) -> Value:
    return Value(value.name, shapes.laid_out(value.type, tuple(origin)))


def _node(op: str, inputs: list[Value], output: Value, given: dict[str, Any]) -> Node:
    definition, shape = OPS[op], inputs[0].type.static_shape
    attrs = {name: item for name, item in given.items() if name in definition.attributes}
    operands: list[Any] = inputs if definition.variadic else inputs[: len(definition.operands)]
    if op == "Cast":
        attrs["to"] = output.dtype
    elif Trait.ELEMENTWISE in definition.traits:
        # A scalar travels as an argument, under any dtype.
        scalar = np.ones((), inputs[0].dtype)
        operands = [value if value.type.size > 1 or value is inputs[0] else scalar for value in operands]
        operands += [scalar] * (definition.required - len(operands))
    elif op.startswith("Reduce"):
        operands, attrs = [inputs[0], given.get("axes") or shapes.reduced_axes(shape, output.type.static_shape)], {}
    elif op == "Transpose":
        perm = given.get("perm") or shapes.permutation(shape, output.type.static_shape)
        operands, attrs = inputs[:1], {"perm": perm}
    return _inferred(op, operands, attrs)


def _inferred(op: str, operands: Sequence[Any], attrs: dict[str, Any]) -> Node:
    """A vendor's kernel may read floats of several widths, which an op of the IR may not."""
    floats = {value.name: value for value in operands if isinstance(value, Value) and value.dtype in FLOATS}
    if len(dtypes := {value.dtype for value in floats.values()}) < 2:
        return Emitter().add(op, operands, attrs)
    dtype = operands[0].dtype if operands[0].dtype in dtypes else next(iter(floats.values())).dtype
    alike = {id(value): replace(value, type=replace(value.type, dtype=dtype)) for value in floats.values()}
    node = Emitter().add(op, [alike.get(id(value), value) for value in operands], attrs)
    return replace(node, inputs=tuple(value and floats.get(value.name, value) for value in node.inputs))


def _matmul(inputs: list[Value], outputs: list[Value], attrs: dict[str, Any]) -> Node:
    """A Gemm whose operands may have a batch, and be integers."""
    tensors = (*inputs[:2], outputs[0])
    if len(tensors) < 3 or min(len(_padded(value)) for value in tensors) < 2:
        raise UnsupportedError("MatMul of vectors")
    a, b, c = map(_padded, tensors)

    def common(first: int, second: int, *holders: Value) -> int:
        """The size that two axes share, but for padding, or else 0."""
        longer = holders[first < second]
        is_padded = shapes.is_stored(longer.type.static_shape, longer.type.format)
        slack = max(longer.type.static_shape[-2:]) if is_padded else 1
        return min(first, second) if abs(first - second) < slack else 0

    # Without attributes the shapes tell. A square weight is taken as a linear layer stores it.
    for turn_a, turn_b in product(
        [attrs["transpose_a"]] if "transpose_a" in attrs else (False, True),
        [attrs["transpose_b"]] if "transpose_b" in attrs else (True, False),
    ):
        left, right = a[-2:][:: -1 if turn_a else 1], b[-2:][:: -1 if turn_b else 1]
        m, n = common(left[0], c[-2], *tensors[::2]), common(right[1], c[-1], *tensors[1:])
        if m and n and (k := common(left[1], right[0], *tensors[:2])):
            break
    else:
        raise shapes.UnclearError("MatMul")
    origins = (*a[:-2], *((k, m) if turn_a else (m, k))), (*b[:-2], *((n, k) if turn_b else (k, n))), (*c[:-2], m, n)
    *operands, result = map(_laid_out, tensors, origins)
    operands += [_laid_out(value, [n]) for value in inputs[2:] if value.type.size == n][:1]
    settings = OPS["Gemm"].read_attrs({"transA": int(bool(turn_a)), "transB": int(bool(turn_b))})
    return Node("matmul", "Gemm", tuple(operands), (result,), settings)


def _convolution(inputs: list[Value], outputs: list[Value], given: dict[str, Any]) -> Node:
    image, result = _padded(inputs[0]), _padded(outputs[0])
    if len(inputs) < 2 or not len(image) == len(result) == inputs[1].rank == 4:
        raise shapes.UnclearError("Conv2D")
    x, w, *bias = inputs[:3]
    filters = w.type.static_shape
    if shapes.is_stored(filters, w.type.format):
        blocks = -(-image[1] // filters[-1])
        window = given.get("kernel_shape") or shapes.square_window("Conv2D", filters[0] / blocks)
        filters = bias[0].type.size if bias and bias[0].rank else result[1], image[1], *window
    attrs = {name: item for name, item in given.items() if name in OPS["Conv"].attributes}
    attrs.setdefault("group", image[1] // filters[1])
    if attrs.keys().isdisjoint(("strides", "pads", "auto_pad")):
        attrs |= shapes.sliding("Conv2D", image[2:], filters[2:], result[2:])
    operands = [_laid_out(x, image), _laid_out(w, filters), *(_retyped(v, v.dtype) for v in bias if v.rank)]
    node = _inferred("Conv", operands, attrs)
    origin = (node.output.type.origin or node.output.type).static_shape
    if origin[2:] != result[2:]:
        raise shapes.UnclearError("Conv2D")
    return replace(node, outputs=(_laid_out(outputs[0], origin),))


def _pool_with_mask(inputs: list[Value], outputs: list[Value], attrs: dict[str, Any]) -> Node:
    """The mask of the largest elements has a row for each place in the window."""
    image, result = _padded(inputs[0]), _padded(outputs[0])
    if not len(image) == len(result) == 4 or len(outputs) < 2 or outputs[1].rank != 5:
        raise shapes.UnclearError("MaxPoolWithArgmax")
    window = shapes.square_window("MaxPoolWithArgmax", outputs[1].type.static_shape[2])
    attrs = {"kernel_shape": window, **shapes.sliding("MaxPoolWithArgmax", image[2:], window, result[2:])}
    node = _inferred("MaxPool", [_laid_out(inputs[0], image)], attrs)
    return replace(node, outputs=(*node.outputs, _retyped(outputs[1], outputs[1].dtype)))


def _conversion(inputs: list[Value], outputs: list[Value], attrs: dict[str, Any]) -> Node:
    """The plain side of a TransData has the model's shape."""
    ends = inputs[0], outputs[0]
    if ends[0].type.format == ends[1].type.format:
        raise UnsupportedError("TransData without known formats")
    origin = _padded(min(ends, key=lambda value: shapes.is_stored(value.type.static_shape, value.type.format)))
    source, result = (_laid_out(v, origin) if v.type.format in BLOCKED_FORMATS else v for v in ends)
    settings = OPS["TransData"].read_attrs({"dst_format": result.type.format})
    return Node("transdata", "TransData", (source,), (result,), settings)


_READ_LAYOUTS = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "QuantMatMul", "QuantBatchMatmul"), _matmul),
    "Conv": _convolution,
    "MaxPoolWithArgmax": _pool_with_mask,
    "TransData": _conversion,
}


def _swiglu(x: Value, y: Value) -> Launch:
    """Swish of one half of a tensor, times the other half."""
    halved = [axis for axis, (a, b) in enumerate(zip(x.type.static_shape, y.type.static_shape)) if a != b]
    if len(halved) != 1:
        raise shapes.UnclearError("SwiGlu")
    whole = Stream(x.dtype)
    half = replace(whole, run=math.prod(y.type.static_shape[halved[0] :]))
    work = VectorKernel((y.type.size,), (half, half), (whole,), (("Swish", whole), ("Mul", whole)), (whole,))
    return Launch("elementwise", work, (x, x))
