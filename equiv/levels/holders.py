"""Functions and fused kernels are compared spelled out, so that they show their thresholds and a fault has a place."""

from __future__ import annotations

from dataclasses import replace

from npulab.equiv.inputs.task import Task
from npulab.equiv.verdict import Verdict
from npulab.ir import Graph, Node
from npulab.ir.build.inlining import inlined
from npulab.ir.loop_nest.unfuse import unfused


def spelled_out(graph: Graph) -> Graph:
    return inlined(unfused(graph))


def located_in_holders(task: Task, before: Graph, after: Graph, verdict: Verdict) -> Verdict:
    """The verdict with its place in the spelled-out graphs as the user's own graphs have it."""
    location = verdict.location
    if location and (found := _holder(location.before_node, task.before.graph, before)):
        location = replace(location, before_node=found[0].name, before_op=found[0].op)
    if location and (found := _holder(location.node, task.after.graph, after)):
        location = replace(location, node=found[0].name, op=found[0].op, value=found[0].output.name, inner=found[1])
    return replace(verdict, location=location)


def _holder(name: str | None, spelled: Graph, graph: Graph) -> tuple[Node, str] | None:
    origin = next((node.origin for node in spelled.nodes if node.name == name), None)
    holder = next(
        (node for node in graph.nodes if origin and origin.inner and (node.name, node.op) == origin[:2]), None
    )
    return (holder, origin.inner) if holder and origin else None
