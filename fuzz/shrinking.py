"""Cuts down the graph that a pass is given, for as long as the pass still fails on it.

The checker's reducer cuts a pair. This gives what it cannot: an input that sets the pass off, also where it crashes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from npulab.ir import Graph, GraphBuilder, Node, SymDim, Value
from npulab.ir.core.marks import OPSET
from npulab.support.errors import InputError, NpulabError

# A long graph is tried at this many places a round, so that it shrinks by whole stretches first.
_PLACES = 12


def shrink(graph: Graph, still_fails: Callable[[Graph], bool], attempts: int) -> Graph:
    tried = {graph.digest}
    while True:
        for candidate in _smaller(graph):
            if candidate.digest in tried:
                continue
            if len(tried) > attempts:
                return graph
            tried.add(candidate.digest)
            if still_fails(candidate):
                graph = candidate
                break
        else:
            return graph


def _smaller(graph: Graph) -> Iterator[Graph]:
    """The boldest cuts come first: an earlier end, a later start, and then single nodes."""
    nodes, cut = graph.nodes, partial(_rebuilt, graph)
    places = range(0, len(nodes), max(len(nodes) // _PLACES, 1))
    cuts = [partial(cut, [nodes[at].outputs[0]]) for at in places]
    cuts += [partial(cut, [v for v in graph.outputs if v is not dropped]) for dropped in graph.outputs[:_PLACES]]
    cuts += [partial(cut, graph.outputs, nodes[: at + 1]) for at in reversed(places)]
    cuts += [partial(cut, graph.outputs, [nodes[at]]) for at in reversed(places)]
    cuts += [partial(cut, graph.outputs, (), {nodes[at]: value}) for at in places for value in _stand_ins(nodes[at])]
    for each in cuts:
        with suppress(NpulabError):
            candidate = each()
            if candidate.nodes and _size(candidate) < _size(graph):
                yield candidate


def _size(graph: Graph) -> tuple[int, int]:
    return len(graph.nodes), len(graph.inputs) + len(graph.outputs)


def _stand_ins(node: Node) -> list[Value]:
    return [value for value in node.operands if len(node.outputs) == 1 and value.type == node.output.type][:1]


def _rebuilt(
    graph: Graph, outputs: Sequence[Value], fed: Collection[Node] = (), skipped: Mapping[Node, Value] | None = None
) -> Graph:
    """What `outputs` need, where the results of `fed` nodes are inputs and `skipped` nodes hand an operand on."""
    skipped = skipped or {}
    needed, kept = {value.name for value in outputs}, []
    new_inputs: list[Value] = []
    for node in reversed(graph.nodes):
        wanted = [value for value in node.outputs if value.name in needed]
        if node in fed and all(map(_can_be_fed, wanted)):
            new_inputs[:0] = wanted
        elif wanted:
            kept.append(node)
            needed.update(value.name for value in ([skipped[node]] if node in skipped else node.operands))
    if not kept:
        raise InputError("nothing is left")
    builder = GraphBuilder(graph.name, graph.level)
    values = dict(graph.constants)
    builder.value_names.taken.update(values)
    for value in (*graph.inputs, *new_inputs):
        if value.name in needed:
            values[value.name] = builder.input(value.name, value.dtype, value.shape, value.type.format)
    for node in reversed(kept):
        names = [value.name for value in node.outputs]
        if node in skipped:
            values[names[0]] = values[skipped[node].name]
        else:
            operands = [value and values[value.name] for value in node.inputs]
            values |= zip(names, builder.add(node.op, operands, node.attrs, name=node.name, outputs=names).outputs)
    smaller = builder.build(*(values[value.name] for value in outputs))
    return replace(smaller, marks={OPSET: graph.marks[OPSET]} if OPSET in graph.marks else {})


def _can_be_fed(value: Value) -> bool:
    """Computed sizes must stay, since random ones would fit nothing."""
    return (
        value.elements is None
        and value.shape is not None
        and all(isinstance(size, int) or (isinstance(size, SymDim) and size.is_symbol) for size in value.shape)
    )
