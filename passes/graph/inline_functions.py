"""Dissolves users' ops and ONNX functions into their bodies."""

from __future__ import annotations

from dataclasses import dataclass

from npulab.ir import Graph
from npulab.ir.build.inlining import inlined
from npulab.passes.base import Context, Pass


@dataclass(frozen=True)
class InlineFunctions(Pass):
    """Replace each function and each op of your own with its body, or only those that `ops` names."""

    name = "inline-functions"
    exact = True
    ops: tuple[str, ...] = ()

    def run(self, graph: Graph, context: Context) -> Graph:
        chosen = (self.ops,) if isinstance(self.ops, str) else self.ops
        return inlined(graph, lambda node: not chosen or node.op in chosen) if graph.level == "graph" else graph
