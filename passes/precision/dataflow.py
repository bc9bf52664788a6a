"""Who makes and who reads each float32 value, through branches and loops too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from npulab.ir import OPS, Array, DType, Graph, Node, Trait, Value, has_trait
from npulab.ir.analysis.inference import map_values
from npulab.ir.build.inlining import inlined
from npulab.ir.core.dtypes import FLOAT32
from npulab.ir.core.marks import ONNX
from npulab.passes.precision import tuning
from npulab.passes.precision.retyping import narrowed_node, narrowed_positions, takes_any_float
from npulab.passes.rewrite import map_subgraphs
from npulab.support.errors import NpulabError

# What is narrowed or kept as a whole: a node, or the storage of a weight. A branch or a loop stands for the values that
# it carries and gives, and the nodes in its bodies for themselves.
Site: TypeAlias = Node | Value

# The ops of which each result element comes from one element of each operand.
LOCAL = Trait.ELEMENTWISE | Trait.MOVEMENT | Trait.VIEW


class Dataflow:
    """`graph` is a copy in which each node and value is an object of its own, so that they serve as keys."""

    def __init__(self, graph: Graph, dtype: DType) -> None:
        self.graph, self.dtype = _unshared(inlined(graph, _is_function)), dtype
        self.nodes: list[Node] = []
        self.makers: dict[Value, Node] = {}
        # For each node that has a precision to choose, the values that go with it.
        self.reads: dict[Node, list[Value]] = {}
        self.gives: dict[Node, list[Value]] = {}
        # The nodes that need a value in their own precision, and the values that some node needs as they are.
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        self.needed_wide: set[Value] = set()
        # Each node as it would be if narrowed. One that cannot be is missing.
        self.narrowed: dict[Node, Node] = {}
        self._captured: dict[Value, Value] = {}
        self._add(self.graph)
        self.weights = [
            value
            for value in self.readers
            if value.data is not None and value.data.ndim > 1 and value.data.size >= tuning.LEAST_WEIGHT_SIZE
            if value not in self.needed_wide and value not in self.graph.outputs
        ]

    def source(self, value: Value) -> Value:
        """The value itself, or the one outside that a body has captured."""
        return self._captured.get(value, value)

    def floats_read(self, node: Node) -> list[Value]:
        if has_trait(node, Trait.CONTROL):
            return self.reads.get(node, [])
        return [self.source(value) for value in node.operands if value.dtype == FLOAT32]

    def behind(self, values: Iterable[Value], follow: Callable[[Node], Iterable[Value]]) -> set[Value]:
        """The values and those that lead to them. `follow` gives the operands of a node by which the way goes on."""
        found, pending = set(), list(values)
        while pending:
            if (value := self.source(pending.pop())) not in found:
                found.add(value)
                pending += follow(self.makers[value]) if value in self.makers else ()
        return found

    def constants(self) -> Iterator[tuple[Site, Value, Array]]:
        """Each float32 constant, and each node that fills a tensor with one: the site, its value and the numbers."""
        yield from ((value, value, value.data) for value in list(self.readers) if value.data is not None)
        for node in self.nodes:
            if isinstance(fill := node.attrs.get("value"), np.ndarray) and has_trait(node, Trait.FILL):
                yield from [(node, node.output, fill)] * (fill.dtype == FLOAT32)

    def _add(self, graph: Graph) -> None:
        for node in graph.nodes:
            reads, gives = self._holder(node) if has_trait(node, Trait.CONTROL) else self._plain(node)
            self.nodes.append(node)
            self.makers |= dict.fromkeys((*node.outputs, *gives), node)
            if reads or gives:
                self.reads[node], self.gives[node] = list(dict.fromkeys(map(self.source, reads))), gives
                for value in self.reads[node]:
                    self.readers[value].append(node)

    def _plain(self, node: Node) -> tuple[list[Value], list[Value]]:
        if takes_any_float(node) or all(value.dtype != FLOAT32 for value in (*node.operands, *node.outputs)):
            return [], []
        positions = narrowed_positions(node)
        reads = [value for at, value in enumerate(node.inputs) if value and at in positions]
        self.needed_wide.update(self.source(v) for at, v in enumerate(node.inputs) if v and at not in positions)
        gives = [value for value in node.outputs if value.dtype == FLOAT32]
        try:
            narrowed = narrowed_node(node, self.dtype)
        except NpulabError:
            return reads, gives
        if not (changed := [old for old, new in zip(node.outputs, narrowed.outputs) if old is not new]) and not reads:
            return reads, gives
        self.narrowed[node] = narrowed
        return reads, changed

    def _holder(self, node: Node) -> tuple[list[Value], list[Value]]:
        count = capture_count(node)
        captures = node.inputs[len(node.inputs) - count :]
        reads, gives = [value for value in node.inputs[: len(node.inputs) - count] if value], list(node.outputs)
        for body in node.subgraphs.values():
            own = len(body.inputs) - count
            self._captured |= {inner: self.source(outer) for inner, outer in zip(body.inputs[own:], captures) if outer}
            self._add(body)
            reads += body.outputs
            gives += body.inputs[:own]
        self.narrowed[node] = node
        return [value for value in reads if value.dtype == FLOAT32], [v for v in gives if v.dtype == FLOAT32]


def capture_count(holder: Node) -> int:
    return len(holder.inputs) - 1 if holder.op == "If" else int(holder.attrs["num_captures"])


def with_bodies(graph: Graph) -> Iterator[Graph]:
    """The graph and its branches and loop bodies. What is inside a fused op is the op's own affair."""
    yield graph
    for node in graph.nodes:
        for body in node.subgraphs.values() if has_trait(node, Trait.CONTROL) else ():
            yield from with_bodies(body)


def _is_function(node: Node) -> bool:
    """A model's own function may hold a whole layer, of which one node overflows."""
    assert node.decomposition is not None
    return node.op not in OPS and bool(node.decomposition.marks.get(ONNX, {}).get("domain"))


def _unshared(graph: Graph) -> Graph:
    return map_subgraphs(map_values(graph, replace), _unshared)
