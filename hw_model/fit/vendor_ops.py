"""Turns a measured kernel, named as CANN names it, into the work that `estimate` would price for it."""

from __future__ import annotations

import json
import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from npulab.hw_model.fit.measurements import Measurement
from npulab.hw_model.templates.work import Matmul, Stream, VectorKernel
from npulab.hw_model.workloads.describe import describe
from npulab.hw_model.workloads.launch import Launch
from npulab.hw_model.workloads.movement import copy, fill
from npulab.ir import OPS, Emitter, Node, TensorType, Trait, Value
from npulab.ir.core.types import BLOCKED_FORMATS
from npulab.support.errors import UnsupportedError

_RENAMED = {
    "Maximum": "Max", "Minimum": "Min", "RealDiv": "Div", "Muls": "Mul", "Adds": "Add", "Select": "Where",
    "GreaterEqual": "GreaterOrEqual", "LessEqual": "LessOrEqual", "NotEqual": "Equal", "LogicalNot": "Not",
    "LogicalAnd": "And", "LogicalOr": "Or", "Silu": "Swish", "Square": "Mul", "Rsqrt": "Sqrt", "FastGelu": "Gelu",
    "RmsNorm": "RMSNormalization", "LayerNorm": "LayerNormalization", "GroupNorm": "GroupNormalization",
    "Conv2D": "Conv",
}  # fmt: skip
_MATMULS = ("MatMul", "BatchMatMul", "QuantMatMul", "QuantBatchMatmul")
_COPIES = ("Copy", "TensorMove", "Slice", "StridedSlice", "Concat", "Split", "SplitV", "Pack")
_FILLS = ("ZerosLike", "OnesLike", "Fill", "Range", "BroadcastTo")


def launch_of(row: Measurement) -> Launch:
    """Raises an NpulabError for a kernel that the row does not pin down, or that has no counterpart here."""
    op = row.op if row.op in OPS or row.op in _RENAMED else re.sub(r"(V\d)?D?$", "", row.op)
    op, attrs = _RENAMED.get(op, op), json.loads(row.attrs)
    if not all(size > 0 for shape in (*row.input_shapes, *row.output_shapes) for size in shape):
        raise UnsupportedError("empty or unknown shapes")
    inputs = _values("x", row.input_shapes, row.input_dtypes)
    outputs = _values("y", row.output_shapes, row.output_dtypes or row.input_dtypes[:1])
    if not inputs or not outputs:
        raise UnsupportedError("tensors without a dtype")
    if op in _MATMULS and len(inputs) > 1:
        return _matmul(row, inputs, outputs[0], attrs)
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
        raise UnsupportedError(f"{row.op} whose shapes do not show its attributes")
    launch = next(launch for launch in describe(node) if not launch.part)
    if launch.caveat:
        raise UnsupportedError(row.op)
    return launch


def _values(prefix: str, shapes: tuple[tuple[int, ...], ...], dtypes: tuple[str, ...]) -> list[Value]:
    tensors = [(shape, dtype) for shape, dtype in zip(shapes, dtypes) if "undefined" not in dtype]
    return [Value(f"{prefix}{i}", TensorType(dtype, shape)) for i, (shape, dtype) in enumerate(tensors)]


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
        operands, attrs = [inputs[0], given.get("axes") or _reduced_axes(shape, output.type.static_shape)], {}
    elif op == "Transpose":
        operands, attrs = inputs[:1], {"perm": given.get("perm") or _permutation(shape, output.type.static_shape)}
    elif op == "Conv" and len(shape) != 4:
        raise UnsupportedError("Conv2D with blocked shapes")
    return Emitter().add(op, operands, attrs)


def _reduced_axes(shape: tuple[int, ...], result: tuple[int, ...]) -> list[int]:
    """A profiler gives no attributes. Where several choices fit the shapes, the last axes are taken."""
    left = [size for size in result if size > 1]
    axes = []
    for axis, size in enumerate(shape):
        if left and size == left[0]:
            left.pop(0)
        else:
            axes.append(axis)
    return axes


def _permutation(shape: tuple[int, ...], result: tuple[int, ...]) -> list[int]:
    sizes = [size for size in shape if size > 1]
    if sorted(shape) != sorted(result) or len(set(sizes)) < len(sizes):
        raise UnsupportedError("Transpose whose shapes do not show its attributes")
    ones = iter(axis for axis, size in enumerate(shape) if size == 1)
    return [shape.index(size) if size > 1 else next(ones) for size in result]


def _matmul(row: Measurement, inputs: list[Value], output: Value, attrs: dict[str, Any]) -> Launch:
    blocked = [name in BLOCKED_FORMATS for name in (*row.input_formats, "", "")[:2]]
    a, b, c = (value.type.static_shape for value in (*inputs[:2], output))
    a, b = (_unblocked(shape) if flag else shape for shape, flag in zip((a, b), blocked))
    if min(len(a), len(b), len(c)) < 2:
        raise UnsupportedError(f"{row.op} of vectors")
    # Without attributes the shapes tell. A square weight is taken as a linear layer stores it.
    (m, n), transpose_a = c[-2:], attrs.get("transpose_a", a[-2] != c[-2] and a[-1] == c[-2])
    k = a[-2] if transpose_a else a[-1]
    transpose_b = attrs.get("transpose_b", b[-1] - k in range(16) and b[-2] - n in range(16))
    if a[-1 if transpose_a else -2] - m not in range(16) or b[-2 if transpose_b else -1] - n not in range(16):
        raise UnsupportedError(f"{row.op} whose shapes do not show its attributes")
    batch = math.prod(c[:-2])
    shared = [batch > 1 and math.prod(shape[:-2]) == 1 for shape in (a, b)]
    bias = any(value.type.size == n for value in inputs[2:])
    flags = bias, bool(transpose_a), bool(transpose_b), *shared, *blocked
    return Launch("matmul", Matmul(m, n, k, inputs[0].dtype, batch, output.dtype, *flags), inputs[:2])


def _unblocked(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A profiler gives FRACTAL_NZ as it is stored: [..., column blocks, row blocks, 16, C0]."""
    is_stored = len(shape) >= 4 and shape[-2] == 16
    return (*shape[:-4], shape[-3] * shape[-2], shape[-4] * shape[-1]) if is_stored else shape


def _swiglu(x: Value, y: Value) -> Launch:
    """Swish of one half of a tensor, times the other half."""
    halved = [axis for axis, (a, b) in enumerate(zip(x.type.static_shape, y.type.static_shape)) if a != b]
    if len(halved) != 1:
        raise UnsupportedError("SwiGlu whose shapes do not show its attributes")
    whole = Stream(x.dtype)
    half = replace(whole, run=math.prod(y.type.static_shape[halved[0] :]))
    work = VectorKernel((y.type.size,), (half, half), (whole,), (("Swish", whole), ("Mul", whole)), (whole,))
    return Launch("elementwise", work, (x, x))
