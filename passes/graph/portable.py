"""Tells the results that every runtime computes alike, so that folding one does not change what a model gives."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npulab.ir import Array, Node, Trait, has_trait
from npulab.ir.core import dtypes
from npulab.passes.graph.matching import operand

# IEEE 754 fixes every bit of these. Runtimes differ in the last bits of all other arithmetic.
_CORRECTLY_ROUNDED = (
    *("Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "Cast", "Neg", "Abs", "Sign", "Floor", "Ceil", "Round"),
    *("Max", "Min", "Clip", "Relu", "Where", "ReduceMax", "ReduceMin"),
)
# Integers wrap in these everywhere. Elsewhere a runtime may saturate, or go through floats.
_WRAPPING = ("Add", "Sub", "Mul", "Neg", "Cast", "BitCast", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
_SUMS = ("Sum", "Mean", "ReduceSum", "ReduceMean", "CumSum", "Einsum")
# Where the terms of a sum are this many times larger than it, their order decides its leading digits.
_CANCELLED = 1024
_ROUNDING_UNITS = 64
# Runtimes approximate these, and keep no digit of the tail that starts about so far below 0.
_APPROXIMATED = ("Sigmoid", "Softplus", "Gelu", "Mish", "Swish")
_FAR = 8


def is_correctly_rounded(node: Node) -> bool:
    return node.op in _CORRECTLY_ROUNDED or only_copies(node)


def is_portable(node: Node, results: Sequence[Array], may_round: bool = False) -> bool:
    """The node's operands must be constants. Call it inside `running()`.

    `may_round` allows 16-bit arithmetic to round its result.
    """
    from npulab.interp.step.nodes import run_node, widen  # JAX starts only once there is something to evaluate

    operands = [value.data for value in node.operands if value.data is not None]
    if node.op in ("ScatterElements", "ScatterND") and node.attrs["reduction"] == "none":
        return _writes_each_place_once(node, operands)
    if node.subgraphs or _is_left_open(node, operands):  # nothing is known of the values in a body
        return False
    if only_copies(node):
        return True
    floats = [array for array in (*operands, *results) if array.dtype in dtypes.REALS]
    if any(np.isnan(array).any() or _is_subnormal(array, array.dtype).any() for array in floats):
        return False
    if results[0].dtype in dtypes.INTEGERS:
        return _is_plain_integer_arithmetic(node, operands, results[0])
    given = [None if value is None or value.data is None else widen(value.data) for value in node.inputs]
    wide = run_node(node, given, wide=True)
    if node.op in _SUMS or has_trait(node, Trait.MATMUL | Trait.CONVOLUTION):
        sizes = [np.asarray(abs(each)) if each is not None and each.dtype == dtypes.FLOAT64 else each for each in given]
        if run_node(node, sizes, wide=True)[0].max(initial=0) > _CANCELLED * np.abs(wide[0]).max(initial=0):
            return False
    return all(_is_near(node, *pair, may_round) for pair in zip(results, wide) if pair[0].dtype in dtypes.REALS)


def _is_left_open(node: Node, operands: Sequence[Array]) -> bool:
    """Cases that ONNX does not settle, or in which a common runtime departs from it."""
    if node.op == "Cast":  # a runtime may round twice, by way of float32
        return (
            operands[0].dtype == dtypes.FLOAT64
            and node.output.dtype in dtypes.FLOATS
            and node.output.dtype.itemsize < 4
        )
    if node.op in _APPROXIMATED:
        return bool((operands[0] < -_FAR).any())
    if node.op in ("Max", "Min", "ReduceMax", "ReduceMin", "Where", *_SUMS):
        return any((np.signbit(array) & (array == 0)).any() for array in operands if array.dtype in dtypes.REALS)
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    is_open = crops or node.op == "Dropout" or has_trait(node, Trait.POOLING) or node.attrs.get("sorted") == 0
    return is_open or has_disputed_size(node)


def has_disputed_size(node: Node) -> bool:
    """Whether runtimes, or a runtime and ONNX's shape inference, may disagree on the size of the result."""
    if node.op == "Range":
        bounds = [number for value in node.operands for number in value.elements or (0,)]
        return any(isinstance(number, float) and number % 1 for number in bounds)
    if node.op == "Slice":
        ends, steps = (value.elements or () if (value := operand(node, index)) else () for index in (2, 4))
        return any(type(step) is int and step < 0 and end in (2**31 - 1, 2**63 - 1) for end, step in zip(ends, steps))
    is_same = node.attrs.get("auto_pad", "").startswith("SAME")
    is_dilated = has_trait(node, Trait.POOLING) and max(node.attrs.get("dilations") or [1]) > 1
    return is_same and (is_dilated or node.op == "ConvTranspose")


