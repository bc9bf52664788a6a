"""Orders nodes by their edges, and drops those that nothing needs."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import replace

from npulab.ir.core.definition import is_opaque
from npulab.ir.core.graph import Graph, Node


def predecessors(nodes: Sequence[Node]) -> list[set[int]]:
    """For each node, the positions of those that must run before it."""
    makers = {value.name: index for index, node in enumerate(nodes) for value in node.outputs}
    positions = {node.name: index for index, node in enumerate(nodes)}
    return [
        {makers[value.name] for value in node.operands if value.name in makers}
        | {positions[name] for name in node.after if name in positions}
        for node in nodes
    ]


def topological(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes in running order, as near to the given one as can be. Those on or behind a cycle come last."""
    waiting = predecessors(nodes)
    followers: list[list[int]] = [[] for _ in nodes]
    for index, earlier in enumerate(waiting):
        for other in earlier:
            followers[other].append(index)
    ready = [index for index, earlier in enumerate(waiting) if not earlier]
    order = []
    while ready:
        order.append(index := heapq.heappop(ready))
        for follower in followers[index]:
            waiting[follower].remove(index)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return tuple(nodes[index] for index in order + [index for index, earlier in enumerate(waiting) if earlier])


def find_cycle(nodes: Sequence[Node]) -> list[Node]:
    """One cycle in running order, or nothing."""
    ordered = topological(nodes)
    earlier = predecessors(ordered)
    stuck = next((index for index, others in enumerate(earlier) if any(other >= index for other in others)), None)
    if stuck is None:
        return []
    path: dict[int, None] = {}
    index = stuck
    while index not in path:
        path[index] = None
        index = max(earlier[index])
    steps = list(path)
    return [ordered[step] for step in reversed(steps[steps.index(index) :])]


def without_dead_nodes(graph: Graph) -> Graph:
    """Keep what the outputs need, the ends of control edges, and opaque nodes, whose effects are unknown."""
    needed = {value.name for value in graph.outputs}
    kept = []
    for node in reversed(graph.nodes):
        if node.name in graph.pinned or is_opaque(node) or any(value.name in needed for value in node.outputs):
            needed.update(value.name for value in node.operands)
            kept.append(node)
    return graph if len(kept) == len(graph.nodes) else replace(graph, nodes=tuple(reversed(kept)))


def lost_control_edge(before: Graph, after: Graph) -> tuple[str, str] | None:
    """Two nodes that a control edge ordered, which are both still there, but no longer ordered."""
    edges = [(source, node.name) for node in before.nodes for source in node.after]
    positions = {node.name: index for index, node in enumerate(after.nodes)} if edges else {}
    earlier = predecessors(after.nodes) if edges else []
    for source, target in edges:
        if source in positions and target in positions:
            reached, latest = set[int](), {positions[target]}
            while latest and positions[source] not in reached:
                latest = {other for index in latest for other in earlier[index] if other >= positions[source]} - reached
                reached |= latest
            if positions[source] not in reached:
                return source, target
    return None
