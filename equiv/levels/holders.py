"""Functions and fused kernels are compared spelled out, so that they show their thresholds and a fault has a place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from npulab.equiv.inputs.task import Task
from npulab.equiv.verdict import Location, Verdict
from npulab.ir import Graph, Node
from npulab.ir.build.inlining import inlined
from npulab.ir.loop_nest.unfuse import unfused


def spelled_out(graph: Graph) -> Graph:
    return inlined(unfused(graph))


def located_in_holders(task: Task, before: Graph, after: Graph, verdict: Verdict) -> Verdict:
    return replace(verdict, location=in_holders(verdict.location, (task.before.graph, task.after.graph), before, after))


def in_holders(location: Location | None, spelled: Sequence[Graph], before: Graph, after: Graph) -> Location | None:
    """A place in the two spelled-out graphs as the user's own graphs have it."""
    if location and (found := _holder(location.before_node, spelled[0], before)):
        location = replace(location, before_node=found[0].name, before_op=found[0].op)
    if location and (found := _holder(location.node, spelled[1], after)):
        location = replace(location, node=found[0].name, op=found[0].op, value=found[0].output.name, inner=found[1])
    return location


def _holder(name: str | None, spelled: Graph, graph: Graph) -> tuple[Node, str] | None:
    origin = next((node.origin for node in spelled.nodes if node.name == name), None)
    holder = next(
        (node for node in graph.nodes if origin and origin.inner and (node.name, node.op) == origin[:2]), None
    )
    return (holder, origin.inner) if holder and origin else None
