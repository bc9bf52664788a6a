"""Finds the floats whose last bit can decide a whole step further on, as 15.000001 does before a Ceil."""

from __future__ import annotations

from npulab.ir.core.definition import Trait, has_trait, is_opaque
from npulab.ir.core.dtypes import REALS
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.ops.control import static_operands


def is_discontinuous(node: Node) -> bool:
    if node.decomposition:
        return any(map(is_discontinuous, node.decomposition.walk()))
    truncates = node.op == "Cast" and node.attrs["to"] not in REALS
    return truncates or has_trait(node, Trait.DISCONTINUOUS)


def fragile_values(graph: Graph, outputs_too: bool = False, stop_at: Trait = Trait.NONE) -> set[str]:
    """The floats that feed a discontinuous op, by any path without an op that has one of the traits `stop_at`.

    `outputs_too` says that the graph's own results feed one.
    """
    fragile = {value.name for value in graph.outputs if outputs_too and value.dtype in REALS}
    for node in reversed(graph.nodes):
        hands_on = any(value.name in fragile for value in node.outputs)
        reached = node.operands if hands_on and not has_trait(node, Trait.SHAPE_ONLY | stop_at) else _deciding(node)
        fragile.update(value.name for value in reached if value.dtype in REALS)
    return fragile


def has_fragile_results(holder: Node, fragile: set[str]) -> bool:
    """Whether the results of the graphs that a node holds feed a discontinuous op: after it, or in its next round."""
    return any(value.name in fragile for value in holder.outputs) or (holder.op != "If" and bool(_deciding(holder)))


def _deciding(node: Node) -> list[Value]:
    """The float operands of which a tiny change can flip the node's result, or its shape."""
    if node.subgraphs:
        jumps = any(_deciding(inner) for body in node.subgraphs.values() for inner in body.nodes)
        return list(node.operands) if jumps else []
    jumps = is_opaque(node) or is_discontinuous(node)
    return [
        value
        for index, value in enumerate(node.inputs)
        if value and value.dtype in REALS and (jumps or index in static_operands(node))
    ]
