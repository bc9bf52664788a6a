"""Removes the addition of a float zero, where only the sign of a zero can tell."""

from __future__ import annotations

from dataclasses import dataclass

from npulab.ir import Graph, Node, Trait, has_trait
from npulab.ir.core.definition import is_opaque
from npulab.passes.base import Context, Pass
from npulab.passes.graph.matching import either_order, keeps_shape, uniform
from npulab.passes.rewrite import Replacement, Rewriter

# The operand whose zero's sign shows in more than another zero's sign.
_TELLS_ZEROS_APART = {"Reciprocal": 0, "Div": 1, "Pow": 0, "BitCast": 0}
# These give the same for both zeros.
_FORGETS_THE_SIGN = ("Abs", "Cos", "Cosh", "Exp", "Sigmoid", "Softplus", "Softmax", "LogSoftmax")


@dataclass(frozen=True)
class AddZero(Pass):
    """Remove `x + 0`, which turns -0 into +0, unless a division further on would make an infinity of that sign."""

    name = "add-zero"
    exact = True
    changes_special_values = True

    def run(self, graph: Graph, context: Context) -> Graph:
        # One sweep of the outer graph: a body cannot see who reads its results.
        return Rewriter(graph, context).sweep(_without_zero) if graph.level == "graph" else graph


def _without_zero(node: Node, rw: Rewriter) -> Replacement:
    for x, zero in either_order(node) if node.op == "Add" else ():
        if keeps_shape(x, zero) and uniform(zero) == 0 and node.output.name not in rw.once(_signed_values):
            return x
    return None


def _signed_values(graph: Graph) -> set[str]:
    """The values in which the sign of a zero matters."""
    signed: set[str] = set()
    for node in reversed(graph.nodes):
        hands_on = node.op not in _FORGETS_THE_SIGN and any(value.name in signed for value in node.outputs)
        if hands_on or is_opaque(node) or has_trait(node, Trait.CONTROL):
            signed.update(value.name for value in node.operands)
        elif node.op in _TELLS_ZEROS_APART:
            signed.add(node.operands[_TELLS_ZEROS_APART[node.op]].name)
    return signed
