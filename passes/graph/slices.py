"""Joins chains of slices, and cancels them against Concat."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate, takewhile

from npulab.ir import Graph, Node, Value
from npulab.ir.ops.movement import slice_of
from npulab.ir.ops.rules import int_list
from npulab.passes.graph.doubtful_sizes import sizes_hold
from npulab.passes.graph.matching import operand
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter

# An axis to its start, end and step.
Bounds = dict[int, tuple[int, int, int]]
# Flattening a long chain into ever longer lists would take quadratic time.
_MOST_PIECES = 64


@dataclass(frozen=True)
class Slices(TensorRewrite):
    """Join slices, slice the piece in place of its Concat, flatten nested Concats, and undo a Split that is joined."""

    name = "slices"
    exact = True

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op not in ("Slice", "Concat") or not node.output.rank or not sizes_hold(node, rw):
            return None
        if node.op == "Concat":
            return _simpler_concat(node, rw)
        inner, bounds = rw.producer(node.operands[0], "Slice", "Concat"), _bounds(node)
        if inner is None or bounds is None:
            return None
        return _joined(inner, bounds, rw) if inner.op == "Slice" else _from_piece(inner, bounds, rw)


def _bounds(node: Node) -> Bounds | None:
    rank, starts = node.operands[0].rank, int_list(node.operands[1])
    if rank is None or starts is None:
        return None
    ends, axes, steps = (
        int_list(value) if (value := operand(node, index)) else default
        for index, default in ((2, None), (3, range(len(starts))), (4, (1,) * len(starts)))
    )
    if ends is None or axes is None or steps is None:
        return None
    return {axis % rank: (start, end, step) for axis, start, end, step in zip(axes, starts, ends, steps)}


def _sliced(x: Value, bounds: Bounds, rw: Rewriter) -> Value:
    if not bounds:
        return x
    starts, ends, steps = zip(*bounds.values())
    return rw.add("Slice", [x, starts, ends, list(bounds), steps]).output


def _indices(size: int, bounds: tuple[int, int, int]) -> range | None:
    # Runtimes disagree on a backward slice that ends past the axis.
    return None if bounds[2] < 0 and bounds[1] >= size else range(size)[slice_of(size, *bounds)]


def _as_bounds(indices: range, size: int) -> tuple[int, int, int]:
    if len(indices) < 2:
        return (indices[0], indices[0] + 1, 1) if indices else (0, 0, 1)
    end = indices[-1] + (1 if indices.step > 0 else -1)
    return indices[0], end if end >= 0 else -size - 1, indices.step


def _joined(inner: Node, outer: Bounds, rw: Rewriter) -> Value | None:
    x, bounds = inner.operands[0], _bounds(inner)
    if bounds is None or x.shape is None:
        return None
    for axis, second in outer.items():
        size = x.shape[axis]
        if axis not in bounds:
            bounds[axis] = second
        elif type(size) is int:
            first = _indices(size, bounds[axis])
            if first is None or _indices(len(first), second) is None:
                return None
            bounds[axis] = _as_bounds(first[slice_of(len(first), *second)], size)
        elif bounds[axis][2] == second[2] == 1 and min(*bounds[axis], *second) >= 0:
            start, end, _ = bounds[axis]
            bounds[axis] = min(start + second[0], end), min(start + second[1], end), 1
        else:
            return None
    return _sliced(x, bounds, rw)


def _from_piece(concat: Node, bounds: Bounds, rw: Rewriter) -> Value | None:
    shape = concat.output.shape or ()
    axis = concat.attrs["axis"] % len(shape)
    size = shape[axis]
    wanted = _indices(size, bounds[axis]) if type(size) is int and axis in bounds else None
    if not wanted:
        return None
    table = rw.once(_piece_starts)
    if concat not in table:
        lengths = [piece.shape[axis] if piece.shape else None for piece in concat.operands]
        table[concat] = list(accumulate(takewhile(lambda length: type(length) is int, lengths), initial=0))  # type: ignore[arg-type]
    starts = table[concat]
    place = bisect_right(starts, wanted[0]) - 1
    if place + 1 == len(starts) or not starts[place] <= wanted[-1] < starts[place + 1]:
        return None
    piece, start, length = concat.inputs[place], starts[place], starts[place + 1] - starts[place]
    assert piece is not None
    inside = range(wanted.start - start, wanted.stop - start, wanted.step)
    others = {other: each for other, each in bounds.items() if other != axis}
    return _sliced(piece, others if inside == range(length) else bounds | {axis: _as_bounds(inside, length)}, rw)


def _piece_starts(graph: Graph) -> dict[Node, list[int]]:
    """Filled as Concats are met: where each piece starts, as far as the lengths are known."""
    return {}


def _simpler_concat(node: Node, rw: Rewriter) -> Value | None:
    rank = node.output.rank or 1
    axis = node.attrs["axis"] % rank
    split = rw.producer(node.operands[0], "Split")
    if split and split.attrs["axis"] % rank == axis and split.outputs == node.operands:
        return split.operands[0]
    pieces: list[Value] = []
    for value in node.operands:
        inner = rw.producer(value, "Concat", sole_use=True)
        if inner and inner.attrs["axis"] % rank == axis and len(inner.operands) <= _MOST_PIECES:
            pieces += inner.operands
        elif not value.shape or value.shape[axis] != 0:
            pieces.append(value)
    if not pieces or tuple(pieces) == node.operands:
        return None
    return pieces[0] if len(pieces) == 1 else rw.add("Concat", pieces, node.attrs).output
