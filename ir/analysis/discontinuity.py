"""Finds the floats whose last bit can decide a whole step further on, as 15.000001 does before a Ceil."""

from __future__ import annotations

from npulab.ir.core.definition import Trait, has_trait, is_opaque
from npulab.ir.core.dtypes import REALS
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.ops.control import static_operands

# Discontinuous, but no last bit decides them.
_CLASSIFIERS = ("IsNaN", "IsInf")
# The operand at whose zero, or one, an op has a pole or stops being defined.
_EDGES = {"Div": 1, **dict.fromkeys(("Sqrt", "Log", "Log1p", "Pow", "Reciprocal", "Acos", "Asin", "Acosh", "Atanh"), 0)}


def is_discontinuous(node: Node) -> bool:
    if node.decomposition:
        return any(map(is_discontinuous, node.decomposition.walk()))
    truncates = node.op == "Cast" and node.attrs["to"] not in REALS
    return truncates or has_trait(node, Trait.DISCONTINUOUS)


def can_flip(node: Node) -> bool:
    """Whether a float's last bit can decide a whole step in the node, or in a branch or loop that it holds."""
    bodies = node.subgraphs.values() if has_trait(node, Trait.CONTROL) else ()
    nodes = (node, *(inner for body in bodies for inner in body.walk()))
    return any(is_discontinuous(each) and any(value.dtype in REALS for value in each.operands) for each in nodes)


def fragile_values(graph: Graph, outputs_too: bool = False) -> set[str]:
    """The floats that feed a discontinuous op by any path. `outputs_too` says that the graph's results feed one."""
    fragile = {value.name for value in graph.outputs if outputs_too and value.dtype in REALS}
    for node in reversed(graph.nodes):
        hands_on = any(value.name in fragile for value in node.outputs) and not has_trait(node, Trait.SHAPE_ONLY)
        fragile.update(v.name for v in (node.operands if hands_on else _deciding(node, graph)) if v.dtype in REALS)
    return fragile


def has_fragile_results(holder: Node, graph: Graph, fragile: set[str]) -> bool:
    """Whether the results of the graphs that a node holds feed a discontinuous op: after it, or in its next round."""
    goes_round = holder.op != "If" and bool(_deciding(holder, graph))
    return goes_round or any(value.name in fragile for value in holder.outputs)


def _deciding(node: Node, graph: Graph) -> list[Value]:
    """The float operands of which a tiny change can flip the node's result, or its shape."""
    if node.subgraphs:
        jumps = any(_deciding(inner, body) for body in node.subgraphs.values() for inner in body.nodes)
        return list(node.operands) if jumps else []
    if node.op == "Pow" and not node.operands[1].is_constant:  # a negative base takes only whole exponents
        return [*_cancelling(node, graph), node.operands[1]]
    if node.op in _EDGES:
        return _cancelling(node, graph)
    jumps = is_opaque(node) or (is_discontinuous(node) and node.op not in _CLASSIFIERS)
    static = static_operands(node)
    return [value for at, value in enumerate(node.inputs) if value and value.dtype in REALS and (jumps or at in static)]


def _cancelling(node: Node, graph: Graph) -> list[Value]:
    """The terms of a difference from a constant, where one bit turns 0 into a NaN, as in Sqrt(15 - x)."""
    maker = graph.producers.get(node.operands[_EDGES[node.op]].name)
    if (
        maker is None
        or maker.op not in ("Add", "Sub")
        or (node.op == "Pow" and node.operands[1].elements in ((2,), (3,)))
    ):
        return []
    constants = [value.data for value in maker.operands if value.data is not None]
    return list(maker.operands) if any(maker.op == "Sub" or (data < 0).any() for data in constants) else []
