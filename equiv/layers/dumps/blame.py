"""Reads the judged tensors together: which node is to blame, and which doubts no later tensor clears."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from npulab.equiv.layers.dumps.judging import Judged
from npulab.equiv.layers.rows import Layer, Layers
from npulab.equiv.verdict import Location
from npulab.ir import Graph, Node


@dataclass(frozen=True)
class Blame:
    rows: Layers
    # The place of the first fault, and the nodes that may have caused it.
    location: Location | None
    suspects: tuple[str, ...]
    # The tensors that could not be judged, and that no right tensor was recomputed through.
    doubts: Sequence[Layer]


def blame(graph: Graph, tensors: Sequence[Judged]) -> Blame:
    rows, location, suspects = Layers(), None, tuple[str, ...]()
    # The nodes behind right tensors; and those behind wrong ones, each with the first that it led to.
    cleared: set[Node] = set()
    doubted: dict[Node, str] = {}
    for tensor in tensors:
        row = tensor.row
        if row.verdict == "ok":
            cleared.update(tensor.nodes)
        elif tensor.difference:
            computing = [node for node in tensor.nodes if not _is_plainly_right(node, tensor, cleared)]
            if first := next((doubted[node] for node in computing if node in doubted), None):
                row = replace(row, verdict="follows", note=f"it shares undumped operands with {first}")
            elif location is None:
                location, suspects = _place(graph, tensor, [node for node in computing if node not in cleared])
            doubted = dict.fromkeys(computing, first or row.value) | doubted
        rows.append(row)
    passed = {value.name for node in cleared for value in node.outputs} - {value.name for value in graph.outputs}
    doubts = [
        row for row in rows if row.verdict == "unjudged" or (row.verdict == "drowned" and row.value not in passed)
    ]
    return Blame(rows, location, suspects, doubts)


def _is_plainly_right(node: Node, tensor: Judged, cleared: set[Node]) -> bool:
    """Masks and arithmetic on shapes, which every layer shares."""
    return node in tensor.exact_nodes and (node in cleared or all(each.elements is not None for each in node.outputs))


def _place(graph: Graph, tensor: Judged, uncleared: Sequence[Node]) -> tuple[Location, tuple[str, ...]]:
    own = {node.name: node for node in graph.nodes}

    def holder(node: Node) -> Node:
        """The user's own node, of which this one may be a spelled-out part."""
        return next((own[name] for name in (node.name, node.origin and node.origin.node) if name in own), node)

    if tensor.overflowing:
        node = holder(tensor.overflowing)
        return Location(node.name, node.op, node.output.name, difference=tensor.difference), (node.name,)
    row = tensor.row
    location = Location(row.node or row.value, row.op, row.value, difference=tensor.difference)
    others = dict.fromkeys(name for node in uncleared if (name := holder(node).name) != location.node)
    return location, (*others, location.node)
