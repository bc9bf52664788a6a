"""Traces the constants without data of two graphs back to the weights that both start from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from npulab.equiv.levels.holders import spelled_out
from npulab.ir import Emitter, Graph, Node, Trait, Value, has_trait
from npulab.ir.analysis.inference import map_values
from npulab.ir.analysis.order import without_dead_nodes
from npulab.ir.analysis.weights import is_weight, lacking_data
from npulab.ir.build.inlining import splice
from npulab.ir.core.graph import fingerprint
from npulab.ir.core.layout import layout_of
from npulab.ir.core.marks import OFFSET, RECIPE


def from_sources(graph: Graph) -> Graph:
    """The graph spelled out, without its memory plan, and with the nodes back that were folded into constants."""
    graph = without_dead_nodes(spelled_out(_unfolded(spelled_out(graph))))
    return everywhere(graph, _without_offset)


def _without_offset(value: Value) -> Value:
    return replace(value, marks={k: v for k, v in value.marks.items() if k != OFFSET}) if value.marks else value


def everywhere(graph: Graph, change: Callable[[Value], Value]) -> Graph:
    """`map_values`, in branches and loops too."""
    return map_values(_in_bodies(graph, lambda body: everywhere(body, change)), change)


def _in_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    def changed(node: Node) -> Node:
        return replace(node, attrs={**node.attrs, **{name: change(body) for name, body in node.subgraphs.items()}})

    return replace(graph, nodes=tuple(changed(n) if has_trait(n, Trait.CONTROL) else n for n in graph.nodes))


def _unfolded(graph: Graph) -> Graph:
    graph = _in_bodies(graph, _unfolded)
    emitter, made = Emitter(graph.values, [node.name for node in graph.nodes]), {}
    for name, constant in graph.constants.items():
        recipe = constant.marks.get(RECIPE) if constant.identity else None
        if isinstance(recipe, Graph) and not recipe.inputs and list(map(_kind, recipe.outputs)) == [_kind(constant)]:
            made[name] = Value(name, constant.type)
            splice(Node(emitter.node_names.fresh(name), "Constant", (), (made[name],)), _unfolded(recipe), emitter)
    if not made:
        return graph
    graph = map_values(graph, lambda value: made.get(value.name, value))
    return replace(graph, nodes=(*emitter.nodes, *graph.nodes))


def _kind(value: Value) -> object:
    """All that gives a constant's bytes their meaning."""
    layout = layout_of(value.type)
    return value.dtype, value.shape, layout and (layout, value.type.origin_shape, value.type.origin_format)


def _weight(value: Value) -> object:
    return value.identity, _kind(value)


def unknown_weight(before: Graph, after: Graph) -> str | None:
    """Says so where nothing ties a weight of the second graph to the first graph's. It may or may not be right."""
    known = {_weight(value): value.name for value in lacking_data(before)}
    if stranger := next((value for value in lacking_data(after) if _weight(value) not in known), None):
        return (
            f"{stranger.name!r} has no data, and is neither a weight of the first graph nor computed from those; "
            "two loads share no such weights, so make the second graph from the first"
        )
    emptied = {name for name, value in before.constants.items() if value.identity and is_weight(value.type)}
    if filled := next(
        (name for name in emptied if name in after.constants and not after.constants[name].identity), None
    ):
        return f"{filled!r} has data in the second graph alone"
    return None


def numbered(before: Graph, after: Graph) -> tuple[Graph, Graph]:
    """Each weight known by its place in the first graph, so that the same seed makes up the same numbers."""
    places = {key: str(place) for place, key in enumerate(dict.fromkeys(map(_weight, lacking_data(before))))}

    def renamed(value: Value) -> Value:
        return replace(value, identity=places.get(_weight(value), value.identity)) if value.identity else value

    return everywhere(before, renamed), everywhere(after, renamed)


def dequantized(before: Graph, after: Graph) -> tuple[Graph, Graph]:
    """Where both graphs only ever dequantize a weight, and alike, what that gives is taken for the weight."""

    def reading(node: Node) -> object:
        if node.op != "DequantizeLinear" or not all(value.is_constant for value in node.operands):
            return None
        return fingerprint(node.attrs), *(value.identity or fingerprint(value.data) for value in node.operands)

    readings: dict[str | None, set[object]] = defaultdict(set)
    for graph in (before, after):
        for value in graph.outputs:
            readings[value.identity].add(None)
        for node in graph.nodes:
            for value in node.operands:
                readings[value.identity].add(reading(node))
            for value in (value for body in node.subgraphs.values() for value in lacking_data(body)):
                readings[value.identity].add(None)

    def is_only_reading(node: Node) -> bool:
        sources = [value.identity for value in node.operands if value.identity]
        return bool(reading(node) and node.operands[0].identity) and all(len(readings[each]) == 1 for each in sources)

    def collapsed(graph: Graph) -> Graph:
        gone = {node.output.name: node.operands[0].identity for node in graph.nodes if is_only_reading(node)}
        graph = map_values(graph, lambda v: replace(v, identity=gone[v.name]) if v.name in gone else v)
        return replace(graph, nodes=tuple(node for node in graph.nodes if node.output.name not in gone))

    return collapsed(before), collapsed(after)
