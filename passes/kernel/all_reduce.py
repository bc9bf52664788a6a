"""Gives a full reduction an axis to keep."""

from dataclasses import dataclass

from npulab.ir.loop_nest.nest import LoopNest, Schedule
from npulab.passes.base import Context
from npulab.passes.kernel.base import KernelPass
from npulab.passes.kernel.legality import full_reductions
from npulab.passes.kernel.unit_axis import with_unit_axis


@dataclass(frozen=True)
class ExpandDimsForAllReduce(KernelPass):
    """Where a reduction covers every axis, put an axis of size 1 in front, on all nodes but the buffers."""

    name = "expand-dims-for-all-reduce"
    exact = True

    def transform(self, nest: LoopNest, context: Context) -> LoopNest:
        if not (reductions := full_reductions(nest)):
            return nest
        nodes = [node for node in nest.body.nodes if Schedule.of(node).api_type == "compute"]
        if len({Schedule.of(node).sched_axes for node in nodes}) > 1:
            context.note(f"{reductions[0]!r} gets no extra axis: other nodes of its kernel run in other loops")
            return nest
        return with_unit_axis(nest, "axis_all", set(nodes), stride=0)
