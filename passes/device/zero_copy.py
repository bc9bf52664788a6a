"""Runs ordinary concats and splits in place."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npulab.ir import Graph, Node, Trait, has_trait
from npulab.ir.core.marks import IN_PLACE
from npulab.passes.base import Context, Pass
from npulab.passes.device.copy_conflicts import copy_conflicts
from npulab.passes.device.drop_plan import without_plan
from npulab.passes.device.no_task import is_group, marked, obstacle
from npulab.passes.rewrite import map_subgraphs


@dataclass(frozen=True)
class ZeroCopy(Pass):
    """Make each Concat and Split a no-task node where that is legal, and note why not where it is not."""

    name = "zero-copy"
    exact = True

    check_legality: bool = True

    def run(self, graph: Graph, context: Context) -> Graph:
        result = self._marked(graph, context)
        return graph if result is graph else copy_conflicts(without_plan(result), context)

    def _marked(self, graph: Graph, context: Context) -> Graph:
        graph = map_subgraphs(graph, lambda body: self._marked(body, context))
        nodes = []
        splits: dict[str, Node] = {}  # the pieces of no-task splits, and their views
        for node in graph.nodes:
            if node.op in ("Concat", "Split") and not is_group(node) and not node.marks.get(IN_PLACE):
                reason = self.check_legality and (obstacle(node) or _no_gain(node, splits))
                if reason:
                    context.note(f"{node!r} keeps its kernel: {reason}")
                else:
                    node = marked(node)
            if is_group(node) and node.op.endswith("Split"):
                splits.update((value.name, node) for value in node.outputs)
            elif has_trait(node, Trait.VIEW) and node.operands[0].name in splits:
                splits[node.output.name] = splits[node.operands[0].name]
            nodes.append(node)
        return graph if tuple(nodes) == graph.nodes else replace(graph, nodes=tuple(nodes))


def _no_gain(node: Node, splits: dict[str, Node]) -> str | None:
    for value in node.operands:
        if value.name in splits:
            return f"{value.name!r} already lies inside the input of {splits[value.name]!r}"
    return None
