"""Passes that lower a graph to the device level: fixed shapes, layouts, no-task nodes and the memory plan."""

from npulab.passes.base import Engine, Pass, Stage
from npulab.passes.device.cancel_trans_data import CancelTransData
from npulab.passes.device.choose_layouts import ChooseLayouts
from npulab.passes.device.copy_conflicts import CopyConflicts
from npulab.passes.device.drop_plan import DropPlan
from npulab.passes.device.fix_shapes import FixShapes
from npulab.passes.device.local_engine import LOCAL_ENGINE, MarkPhonyOps
from npulab.passes.device.no_task import check_legality
from npulab.passes.device.plan_memory import PlanMemory
from npulab.passes.device.zero_copy import ZeroCopy

_HOOKS: dict[Stage, list[Pass]] = {
    Stage.INITIALIZE: [FixShapes()],
    Stage.FUSED_GRAPH: [ChooseLayouts(), CancelTransData()],
    Stage.WHOLE_GRAPH: [CopyConflicts(), ZeroCopy()],
}
ENGINES: tuple[Engine, ...] = (Engine("device", _HOOKS, level="device"), LOCAL_ENGINE)
# Passes that no engine runs, but a user may ask for.
OPTIONAL: tuple[Pass, ...] = (DropPlan(),)
# Lower levels change the graph again, so this ends every pipeline below the graph level.
PLAN_MEMORY = PlanMemory()

__all__ = [
    "LOCAL_ENGINE",
    "CancelTransData",
    "ChooseLayouts",
    "CopyConflicts",
    "DropPlan",
    "FixShapes",
    "MarkPhonyOps",
    "PlanMemory",
    "ZeroCopy",
    "check_legality",
]
