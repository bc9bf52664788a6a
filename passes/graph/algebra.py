"""Small algebraic rules that may move a result by a rounding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from npulab.ir import Node, Value
from npulab.ir.core import dtypes
from npulab.passes.graph.matching import (
    keeps_shape,
    operand,
    scalar,
    split_constant,
    uniform,
    with_attrs,
)
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter

# Pow and Sqrt differ at -0 and at minus infinity, which these never give.
_NEVER_NEGATIVE = ("Abs", "Exp", "Sigmoid", "Softplus")


@dataclass(frozen=True)
class Algebra(TensorRewrite):
    """Spell out small powers, join constant factors and clips, and move a negation into its reader."""

    name = "algebra"
    changes_special_values = True  # runtimes differ in what Clip and Relu make of NaN and infinity

    def moves_last_bits(self, node: Node) -> bool:
        return node.op in ("Mul", "Div") or (node.op == "Pow" and uniform(node.operands[1]) not in (1, 2))

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        match node.op:
            case "Pow":
                return _power(node, rw)
            case "Mul" | "Div":
                return _joined_factors(node, rw) or _joined_integers(node, rw)
            case "Add" | "Sub":
                return _joined_integers(node, rw) or _without_negation(node, rw)
            case "Relu" | "Clip":
                return _joined_clips(node, rw)
            case "Where" if negation := rw.producer(node.operands[0], "Not"):
                return with_attrs(rw, node, [negation.operands[0], node.inputs[2], node.inputs[1]])
        return None


def _power(node: Node, rw: Rewriter) -> Replacement:
    x, exponent = node.operands
    power = uniform(exponent) if keeps_shape(x, exponent) else None
    if x.dtype not in dtypes.FLOATS:
        return None  # runtimes raise integers through float64, so large ones round where a product wraps
    if power == 1:
        return x
    if power == 2:
        return rw.add("Mul", [x, x])
    if power == -1:
        return rw.add("Reciprocal", [x])
    return rw.op("Sqrt", x) if power == 0.5 and rw.producer(x, *_NEVER_NEGATIVE) else None


def _joined_factors(node: Node, rw: Rewriter) -> Replacement:
    outer = split_constant(node) if node.output.dtype in dtypes.REALS else None
    inner_node = outer and rw.producer(outer[0], "Mul", "Div", sole_use=True)
    inner = inner_node and split_constant(inner_node)
    if not outer or not inner_node or not inner or min(outer[1].size, inner[1].size) != 1:
        return None
    with np.errstate(all="ignore"):
        first, second = (
            data.astype(np.float64) ** (1 if each.op == "Mul" else -1)
            for each, data in ((inner_node, inner[1]), (node, outer[1]))
        )
    # A huge or tiny factor may overflow or flush on the way, and the joined one would not.
    if not all(((abs(factor) > 2**-32) & (abs(factor) < 2**32)).all() for factor in (first, second)):
        return None
    limits = dtypes.info(node.output.dtype)
    if not ((abs(first * second) >= float(limits.tiny)) & (abs(first * second) <= float(limits.max))).all():
        return None
    return rw.add("Mul", [inner[0], rw.constant(first * second, node.output.dtype)])


def _joined_integers(node: Node, rw: Rewriter) -> Replacement:
    """Integers wrap, so their sums and products associate. Float sums do not: 1 + 1e-9 is 1."""
    outer = split_constant(node) if node.op in ("Add", "Mul") and node.output.dtype in dtypes.INDICES else None
    inner_node = outer and rw.producer(outer[0], node.op, sole_use=True)
    inner = inner_node and split_constant(inner_node)
    if not outer or not inner or min(outer[1].size, inner[1].size) != 1:
        return None
    return rw.add(node.op, [inner[0], (np.add if node.op == "Add" else np.multiply)(inner[1], outer[1])])


def _without_negation(node: Node, rw: Rewriter) -> Replacement:
    a, b = node.operands
    if negation := rw.producer(b, "Neg"):
        return rw.add("Sub" if node.op == "Add" else "Add", [a, negation.operands[0]])
    negation = rw.producer(a, "Neg") if node.op == "Add" else None
    return negation and rw.op("Sub", b, negation.operands[0])


def _joined_clips(node: Node, rw: Rewriter) -> Replacement:
    inner = rw.producer(node.operands[0], "Relu", "Clip", sole_use=True)
    first, second = inner and _interval(inner), _interval(node)
    if not inner or not first or not second:
        return None
    low, high = max(first[0], second[0]), min(first[1], second[1])
    if not low <= high:
        return None
    x = inner.operands[0]
    return rw.add("Clip", [x, _bound(low, -np.inf, x, rw), _bound(high, np.inf, x, rw)])


def _interval(node: Node) -> tuple[float, float] | None:
    if node.op == "Relu":
        return 0, np.inf
    low, high = (scalar(value) if (value := operand(node, i)) else end for i, end in ((1, -np.inf), (2, np.inf)))
    return (low, high) if low is not None and high is not None and low <= high else None


def _bound(number: float, open_end: float, x: Value, rw: Rewriter) -> Value | None:
    return None if number == open_end else rw.constant(number, x.dtype)
