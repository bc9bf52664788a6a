"""Offsets and aliases mean nothing to step mode, so a graph that has them runs in its planned memory too."""

from __future__ import annotations

from dataclasses import replace

from npulab.equiv.align.signature import opaque_nodes
from npulab.equiv.inputs.task import Task
from npulab.equiv.verdict import Difference, Location, Verdict
from npulab.interp.memory.machine import MemoryFault, check_plan, needs_memory_mode, run_memory
from npulab.ir import Array, Graph, Trait, has_trait
from npulab.support.errors import LimitError


def in_planned_memory(task: Task, before: Graph, after: Graph, so_far: Verdict) -> Verdict:
    if so_far.status == "different" or not needs_memory_mode(after):
        return so_far
    if task.pool.refusal:
        return Verdict("inconclusive", "the second graph's memory plan could not be run")
    case = task.pool.main.case
    feeds = task.before.named(case.feeds)
    fault = _memory_fault(after, feeds)
    if fault is None:
        return replace(so_far, proved=False)  # a plan is tried, not proved
    return _blamed(after, fault, needs_memory_mode(before) and _memory_fault(before, feeds), feeds, str(case))


def by_addresses(before: Graph, after: Graph, so_far: Verdict) -> Verdict:
    """The same for graphs that cannot run. A fault that addresses show needs no particular input."""
    if so_far.status == "different" or not needs_memory_mode(after):
        return so_far
    try:
        if (fault := _memory_fault(after, None)) is None:
            return replace(so_far, proved=False)
        return _blamed(after, fault, _memory_fault(before, None), None, "any input")
    except LimitError as error:
        return Verdict("inconclusive", f"the second graph's memory plan could not be run: {error}")


def _blamed(after: Graph, fault: MemoryFault, earlier: object, feeds: dict[str, Array] | None, kind: str) -> Verdict:
    if earlier:
        return Verdict("inconclusive", f"the first graph's own memory plan is faulty: {earlier}")
    difference = Difference("memory", str(fault))
    node = fault.node or after.producers.get(next(iter(fault.buffers), ""))
    location = node and Location(node.name, node.op, node.output.name, difference=difference)
    return Verdict("different", str(difference), feeds, location, difference, f"{kind}, in memory mode")


def _memory_fault(graph: Graph, feeds: dict[str, Array] | None) -> MemoryFault | None:
    feeds = None if opaque_nodes(graph) else feeds
    try:
        if feeds is not None:
            run_memory(graph, feeds, offsets={})
        if feeds is None or any(has_trait(node, Trait.CONTROL) for node in graph.nodes):
            check_plan(graph)  # by addresses, for what a run cannot reach
    except MemoryFault as fault:
        return fault
    return None
