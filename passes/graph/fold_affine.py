"""Folds BatchNormalization, and any other constant scale and shift for each channel, into the weights before it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from npulab.ir import Array, DType, Emitter, Node, Value
from npulab.ir.analysis.weights import folded
from npulab.ir.core import dtypes
from npulab.passes.graph.matching import (
    AFFINE,
    HALF_FLOATS,
    either_order,
    operand,
    rounding_unit,
    rounds_on_purpose,
    with_attrs,
)
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Below this no product of an input, a weight and a scale overflows, in whichever order it is taken.
_LARGEST = 2.0**40
_Constants: TypeAlias = tuple[Value, Value | None]  # a layer's weights and bias


class _Layer(NamedTuple):
    node: Node
    weights: Array
    bias: Array | None
    axis: int  # of the channels in the result, from the end
    channels: int
    has_data: bool
    addend: Value | None  # the constant behind the bias


@dataclass(frozen=True)
class FoldAffine(TensorRewrite):
    """Fold BatchNormalization and constant Mul, Div, Add and Sub into a Conv, ConvTranspose, Gemm or MatMul."""

    name = "fold-affine"
    changes_special_values = True  # an infinite input may now meet a weight of 0

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op not in (*AFFINE, "BatchNormalization") or node.output.dtype not in dtypes.REALS:
            return None
        source = node.operands[0] if node.op not in AFFINE else (step := _split(node)) and step[0]
        layer = _layer(source, rw) if source else None
        # A MatMul has no bias of its own, so the Add behind it is already as short as can be.
        if layer is None or (layer.node.op == "MatMul" and layer.bias is None and node.op in ("Add", "Sub")):
            return None
        with np.errstate(all="ignore"):
            found = _step(node, layer) if node.op in AFFINE else _batch_norm(node, layer)
        layer = layer._replace(has_data=layer.has_data and _has_data(node))
        if found is None or (layer.has_data and not all(map(_is_moderate, (*found, layer.weights, layer.bias)))):
            return None
        constants = _computed(layer, *found, rw) if layer.has_data else _described(layer, node, rw)
        return constants and _with_constants(layer.node, *constants, rw)


def _has_data(node: Node) -> bool:
    return not any(value.identity for value in node.operands)


def _contents(constant: Value) -> Array:
    """Ones stand in for data that is lacking. They only show the shapes: what is made of them has no data either."""
    return np.broadcast_to(1.0, constant.type.static_shape) if constant.data is None else constant.data


def _split(node: Node) -> tuple[Value, Array] | None:
    orders = either_order(node)[: 2 if node.op in ("Add", "Mul") else 1]
    return next(((x, _contents(other)) for x, other in orders if other.is_constant and not x.is_constant), None)


def _constant_of(node: Node) -> Value:
    return next(value for value in node.operands if value.is_constant)


def _is_moderate(array: Array | None) -> bool:
    return array is None or (float(array.min(initial=0)) > -_LARGEST and float(array.max(initial=0)) < _LARGEST)


def _layer(value: Value, rw: Rewriter) -> _Layer | None:
    node = rw.producer(value, *_LAYERS, "Add", sole_use=True)
    if node and node.op == "Add":
        step = _split(node)
        product = step and rw.producer(step[0], "MatMul", sole_use=True)
        layer = _layer(product.output, rw) if product else None
        bias = _per_channel(step[1], layer) if step and layer else None
        if layer is None or bias is None:
            return None
        return layer._replace(bias=bias, has_data=layer.has_data and _has_data(node), addend=_constant_of(node))
    if node is None or value.rank is None or not all(each.is_constant for each in node.operands[1:]):
        return None
    weights, bias = _contents(node.operands[1]), (given := operand(node, 2)) and _contents(given)
    if weights.size == 0 or weights.ndim < 2:
        return None
    axis = 1 - value.rank if node.op.startswith("Conv") else -1
    channels = (value.shape or ())[axis]
    if type(channels) is not int:
        return None
    layer = _Layer(node, weights, bias, axis, channels, _has_data(node), given)
    if node.op != "Gemm" or bias is None:
        return layer
    row = _per_channel(bias, layer)
    return None if row is None else layer._replace(bias=row * node.attrs["beta"])


def _per_channel(constant: Array, layer: _Layer) -> Array | None:
    """A constant as one number for each channel, if it broadcasts against the layer's result in that way."""
    if constant.ndim > (layer.node.output.rank or 0):
        return None
    along = constant.shape[layer.axis] if constant.ndim >= -layer.axis else 1
    fits = constant.size == along and along in (1, layer.channels)
    return np.broadcast_to(constant.reshape(-1).astype(np.float64), layer.channels) if fits else None


