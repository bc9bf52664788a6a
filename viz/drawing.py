"""Draws one graph."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from npulab.ir import Graph
from npulab.support.errors import InputError
from npulab.viz.boxes import panel
from npulab.viz.folding import Group, Layers
from npulab.viz.page import section, text
from npulab.viz.picture import Picture
from npulab.viz.svg import Box, Panel, clip, render

LIMIT = 64
# On a page: how many boxes an opened layer may have, and how many the whole page.
_SECTION_BOXES, _PAGE_BOXES = 250, 12_000


@dataclass(frozen=True)
class Part:
    layers: Layers
    members: Sequence[int]
    title: str


def draw(graph: Graph, layer: str | None = None, *, limit: int = LIMIT) -> Picture:
    """A graph with its shapes. Past `limit` nodes it folds by layer.

    `layer` opens a part: a layer such as "layers.3", a span of nodes such as "120:180", or a node that holds a graph.
    """
    require_graph(graph, "draw")
    require_limit(limit)
    part = choose_part(graph, layer)
    groups = part.layers.fold(part.members, limit)
    folded = [group for group in groups if len(group.members) > 1]
    hints = [
        f'Folded. Open a part by its name or nodes: layer="{each.span}".' for each in folded[len(folded) // 2 :][:1]
    ]
    drawn = panel(part.layers.graph, groups, part.title, lambda _, box: box)
    return Picture(part.title, render([drawn], hints), lambda: _page_parts(part, limit))


def require_graph(graph: object, caller: str) -> None:
    if not isinstance(graph, Graph):
        raise InputError(f"{caller} takes a Graph, as npulab.load gives, not {type(graph).__name__}")


def require_limit(limit: object) -> None:
    if not isinstance(limit, int) or limit < 1:
        raise InputError(f"limit must be a whole number of at least 1, not {limit!r}")


def _whole(graph: Graph, name: str) -> Part:
    level = "" if graph.level == "graph" else f" at the {graph.level} level"
    return Part(Layers(graph), range(len(graph.nodes)), f"{clip(name, 60, True)}: {count_nodes(graph.nodes)}{level}")


def count_nodes(nodes: Sequence[object]) -> str:
    return f"{len(nodes):,} node{'s' * (len(nodes) != 1)}"


def choose_part(graph: Graph, layer: str | None) -> Part:
    if layer is None:
        return _whole(graph, graph.name)
    if not isinstance(layer, str):
        raise InputError(f"layer is a name or a span such as '0:40', not {layer!r}")
    for node in graph.walk():
        for name, body in node.subgraphs.items():
            if layer in (node.name, f"{node.name}/{name}"):
                return _whole(body, f"{node.name}/{name}")
    layers = Layers(graph)
    members = layers.select(layer)
    return Part(layers, members, f"{clip(graph.name, 30)}, {clip(layer, 50, True)}: {count_nodes(members)}")


def _page_parts(top: Part, limit: int) -> list[str]:
    """The picture, and under it a closed section for each box that holds more."""
    waiting: deque[tuple[str, Part]] = deque()
    room, count, left_out = _PAGE_BOXES, 0, 0

    def link(part: Part, group: Group, box: Box) -> Box:
        nonlocal room, count, left_out
        if len(group.members) > 1:
            name = group.layer or f"nodes {group.span}"
            inner = [Part(part.layers, group.members, f"{clip(name, 80, True)}: {count_nodes(group.members)}")]
        else:
            node = part.layers.graph.nodes[group.members[0]]
            inner = [_whole(body, f"{node.name}/{name}") for name, body in node.subgraphs.items()]
        for each in inner:
            if room <= 0:
                left_out += 1
                continue
            room, count = room - min(len(each.members), _SECTION_BOXES) - 2, count + 1
            waiting.append((f"part-{count}", each))
            box = replace(box, link=box.link or f"part-{count}")
        return box

    def linked(part: Part, most: int) -> Panel:
        groups = part.layers.fold(part.members, most)
        return panel(part.layers.graph, groups, part.title, lambda group, box: link(part, group, box))

    first = linked(top, limit)
    parts = [render([first], ["Click a folded layer, or a node that holds a graph, to open it."] * bool(waiting))]
    while waiting:
        anchor, part = waiting.popleft()
        parts.append(section(anchor, text(part.title), render([linked(part, max(limit, _SECTION_BOXES))])))
    if left_out:
        parts.append(f"<p>The page is full, so {left_out:,} parts do not open. Draw one by itself, as a layer.</p>")
    return parts
