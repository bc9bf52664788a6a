"""The steps of the vendor's compiler, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from npulab.deploy.compiler.caches import with_caches_in_place
from npulab.deploy.compiler.folding import folded
from npulab.deploy.compiler.fusion import fused
from npulab.deploy.compiler.rewriting import recovered, shortened, taken_branches
from npulab.hw_model import Chip
from npulab.hw_model.allocation.sizes import at_shapes
from npulab.hw_model.workloads.launch import DESCRIBERS
from npulab.ir import OPS, DType, Graph, Node, Shapes, Trait, has_trait, specialize
from npulab.ir.analysis.defaults import with_frozen_defaults
from npulab.ir.build.inlining import inlined
from npulab.ir.core.dtypes import FLOAT32, INTEGERS
from npulab.ir.core.marks import CONTRIB
from npulab.ir.ops.control import with_typed_bodies
from npulab.passes.base import Context
from npulab.passes.device.choose_layouts import block_size, with_blocked_layouts
from npulab.passes.device.zero_copy import ZeroCopy
from npulab.passes.rewrite import map_subgraphs


@dataclass(frozen=True)
class Compiler:
    """Each step keeps the graph's meaning, up to rounding. None needs weights or JAX."""

    chip: Chip
    # The dtype in which float32 tensors will be priced. It sets the size of their blocks.
    precision: DType = FLOAT32

    def stages(self, graph: Graph, shapes: Shapes | None) -> Iterator[Graph]:
        """The graph with fixed shapes, and then after each step."""
        static, assumed = at_shapes(graph, shapes)
        # A size that depends on data stays open, and the nodes that it touches stay as they are.
        graph = specialize(with_frozen_defaults(graph, but=shapes or ()), shapes) if assumed else static
        yield graph
        yield from self._stages(graph)

    def _stages(self, graph: Graph) -> Iterator[Graph]:
        steps: list[Callable[[Graph], Graph]] = [
            partial(inlined, wanted=self._is_several_kernels),
            taken_branches,
            folded,
            self._with_compiled_bodies,
            recovered,
            shortened,
            self._in_layouts,
            partial(fused, vector_epilogues="l0c->ub" in self.chip.paths),
            with_caches_in_place,
            partial(ZeroCopy().run, context=Context()),
        ]
        for step in steps:
            yield (graph := step(graph))

    def _is_several_kernels(self, node: Node) -> bool:
        """An op that someone defined is a kernel of theirs. A file's function may hold a whole layer.

        What onnxruntime fused is no kernel of this chip, so it is taken apart and fused afresh.
        """
        if has_trait(node, Trait.ATTENTION):
            return False
        if node.op in OPS:
            return node.op not in DESCRIBERS.by_op and bool(node.decomposition and CONTRIB in node.decomposition.marks)
        inner = list(node.decomposition.walk()) if node.decomposition else []
        return sum(has_trait(each, Trait.MATMUL | Trait.CONVOLUTION | Trait.CONTROL) for each in inner) > 1

    def _with_compiled_bodies(self, graph: Graph) -> Graph:
        if not any(has_trait(node, Trait.CONTROL) for node in graph.nodes):
            return graph
        nodes = (with_typed_bodies(node) if has_trait(node, Trait.CONTROL) else node for node in graph.nodes)
        return map_subgraphs(replace(graph, nodes=tuple(nodes)), lambda body: [*self._stages(body)][-1])

    def _in_layouts(self, graph: Graph) -> Graph:
        # A cube that stores straight to global memory also blocks plain floats as it loads them.
        reads_plain_floats = "l0c->gm" in self.chip.paths

        def has_blocked_weight(node: Node) -> bool:
            return has_trait(node, Trait.CONVOLUTION) or node.operands[1].dtype in INTEGERS or not reads_plain_floats

        def c0(dtype: DType) -> int:
            return block_size(self.chip, self.precision if dtype == FLOAT32 else dtype)

        return with_blocked_layouts(graph, c0, has_blocked_weight)
