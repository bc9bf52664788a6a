"""Finds its way round ONNX's messages: domains, subgraphs, and the order in which nodes run."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Iterator, Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto

from npulab.support.errors import GraphError

Key = tuple[str, str, str]


def domain_of(holder: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if holder.domain == "ai.onnx" else holder.domain


def opsets_of(holder: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in holder.opset_import}


def key_of(node: NodeProto) -> Key:
    return domain_of(node), node.op_type, node.overload


def defined_names(graph: GraphProto) -> set[str]:
    names = {name for node in graph.node for name in node.output}
    names.update(info.name for info in graph.input)
    names.update(tensor.name for tensor in graph.initializer)
    return names.union(sparse.values.name for sparse in graph.sparse_initializer)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def _reads(node: NodeProto) -> list[str]:
    names = list(node.input)
    for graph in subgraphs(node):
        inner = {name for each in graph.node for name in _reads(each)}.union(info.name for info in graph.output)
        names += inner - defined_names(graph)
    return names


def in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """The nodes in running order, as near to the file's as can be."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [[makers[name] for name in _reads(node) if name in makers] for node in nodes]
    if all(other < index for index, others in enumerate(needs) for other in others):
        return nodes
    sorter = graphlib.TopologicalSorter(dict(enumerate(needs)))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = [repr(nodes[index].name or nodes[index].output[0]) for index in error.args[1]]
        raise GraphError(f"node {names[0]} is on a cycle: " + " -> ".join(names[:12])) from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        order.append(nodes[index])
    return order
