"""The graphs that If, Loop and Scan hold, with static shapes, and how often each runs."""

from __future__ import annotations

from dataclasses import dataclass

from npulab.hw_model.sizes import settle
from npulab.ir import Graph, Node, TensorType, Trait, has_trait


@dataclass(frozen=True)
class Body:
    name: str  # the attribute that holds it
    graph: Graph
    assumed: frozenset[str]
    runs: int | None  # None where the data decide


def bodies(node: Node) -> list[Body]:
    if not has_trait(node, Trait.CONTROL):
        return []
    return [Body(name, *settle(graph, _input_types(node, graph)), None) for name, graph in node.subgraphs.items()]


def _input_types(node: Node, graph: Graph) -> list[TensorType]:
    """A graph's last inputs are the node's last operands."""
    operands = [None] * len(graph.inputs) + list(node.inputs)
    pairs = zip(graph.inputs, operands[len(operands) - len(graph.inputs) :])
    return [outer.type if outer and outer.type.agrees_with(inner.type) else inner.type for inner, outer in pairs]
