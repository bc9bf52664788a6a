"""Forgets the memory plan."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npulab.ir import Graph, Value
from npulab.ir.analysis.inference import map_values
from npulab.ir.core.marks import OFFSET
from npulab.passes.base import Context, Pass
from npulab.passes.rewrite import map_subgraphs


@dataclass(frozen=True)
class DropPlan(Pass):
    """Remove the recorded offsets, so that later passes are not held to them."""

    name = "drop-plan"
    exact = True

    def run(self, graph: Graph, context: Context) -> Graph:
        return without_plan(graph)


def without_plan(graph: Graph) -> Graph:
    graph = map_subgraphs(graph, without_plan)
    return map_values(graph, _unplaced) if graph.has_plan else graph


def unplanned_if_changed(before: Graph, after: Graph) -> Graph:
    """A plan holds only for the graph that it was made for."""
    return before if after is before else without_plan(after)


def _unplaced(value: Value) -> Value:
    return replace(value, marks={key: item for key, item in value.marks.items() if key != OFFSET})
