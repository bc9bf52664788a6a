"""Layers with what gets folded into them, and norms and activations spelled out in pieces."""

from __future__ import annotations

import math
from typing import Any

from npulab.fuzz.draw import Draw, Motif, fixed, rank_of, require, shape_of
from npulab.ir import Value


def convolution(d: Draw, x: Value) -> Value:
    x = _image(d, x)
    spatial, channels = rank_of(x) - 2, fixed(shape_of(x)[1])
    op, group = d.usually("Conv", "ConvTranspose"), d.usually(1, channels)
    if d.chance(0.2):
        x = d.op(d.pick("Mul", "Add"), x, d.weights(x, channels, *[1] * spatial))
    x = _padded(d, x)
    filters, kernel = group * d.pick(1, 2), [d.pick(1, 2, 3)] * spatial
    shape = (filters, channels // group) if op == "Conv" else (channels, filters // group)
    window: Any = d.pick({}, {}, {"pads": [1] * 2 * spatial}, {"strides": [2] * spatial}, {"auto_pad": "SAME_UPPER"})
    bias = d.weights(x, filters) if d.chance(0.6) else None
    return _affine(d, d.op(op, x, d.weights(x, *shape, *kernel), bias, group=group, **window))


def pooling(d: Draw, x: Value) -> Value:
    x = _padded(d, _image(d, x))
    spatial = rank_of(x) - 2
    window: Any = d.pick({}, {}, {"pads": [1] * 2 * spatial}, {"strides": [2] * spatial, "ceil_mode": d.chance(0.5)})
    if d.chance(0.5):
        return d.op("MaxPool", x, kernel_shape=[2] * spatial, **window)
    return d.op("AveragePool", x, kernel_shape=[2] * spatial, count_include_pad=d.chance(0.5), **window)


def _image(d: Draw, x: Value) -> Value:
    """The value itself where windows fit it at every size, or else a new input."""
    shape = shape_of(x)
    is_fixed = all(isinstance(size, int) for size in shape[1:])
    if x.dtype.name == "float32" and len(shape) in (3, 4) and is_fixed and min(map(fixed, shape[2:])) >= 3:
        return x
    return d.input("float32", (d.pick(1, d.size()), d.pick(2, 3), *d.usually((4, 4), (5,), (3, 5))))


def _padded(d: Draw, x: Value) -> Value:
    if d.chance(0.5):
        return x
    spatial = rank_of(x) - 2
    amounts = [0, 0, *[d.usually(1, 0)] * spatial, d.usually(0, 0, 0, 1), 0, *[d.usually(1, 0, 2)] * spatial]
    mode = d.usually("constant", "reflect", "edge")
    return d.op("Pad", x, amounts, d.usually(d.pick(None, 0.0), 1.0, -math.inf if d.chance(0.1) else -1.0), mode=mode)


def _affine(d: Draw, y: Value) -> Value:
    """Scales and shifts along the channels, or along another axis."""
    for _ in range(d.pick(0, 1, 1, 2)):
        channels = shape_of(y)[1] if rank_of(y) > 1 else None
        if isinstance(channels, int) and d.chance(0.5):
            scale, shift, mean = (d.weights(y, channels) for _ in range(3))
            variance, epsilon = d.weights(y, channels, positive=True), d.pick(1e-5, 1e-3, 0.1)
            y = d.op("BatchNormalization", y, scale, shift, mean, variance, epsilon=epsilon)
            continue
        along = (channels, *[1] * (rank_of(y) - 2)) if isinstance(channels, int) else ()
        op, constant = d.pick("Add", "Add", "Mul", "Sub", "Div"), d.weights(y, *d.pick(along, d.broadcast_shape(y)))
        y = d.op(op, *((y, constant) if op == "Div" else d.either_way(y, constant)))
    return y


def dense(d: Draw, x: Value) -> Value:
    x = d.floating(x)
    require(rank_of(x))
    if rank_of(x) > 1 and d.chance(0.3):
        x = d.op("Transpose", x, perm=[*range(rank_of(x) - 2), rank_of(x) - 1, rank_of(x) - 2])
    rows, columns = fixed(shape_of(x)[-1]), d.pick(1, 2, 3, 3)
    if rank_of(x) == 2 and d.chance(0.4):
        is_flipped = d.chance(0.5)
        weights = d.weights(x, *((columns, rows) if is_flipped else (rows, columns)))
        bias = d.weights(x, *d.pick((columns,), (1, columns), ())) if d.chance(0.6) else None
        scales = {"alpha": d.usually(1.0, 0.5), "beta": d.usually(1.0, 2.0, 0.0)}
        return _affine(d, d.op("Gemm", x, weights, bias, transB=is_flipped, **scales))
    if d.chance(0.2):
        return _affine(d, d.op("MatMul", x, d.op("Transpose", d.weights(x, columns, rows))))
    if d.chance(0.2):
        return _affine(d, d.op("MatMul", x, d.input(x.dtype, (rows, columns))))
    return _affine(d, d.op("MatMul", x, d.weights(x, *d.usually((rows, columns), (rows,), (1, rows, columns)))))


def norm_in_pieces(d: Draw, x: Value) -> Value:
    x = d.floating(x)
    rank = rank_of(x)
    require(rank)
    axes = d.usually([d.pick(-1, rank - 1)], d.axes(rank))
    if d.chance(0.6):
        x = d.op("Sub", x, d.op("ReduceMean", x, axes))
    square = d.op("Mul", x, x) if d.chance(0.5) else d.op("Pow", x, d.usually(2.0, 2.0, 4.0))
    variance, epsilon = d.op("ReduceMean", square, d.usually(axes, axes, d.axes(rank))), d.pick(1e-5, 1e-3, 0.1)
    if d.chance(0.85):
        spread = d.op("Sqrt", d.op("Add", *d.either_way(variance, epsilon)))
    else:
        spread = d.op("Add", d.op("Sqrt", variance), epsilon)
    y = d.op("Div", x, spread) if d.chance(0.6) else d.op("Mul", *d.either_way(x, d.op("Reciprocal", spread)))
    for op in d.pick((), ("Mul",), ("Mul", "Add"), ("Add",)):
        last = shape_of(y)[-1]
        shape = d.usually((last,) if isinstance(last, int) else (), d.broadcast_shape(y))
        y = d.op(op, *d.either_way(y, d.weights(y, *shape)))
    return y


def softmax_in_pieces(d: Draw, x: Value) -> Value:
    x = d.floating(x)
    axis = d.axis(rank_of(x))
    if d.chance(0.25):
        return d.op("Log", d.op("Softmax", x, axis=axis))
    if d.chance(0.8):
        x = d.op("Sub", x, d.op("ReduceMax", x, [d.usually(axis, d.axis(rank_of(x)))]))
    powers = d.op("Exp", x)
    return d.op("Div", powers, d.op("ReduceSum", powers, d.usually([axis], d.axes(rank_of(x)))))


def activation_in_pieces(d: Draw, x: Value) -> Value:
    x = d.floating(x)
    require(x.dtype.name != "float64")
    kind = d.pick("erf", "erf", "tanh", "swish", "hard swish")
    if kind == "swish":
        return d.op("Mul", *d.either_way(x, d.op("Sigmoid", d.usually(x, d.partner(x)))))
    if kind == "hard swish":
        gate = d.op("Clip", d.op("Add", x, d.usually(3.0, 3.001, 2.0)), 0.0, d.usually(6.0, 5.0))
        return d.op("Div", d.op("Mul", gate, x) if d.chance(0.5) else gate, d.usually(6.0, 6.0005))
    if kind == "erf":
        gate = d.op("Erf", d.op("Div", x, d.usually(math.sqrt(2), 1.414, 2.0)))
    else:
        cubic = d.op("Add", x, d.op("Mul", d.op("Pow", x, 3.0), d.usually(0.044715, 0.0447, 0.05)))
        gate = d.op("Tanh", d.op("Mul", cubic, d.usually(math.sqrt(2 / math.pi), 0.8)))
    factors = [x, d.op("Add", gate, d.usually(1.0, 1.001)), d.filled(x, d.usually(0.5, 0.51))]
    d.random.shuffle(factors)
    return d.op("Mul", d.op("Mul", *factors[:2]), factors[2])


MOTIFS: tuple[Motif, ...] = (
    *(convolution, convolution, pooling, dense, dense, dense, norm_in_pieces, softmax_in_pieces),
    activation_in_pieces,
)
