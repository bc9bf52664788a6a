"""Makes one Gemm of a matrix product, its transposes and its bias."""

from __future__ import annotations

from dataclasses import dataclass

from npulab.ir import Node, Value
from npulab.ir.core.dtypes import REALS
from npulab.passes.graph.matching import either_order, keeps_shape, rounds_on_purpose
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.graph.transposes import permutation
from npulab.passes.rewrite import Replacement, Rewriter


@dataclass(frozen=True)
class Gemm(TensorRewrite):
    """Fuse a product of two matrices with the Add behind it and the Transposes before it."""

    name = "gemm"

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op not in ("Add", "MatMul", "Gemm") or node.output.dtype not in REALS or node.output.rank != 2:
            return None
        if node.op != "Add":
            return _without_transposes(node, rw) if _multiplies_matrices(node) else None
        for result, bias in either_order(node):
            inner = rw.producer(result, "MatMul", "Gemm", sole_use=True)
            # Gemm's bias broadcasts one way only.
            fits = keeps_shape(result, bias) and not rounds_on_purpose(bias.data, bias.dtype)
            if inner and _multiplies_matrices(inner) and len(inner.operands) == 2 and fits:
                return rw.add("Gemm", [*inner.operands, bias], {**inner.attrs, "beta": 1.0})
        return None


def _multiplies_matrices(node: Node) -> bool:
    return all(value.rank == 2 for value in node.operands[:2])


def _without_transposes(node: Node, rw: Rewriter) -> Value | None:
    inputs, attrs = list(node.operands), dict(node.attrs)
    for index, flag in enumerate(("transA", "transB")):
        transpose = rw.producer(inputs[index], "Transpose")
        if transpose and permutation(transpose) == (1, 0):
            inputs[index], attrs[flag] = transpose.operands[0], int(not attrs.get(flag))
    return None if attrs == node.attrs else rw.add("Gemm", inputs, attrs).output
