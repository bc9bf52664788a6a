"""What the box of a node, of a folded layer and of a tensor says, and which edges join them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from npulab.ir import OPS, Graph, Node, Trait, Value, has_trait
from npulab.ir.core import marks
from npulab.ir.core.graph import fingerprint
from npulab.ir.core.printer import print_node
from npulab.ir.dims import spell
from npulab.viz.folding import Group
from npulab.viz.svg import Box, Panel, clip

_WIDTH, _NAME = 44, 22  # in characters
_LINES = 3
_MOST_PORTS = 8
_NEUTRAL = {"strides": 1, "dilations": 1, "pads": 0}
_STYLES = {Trait.MATMUL: "cube", Trait.CONVOLUTION: "cube", Trait.REDUCTION: "reduction"}


def panel(graph: Graph, groups: Sequence[Group], title: str, finish: Callable[[Group, Box], Box]) -> Panel:
    """The groups, with a port for what enters them or leaves. `finish` has the last word on each group's box."""
    nodes = [[graph.nodes[at] for at in group.members] for group in groups]
    home = {node.name: at for at, held in enumerate(nodes) for node in held}
    made = {value.name: at for at, held in enumerate(nodes) for node in held for value in node.outputs}
    is_whole, results = len(home) == len(graph.nodes), {value.name for value in graph.outputs}
    entering: dict[str, set[int]] = {value.name: set() for value in graph.inputs if is_whole}
    leaving: dict[str, set[int]] = {}
    edges: dict[tuple[int, int], bool] = {}
    boxes = []
    for at, (group, held) in enumerate(zip(groups, nodes)):
        edges |= {(home[name], at): True for node in held for name in node.after if name in home}
        for value in (value for node in held for value in node.operands if not value.is_constant):
            if value.name in made:
                edges[made[value.name], at] = False
            else:
                entering.setdefault(value.name, set()).add(at)
        given = []
        for value in (value for node in held for value in node.outputs):
            readers = {home.get(reader.name) for reader in graph.consumers[value.name]}
            if value.name in results or None in readers:
                leaving[value.name] = {at}
            if value.name in results or readers - {at}:
                given.append(value)
        boxes.append(finish(group, node_box(held[0]) if len(held) == 1 else _folded_box(group, held, given)))
    if is_whole:
        leaving |= {value.name: set() for value in graph.outputs if value.name not in made}
    met = (value for held in nodes for node in held for value in (*node.operands, *node.outputs))
    known = {value.name: value for value in (*graph.inputs, *graph.outputs, *met)}
    before, after = _bundles(entering), _bundles(leaving)
    first, last = len(before), len(before) + len(boxes)
    links = {(first + a, first + b): waits for (a, b), waits in edges.items() if a < b}
    links |= {(port, first + at): False for port, (_, ends) in enumerate(before) for at in ends}
    links |= {(first + at, last + port): False for port, (_, ends) in enumerate(after) for at in ends}
    ports = {name: port for port, (names, _) in enumerate(before) for name in names}
    links |= {(ports[n], last + port): False for port, (names, _) in enumerate(after) for n in names if n in ports}

    def source(name: str) -> str:
        return f"from {graph.producers[name].op}" if name in graph.producers else "input"

    def target(name: str) -> str:
        return "output" if name in results else f"to {next(n.op for n in graph.consumers[name] if n.name not in home)}"

    above = [_port_box(source(names[0]), [known[name] for name in names], True) for names, _ in before]
    below = [_port_box(target(names[0]), [known[name] for name in names], not ends) for names, ends in after]
    return Panel(title, [*above, *boxes, *below], links)


def _bundles(ports: dict[str, set[int]]) -> list[tuple[list[str], frozenset[int]]]:
    """Where there are many, tensors that meet the same boxes share a port."""
    shared: dict[tuple[str, frozenset[int]], list[str]] = defaultdict(list)
    for name, ends in ports.items():
        shared[name if len(ports) <= _MOST_PORTS else "", frozenset(ends)].append(name)
    return [(names, ends) for (_, ends), names in shared.items()]


