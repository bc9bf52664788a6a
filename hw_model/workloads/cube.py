"""Matmuls and convolutions as work for the cube."""

from __future__ import annotations

import math

from npulab.hw_model.templates.work import Matmul, Stream, VectorKernel
from npulab.hw_model.workloads.launch import Launch, logical, named
from npulab.hw_model.workloads.vector import flat_kernel, unknown
from npulab.ir import OPS, Node, Value
from npulab.ir.core.types import BLOCKED_FORMATS


def _is_blocked(value: Value) -> bool:
    return value.type.format in BLOCKED_FORMATS


def matmul(node: Node) -> list[Launch]:
    names = OPS[node.op].operands
    a, b, addend = named(node, names, "a"), named(node, names, "b"), named(node, names, "c", "bias")
    if not (a and b):
        return unknown(node)
    transpose_a, transpose_b = bool(node.attrs.get("transA")), bool(node.attrs.get("transB"))
    left, right = logical(a), logical(b)
    left, right = (1, *left) if len(left) == 1 else left, (*right, 1) if len(right) == 1 else right
    m, k = left[-2:][:: -1 if transpose_a else 1]
    n = right[-2 if transpose_b else -1]
    batch = math.prod(logical(node.output)) // (m * n)
    shared_a, shared_b = (batch > 1 and math.prod(shape[:-2]) == 1 for shape in (left, right))
    if shared_b and not transpose_a and not _is_blocked(a):  # the batch is only more rows
        m, batch, shared_b = m * batch, 1, False
    bias = addend is not None and math.prod(logical(addend)[:-1]) == 1
    work = Matmul(
        *(m, n, k, a.dtype, batch, node.output.dtype, bias),
        *(transpose_a, transpose_b, shared_a, shared_b, _is_blocked(a), _is_blocked(b)),
    )
    launches = [Launch("matmul", work, (a, b))]
    if addend and not bias:
        launches.append(_add(node.output, addend))
    return launches


def _add(result: Value, addend: Value) -> Launch:
    """Only a row can go through the bias table, so a whole matrix is added by a kernel of its own."""
    whole = Stream(result.dtype)
    part = Stream(addend.dtype, share=addend.type.size / result.type.size)
    work = VectorKernel((result.type.size,), (whole, part), (whole,), (("Add", whole),))
    return Launch("elementwise", work, (result, addend), part="Add")


def convolution(node: Node) -> list[Launch]:
    """An implicit matmul: a row for each position, a column for each filter, and a batch of groups."""
    names = OPS[node.op].operands
    x, w = named(node, names, "x"), named(node, names, "w")
    if not (x and w):
        return unknown(node)
    image, filters, result = logical(x), logical(w), logical(node.output)
    groups, window = node.attrs.get("group", 1), math.prod(filters[2:])
    m, n, k = result[0] * math.prod(result[2:]), result[1] // groups, image[1] // groups * window
    work = Matmul(
        *(m, n, k, x.dtype, groups, node.output.dtype, named(node, names, "bias") is not None),
        blocked_a=True,
        blocked_b=True,
        unfold=max(1.0, groups * m * k / math.prod(image)),
    )
    # The cube reads and writes blocks, so plain tensors are converted round it. A constant is converted beforehand.
    before = [_conversion(value) for value in (x, w) if not _is_blocked(value) and not value.is_constant]
    after = [] if _is_blocked(node.output) else [_conversion(node.output)]
    return [*before, Launch("convolution", work, (x, w)), *after]


def _conversion(value: Value) -> Launch:
    return Launch("movement", flat_kernel([value], [value], ["Transpose"]), [value], part="TransData")
