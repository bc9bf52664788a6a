"""Evaluates nodes whose operands are all constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from npulab.ir import Array, Graph, Node, TensorType, Value
from npulab.ir.analysis.discontinuity import fragile_values
from npulab.ir.analysis.effects import is_repeatable
from npulab.ir.analysis.weights import folded
from npulab.ir.core.dtypes import INDICES
from npulab.ir.core.marks import NO_TASK
from npulab.ir.core.types import MAX_CARRIED
from npulab.passes.allowance import Allowance
from npulab.passes.base import Context
from npulab.passes.graph.common_subexpressions import CommonSubexpressions
from npulab.passes.graph.matching import is_dequantizer, is_quantizer
from npulab.passes.graph.portable import is_correctly_rounded, is_portable, only_copies
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Effect, Replacement, Rewriter
from npulab.support.errors import ExecutionError, LimitError

# The first is a copy that a memory plan needs, and the second may never end.
_KEPT = ("TensorMove", "Loop")
# These do not magnify the relative error of an operand.
_BENIGN = ("Mul", "Div", "Sqrt", "Reciprocal", "Neg", "Abs")


@dataclass(frozen=True)
class FoldConstants(TensorRewrite):
    """Evaluate nodes whose operands are all constants, where all runtimes agree and the model does not grow by it."""

    name = "fold-constants"
    exact = True
    repeats = False
    runs_below_graph_level = True
    # How many bytes this pass may add to the whole model, in place of the little that the pipeline allows.
    max_growth: int | None = None

    def run(self, graph: Graph, context: Context) -> Graph:
        if self.max_growth is not None or context.allowance is None:
            context = replace(context, allowance=Allowance(graph, spare_bytes=self.max_growth))
        return super().run(_SharedConstants().run(graph, context), context)

    def moves_last_bits(self, node: Node) -> bool:
        return not is_correctly_rounded(node)

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op == "Identity" and is_foldable(node):
            return node.inputs[0]
        if lacks_data(node):
            return without_data(node, rw)
        from npulab.interp import running

        assert rw.context.allowance is not None
        results = evaluated(node, rw, rw.context.allowance.spare_bytes + _padding(node))
        with running():
            return (
                as_constants(node, results, rw)
                if results and is_portable(node, results, _may_round(node, rw))
                else None
            )

    def pays_for(self, node: Node, effect: Effect, rw: Rewriter, allowance: Allowance) -> bool:
        # The device needs its weights in their layouts, padding and all.
        return node.op == "TransData" or node.name in rw.once(_cutting_nodes) or allowance.spend(effect.growth)


@dataclass(frozen=True)
class _SharedConstants(CommonSubexpressions):
    """Layers that share a weight each transpose it. Once merged, that is folded at no cost."""

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if not all(value.name in rw.once(_constant_values) for value in node.operands):
            return None
        return node.inputs[0] if node.op == "Identity" else super().rewrite(node, rw)


def is_foldable(node: Node) -> bool:
    if not all(value.is_constant for value in node.operands) or node.marks.get(NO_TASK) or not is_repeatable(node):
        return False
    held = (inner for body in node.subgraphs.values() for inner in body.walk())
    # Quantizers mark a weight as one to be multiplied in integers.
    stays = any(each.op in _KEPT or is_quantizer(each) or is_dequantizer(each) for each in (node, *held))
    return not stays and not _widens_weights(node)


def lacks_data(node: Node) -> bool:
    inner = (each for body in node.subgraphs.values() for each in body.walk())
    return any(value.identity for each in (node, *inner) for value in each.operands)


def without_data(node: Node, rw: Rewriter) -> list[Value] | None:
    """What is made of constants without data is such a constant too."""
    if not is_foldable(node) or not all(value.type.is_static for value in node.outputs):
        return None
    constants = as_constants(node, [value.type for value in node.outputs], rw)
    return [folded(constant, [node], result) for constant, result in zip(constants, node.outputs)]


def evaluated(node: Node, rw: Rewriter, room: int) -> Sequence[Array]:
    """The node's results, unless it is not to be folded or they need over `room` more bytes than its operands."""
    if not is_foldable(node) or lacks_data(node):
        return ()
    room += sum(value.type.nbytes for value in node.operands) + 8 * MAX_CARRIED
    if sum(value.type.nbytes for value in node.outputs if value.type.is_static) > room:
        return ()
    from npulab.interp import run_node, running  # JAX starts only once there is something to evaluate

    try:
        with running():
            results = run_node(node, [value and value.data for value in node.inputs])
    except (ExecutionError, LimitError) as error:
        rw.context.note(f"not folded: {error}")
        return ()
    return results if all(v.type.is_static for v in node.outputs) or sum(r.nbytes for r in results) <= room else ()


def as_constants(node: Node, results: Sequence[Array | TensorType], rw: Rewriter) -> list[Value]:
    # A view of a constant is shared as it is; a strided one would slow every reader.
    made = [
        rw.constant(each if isinstance(each, TensorType) or each.flags.c_contiguous else each.copy())
        for each in results
    ]
    return [
        replace(new, type=replace(new.type, format=old.type.format, origin=old.type.origin))
        for old, new in zip(node.outputs, made)
    ]


def _may_round(node: Node, rw: Rewriter) -> bool:
    """A runtime may keep float32 from one 16-bit op to the next, so nothing may hang on the bits that are lost."""
    if node.output.name in rw.once(fragile_values):
        return False
    readers = (reader for value in node.outputs for reader in rw.graph.consumers.get(value.name, ()))
    constant = rw.once(_constant_values)
    return all(each.op in _BENIGN or only_copies(each) or each.output.name not in constant for each in readers)


def _widens_weights(node: Node) -> bool:
    """Weights are stored narrow on purpose."""
    source = node.operands[0].type if node.op == "Cast" else None
    return source is not None and source.dtype not in INDICES and node.output.type.nbytes > source.nbytes > 8


def _padding(node: Node) -> int:
    return node.output.type.nbytes if node.op == "TransData" else 0


def _constant_values(graph: Graph) -> set[str]:
    known = set(graph.constants)
    for node in graph.nodes:
        if all(value.name in known for value in node.operands):
            known.update(value.name for value in node.outputs)
    return known


def _cutting_nodes(graph: Graph) -> set[str]:
    """The nodes that cut one weight into pieces between them. None frees it alone, but together they do."""
    names: set[str] = set()
    for name, weight in graph.constants.items():
        readers = graph.consumers[name]
        if len(readers) > 1 and all(map(is_foldable, readers)):
            pieces = [value.type for node in readers for value in node.outputs]
            if all(piece.is_static for piece in pieces) and sum(piece.nbytes for piece in pieces) <= weight.type.nbytes:
                names.update(node.name for node in readers)
    return names