def node_box(node: Node) -> Box:
    constants = [_constant(value) for value in node.operands if value.is_constant]
    bodies = [_census(inner for inner in body.walk() if _does_work(inner)) for body in node.subgraphs.values()]
    details = [clip(line, _WIDTH) for line in (", ".join(constants), _attributes(node), *bodies[:_LINES]) if line]
    is_free = bool(node.marks.get(marks.NO_TASK))
    by_trait = next((style for trait, style in _STYLES.items() if has_trait(node, trait)), "plain")
    return Box(
        title=clip(node.op, 32),
        aside="" if node.name == node.op.lower() else clip(node.name.removesuffix(f"/{node.op}"), _NAME, True),
        details=(*details, *["no task"] * is_free),
        results=_types(node.outputs),
        style="no task" if is_free else "kernel" if node.subgraphs else by_trait,
        tooltip=print_node(node),
    )


def _folded_box(group: Group, nodes: Sequence[Node], given: Sequence[Value]) -> Box:
    title = clip(group.layer, 36, True) or f"nodes {group.span}"
    aside = f"nodes {group.span}" if group.layer else ""
    tooltip = f"{group.layer or title}: {_census(nodes)}"
    details = (clip(f"{len(nodes)} nodes: {_census(nodes)}", _WIDTH + 8),)
    return Box(title, aside, details, _types(given[::-1], 2), "folded", tooltip)


def _port_box(role: str, values: Sequence[Value], with_type: bool) -> Box:
    more = f" and {len(values) - 1} more" * (len(values) > 1)
    types = _types(values[:1]) if with_type else ()
    tooltip = ", ".join(map(repr, values[:20]))
    return Box(clip(values[0].name, _NAME, True) + more, clip(role, _NAME), (), types, "port", tooltip)


def _does_work(node: Node) -> bool:
    return node.op.rpartition(".")[2] not in ("Load", "Store", "Output", "Scalar", "Broadcast", "Alloc", "View", "Loop")


def _census(nodes: Iterable[Node]) -> str:
    """The ops by number, but with the products first: they say most about a layer."""
    listed = list(nodes)
    heavy = {node.op for node in listed if has_trait(node, Trait.MATMUL) or has_trait(node, Trait.CONVOLUTION)}
    counts = sorted(Counter(node.op for node in listed).most_common(), key=lambda pair: pair[0] not in heavy)
    return ", ".join(
        f"{count} " * (count > 1) + op.removeprefix("kernel.").removeprefix("tile.") for op, count in counts
    )


def _types(values: Sequence[Value], most: int = _LINES) -> tuple[str, ...]:
    lines = [clip(_type(value), 64) for value in values[:most]]
    if len(values) > most:
        lines[-1] += f" and {len(values) - most} more"
    return tuple(lines)


def _type(value: Value) -> str:
    # Inside a fused kernel a tensor has repeats in place of a shape.
    shape = value.marks.get("repeats") if value.shape is None else value.shape
    offset = f" @{value.marks[marks.OFFSET]}" if marks.OFFSET in value.marks else ""
    return f"{value.dtype.name}{spell(shape)}{_layout(value)}{offset}"


def _layout(value: Value) -> str:
    return "" if value.type.format == "ND" else f" {value.type.format}"


def _constant(value: Value) -> str:
    is_small = value.data is not None and value.data.ndim < 2 and value.data.size <= 6
    return f"const {_item(value.data)}" if is_small else f"weight{spell(value.shape)}{_layout(value)}"


def _attributes(node: Node) -> str:
    declared = OPS[node.op].attributes if node.op in OPS else {}

    def is_plain(name: str, item: Any) -> bool:
        default = declared[name].default if name in declared else None
        if name in _NEUTRAL and isinstance(item, tuple):
            return set(item) <= {_NEUTRAL[name]}
        if isinstance(item, Graph | Mapping) or (name == "kernel_shape" and has_trait(node, Trait.CONVOLUTION)):
            return True
        return bool(item == default if isinstance(item, float) else fingerprint(item) == fingerprint(default))

    return " ".join(f"{name}={_item(item)}" for name, item in node.attrs.items() if not is_plain(name, item))


def _item(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return _item(item.tolist()) if item.size <= 6 else f"array{spell(item.shape)}"
    if isinstance(item, tuple | list):
        return f"[{','.join(map(_item, item))}]"
    return f"{item:.6g}" if isinstance(item, float) else str(item)
