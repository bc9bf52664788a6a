"""Puts the bodies of decomposed ops in their nodes' places. Every inner op rounds to its dtype, so that is exact."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from npulab.ir.build.builder import Emitter
from npulab.ir.core.definition import Trait, has_trait
from npulab.ir.core.graph import Graph, Node, Origin, Value
from npulab.ir.ops.control import with_typed_bodies


def inlined(graph: Graph, wanted: Callable[[Node], bool] = lambda node: True) -> Graph:
    """The graph without its wanted decomposed nodes, in branches and loops too. Each new node has its `origin`."""
    if not any(node.decomposition and wanted(node) for node in graph.walk()):
        return graph
    emitter = Emitter(graph.values, [node.name for node in graph.nodes])
    for node in graph.nodes:
        if node.decomposition and wanted(node):
            splice(node, inlined(with_typed_bodies(node).subgraphs["decomposition"], wanted), emitter)
        elif has_trait(node, Trait.CONTROL):
            bodies = {name: inlined(body, wanted) for name, body in node.subgraphs.items()}
            emitter.append(node if bodies == node.subgraphs else replace(node, attrs={**node.attrs, **bodies}))
        else:
            emitter.append(node)
    return replace(graph, nodes=tuple(emitter.nodes))


def splice(holder: Node, body: Graph, emitter: Emitter) -> None:
    """The results stay the holder's own values, and the last node takes its name, so nothing after it changes."""

    def renamed(value: Value) -> Value:
        return replace(value, name=emitter.value_names.fresh(f"{holder.name}/{value.name}"))

    outer = {inner.name: value for inner, value in zip(body.inputs, holder.operands)}
    outer |= {name: renamed(value) for name, value in body.constants.items()}
    results = {inner.name: value for inner, value in zip(body.outputs[::-1], holder.outputs[::-1])}
    nodes = []
    for node in body.nodes:
        outer |= {value.name: results.get(value.name) or renamed(value) for value in node.outputs}
        inputs, outputs = ([value and outer[value.name] for value in ports] for ports in (node.inputs, node.outputs))
        nodes.append(replace(node, inputs=tuple(inputs), outputs=tuple(outputs)))  # type: ignore[arg-type]
    for inner, value in zip(body.outputs, holder.outputs):
        if outer[inner.name] is not value:  # an operand, a constant, or a result that is given twice
            nodes.append(Node(f"{value.name}/result", "Identity", (outer[inner.name],), (value,)))
    names = {node.name: emitter.node_names.fresh(f"{holder.name}/{node.name}") for node in nodes[:-1]}
    for node in nodes:
        after = (*holder.after, *(names[name] for name in node.after))
        origin = Origin(holder.name, holder.op, node.name)
        emitter.append(replace(node, name=names.get(node.name, holder.name), after=after, origin=origin))
