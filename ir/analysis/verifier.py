"""Holds a graph to the rules of the IR. Every error names the node."""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn
from weakref import WeakSet

from npulab.ir.analysis.inference import infer
from npulab.ir.analysis.order import find_cycle
from npulab.ir.core.definition import definition_of
from npulab.ir.core.graph import LEVELS, Graph, Node, Value
from npulab.ir.core.layout import verify_layouts
from npulab.ir.core.limits import check_nesting, check_node_count
from npulab.ir.core.marks import WIRING_FAULTS
from npulab.ir.core.types import BLOCKED_FORMATS
from npulab.support.errors import GraphError, InputError, ShapeError

# Graphs cannot change, so one that has passed need not be looked at again.
_SOUND: WeakSet[Graph] = WeakSet()


def verify(graph: Graph, *, verified: Graph | None = None) -> None:
    """Raise GraphError at the first broken rule. Nodes shared with a `verified` graph are not inferred again."""
    if not isinstance(graph, Graph):
        raise InputError(f"expected a graph, not a {type(graph).__name__}; open files with npulab.load")
    if graph not in _SOUND:
        _verify(graph, set(verified.nodes) if verified else set(), 0)
        _SOUND.add(graph)


def _verify(graph: Graph, trusted: set[Node], depth: int) -> None:
    check_nesting(depth)
    check_node_count(len(graph.nodes))
    if graph.level not in LEVELS:
        raise GraphError(f"graph {graph.name!r} has the unknown level {graph.level!r}")
    if faults := graph.marks.get(WIRING_FAULTS):
        raise GraphError("; ".join(faults))
    _verify_edges(graph)
    for node in graph.nodes:
        _verify_level(graph, node)
        if node not in trusted:
            for subgraph in node.subgraphs.values():
                try:
                    _verify(subgraph, trusted, depth + 1)
                except GraphError as error:
                    raise type(error)(f"in {node!r}: {error}") from None
            _verify_types(node)


def _verify_edges(graph: Graph) -> None:
    defined: dict[str, Value] = {}
    makers: dict[str, object] = {}
    ran: set[str] = set()

    def define(value: Value, maker: object) -> None:
        if value.name in defined:
            raise GraphError(f"{maker}: {value.name!r} has a second producer; the first is {makers[value.name]}")
        defined[value.name], makers[value.name] = value, maker

    def read(value: Value, reader: object) -> None:
        if value.is_constant and value.name not in defined:
            if value.data is not None and (value.data.dtype, value.data.shape) != (value.dtype, value.shape):
                raise GraphError(f"{reader}: the constant {value!r} holds other data than its type says")
            define(value, "a constant")
        if value.name not in defined:
            _refuse_early(graph, reader, graph.producers.get(value.name), f"reads {value.name!r}")
        source = defined[value.name]
        if source.data is not value.data or source.identity != value.identity:
            raise GraphError(f"{reader}: two different values are named {value.name!r}")
        if source is not value and (source.type != value.type):
            raise GraphError(f"{reader}: the ends of an edge disagree: it reads {value!r}, made as {source.type}")

    for value in graph.inputs:
        define(value, "a graph input")
    for node in graph.nodes:
        if node.name in ran:
            raise GraphError(f"{node!r}: another node has that name")
        for value in node.operands:
            read(value, node)
        for name in node.after:
            if name not in ran:
                late = next((other for other in graph.nodes if other.name == name), None)
                _refuse_early(graph, node, late, f"waits for {name!r}")
        for value in node.outputs:
            define(value, node)
        ran.add(node.name)
    for value in graph.outputs:
        read(value, "the graph's output")
    if missing := set(graph.after) - ran:
        raise GraphError(f"the graph's end waits for {min(missing)!r}, which nothing makes")


def _refuse_early(graph: Graph, reader: object, maker: Node | None, need: str) -> NoReturn:
    if maker is None:
        raise GraphError(f"{reader}: it {need}, which nothing makes")
    if cycle := find_cycle(graph.nodes):
        raise GraphError(f"{cycle[0]!r} is on a cycle: " + " -> ".join(repr(node.name) for node in [*cycle, cycle[0]]))
    raise GraphError(f"{reader}: it {need} before {maker!r} has run")


def _verify_level(graph: Graph, node: Node) -> None:
    record = definition_of(node)
    if record and LEVELS.index(record.level) > LEVELS.index(graph.level):
        raise GraphError(f"{node!r}: it belongs to the {record.level} level, not the {graph.level} level")
    if graph.level == "graph" and record:
        for value in (*node.operands, *node.outputs):
            if value.type.format in BLOCKED_FORMATS:
                raise GraphError(f"{node!r}: {value.type.format} belongs to the device level, not the graph level")


def _verify_types(node: Node) -> None:
    if (record := definition_of(node)) is None:
        return
    try:
        attrs = record.read_attrs(node.attrs)
    except ShapeError as error:
        raise ShapeError(f"{node!r}: {error}") from None
    if missing := attrs.keys() - node.attrs.keys():
        raise GraphError(f"{node!r}: the attribute {min(missing)!r} is not filled in; make nodes with a builder")
    origins = [
        value and (replace(value, type=value.type.origin) if value.type.origin else value) for value in node.inputs
    ]
    inferred = infer(node.name, node.op, origins, attrs)
    fewest = record.outputs or len(inferred)
    if not fewest <= len(node.outputs) <= len(inferred):
        raise GraphError(f"{node!r}: it has {len(node.outputs)} outputs, but the op gives {len(inferred)}")
    for value, expected in zip(node.outputs, inferred):
        if not (expected.origin or expected).agrees_with(value.type.origin or value.type):
            raise ShapeError(f"{node!r}: its output {value.name!r} is declared {value.type}, but comes out {expected}")
    verify_layouts(node)