def only_copies(node: Node) -> bool:
    adds = node.attrs.get("reduction", "none") != "none" or (node.op == "Range" and node.output.dtype in dtypes.FLOATS)
    return has_trait(node, Trait.MOVEMENT | Trait.FILL | Trait.SHAPE_ONLY) and not adds


def _is_subnormal(array: Array, dtype: dtypes.DType) -> Array:
    """XLA flushes these to zero, and onnxruntime does not. A float16 is computed as a float32, where it is normal."""
    smallest = np.finfo(np.float64 if dtype == dtypes.FLOAT64 else np.float32).tiny
    return np.asarray((array != 0) & (np.abs(array) < smallest))


def _is_near(node: Node, found: Array, true: Array, may_round: bool) -> bool:
    """Whether nothing underflowed or overflowed on the way. A wider runtime would not show it."""
    if found.shape != true.shape or _is_subnormal(true, found.dtype).any():
        return False
    if found.dtype == dtypes.FLOAT64:  # there is nothing wider, so any new zero may be a flushed number
        given = [value.data for value in node.operands if value.data is not None]
        return node.op in ("Add", "Sub", "Cast") or bool(found.all()) or not all(array.all() for array in given)
    if found.dtype.itemsize < 4 and node.op != "Cast":  # a runtime may keep float32 from one op to the next
        unit = float(dtypes.info(found.dtype).eps) * may_round
        gaps = np.abs(found.astype(np.float64) - true)
        return np.array_equal(found.astype(np.float64), true) or bool(
            np.linalg.norm(gaps) <= unit * np.linalg.norm(true)
        )
    finite = np.isfinite(true)
    error = np.abs(found[finite].astype(np.float64) - true[finite]).max(initial=0)
    return bool(error <= _ROUNDING_UNITS * float(dtypes.info(found.dtype).eps) * np.abs(true[finite]).max(initial=0))


def _is_plain_integer_arithmetic(node: Node, operands: Sequence[Array], result: Array) -> bool:
    limits = dtypes.info(result.dtype)
    if node.op == "Cast" and operands[0].dtype in dtypes.FLOATS:
        whole = np.trunc(operands[0].astype(np.float64))
        return bool(((whole >= limits.min) & (whole < limits.max + 1)).all())
    if node.op == "BitShift":
        return bool((operands[1] < limits.bits).all())
    if node.op in ("Div", "Mod"):
        return not ((operands[0] == limits.min).any() and (operands[1] == -1).any())
    if node.op in _WRAPPING or node.op in _CORRECTLY_ROUNDED or has_trait(node, Trait.DISCONTINUOUS):
        return not (node.op == "NonZero" and operands[0].ndim == 0)
    if has_trait(node, Trait.MATMUL | Trait.CONVOLUTION) or node.op in ("CumSum", "Sum"):
        return True
    # What is left is certain only where a float64 holds the true result, and the dtype does too.
    x = np.abs(operands[0].astype(np.float64))
    match node.op:
        case "Pow" if (operands[1] >= 0).all() and operands[1].dtype in dtypes.INTEGERS:
            bound = (x ** operands[1].astype(np.float64)).max(initial=0)
        case "ReduceSum" | "ReduceL1" | "ReduceMean":
            bound = x.sum()
        case "ReduceProd":
            bound = np.maximum(x, 1).prod()
        case _:
            return False
    return bool(bound <= min(limits.max, 2**53))


def _writes_each_place_once(node: Node, operands: Sequence[Array]) -> bool:
    """Which of two writes to one place wins is left open. Marking each write shows whether one was lost."""
    from npulab.interp import run_node

    data, indices, updates = operands
    marked = run_node(node, [np.zeros(data.shape, data.dtype), indices, np.ones(updates.shape, data.dtype)])[0]
    return int(np.count_nonzero(marked)) == updates.size
