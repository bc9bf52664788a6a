"""Which nodes two graphs have in common."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from npulab.ir import Graph, Node, Value
from npulab.ir.core.graph import fingerprint


@dataclass(frozen=True)
class Changes:
    """Nodes by their places: "removed", "added" or "changed". The others are the same on both sides."""

    before: dict[int, str]
    after: dict[int, str]
    # For each node of the second graph, about where it belongs in the first.
    places: list[int]


def find_changes(before: Graph, after: Graph) -> Changes:
    """A node is the same if it does the same to the same operands, whatever it is called."""
    candidates: dict[Any, dict[str, int]] = defaultdict(dict)
    for at, node in enumerate(before.nodes):
        candidates[_key(node, {})][node.name] = at
    by_name = {node.name: at for at, node in enumerate(before.nodes)}
    names = {node.name for node in after.nodes}
    renamed: dict[str, str] = {}
    old, new = dict.fromkeys(range(len(before.nodes)), "removed"), {}
    places = [0]
    for at, node in enumerate(after.nodes):
        alike = candidates.get(_key(node, renamed), {})
        own = [node.name] if node.name in alike else (name for name in alike if name not in names)
        twin = next((name for name in own if _same_constants(before.nodes[alike[name]], node)), None)
        if twin is not None:
            places.append(alike.pop(twin))
            del old[places[-1]]
            renamed |= {mine.name: its.name for mine, its in zip(node.outputs, before.nodes[places[-1]].outputs)}
        elif by_name.get(node.name) in old:
            places.append(by_name[node.name])
            old[places[-1]] = new[at] = "changed"
        else:
            made = (before.producers.get(value.name) for value in node.outputs)
            places.append(next((by_name[maker.name] for maker in made if maker), places[-1]))
            new[at] = "added"
    return Changes(old, new, places[1:])


def _key(node: Node, renamed: dict[str, str]) -> Any:
    def operand(value: Value | None) -> Any:
        if value and value.identity:
            return value.identity
        if value is None or value.data is None:
            return value and renamed.get(value.name, value.name)
        return value.type, value.data.flat[:8].tobytes()

    results = tuple((value.type, fingerprint(value.marks)) for value in node.outputs)
    return node.op, tuple(map(operand, node.inputs)), results, fingerprint((node.attrs, node.marks)), node.after


def _same_constants(first: Node, second: Node) -> bool:
    pairs = zip(first.operands, second.operands)
    return all(a.data is b.data or fingerprint(a.data) == fingerprint(b.data) for a, b in pairs)
