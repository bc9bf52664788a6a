"""Merges nodes that compute the same thing."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from npulab.ir import Graph, Node, Trait, Value, has_trait
from npulab.ir.analysis.effects import is_repeatable
from npulab.ir.core.graph import fingerprint
from npulab.passes.graph.matching import is_dequantizer, is_quantizer
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter

# Larger constants are weights: they are known by their storage, which saves reading the whole model.
_COMPARED_BYTES = 2**16


@dataclass(frozen=True)
class CommonSubexpressions(TensorRewrite):
    """Reuse an earlier node with the same op, attributes and operands."""

    name = "common-subexpressions"
    exact = True
    repeats = False

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.name in rw.graph.pinned or not is_repeatable(node):
            return None
        if is_quantizer(node) or is_dequantizer(node):
            return None  # a compiler wants a pair for each reader, to make one integer kernel of them
        operands = [value and operand_identity(value) for value in node.inputs]
        # Max and Min may pick either zero, and a longer sum rounds in its order.
        commutes = has_trait(node, Trait.COMMUTATIVE) and len(operands) == 2 and node.op not in ("Max", "Min")
        results = tuple((value.type.format, value.type.origin, fingerprint(value.marks)) for value in node.outputs)
        key = node.op, (frozenset if commutes else tuple)(operands), fingerprint((node.attrs, node.marks)), results
        seen = rw.once(_empty_table)
        if key in seen and all(map(rw.is_live, seen[key].outputs)):
            return seen[key].outputs
        seen[key] = node
        return None


def _empty_table(graph: Graph) -> dict[Hashable, Node]:
    return {}


def operand_identity(value: Value) -> Hashable:
    if value.data is None:
        return value.name  # also for a constant without data, which equals no other
    return fingerprint(value.data) if value.data.nbytes <= _COMPARED_BYTES else id(value.data), value.type.format
