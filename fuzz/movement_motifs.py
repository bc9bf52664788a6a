"""Chains of ops that only move data, and arithmetic on shapes."""

from __future__ import annotations

import math

import numpy as np

from npulab.fuzz.draw import Draw, Motif, fixed, rank_of, require, shape_of
from npulab.ir import Value

_END = 2**63 - 1


def transposes(d: Draw, x: Value) -> Value:
    rank = rank_of(x)
    require(rank > 1)
    perm = d.random.sample(range(rank), rank)
    y = d.op("Transpose", x, perm=d.usually(perm, None))
    if d.chance(0.4):
        y = d.numeric(y)
        y = d.op("Abs", y) if d.chance(0.4) else d.op(d.pick("Add", "Mul", "Sub"), *d.either_way(y, d.partner(y)))
    if d.chance(0.2):
        return y
    return d.op("Transpose", y, perm=d.pick(np.argsort(perm).tolist(), d.usually(perm, None)))


def reshapes(d: Draw, x: Value) -> Value:
    start = shape_of(x)
    for _ in range(d.pick(1, 2, 2, 3)):
        x = d.pick(_reshape, _reshape, _squeeze, _unsqueeze, _flatten)(d, x)
        if d.chance(0.15):
            x = d.op("Abs", d.numeric(x))
    if all(isinstance(size, int) for size in start) and d.chance(0.3):
        return d.op("Reshape", x, np.array(start, np.int64))
    return x


