"""Records the memory plan in the graph."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npulab import hw_model
from npulab.ir import Graph, Value
from npulab.ir.analysis.inference import map_values
from npulab.ir.core.marks import OFFSET
from npulab.passes.base import Context, Pass
from npulab.passes.device.copy_conflicts import copy_conflicts
from npulab.passes.device.drop_plan import without_plan
from npulab.passes.device.fix_shapes import FixShapes
from npulab.support.text import spell_bytes


@dataclass(frozen=True)
class PlanMemory(Pass):
    """Give every value its byte offset in global memory. A pass that changes the graph afterwards voids the plan."""

    name = "plan-memory"
    exact = True

    # Whether an elementwise result may take the bytes of an operand that is not needed again.
    in_place: bool = True

    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.level == "graph":
            graph = FixShapes().run(graph, context)
        # Passes since the groups were made may have brought conflicts back, as by merging two equal pieces.
        graph = copy_conflicts(without_plan(graph), context)
        plan = hw_model.plan_memory(graph, in_place=self.in_place)
        sizes = map(spell_bytes, (plan.peak_bytes, plan.lower_bound, plan.weight_bytes))
        context.note("activations take {} (lower bound {}), and weights {}".format(*sizes))
        return _recorded(graph, plan)


def _recorded(graph: Graph, plan: hw_model.MemoryPlan) -> Graph:
    def placed(value: Value) -> Value:
        return (
            replace(value, marks={**value.marks, OFFSET: plan.offsets[value.name]}) if value.type.is_static else value
        )

    nodes = []
    for node in graph.nodes:
        bodies = {name: _recorded(node.attrs[name], inner) for name, inner in plan.inner.get(node.name, {}).items()}
        nodes.append(replace(node, attrs={**node.attrs, **bodies}) if bodies else node)
    return map_values(replace(graph, nodes=tuple(nodes)), placed)
