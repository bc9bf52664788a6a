"""Removes nodes that no output needs."""

from dataclasses import dataclass

from npulab.ir import Graph
from npulab.ir.analysis.order import without_dead_nodes
from npulab.passes.base import Context, Pass
from npulab.passes.rewrite import map_subgraphs


@dataclass(frozen=True)
class DeadCode(Pass):
    """Remove nodes that no output needs."""

    name = "dead-code"
    exact = True

    def run(self, graph: Graph, context: Context) -> Graph:
        return without_dead_nodes(map_subgraphs(graph, lambda body: self.run(body, context)))
