"""Enters the device level, where every shape is fixed."""

from dataclasses import dataclass, replace

import numpy as np

from npulab.interp import run_node, running
from npulab.ir import Graph, Node, Trait, bind_symbols, dims, has_trait, input_shapes, specialize
from npulab.ir.inference import with_input_types
from npulab.ir.order import without_dead_nodes
from npulab.passes.base import Context, Pass
from npulab.passes.graph.fold_constants import FoldConstants
from npulab.passes.rewrite import Replacement, Rewriter, map_subgraphs, rewrite


@dataclass(frozen=True)
class FixShapes(Pass):
    """Fix the inputs to the given shapes, fold what that makes constant, and enter the device level."""

    name = "fix-shapes"
    exact = True

    def run(self, graph: Graph, context: Context) -> Graph:
        sizes = bind_symbols(graph, input_shapes(graph, context.shapes))
        fixed = rewrite(_lowered(specialize(graph, context.shapes), sizes), _fold, context)
        return without_dead_nodes(fixed)


def _lowered(graph: Graph, sizes: dict[str, int]) -> Graph:
    def lower_body(body: Graph) -> Graph:
        types = [
            replace(value.type, shape=value.shape and tuple(dims.substitute(size, sizes) for size in value.shape))
            for value in body.inputs
        ]
        return _lowered(with_input_types(body, types, sizes), sizes)

    return at_device_level(map_subgraphs(graph, lower_body))


def at_device_level(graph: Graph) -> Graph:
    return replace(graph, level="device") if graph.level == "graph" else graph


def _fold(node: Node, rw: Rewriter) -> Replacement:
    if not has_trait(node, Trait.SHAPE_ONLY) or not node.operands[0].type.is_static:
        return FoldConstants().rewrite(node, rw)
    shell = np.broadcast_to(np.zeros((), node.operands[0].dtype), node.operands[0].type.static_shape)
    with running():
        return rw.constant(run_node(node, [shell])[0], name=node.output.name)
