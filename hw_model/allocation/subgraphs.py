"""The graphs that If, Loop and Scan hold, with static shapes, and how often each runs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from npulab.hw_model.allocation.sizes import settle
from npulab.ir import Graph, Node, Value
from npulab.ir.ops.control import BRANCHES, CONTROL_OPS, decided, runs_every_trip, with_typed_bodies
from npulab.support.errors import ShapeError


@dataclass(frozen=True)
class Body:
    name: str  # the attribute that holds it
    graph: Graph
    assumed: frozenset[str]
    handed: dict[str, Value]  # for each input that is the same in every run, the node's operand
    runs: int
    doubt: str  # what was assumed, where the data decide how often it runs


def bodies(node: Node) -> list[Body]:
    """The node's operands must have static shapes."""
    if node.op not in CONTROL_OPS:
        return []
    with suppress(ShapeError):  # an assumed shape need not suit the body
        node = with_typed_bodies(node)
    found = []
    for name, graph in node.subgraphs.items():
        # A body's last inputs stand for the node's last operands.
        pairs = list(
            zip(graph.inputs, node.inputs[-len(graph.inputs) :] if node.op == "If" else (*node.inputs, None, None))
        )
        types = [outer.type if outer and outer.type.agrees_with(inner.type) else inner.type for inner, outer in pairs]
        fixed = pairs[len(pairs) - node.attrs.get("num_captures", len(pairs)) :]
        handed = {inner.name: outer for inner, outer in fixed if outer}
        try:
            static, assumed = settle(graph, types)
        except ShapeError:  # a branch need not suit shapes for which it is not taken
            static, assumed = settle(graph, [value.type for value in graph.inputs])
        found.append(Body(name, static, assumed, handed, *_runs(node, name)))
    return found


def _runs(node: Node, name: str) -> tuple[int, str]:
    if node.op == "If":
        taken = decided(node.operands[0])
        return (1, "the dearer branch is counted") if taken is None else (int(name == BRANCHES[not taken]), "")
    if node.op == "Scan":
        sequence = node.operands[-1 - node.attrs["num_captures"]]
        return sequence.type.static_shape[(node.attrs["scan_input_axes"] or (0,))[-1]], ""
    trips, condition = (*node.inputs, None, None)[:2]
    count = trips.elements[0] if trips and trips.elements else None
    if condition and decided(condition) is False:
        return 0, ""
    if isinstance(count, int) and runs_every_trip(condition, node.attrs["body"]):
        return max(count, 0), ""
    # Exporters write a while loop with a limit that is never reached.
    if isinstance(count, int) and count < 2**31 - 1:
        return max(count, 0), f"it is counted at its limit of {count} trips"
    return 1, "one trip is counted"
