"""What the built-in rules share: readers of constants and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from npulab.ir import Array, Dim, DType, Node, Shape, Value
from npulab.ir.core import dtypes
from npulab.ir.core.graph import Origin
from npulab.passes.rewrite import Rewriter

AFFINE = ("Add", "Sub", "Mul", "Div")
VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
WIDE_FLOATS = frozenset({dtypes.FLOAT32, dtypes.FLOAT64})
HALF_FLOATS = dtypes.REALS - WIDE_FLOATS


def operand(node: Node, index: int) -> Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def either_order(node: Node) -> list[tuple[Value, Value]]:
    a, b = node.operands
    return [(a, b), (b, a)]


def scalar(value: Value | None) -> Any:
    """The number in a constant of one element, or None."""
    return value.data.item() if value and value.data is not None and value.data.size == 1 else None


def uniform(value: Value) -> Any:
    """The number that fills a constant, bit for bit, or None."""
    data = value.data
    if data is None or data.size == 0 or data.flat[0] != data.flat[-1]:
        return None
    return data.flat[0].item() if data.tobytes() == data.flat[0].tobytes() * data.size else None


def commuted(node: Node) -> Sequence[tuple[Value, Value]]:
    """A binary node's operands, and for an Add or a Mul the other way round too."""
    return either_order(node)[: 2 if node.op in ("Add", "Mul") else 1]


def split_constant(node: Node) -> tuple[Value, Array] | None:
    """The other operand and the constant of a commutative node, or of one with the constant on its right."""
    return next(((x, other.data) for x, other in commuted(node) if other.data is not None and x.data is None), None)


def known_shape(value: Value) -> Shape | None:
    return None if value.shape is None or None in value.shape else value.shape


def same_shape(a: Value, b: Value) -> bool:
    """Whether the shapes are equal for every input. Two unknown sizes need not be."""
    return known_shape(a) is not None and a.shape == b.shape


def keeps_shape(x: Value, other: Value) -> bool:
    """Whether broadcasting against `other` leaves the shape of x as it is."""
    if other.shape is None or len(other.shape) > (x.rank or 0):
        return False
    pairs = zip(other.shape[::-1], (x.shape or ())[::-1])
    return all(size == 1 or (type(size) is int and size == own) for size, own in pairs)


def reshape_target(x: Value, shape: Sequence[Dim]) -> tuple[list[int], int] | None:
    """A constant target, and `allowzero`, with which Reshape gives x this shape whatever the symbols are."""
    if all(type(size) is int for size in shape):
        return list(shape), int(0 in shape)  # type: ignore[arg-type]
    if 0 in shape:
        return None
    own = dict(enumerate(x.shape or ()))
    target = [size if type(size) is int else 0 if size and size == own.get(i) else -1 for i, size in enumerate(shape)]
    # Beside a copied size, which may be 0, a -1 could stand for anything.
    return (target, 0) if -1 not in target or sum(size <= 0 for size in target) == 1 else None


def with_attrs(rw: Rewriter, node: Node, inputs: Sequence[Any], **changes: Any) -> Node:
    """A node like this one, on other inputs and inferred afresh."""
    origin = node.origin or Origin(node.name, node.op, "")
    return rw.add(node.op, inputs, {**node.attrs, **changes}, outputs=len(node.outputs), origin=origin)


def rounding_unit(dtype: DType) -> float:
    """Constants are taken to be no finer than float32, in which exporters write them."""
    return float(dtypes.info(dtype if dtype in HALF_FLOATS else dtypes.FLOAT32).eps)


def rounds_on_purpose(addend: Array | None, dtype: DType) -> bool:
    """Adding a huge number and taking it off again rounds to whole numbers, as long as nothing else is in that sum."""
    return addend is not None and bool((abs(addend) >= min(2**20, 1 / rounding_unit(dtype))).any())


def is_quantizer(node: Node) -> bool:
    """Whether it is ONNX's QuantizeLinear or a runtime's own."""
    return node.op.rpartition(".")[2] == "QuantizeLinear"


def is_dequantizer(node: Node) -> bool:
    return node.op.rpartition(".")[2] == "DequantizeLinear"
