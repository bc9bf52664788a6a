"""Recovers LayerNormalization and RMSNormalization from their pieces."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from npulab.ir import Node, Value, dims
from npulab.ir.core import dtypes
from npulab.passes.graph.formulas import Reduction, lines_up, node_product, product, reduction, unviewed
from npulab.passes.graph.matching import either_order, rounding_unit, scalar, uniform, with_attrs
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter

_NORMS = ("LayerNormalization", "RMSNormalization")


@dataclass(frozen=True)
class Norms(TensorRewrite):
    """Fuse a layer or RMS norm over the last axes, with its scale and bias."""

    name = "norms"
    fuses = True
    changes_special_values = True  # Flax's variance is clamped with Max, and a runtime may let that hide a NaN

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op not in ("Mul", "Div", "Add") or node.output.dtype not in dtypes.REALS - {dtypes.FLOAT64}:
            return None
        return _absorbed(node, rw) or _recovered(node, rw)


def _recovered(node: Node, rw: Rewriter) -> Value | None:
    """`numerator * (variance + epsilon) ** -0.5`, perhaps times a scale, in any order."""
    found = node_product(node, rw)
    spread = next((value for value, exponent in found.factors if exponent == -0.5), None) if found else None
    guarded = spread and rw.producer(unviewed(spread, rw), "Add")
    if not spread or not guarded:
        return None
    for variance, epsilon in either_order(guarded):
        if (scalar(epsilon) or 0) > 0 and (statistics := _statistics(variance, rw)):
            over, is_centred = statistics
            return _norm(node, spread, over, is_centred, scalar(epsilon), rw) if lines_up(spread, over) else None
    return None


def _norm(node: Node, spread: Value, over: Reduction, is_centred: bool, epsilon: float, rw: Rewriter) -> Value | None:
    x, axis = over.source, -len(over.axes)
    found, sizes = node_product(node, rw, whole=x), _normalized_sizes(x, axis)
    if not found or not sizes or found.coefficient != 1 or node.output.rank != x.rank:
        return None
    if over.axes != tuple(range(x.rank or 0))[axis:] or (spread, -0.5) not in found.factors:
        return None
    rest = list(found.factors)
    rest.remove((spread, -0.5))
    numerator = next((each for each in rest if (_centred(each[0], rw) == over if is_centred else each[0] is x)), None)
    if numerator is None or numerator[1] != 1:
        return None
    rest.remove(numerator)
    if len(rest) > 1 or any(exponent != 1 for _, exponent in rest):
        return None
    scale = _as_parameter(rest[0][0], x, sizes, rw) if rest else rw.constant(np.ones(sizes, x.dtype), name="scale")
    return scale and rw.add(_NORMS[not is_centred], [x, scale], {"axis": axis, "epsilon": epsilon}).output


def _statistics(variance: Value, rw: Rewriter) -> tuple[Reduction, bool] | None:
    """What a variance or a mean square is taken of, and whether it is a variance."""
    if squares := _mean_square(variance, rw):
        centred = _centred(squares.source, rw)
        return (centred, True) if centred and centred.axes == squares.axes else (squares, False)
    # Flax's max(0, mean(x * x) - mean(x) ** 2). Without the clamp it may be negative, which no variance is.
    clamp = rw.producer(unviewed(variance, rw), "Max", "Relu")
    clamped = [value for value in clamp.operands if scalar(value) != 0] if clamp else []
    if not clamp or len(clamped) != 1 or (clamp.op == "Max" and len(clamp.operands) != 2):
        return None
    gap = rw.producer(unviewed(clamped[0], rw), "Sub")
    if gap is None or gap.operands[0].shape != gap.operands[1].shape:
        return None
    squares, mean = _mean_square(gap.operands[0], rw), _square_root_of(gap.operands[1], rw)
    return (squares, True) if squares and mean and _mean(mean, rw) == squares else None


def _mean(value: Value, rw: Rewriter) -> Reduction | None:
    if found := reduction(value, "ReduceMean", rw):
        return found
    coefficient, factors = product(unviewed(value, rw), rw)
    total = reduction(factors[0][0], "ReduceSum", rw) if len(factors) == 1 and factors[0][1] == 1 else None
    count = total and dims.product((total.source.shape or ())[axis] for axis in total.axes)
    is_mean = type(count) is int and math.isclose(coefficient * count, 1, rel_tol=rounding_unit(value.dtype) / 2)
    return total if is_mean else None


def _square_root_of(value: Value, rw: Rewriter) -> Value | None:
    node = rw.producer(value, "Mul", "Pow")
    if node is None:
        return None
    x, other = node.operands
    is_square = other is x if node.op == "Mul" else scalar(other) == 2 and node.output.rank == x.rank
    return x if is_square else None


def _mean_square(value: Value, rw: Rewriter) -> Reduction | None:
    mean = _mean(value, rw)
    x = mean and _square_root_of(mean.source, rw)
    return mean and x and Reduction(x, mean.axes)


def _centred(value: Value, rw: Rewriter) -> Reduction | None:
    """For `x - mean(x)`, x and the axes."""
    node = rw.producer(value, "Sub")
    mean = node and _mean(node.operands[1], rw)
    return mean if node and mean and mean.source is node.operands[0] and lines_up(node.operands[1], mean) else None


def _normalized_sizes(x: Value, axis: int) -> tuple[int, ...] | None:
    sizes = (x.shape or ())[axis:]
    return sizes if sizes and all(type(size) is int and size > 0 for size in sizes) else None  # type: ignore[return-value]


def _as_parameter(value: Value, x: Value, sizes: tuple[int, ...], rw: Rewriter) -> Value | None:
    """A scale or a bias in the shape of the normalized axes, if it is the same for every row."""
    if value.shape is None or len(value.shape) > (x.rank or 0):
        return None
    shape = (1,) * len(sizes) + value.shape
    leading, trailing = shape[: -len(sizes)], shape[-len(sizes) :]
    if set(leading) - {1} or any(size not in (1, wanted) for size, wanted in zip(trailing, sizes)):
        return None
    if value.data is not None and value.shape != sizes:
        return rw.constant(np.broadcast_to(value.data.reshape(trailing), sizes).copy(), name=value.name)  # type: ignore[arg-type]
    return next((each for each in (value, unviewed(value, rw)) if each.shape == trailing == sizes), None)


def _absorbed(node: Node, rw: Rewriter) -> Value | None:
    """A norm without a bias takes the Add behind it, and one with a scale of 1 the Mul."""
    for normed, other in either_order(node) if node.op != "Div" else ():
        norm = rw.producer(normed, *_NORMS, sole_use=True)
        if norm is None or len(norm.outputs) > 1 or len(norm.operands) > 2 or norm.operands[0].dtype != other.dtype:
            continue
        x, scale = norm.operands
        takes_it = uniform(scale) == 1 if node.op == "Mul" else norm.op == "LayerNormalization"
        sizes = _normalized_sizes(x, norm.attrs["axis"]) if takes_it else None
        if sizes and (parameter := _as_parameter(other, x, sizes, rw)):
            return with_attrs(rw, norm, [x, parameter] if node.op == "Mul" else [x, scale, parameter]).output
    return None
