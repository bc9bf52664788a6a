"""Which nodes of the user's model a node stands for, after passes have fused, folded and merged them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from npulab.ir import Graph, Node, Value
from npulab.ir.core.dtypes import FLOAT32
from npulab.ir.core.graph import fingerprint
from npulab.passes.graph.common_subexpressions import operand_identity
from npulab.passes.precision.dataflow import Dataflow, with_bodies


class Origins:
    """A rewrite hands on the names of the last node and value that it replaces. What it absorbed lies between that
    node and the values whose names are still there.
    """

    def __init__(self, original: Graph, flow: Dataflow) -> None:
        self._flow = flow
        self._places = {node.name: (node, graph) for graph in with_bodies(original) for node in graph.nodes}
        self._surviving = {name for graph in with_bodies(flow.graph) for name in graph.values}
        # Each node, and those that compute the same: one of them may have been left for all.
        self._equals: dict[Node, list[Node]] = {}
        for graph in with_bodies(original):
            self._find_equals(graph)

    def of(self, node: Node) -> tuple[str, ...]:
        pending = self._anchors(node)
        found: dict[Node, None] = {}
        for each, graph in pending:
            if each not in found:
                found[each] = None
                pending += [(equal, graph) for equal in self._equals[each]]
                makers = (graph.producers.get(v.name) for v in each.operands if v.dtype == FLOAT32)
                pending += [(maker, graph) for maker in makers if maker and not self._survives(maker)]
        return tuple(each.name for each in reversed(found))

    def _anchors(self, node: Node) -> list[tuple[Node, Graph]]:
        """The node that it replaced, and the one that it is a copy of. A new one belongs with its reader."""
        while True:
            if names := [name for name in (node.name, node.origin and node.origin.node) if name in self._places]:
                return [self._places[name] for name in names]
            readers = [reader for value in node.outputs for reader in self._flow.readers.get(value, ())]
            if not readers:
                return []
            node = readers[0]

    def _survives(self, maker: Node) -> bool:
        return any(value.name in self._surviving for equal in self._equals[maker] for value in equal.outputs)

    def _find_equals(self, graph: Graph) -> None:
        groups: dict[Hashable, list[Node]] = defaultdict(list)
        first: dict[str, Value] = {}
        for node in graph.nodes:
            operands = tuple(value and operand_identity(first.get(value.name, value)) for value in node.inputs)
            equals = self._equals[node] = groups[node.op, operands, fingerprint(node.attrs)]
            equals.append(node)
            first |= {value.name: same for value, same in zip(node.outputs, equals[0].outputs)}