def _step(node: Node, layer: _Layer) -> tuple[Array | None, Array | None] | None:
    """The scale and the shift of one arithmetic node."""
    step = _split(node)
    row = _per_channel(step[1], layer) if step else None
    if step is None or row is None:
        return None
    # A tiny constant is a guard, as in log(y + 1e-9), and inside the bias it would round away.
    least = (rounding_unit(node.output.dtype) / 2) ** 0.5 if step[1].size == 1 else 2**-12
    is_tiny = layer.bias is not None and np.mean(abs(row) < least * abs(layer.bias)) > (step[1].size > 1) / 2
    if node.op in ("Add", "Sub") and (is_tiny or rounds_on_purpose(row, node.output.dtype)):
        return None
    return {"Mul": (row, None), "Div": (1 / row, None), "Add": (None, row), "Sub": (None, -row)}[node.op]


def _batch_norm(node: Node, layer: _Layer) -> tuple[Array | None, Array | None] | None:
    rows = [_contents(value) for value in node.operands[1:] if value.is_constant and value.shape == (layer.channels,)]
    if len(rows) < 4 or node.attrs["training_mode"] or len(node.outputs) > 1:
        return None
    if (layer.node.output.rank or 0) + layer.axis != 1:
        return None
    gain, offset, mean, variance = (row.astype(np.float64) for row in rows)
    scale = gain / np.sqrt(variance + node.attrs["epsilon"])
    return scale, offset - mean * scale


def _computed(layer: _Layer, scale: Array | None, shift: Array | None, rw: Rewriter) -> _Constants | None:
    bias, (x, weights) = layer.bias, layer.node.operands[:2]
    name = weights.name
    if scale is not None:
        if (scaled := _stored(layer.weights * _along_weights(scale, layer), x.dtype)) is None:
            return None
        weights = rw.constant(scaled, name=name)
        bias = None if bias is None else bias * scale
    if shift is not None:
        bias = shift if bias is None else bias + shift
    if bias is None:
        return weights, None
    return None if (shifts := _stored(bias, x.dtype)) is None else (weights, rw.constant(shifts, name=f"{name}.bias"))


def _described(layer: _Layer, node: Node, rw: Rewriter) -> _Constants:
    """The same constants where data are lacking, each with the nodes that would compute it."""
    weights = layer.node.operands[1]
    name, b = weights.name, Emitter(value.name for value in (weights, layer.addend, *node.operands) if value)

    def row(constant: Value) -> Value:
        flat = b.op("Reshape", b.op("Cast", constant, to=dtypes.FLOAT64), [-1])
        return b.add("Expand", [flat, [layer.channels]]).output

    def constant(result: Value, name: str) -> Value:
        return folded(rw.constant(result.type, name=name), b.nodes, result)

    scale = shift = None
    if node.op == "BatchNormalization":
        gain, offset, mean, variance = map(row, node.operands[1:])
        scale = b.op("Div", gain, b.op("Sqrt", b.op("Add", variance, node.attrs["epsilon"])))
        shift = b.op("Sub", offset, b.op("Mul", mean, scale))
    elif node.op in ("Mul", "Div"):
        scale = b.op(node.op, 1, row(_constant_of(node)))
    else:
        shift = b.op(node.op, 0, row(_constant_of(node)))
    bias = layer.addend and b.op("Mul", row(layer.addend), layer.node.attrs.get("beta", 1))
    if scale:
        factors = b.op("Gather", scale, _along_weights(np.arange(layer.channels), layer))
        weights = constant(b.op("Mul", weights, b.op("Cast", factors, to=weights.dtype)), name)
        bias = bias and b.op("Mul", bias, scale)
    bias = b.op("Add", bias, shift) if bias and shift else bias or shift
    return weights, bias and constant(b.op("Cast", bias, to=weights.dtype), f"{name}.bias")


def _with_constants(node: Node, weights: Value, offsets: Value | None, rw: Rewriter) -> Value:
    x = node.operands[0]
    if node.op == "MatMul":
        result = rw.add("MatMul", [x, weights], name=node.name).output
        return rw.add("Add", [result, offsets]).output if offsets else result
    return with_attrs(rw, node, [x, weights, offsets], **({"beta": 1.0} if node.op == "Gemm" else {})).output


def _stored(exact: Array, dtype: DType) -> Array | None:
    """The numbers in the dtype, unless 16 bits overflow on them, or leave them few digits below the normal range."""
    with np.errstate(all="ignore"):
        stored = exact.astype(dtype)
    fits = dtype not in HALF_FLOATS or np.linalg.norm(stored - exact) <= rounding_unit(dtype) * np.linalg.norm(exact)
    return stored if fits else None


def _along_weights(scale: Array, layer: _Layer) -> Array:
    """The channels' scales in a shape that broadcasts against the weights."""
    node, weights = layer.node, layer.weights
    if node.op == "ConvTranspose":
        # Its weights are [inputs, outputs of one group, ...], with the groups stacked along the inputs.
        groups = node.attrs["group"]
        rows = np.repeat(scale.reshape(groups, -1), weights.shape[0] // groups, axis=0)
        return rows.reshape(rows.shape + (1,) * (weights.ndim - 2))
    leads = node.op == "Conv" or (node.op == "Gemm" and node.attrs["transB"])
    return scale.reshape((-1,) + (1,) * (weights.ndim - 1)) if leads else scale
