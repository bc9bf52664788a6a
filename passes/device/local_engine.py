"""The local engine, which owns the ops that launch no kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npulab.ir import Graph
from npulab.passes.base import Context, Engine, Pass, Stage
from npulab.passes.device.copy_conflicts import copy_conflicts
from npulab.passes.device.drop_plan import without_plan
from npulab.passes.device.no_task import PHONY, check_legality, marked
from npulab.passes.rewrite import map_subgraphs


@dataclass(frozen=True)
class MarkPhonyOps(Pass):
    """Mark PhonyConcat and PhonySplit as no-task nodes, in subgraphs too."""

    name = "mark-phony-ops"
    exact = True

    check_legality: bool = True

    def precheck(self, graph: Graph, context: Context) -> None:
        if self.check_legality:
            check_legality(graph)

    def run(self, graph: Graph, context: Context) -> Graph:
        result = _marked(graph)
        # No plan can honour marks that put a tensor in two places, so those copies cannot wait for a later pass.
        return graph if result is graph else copy_conflicts(without_plan(result), context, boundary=False)


def _marked(graph: Graph) -> Graph:
    graph = map_subgraphs(graph, _marked)
    nodes = tuple(marked(node) if node.op in PHONY else node for node in graph.nodes)
    return graph if nodes == graph.nodes else replace(graph, nodes=nodes)


LOCAL_ENGINE = Engine("DNN_VM_GE_LOCAL", {Stage.JUDGE_INSERT: [MarkPhonyOps()]}, level="device")