def _reshape(d: Draw, x: Value) -> Value:
    shape = shape_of(x)
    kept = d.random.randint(0, len(shape))
    if not all(isinstance(size, int) for size in shape[kept:]):
        return d.op("Reshape", x, [*[0] * kept, *d.pick([-1], [1, -1], [-1, 1])])
    count = math.prod(map(fixed, shape[kept:]))
    factor = d.pick(*(each for each in range(1, count + 1) if count % each == 0))
    rest = d.pick([count], [-1], [factor, count // factor], [factor, -1], [-1, factor])
    return d.op("Reshape", x, [*(d.pick(0, size) if isinstance(size, int) else 0 for size in shape[:kept]), *rest])


def _squeeze(d: Draw, x: Value) -> Value:
    units = [axis for axis, size in enumerate(shape_of(x)) if size == 1]
    if not units:
        return _squeeze(d, _unsqueeze(d, x))
    if x.type.is_static and d.chance(0.2):
        return d.op("Squeeze", x)
    return d.op("Squeeze", x, [d.pick(*units) - rank_of(x) * d.chance(0.4)])


def _unsqueeze(d: Draw, x: Value) -> Value:
    count = d.usually(1, 2)
    rank = rank_of(x) + count
    return d.op("Unsqueeze", x, [axis - rank * d.chance(0.4) for axis in d.random.sample(range(rank), count)])


def _flatten(d: Draw, x: Value) -> Value:
    return d.op("Flatten", x, axis=d.axis(rank_of(x)))


def slices(d: Draw, x: Value) -> Value:
    axis = d.axis(rank_of(x))
    for _ in range(d.pick(1, 2, 2)):
        size = shape_of(x)[axis]
        whole = size if isinstance(size, int) else d.pick(3, 1000)
        start, end, step = d.pick(
            (0, _END, 1), (0, whole, 1), (0, _END, 2), (1, _END, 1), (0, -1, 1), (-2, _END, 1), (0, 2, 1), (1, 3, 1),
            (-1, -_END, -1), (-1, 0, -1),
        )  # fmt: skip
        x = d.op("Slice", x, [start], [end], [axis], *([[step]] if step != 1 or d.chance(0.5) else []))
        axis = d.usually(axis, d.axis(rank_of(x)))
    return x


def split_and_join(d: Draw, x: Value) -> Value:
    axis = d.axis(rank_of(x))
    size = fixed(shape_of(x)[axis])
    require(size > 1)
    cut = d.random.randrange(1, size)
    if d.chance(0.5):
        parts = list(d.builder.op("Split", x, [cut, size - cut], axis=axis, outputs=2))
        d.values += parts
    else:
        parts = [d.op("Slice", x, [start], [end], [axis]) for start, end in ((0, cut), (d.usually(cut, 0), size))]
    other_axis = d.axis(rank_of(x)) if parts[0].shape == parts[1].shape else axis
    return d.op("Concat", *d.usually(parts, parts[::-1]), axis=d.usually(axis, other_axis))


def concats(d: Draw, x: Value) -> Value:
    axis = d.axis(rank_of(x))
    alike = [value for value in d.values if (value.dtype, value.shape) == (x.dtype, x.shape)]
    y = d.op("Concat", x, *d.random.choices(alike, k=d.usually(1, 0)), axis=axis)
    if d.chance(0.4):
        return d.op("Concat", *d.either_way(y, x), axis=axis)
    if d.chance(0.3):
        return d.op("Concat", y, y, axis=d.axis(rank_of(x)))
    size = shape_of(x)[axis]
    return d.op("Slice", y, [d.usually(0, 1)], [size], [axis]) if isinstance(size, int) and d.chance(0.5) else y


def expand(d: Draw, x: Value) -> Value:
    x = d.numeric(x)
    if d.chance(0.2):
        return d.op("Tile", x, np.array([d.usually(1, 2) for _ in shape_of(x)], np.int64))
    other = d.partner(x)
    target = d.op("Shape", other) if d.chance(0.4) else np.array(d.broadcast_shape(x), np.int64)
    y = d.op("Expand", x, target)
    return d.op(d.pick("Add", "Mul"), *d.either_way(y, d.pick(other, x))) if d.chance(0.6) else y


def gather(d: Draw, x: Value) -> Value:
    axis = d.axis(rank_of(x))
    size = shape_of(x)[axis]
    every = list(range(size)) if isinstance(size, int) else [0]
    indices = d.pick(0, -1, [0], every, every[::-1], [every], [index - len(every) for index in every])
    return d.op("Gather", x, np.array(indices, d.usually("int64", "int32")), axis=axis)


def pads(d: Draw, x: Value) -> Value:
    x = d.floating(x)
    require(rank_of(x))
    for _ in range(d.pick(1, 2)):
        amounts = [d.usually(0, 1) for _ in range(2 * rank_of(x))]
        x = d.op("Pad", x, amounts, d.pick(None, 0.0, 1.5), mode=d.usually("constant", "edge"))
    return x


def computed_shape(d: Draw, x: Value) -> Value:
    """A reshape to sizes that are read from the tensor, as exporters write it."""
    rank = rank_of(x)
    require(rank)
    shape = d.op("Shape", x)
    if d.chance(0.3):
        shape = d.op("Cast", d.op("Cast", shape, to="int32"), to="int64")

    def size(axis: int) -> Value:
        if d.chance(0.3):
            return d.op("Shape", x, start=axis - rank * d.chance(0.5), end=axis + 1)
        if d.chance(0.3):
            return d.op("Slice", shape, [axis], [axis + 1])
        return d.op("Unsqueeze", d.op("Gather", shape, axis - rank * d.chance(0.3)), [0])

    sizes: list[Value | list[int]] = [size(axis) for axis in d.usually([*range(rank)], [*range(rank)][::-1])]
    if rank > 1 and d.chance(0.4):
        sizes[:2] = [d.op("Mul", *sizes[:2])]
    if d.chance(0.4):
        sizes[d.axis(len(sizes))] = [-1]
    return d.op("Reshape", x, d.op("Concat", *sizes, axis=0), allowzero=False)


def size_as_number(d: Draw, x: Value) -> Value:
    x = d.numeric(x)
    size = d.op("Size", x) if d.chance(0.3) else d.op("Gather", d.op("Shape", x), d.axis(rank_of(x)))
    if d.chance(0.5):
        size = d.op(d.pick("Div", "Mod", "Max"), d.op("Sub", size, d.pick(0, 4)), d.pick(2, 3))
    return d.op(d.pick("Add", "Mul"), x, d.op("Cast", size, to=x.dtype))


MOTIFS: tuple[Motif, ...] = (
    *(transposes, transposes, reshapes, reshapes, slices, slices, split_and_join, concats, expand, gather, pads),
    *(computed_shape, size_as_number),
)
