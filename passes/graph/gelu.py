"""Recovers Gelu from its pieces."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from npulab.ir import Node, Value
from npulab.ir.core import dtypes
from npulab.passes.graph.formulas import DEPTH, Polynomial, matches, node_polynomial, polynomial
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow")
# For each curve, Gelu's `approximate` and the curve's argument as a polynomial in x.
_FORMS: dict[str, tuple[str, Polynomial]] = {
    "Erf": ("none", {(1,): math.sqrt(0.5)}),
    "Erfc": ("none", {(1,): -math.sqrt(0.5)}),
    "Tanh": ("tanh", {(1,): math.sqrt(2 / math.pi), (3,): 0.044715 * math.sqrt(2 / math.pi)}),
}


@dataclass(frozen=True)
class Gelu(TensorRewrite):
    """Fuse `x / 2 * (1 + erf(x / sqrt(2)))`, or its tanh form, however it is bracketed."""

    name = "gelu"
    fuses = True
    changes_special_values = True  # the pieces may overflow where the op does not

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op not in ("Mul", "Div", "Add") or node.output.dtype not in dtypes.REALS - {dtypes.FLOAT64}:
            return None
        for value in _terms(node, rw, depth=4):
            curve = rw.producer(value, *_FORMS, sole_use=True)
            for x in _terms(curve, rw, DEPTH) if curve else ():
                if curve and x.rank is not None and x.rank == node.output.rank and _is_gelu(node, curve, x, rw):
                    return rw.add("Gelu", [x], {"approximate": _FORMS[curve.op][0]})
        return None


def _terms(node: Node, rw: Rewriter, depth: int) -> Iterator[Value]:
    """The values from which plain arithmetic leads to a node, the nearest first."""
    level = list(node.operands)
    for _ in range(depth):
        level = [value for value in dict.fromkeys(level) if value.data is None]
        yield from level
        level = [each for value in level if (maker := rw.producer(value, *_ARITHMETIC)) for each in maker.operands]


def _is_gelu(node: Node, curve: Node, x: Value, rw: Rewriter) -> bool:
    argument, whole = polynomial(curve.operands[0], [x], rw), node_polynomial(node, [x, curve.output], rw)
    if curve.op == "Erfc":
        return matches(argument, _FORMS["Erfc"][1], x.dtype) and matches(whole, {(1, 1): 0.5}, x.dtype)
    # The other two curves are odd.
    return any(
        matches(argument, {powers: sign * each for powers, each in _FORMS[curve.op][1].items()}, x.dtype)
        and matches(whole, {(1, 0): 0.5, (1, 1): sign * 0.5}, x.dtype)
        for sign in (1, -1)
    )
