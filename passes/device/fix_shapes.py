"""Enters the device level, where every shape is fixed."""

from dataclasses import dataclass, replace

import numpy as np

from npulab.ir import Graph, Node, Trait, has_trait, specialize
from npulab.ir.analysis.order import without_dead_nodes
from npulab.ir.ops.control import with_typed_bodies
from npulab.ir.sharding import SHARDED
from npulab.passes.base import Context, Pass
from npulab.passes.device.drop_plan import without_plan
from npulab.passes.graph.fold_constants import as_constants, evaluated, is_foldable, lacks_data, without_data
from npulab.passes.rewrite import Replacement, Rewriter, map_subgraphs
from npulab.support.errors import GraphError

# Fixed shapes make masks and positions constant. A device is better off holding one up to this size than making it.
_LARGEST_MASK = 2**20


@dataclass(frozen=True)
class FixShapes(Pass):
    """Fix the inputs to the given shapes, fold what that makes constant, and enter the device level."""

    name = "fix-shapes"
    exact = True

    def precheck(self, graph: Graph, context: Context) -> None:
        if any(node.op == SHARDED for node in graph.nodes):
            raise GraphError("the graph is sharded, and a chip runs only Sharding.of(graph).device()")

    def run(self, graph: Graph, context: Context) -> Graph:
        return _settled(specialize(without_plan(graph), context.shapes), context)


def _settled(graph: Graph, context: Context) -> Graph:
    """Bodies come last, since folding may fix the shapes of what they are given."""
    folded = without_dead_nodes(Rewriter(graph, context).sweep(_fold))
    if (nodes := tuple(map(with_typed_bodies, folded.nodes))) != folded.nodes:
        folded = replace(folded, nodes=nodes)
    return at_device_level(map_subgraphs(folded, lambda body: _settled(body, context)))


def at_device_level(graph: Graph) -> Graph:
    return replace(graph, level="device") if graph.level == "graph" else graph


def _fold(node: Node, rw: Rewriter) -> Replacement:
    if not has_trait(node, Trait.SHAPE_ONLY) or not node.operands[0].type.is_static:
        if node.op == "Identity" and is_foldable(node):
            return node.inputs[0]
        if lacks_data(node):
            return without_data(node, rw)
        return as_constants(node, evaluated(node, rw, _LARGEST_MASK), rw) or None
    from npulab.interp import run_node, running  # late, since it starts JAX

    shell = np.broadcast_to(np.zeros((), node.operands[0].dtype), node.operands[0].type.static_shape)
    with running():
        return rw.constant(run_node(node, [shell])[0], name=node.output.name)
