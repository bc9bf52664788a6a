"""Finds the op inside a tiled kernel at which a difference begins."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from npulab.equiv.inputs.task import Task
from npulab.equiv.verdict import Verdict
from npulab.interp import run_steps
from npulab.interp.tile.machine import Event, Machine
from npulab.interp.tile.storage import Memories
from npulab.ir import Array, Graph, Node
from npulab.ir.analysis.order import without_dead_nodes
from npulab.ir.core.layout import to_origin
from npulab.ir.tile_program.ops import KERNEL
from npulab.support.errors import ExecutionError


@dataclass
class _Trace:
    # For each op, in the order of their first runs: a checksum of what it wrote in each run, and of its magnitudes.
    sums: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    failed: str | None = None
    has_nan: bool = False


def located_in_tiles(task: Task, before: Graph, after: Graph, verdict: Verdict) -> Verdict:
    """The verdict, with the inner op named where it blames a tiled kernel. Call it inside `running()`."""
    location, feeds = verdict.location, verdict.counterexample
    if location is None or feeds is None or location.op != KERNEL:
        return verdict
    return replace(verdict, location=replace(location, inner=_first_wrong_op(before, after, location.node, feeds)))


def _first_wrong_op(before: Graph, after: Graph, name: str, feeds: Mapping[str, Array]) -> str | None:
    """The op that fails in the kernel of that name; or the first that writes other numbers than its namesake in the
    first graph does; or the first that writes a NaN, where the kernel gives one.
    """
    new = _traced(after, name, feeds)
    if new is None or new.failed:
        return None if new is None else new.failed
    old = _traced(before, name, feeds) or _Trace()
    for op, sums in new.sums.items():
        if len(old.sums[op]) == len(sums):
            (ours, scale), (theirs, _) = np.array(sums).T, np.array(old.sums[op]).T
            if not np.isclose(ours, theirs, rtol=0, atol=1e-9 * np.nan_to_num(scale), equal_nan=True).all():
                return op
    return next((op for op, sums in new.sums.items() if new.has_nan and np.isnan(sums).any()), None)


def _traced(graph: Graph, name: str, feeds: Mapping[str, Array]) -> _Trace | None:
    kernel = next((node for node in graph.nodes if (node.name, node.op) == (name, KERNEL)), None)
    operands = kernel and _operands(graph, kernel, feeds)
    if kernel is None or operands is None:
        return None
    trace = _Trace()

    def record(event: Event, _: Memories) -> None:
        if event.op != "tile.Alloc" and machine.written:
            numbers = np.concatenate([part.ravel() for part in machine.written]).astype(np.float64)
            weighted = numbers * np.linspace(1, 2, numbers.size)  # so that an element's place counts
            trace.sums[event.node].append((weighted.sum(), np.abs(weighted).sum()))

    machine = Machine(kernel.attrs, wide=True, watch=record)
    try:
        trace.has_nan = any(np.isnan(result).any() for result in machine.run(operands))
    except ExecutionError:
        trace.failed = machine.node.name if machine.node else None
    return trace


def _operands(graph: Graph, kernel: Node, feeds: Mapping[str, Array]) -> list[Array] | None:
    earlier = Graph(graph.name, graph.inputs, graph.nodes[: graph.nodes.index(kernel)], kernel.operands, graph.level)
    try:
        values = run_steps(without_dead_nodes(earlier), feeds, wide=True)
    except ExecutionError:
        return None
    return [to_origin(values[value.name], value.type) for value in kernel.operands]
