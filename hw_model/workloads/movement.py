"""Copies, transposes and gathers. What they cost turns on how many elements lie side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from npulab.hw_model.templates.vector.instructions import (
    RAGGED_TRANSPOSE,
    ROW_MOVE,
    SHORT_RUN,
    TRANS_DATA,
    TRANS_FILTERS,
    TRANSPOSE,
)
from npulab.hw_model.templates.vector.work import Stream, VectorKernel
from npulab.hw_model.templates.work import CUBE_ROWS
from npulab.hw_model.workloads.launch import Launch, describes, logical
from npulab.hw_model.workloads.vector import data_operands, flat_kernel
from npulab.ir import Node, Value
from npulab.ir.core.types import BLOCKED_FORMATS


def _run(part: Value, whole: Value) -> int | None:
    """The unbroken stretch of a window onto a larger tensor, or None where it is all one stretch."""
    inner, outer = part.type.static_shape, whole.type.static_shape
    run = 1
    for size, full in zip(inner[::-1], outer[::-1]):
        run *= min(size, full)
        if size != full:
            break
    return run if run < min(part.type.size, whole.type.size) else None


def _with_runs(streams: Sequence[Stream], runs: Sequence[int | None]) -> tuple[Stream, ...]:
    return tuple(replace(stream, run=run) for stream, run in zip(streams, runs))


def copy(node: Node) -> list[Launch]:
    """Reads no more of an operand than the results can hold, as a Slice does."""
    reads, writes = data_operands(node), [value for value in node.outputs if value.type.size]
    count = sum(value.type.size for value in writes)
    if len(reads) == 1 and len(writes) > 1:  # one stream for all the pieces, since a core handles one at a time
        load, store = Stream(reads[0].dtype), Stream(writes[0].dtype)
        work = VectorKernel((count,), (replace(load, run=_run(writes[0], reads[0])),), (store,))
        return [Launch("movement", work, reads)]
    loads = [Stream(value.dtype, share=min(value.type.size / count, 1)) for value in reads]
    runs = [_run(writes[0], value) if value.type.size > count else None for value in reads]
    pieces = [_run(value, writes[0]) for value in reads if value.type.size < count]
    store = Stream(writes[0].dtype, run=min(filter(None, pieces), default=None))
    return [Launch("movement", VectorKernel((count,), _with_runs(loads, runs), (store,)), reads)]


@describes("Expand", "BroadcastTo", "Tile")
def fill(node: Node) -> list[Launch]:
    reads = data_operands(node)
    return [Launch("movement", flat_kernel(reads, node.outputs, ["Fill"]), reads)]


def permutation(x: Value, shape: Sequence[int], perm: Sequence[int]) -> Launch:
    """Where the innermost axis stays, whole rows are copied. Otherwise tiles are also turned round in UB."""
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    groups: list[list[int]] = []  # axes that stay together, in the result's order
    for place in (kept.index(axis) for axis in perm if axis in kept):
        if groups and groups[-1][-1] == place - 1:
            groups[-1].append(place)
        else:
            groups.append([place])
    count, whole = math.prod(shape), Stream(x.dtype)
    if len(groups) < 2:
        return Launch("movement", VectorKernel((count,), (whole,), (whole,)), [x])
    source, target = (math.prod(shape[kept[place]] for place in group) for group in (max(groups), groups[-1]))
    if max(groups) is groups[-1]:
        ops = [(ROW_MOVE, replace(whole, share=1 / source))]
    else:
        ops = [(RAGGED_TRANSPOSE if source % CUBE_ROWS or target % CUBE_ROWS else TRANSPOSE, whole)]
        if groups[-2] is not max(groups):  # a tile's rows do not follow one another in the result
            ops.append((SHORT_RUN, replace(whole, share=1 / min(source, target))))
    return Launch("transpose", VectorKernel((count,), (whole,), (whole,), tuple(ops)), [x])


@describes("Transpose")
def transpose(node: Node) -> list[Launch]:
    x = node.operands[0]
    shape = logical(x)
    return [permutation(x, shape, [axis % len(shape) for axis in node.attrs["perm"] or range(len(shape))[::-1]])]


@describes("DepthToSpace", "SpaceToDepth")
def shuffle(node: Node) -> list[Launch]:
    x, block = node.operands[0], node.attrs["blocksize"]
    columns = min(logical(x)[-1], logical(node.output)[-1])
    return [permutation(x, (x.type.size // columns // block, block, columns), (0, 2, 1))]


@describes("TransData")
def trans_data(node: Node) -> list[Launch]:
    """FRACTAL_NZ moves runs of C0 elements. The other layouts bring the channels innermost, which is a transpose."""
    x, formats = node.operands[0], {node.operands[0].type.format, node.output.type.format}
    blocked = node.output if node.output.type.format in BLOCKED_FORMATS else x
    work = flat_kernel([x], node.outputs)
    if formats & {"FRACTAL_NZ", "NHWC"} and formats & set(BLOCKED_FORMATS):
        work = replace(work, writes=_with_runs(work.writes, [16 * blocked.type.static_shape[-1]]))
    elif len(formats) > 1:
        step = TRANS_FILTERS if "FRACTAL_Z" in formats else TRANS_DATA
        work = replace(work, ops=((step, Stream(blocked.dtype)),))
    return [Launch("movement", work, [x])]


@describes("Gather", "GatherND", "GatherElements")
def gather(node: Node) -> list[Launch]:
    x, indices = node.operands[:2]
    count, shape = node.output.type.size, logical(x)
    if node.op == "Gather":
        run = math.prod(shape[node.attrs["axis"] % len(shape) + 1 :])
    else:
        run = count * (logical(indices)[-1] if node.op == "GatherND" else 1) // max(indices.type.size, 1)
    rows, whole = Stream(x.dtype, run=max(run, 1)), Stream(x.dtype)
    index = Stream(indices.dtype, share=indices.type.size / count)
    return [Launch("movement", VectorKernel((count,), (rows, index), (whole,), (("Index", index),)), [x, indices])]


@describes("Resize")
def resize(node: Node) -> list[Launch]:
    """Each axis that changes is picked from, or blended from two or four neighbours."""
    x = node.operands[0]
    axes = sum(old != new for old, new in zip(logical(x), logical(node.output)))
    taps = {"linear": 2, "cubic": 4}.get(node.attrs["mode"], 0)
    return [Launch("movement", flat_kernel([x], node.outputs, ["Fill", *["Mul", "Add"] * taps * axes]), [x])]


@describes("ScatterElements", "ScatterND")
def scatter(node: Node) -> list[Launch]:
    reads = data_operands(node)
    work = flat_kernel(reads, node.outputs)
    index = Stream(node.operands[1].dtype, share=node.operands[1].type.size / work.shape[0])
    return [Launch("movement", replace(work, ops=(("Index", index),)), reads)]
