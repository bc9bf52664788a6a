"""Reads a few nodes as a formula, so that a rule need not list every way of spelling one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npulab.ir import DType, Node, Value
from npulab.ir.ops.reduce import reduced_axes
from npulab.ir.ops.rules import int_list
from npulab.passes.graph.matching import VIEWS, known_shape, operand, rounding_unit, scalar
from npulab.passes.rewrite import Rewriter

# No formula of interest is deeper, and the limit keeps rewriting linear.
DEPTH = 6

# The powers of the variables in a term, to its coefficient.
Polynomial = dict[tuple[int, ...], float]


class Product(NamedTuple):
    coefficient: float
    factors: tuple[tuple[Value, float], ...]  # each with its exponent


class Reduction(NamedTuple):
    source: Value
    axes: tuple[int, ...]  # counted from the front, in order


def moderate(value: Value) -> float | None:
    """The number in a constant of one element, unless it is so large or small that a step with it may overflow."""
    number = scalar(value)
    return float(number) if number is not None and 2**-20 <= abs(number) <= 2**20 else None


def product(value: Value, rw: Rewriter, whole: Value | None = None, depth: int = DEPTH) -> Product:
    """A value as a product of powers. The value `whole` is not taken apart."""
    if (number := moderate(value)) is not None:
        return Product(number, ())
    node = rw.producer(value) if depth and value is not whole else None
    return (node and node_product(node, rw, whole, depth)) or Product(1, ((value, 1),))


def node_product(node: Node, rw: Rewriter, whole: Value | None = None, depth: int = DEPTH) -> Product | None:
    if node.op == "Sqrt":
        return Product(1, ((node.operands[0], 0.5),))
    if node.op == "Pow" and (exponent := moderate(node.operands[1])):
        return Product(1, ((node.operands[0], exponent),))
    signs = {"Mul": (1, 1), "Div": (1, -1), "Reciprocal": (-1,)}.get(node.op)
    if signs is None:
        return None
    parts = [(product(value, rw, whole, depth - 1), sign) for value, sign in zip(node.operands, signs)]
    factors = tuple((value, exponent * sign) for part, sign in parts for value, exponent in part.factors)
    return Product(math.prod(part.coefficient**sign for part, sign in parts), factors)


def polynomial(value: Value, variables: Sequence[Value], rw: Rewriter, depth: int = DEPTH) -> Polynomial | None:
    """A value as a polynomial in the variables, if it is one."""
    if value in variables:
        return {tuple(int(value is each) for each in variables): 1}
    if (number := moderate(value)) is not None:
        return {(0,) * len(variables): number}
    node = rw.producer(value) if depth else None
    return node and node_polynomial(node, variables, rw, depth)


def node_polynomial(node: Node, variables: Sequence[Value], rw: Rewriter, depth: int = DEPTH) -> Polynomial | None:
    if node.op not in ("Add", "Sub", "Mul", "Div", "Neg", "Pow"):
        return None
    a = polynomial(node.operands[0], variables, rw, depth - 1)
    if a is None or node.op == "Neg":
        return a and _scaled(a, -1)
    number = moderate(node.operands[1])
    if node.op == "Div":
        return _scaled(a, 1 / number) if number else None
    if node.op == "Pow":
        return _times(a, a) if number == 2 else _times(_times(a, a), a) if number == 3 else None
    b = polynomial(node.operands[1], variables, rw, depth - 1)
    if b is None or node.op == "Mul":
        return b and _times(a, b)
    b = _scaled(b, -1) if node.op == "Sub" else b
    # Like terms could cancel, and the sum then be less accurate than its coefficients say.
    return None if a.keys() & b.keys() else a | b


def _scaled(a: Polynomial, factor: float) -> Polynomial:
    return {powers: coefficient * factor for powers, coefficient in a.items()}


def _times(a: Polynomial | None, b: Polynomial) -> Polynomial | None:
    if a is None or len(a) * len(b) > 16:
        return None
    result: Polynomial = defaultdict(float)
    for left, p in a.items():
        for right, q in b.items():
            result[tuple(map(sum, zip(left, right)))] += p * q
    return dict(result)


def matches(found: Polynomial | None, wanted: Mapping[tuple[int, ...], float], dtype: DType) -> bool:
    """Whether each coefficient is the wanted one, up to the rounding of two constants."""
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=rounding_unit(dtype)) for powers in wanted)


def unviewed(value: Value, rw: Rewriter) -> Value:
    """The same elements in the same order, before any change of shape."""
    for _ in range(DEPTH):
        view = rw.producer(value, *VIEWS)
        if view is None or known_shape(value) is None:
            break
        value = view.operands[0]
    return value


def reduction(value: Value, op: str, rw: Rewriter) -> Reduction | None:
    node = rw.producer(unviewed(value, rw), op)
    if node is None:
        return None
    x, axes = node.operands[0], operand(node, 1)
    listed = () if axes is None else int_list(axes)
    if x.rank is None or listed is None:
        return None
    return Reduction(x, tuple(sorted(reduced_axes(x.rank, listed, node.attrs["noop_with_empty_axes"]))))


def lines_up(statistic: Value, of: Reduction) -> bool:
    """Whether a reduction's result has the shape in which each element broadcasts against those that it came from."""
    shape = of.source.shape or ()
    return statistic.shape == tuple(1 if axis in of.axes else size for axis, size in enumerate(shape))
