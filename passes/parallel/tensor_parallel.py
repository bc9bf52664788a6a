"""The pass, and the function that it is made of."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from npulab.ir import Graph, Trait, has_trait
from npulab.ir.sharding import SHARDED, Sharding
from npulab.passes.base import Context, Pass
from npulab.passes.parallel.opening import Opened
from npulab.passes.parallel.plan import Plan
from npulab.passes.parallel.program import write_program
from npulab.support.errors import InputError


@dataclass(frozen=True)
class TensorParallel(Pass):
    """Shard linear layers, attention, experts and the vocabulary over devices.

    Without `vocabulary`, the last layer and the embedding stay whole on every device.
    """

    name = "tensor-parallel"
    devices: int = 2
    vocabulary: bool = True

    def __post_init__(self) -> None:
        _require_count(self.devices)

    def run(self, graph: Graph, context: Context) -> Graph:
        if self.devices == 1:
            return graph
        return shard(graph, self.devices, vocabulary=self.vocabulary, context=context).graph()


def shard(graph: Graph, devices: int, *, vocabulary: bool = True, context: Context | None = None) -> Sharding:
    """The program of one device, with no check. Its time follows the node count, whatever the weights and devices."""
    _require_count(devices)
    if graph.level != "graph":
        raise InputError(f"a graph is sharded at the graph level, and this one is at the {graph.level} level")
    if any(node.op == SHARDED or has_trait(node, Trait.COLLECTIVE) for node in graph.nodes):
        raise InputError("the graph is sharded already")
    opened = Opened(graph)
    plan = Plan(opened.graph, int(devices), vocabulary)
    if devices > 1:
        plan.choose()
        if not plan.nodes:
            raise InputError(
                "nothing in the graph can be sharded: " + "; ".join(plan.notes or ["it has no linear layer"])
            )
    if context:
        for note in plan.notes:
            context.note(note)
    return write_program(graph, opened, plan)


def _require_count(devices: object) -> None:
    if not isinstance(devices, Integral) or isinstance(devices, bool) or devices < 1:
        raise InputError(f"devices must be a whole number from 1 up, not {devices!r}")
