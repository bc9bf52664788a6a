"""Matmuls and convolutions as work for the cube."""

from __future__ import annotations

import math
from itertools import starmap

from npulab.hw_model.templates.convolution.work import Convolution
from npulab.hw_model.templates.matmul.epilogue import RESCALE, Epilogue
from npulab.hw_model.templates.matmul.work import Matmul
from npulab.hw_model.templates.vector.instructions import PACK_GROUPS, TRANS_DATA, TRANS_FILTERS
from npulab.hw_model.templates.vector.work import Stream, VectorKernel
from npulab.hw_model.workloads.launch import Launch, logical, named
from npulab.hw_model.workloads.vector import flat_kernel, unknown
from npulab.ir import OPS, Node, Value
from npulab.ir.core.dtypes import INTEGERS, REALS
from npulab.ir.core.types import BLOCKED_FORMATS
from npulab.ir.ops.conv import slides, transposed_slides


def is_blocked(value: Value) -> bool:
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
    if shared_b and not transpose_a and not is_blocked(a):  # the batch is only more rows
        m, batch, shared_b = m * batch, 1, False
    bias = addend is not None and math.prod(logical(addend)[:-1]) == 1
    work = Matmul(
        *(m, n, k, a.dtype, batch, node.output.dtype, bias),
        *(transpose_a, transpose_b, shared_a, shared_b, is_blocked(a), is_blocked(b)),
        epilogue=RESCALE if a.dtype in INTEGERS and node.output.dtype in REALS else Epilogue(),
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
    names = OPS[node.op].operands
    x, w = named(node, names, "x"), named(node, names, "w")
    if not (x and w):
        return unknown(node)
    (batch, channels, *image), window, (_, filters, *result) = logical(x), logical(w)[2:], logical(node.output)
    groups, transposed = node.attrs.get("group", 1), "output_padding" in node.attrs
    axes = (transposed_slides if transposed else slides)(image, window, node.attrs)
    work = Convolution(
        *(batch, groups, channels // groups, filters // groups, tuple(image), tuple(result), window),
        strides=tuple(axis.stride for axis in axes),
        dilations=tuple(axis.dilation for axis in axes),
        pads=tuple(axis.before for axis in axes),
        dtype=x.dtype,
        out_dtype=node.output.dtype,
        bias=named(node, names, "bias") is not None,
        transposed=transposed,
    )
    return with_conversions(Launch("convolution", work, (x, w)), node.output)


def with_conversions(launch: Launch, result: Value) -> list[Launch]:
    """A convolution reads and writes blocks, so plain tensors are converted round it, and a constant beforehand."""
    assert isinstance(launch.work, Convolution)
    steps = TRANS_DATA, PACK_GROUPS if launch.work.groups > 1 else TRANS_FILTERS
    plain = [(v, step) for v, step in zip(launch.reads, steps) if v and not is_blocked(v) and not v.is_constant]
    after = [] if is_blocked(result) else [_conversion(result, TRANS_DATA)]
    return [*starmap(_conversion, plain), launch, *after]


def _conversion(value: Value, step: str) -> Launch:
    return Launch("movement", flat_kernel([value], [value], [step]), [value], part="TransData")
