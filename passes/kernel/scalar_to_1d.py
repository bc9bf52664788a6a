"""Gives a loop to compute nodes that have none."""

from dataclasses import dataclass

from npulab.ir.loop_nest.nest import LoopNest, Schedule
from npulab.passes.base import Context
from npulab.passes.kernel.base import KernelPass
from npulab.passes.kernel.unit_axis import with_unit_axis


@dataclass(frozen=True)
class ScalarTo1D(KernelPass):
    """Schedule compute nodes that have no axes on one shared axis of size 1, where their outputs have stride 1."""

    name = "scalar-to-1d"
    exact = True

    def transform(self, nest: LoopNest, context: Context) -> LoopNest:
        schedules = {node: Schedule.of(node) for node in nest.body.nodes}
        loose = {node for node, each in schedules.items() if each.api_type == "compute" and not each.sched_axes}
        return with_unit_axis(nest, "axis_1d", loose, stride=1) if loose else nest
