"""Adds an outermost axis of size 1 to a kernel."""

from collections.abc import Collection
from dataclasses import replace

from npulab.ir import Node, Value
from npulab.ir.analysis.inference import map_values
from npulab.ir.build.builder import Names
from npulab.ir.loop_nest.nest import LoopNest, Schedule, View


def with_unit_axis(nest: LoopNest, wish: str, nodes: Collection[Node], stride: int) -> LoopNest:
    """The kernel with a new loop round these nodes, whose outputs get repeat 1 and this stride along it."""
    axis = Names(nest.axes).fresh(wish)
    tensors = {node.output.name for node in nodes}

    def rescheduled(node: Node) -> Node:
        loops = (axis, *Schedule.of(node).sched_axes)
        return replace(node, marks={**node.marks, "sched_axes": loops}) if node in nodes else node

    def extended(value: Value) -> Value:
        if value.name not in tensors:
            return value
        old = View.of(value)
        new = View((axis, *old.axes), (1, *old.repeats), (stride, *old.strides)).value(value.name, value.dtype)
        return replace(new, marks={**value.marks, **new.marks})

    body = replace(nest.body, nodes=tuple(map(rescheduled, nest.body.nodes)))
    return LoopNest((axis, *nest.axes), (1, *nest.sizes), map_values(body, extended))
