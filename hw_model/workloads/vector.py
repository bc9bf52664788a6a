"""Elementwise ops, reductions, norms and pools as work for the vector unit."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from npulab.hw_model.templates.vector.instructions import instructions, is_known
from npulab.hw_model.templates.vector.work import Stream, VectorKernel
from npulab.hw_model.workloads.launch import Launch, describes, logical
from npulab.ir import OPS, Node, Value
from npulab.ir.core.definition import is_opaque
from npulab.ir.core.dtypes import BITS, FLOAT32, FLOATS
from npulab.ir.ops.control import static_operands

Ints = tuple[int, ...]
# How often a norm sweeps a row that UB cannot hold, where that is not twice.
_SWEEPS = {"Softmax": 3, "LogSoftmax": 3}
# Powers that a kernel gets by multiplying or by a root.
_POWERS = {1: "Mul", 2: "Mul", 3: "Square", 0.5: "Sqrt", -0.5: "Rsqrt", -1: "Reciprocal"}


def data_operands(node: Node) -> list[Value]:
    """The operands that a kernel loads: not shapes and axes, nor single constants, which are its arguments."""
    static = static_operands(node)
    present = [value for index, value in enumerate(node.inputs) if value and index not in static and value.type.size]
    return [value for value in present if value.type.size > 1 or value.data is None or value is node.inputs[0]]


def merge_axes(shape: Ints, tensors: Sequence[Ints], reduced: Collection[int] = ()) -> tuple[Ints, list[Ints], Ints]:
    """Join neighbouring axes that all tensors treat alike. Gives the shape, the spans and the reduced axes."""
    padded = [(1,) * (len(shape) - len(tensor)) + tensor for tensor in tensors]
    sizes: list[int] = []
    patterns: list[tuple[bool, ...]] = []
    for axis, size in enumerate(shape):
        pattern = (axis in reduced, *(tensor[axis] > 1 for tensor in padded))
        if size > 1 and patterns and patterns[-1] == pattern:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            patterns.append(pattern)
    is_reduced, *spans = zip(*(patterns or [(False, *[True] * len(tensors))]))
    return tuple(sizes) or (1,), spans, tuple(axis for axis, flag in enumerate(is_reduced) if flag)


def _kernel(
    shape: Ints,
    reads: Sequence[tuple[Value, Ints]],
    writes: Sequence[tuple[Value, Ints]],
    ops: Sequence[str],
    reduced: Collection[int] = (),
    sweeps: int = 1,
) -> VectorKernel:
    """A kernel whose ops run over all of `shape`. Each tensor comes with the shape that it broadcasts from."""
    sizes, spans, axes = merge_axes(shape, [seen for _, seen in (*reads, *writes)], reduced)
    streams = [Stream(value.dtype, tuple(map(bool, span))) for (value, _), span in zip((*reads, *writes), spans)]
    widest = max((stream.dtype for stream in streams), key=BITS.__getitem__)
    # Narrow floats are summed in float32, in a tensor of their own.
    whole = Stream(FLOAT32 if reduced and widest in FLOATS and BITS[widest] < 32 else widest)
    steps = tuple((op, whole) for op in ops)
    temps = (whole,) if whole.dtype != widest or sum(instructions(op).total() for op in ops) > 1 else ()
    return VectorKernel(sizes, tuple(streams[: len(reads)]), tuple(streams[len(reads) :]), steps, temps, axes, sweeps)


def _guessed(op: str) -> str:
    return "" if is_known(op) else f"the arithmetic of {op} is a guess"


def power_op(exponent: Value | None) -> str:
    return _POWERS.get(exponent.elements[0], "Pow") if exponent and len(exponent.elements or ()) == 1 else "Pow"  # type: ignore[index]


def elementwise(node: Node) -> list[Launch]:
    shape, reads = node.output.type.static_shape, data_operands(node)
    op = power_op(node.inputs[1]) if node.op == "Pow" else node.op
    ops = [op] * (max(len(node.operands) - 1, 1) if OPS[node.op].variadic else 1)
    if not all(_stretches(value.type.static_shape, shape) for value in reads):
        return [Launch("elementwise", flat_kernel(reads, node.outputs, ops), reads, caveat=_guessed(op))]
    work = _kernel(shape, [(value, value.type.static_shape) for value in reads], [(node.output, shape)], ops)
    return [Launch("elementwise", work, reads, caveat=_guessed(op))]


def _stretches(shape: Ints, target: Ints) -> bool:
    return len(shape) <= len(target) and all(size in (1, full) for size, full in zip(shape[::-1], target[::-1]))


def reduction(node: Node) -> list[Launch]:
    x, result = node.operands[0], node.output
    shape, kept = logical(x), logical(result)
    if math.prod(kept) >= math.prod(shape):  # a scan, or a statistic that is applied at once
        return [Launch("reduction", flat_kernel([x], node.outputs, [node.op]), [x], caveat=_guessed(node.op))]
    listed = (node.attrs["axis"],) if "axis" in node.attrs else node.operands[-1].elements if node.inputs[1:] else ()
    if len(kept) == len(shape):
        axes = {axis for axis, size in enumerate(kept) if size != shape[axis]}
    elif listed and all(isinstance(axis, int) for axis in listed):
        axes = {axis % len(shape) for axis in listed}
    else:
        axes = set(range(len(kept), len(shape)))
    left = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    work = _kernel(shape, [(x, shape)], [(value, left) for value in node.outputs], [node.op], axes)
    return [Launch("reduction", work, [x], caveat=_guessed(node.op))]


def normalization(node: Node) -> list[Launch]:
    x, *parameters = data_operands(node)
    shape, attrs = logical(x), node.attrs
    sweeps, ops = _SWEEPS.get(node.op, 2), node.op if is_known(node.op) else "GroupNormalization"
    seen = [logical(value) for value in parameters]
    axes: Collection[int]
    if "axis" in attrs and shape:
        first = attrs["axis"] % len(shape)
        axes = range(first, len(shape) if "epsilon" in attrs else first + 1)
    elif "axes" in attrs and shape:
        axes = {axis % len(shape) for axis in attrs["axes"] or range(len(shape))}
    else:  # its parameters run along the channels
        batch, channels = (*shape, 1, 1)[:2]
        groups = attrs.get("num_groups", channels)
        shape = batch, groups, channels // groups, math.prod(shape[2:])
        seen = [(1, groups, channels // groups, 1)] * len(parameters)
        axes = (0, 2, 3) if attrs.get("training_mode") else (2, 3)
        if attrs.get("training_mode") == 0:
            axes, sweeps, ops = (), 1, "Mul Add"
        elif "size" in attrs:  # a window over the channels
            axes, sweeps, ops = (), 1, "Mul Pow Div" + " Add" * min(attrs["size"], channels)
    work = _kernel(shape, [(x, shape), *zip(parameters, seen)], [(node.output, shape)], ops.split(), axes, sweeps)
    return [Launch("normalization", work, [x, *parameters])]


def pooling(node: Node) -> list[Launch]:
    x, op = node.operands[0], "Max" if "Max" in node.op else "Add"
    shape = logical(x)
    if "kernel_shape" not in node.attrs:
        shape = math.prod(shape[:2]), math.prod(shape[2:])
        return [
            Launch("pooling", _kernel(shape, [(x, shape)], [(node.output, (shape[0], 1))], ["ReduceSum"], [1]), [x])
        ]
    work = flat_kernel([x], node.outputs)
    window = math.prod(node.attrs["kernel_shape"])
    taps = replace(work.writes[0], share=work.writes[0].share * window)
    return [Launch("pooling", replace(work, ops=((op, taps),)), [x])]


def flat_kernel(reads: Sequence[Value], writes: Sequence[Value], ops: Sequence[str] = ()) -> VectorKernel:
    """One pass over tensors that need not line up. The ops run over the largest."""
    largest = max((*writes, *reads), key=lambda value: (value.type.size, BITS[value.dtype]))
    count = max(largest.type.size, 1)
    loads, stores = (
        tuple(Stream(value.dtype, share=value.type.size / count) for value in values) for values in (reads, writes)
    )
    return VectorKernel((count,), loads, stores, tuple((op, Stream(largest.dtype)) for op in ops))


@describes("QuantizeLinear", "DequantizeLinear")
def quantizer(node: Node) -> list[Launch]:
    reads = data_operands(node)
    return [Launch("elementwise", flat_kernel(reads, node.outputs, [node.op]), reads)]


def unknown(node: Node) -> list[Launch]:
    reads = data_operands(node)
    what = f"{node.op} has no cost rule" if not is_opaque(node) else f"{node.op} is opaque"
    caveat = f"{what}: priced as one pass over its tensors"
    return [Launch("other", flat_kernel(reads, node.outputs, [node.op]), reads, caveat=caveat)]
