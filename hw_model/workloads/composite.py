"""Ops that are several kernels, or a matmul in disguise."""

from __future__ import annotations

import math
from dataclasses import replace

from npulab.hw_model.templates.matmul.work import Matmul
from npulab.hw_model.templates.vector.work import Stream, VectorKernel
from npulab.hw_model.workloads.cube import convolution
from npulab.hw_model.workloads.launch import Launch, describes, logical
from npulab.hw_model.workloads.vector import data_operands, flat_kernel
from npulab.ir import Node, Value
from npulab.ir.ops.algebra import einsum_terms


def _extents(term: str, value: Value) -> dict[str, int]:
    """The size of each subscript. Those under an ellipsis are numbered from the right, as they broadcast."""
    shape = logical(value)
    head, dots, tail = term.partition("...")
    hidden = range(len(shape) - len(head) - len(tail), 0, -1) if dots else ()
    return {label: size for label, size in zip([*head, *map(str, hidden), *tail], shape) if size > 1}


@describes("Einsum")
def einsum(node: Node) -> list[Launch]:
    """Operands are contracted from left to right. Transposes that their order may need are not counted."""
    terms, result = einsum_terms(node.attrs["equation"])
    left, *others = (_extents(term, value) for term, value in zip(terms, node.operands))
    if not others:
        return [Launch("reduction", flat_kernel(node.operands, node.outputs, ["ReduceSum"]), node.operands)]
    launches = []
    for step, right in enumerate(others):
        needed = set(_extents(result, node.output)).union(*others[step + 1 :])
        sizes = left | right
        batch, m, n, k = (
            math.prod(sizes[label] for label in labels)
            for labels in (
                left.keys() & right.keys() & needed,
                left.keys() - right.keys() & needed,
                right.keys() - left.keys() & needed,
                sizes.keys() - needed,
            )
        )
        reads = node.output if step else node.operands[0], node.operands[step + 1]
        part = "" if step == len(others) - 1 else f"MatMul{step}"
        launches.append(Launch("matmul", Matmul(m, n, k, node.output.dtype, batch), reads, part=part))
        left = {label: size for label, size in sizes.items() if label in needed}
    return launches


@describes("RNN", "GRU", "LSTM")
def recurrent(node: Node) -> list[Launch]:
    """One matmul for the inputs of all steps. Each step then has a matmul for its state, and a kernel for its gates."""
    x, w, r = node.operands[:3]
    (steps, batch), (ways, gates, hidden) = logical(x)[:2][:: -1 if node.attrs["layout"] else 1], logical(r)
    inputs = Matmul(steps * batch, ways * gates, logical(x)[2], x.dtype, bias=True, transpose_b=True)
    state = Matmul(batch, gates, hidden, x.dtype, ways, transpose_b=True)
    whole, one_gate = Stream(x.dtype), Stream(x.dtype, share=hidden / gates)
    ops = ("Add", whole), ("Sigmoid", whole), ("Mul", whole), ("Tanh", one_gate)
    gating = VectorKernel((ways * batch * gates,), (whole, whole), (one_gate,), ops, (whole,))
    return [
        Launch("matmul", inputs, (x, w)),
        Launch("matmul", state, (node.output, r), part="MatMul", runs=steps),
        Launch("elementwise", gating, (node.output, node.output), part="Gates", runs=steps),
    ]


@describes("DeformConv")
def deformable_convolution(node: Node) -> list[Launch]:
    offset = node.operands[2]
    sampling = flat_kernel([offset], [offset], ["Index"] * logical(node.operands[0])[1])
    caveat = "the cost of sampling at the offsets is a guess"
    return [Launch("other", sampling, [offset], caveat=caveat, part="Sample"), *convolution(node)]


@describes("DFT", "STFT", "TopK", "Unique", "NonMaxSuppression")
def logarithmic(node: Node) -> list[Launch]:
    """Transforms and sorts make a pass for each halving."""
    reads = data_operands(node)
    work = flat_kernel(reads, node.outputs, ["Pass"])
    passes = max(max(logical(reads[0]), default=1).bit_length(), 1)
    return [
        Launch("other", replace(work, ops=work.ops * passes), reads, caveat=f"the arithmetic of {node.op} is a guess")
    ]
