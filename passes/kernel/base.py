"""Passes that rewrite the inside of each fused kernel, on the same driver as those of the graph level."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from npulab.ir import Graph, Node, Value
from npulab.ir.loop_nest.builder import kernel_node, known_op, scalar_attrs, with_scalars
from npulab.ir.loop_nest.nest import BROADCAST, COMPUTE_TYPES, FUSED, SCALAR, LoopNest, Schedule, View
from npulab.passes.base import Context, Pass
from npulab.passes.rewrite import Replacement, Rewriter, map_subgraphs, rewrite


class KernelRewriter:
    """A rule's view of one kernel. `nest` is as it was before the pass; `rw` is the driver over its body."""

    def __init__(self, nest: LoopNest, rw: Rewriter) -> None:
        self.nest = nest
        self.rw = rw
        self.producer = rw.producer
        self.uses = rw.uses

    def op(
        self, op: str, /, *inputs: Any, like: Node, view: View | None = None, name: str | None = None, **attrs: Any
    ) -> Value:
        """Add a kernel op in the loops of the node `like`, and by default with its view. A number becomes a Scalar."""
        op = known_op(op, COMPUTE_TYPES)
        operands = with_scalars(inputs, lambda *number: self.op(SCALAR, like=like, **scalar_attrs(*number)))
        loops = Schedule.of(like)
        wish = name or f"{like.name}/{op.removeprefix('kernel.').lower()}"
        schedule = Schedule.default(op, loops.sched_axes, loops.loop_axis)
        view = View((), (), ()) if op == SCALAR else view or View.of(like.output)
        node = kernel_node(self.rw.node_names.fresh(wish), op, operands, view, schedule, attrs)
        output = replace(node.output, name=self.rw.value_names.fresh(wish))
        return self.rw.append(replace(node, outputs=(output,))).output

    def is_scalar(self, value: Value) -> bool:
        return self.nest.is_scalar(value) or self.producer(value, SCALAR) is not None

    def is_whole(self, value: Value, like: Node) -> bool:
        """Whether the value is a tensor with a buffer, as large as the node's output."""
        return not self.is_scalar(value) and self.nest.view(value).repeats == self.nest.view(like.output).repeats

    def whole(self, value: Value, like: Node) -> Value:
        return value if self.is_whole(value, like) else self.op(BROADCAST, value, like=like)

    def broadcast_chain(self, value: Value) -> Sequence[Node]:
        """The Broadcasts that lead to a value, the last one first."""
        chain = []
        while link := self.producer(value, BROADCAST):
            chain.append(link)
            value = link.operands[0]
        return chain


@dataclass(frozen=True)
class KernelPass(Pass):
    """A pass over every fused kernel. Define `rewrite` for a rule on single nodes, or `transform` for the whole."""

    def rewrite(self, node: Node, k: KernelRewriter) -> Replacement:
        """What takes the place of a node of the body: a value, a changed copy of the node, or None to leave it."""
        raise NotImplementedError(f"{type(self).__name__} must define rewrite or transform")

    def transform(self, nest: LoopNest, context: Context) -> LoopNest:
        body = rewrite(nest.body, lambda node, rw: self.rewrite(node, KernelRewriter(nest, rw)), context)
        return replace(nest, body=body)

    def run(self, graph: Graph, context: Context) -> Graph:
        graph = map_subgraphs(graph, lambda body: self.run(body, context))
        nodes = list(graph.nodes)
        for index, node in enumerate(nodes):
            if node.op == FUSED and (nest := self.transform(LoopNest.of(node), context)) != LoopNest.of(node):
                nodes[index] = replace(node, attrs=nest.attrs)
        return graph if tuple(nodes) == graph.nodes else replace(graph, nodes=tuple(nodes))
