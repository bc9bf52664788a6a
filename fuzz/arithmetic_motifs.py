"""Elementwise arithmetic, casts and reductions as optimizers like to find them, and near misses."""

from __future__ import annotations

from npulab.fuzz.draw import Draw, Motif, rank_of
from npulab.ir import Value
from npulab.ir.core import dtypes

_CASTS = ("float32", "float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")


def unary(d: Draw, x: Value) -> Value:
    x = d.numeric(x)
    smooth = ("Relu", "Sigmoid", "Tanh", "Exp", "Floor", "Ceil", "Sin") if x.dtype in dtypes.FLOATS else ()
    return d.op(d.pick("Neg", "Abs", "Sign", "Identity", *smooth), x)


def binary(d: Draw, x: Value) -> Value:
    x = d.numeric(x)
    return d.op(d.pick("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"), *d.either_way(x, d.partner(x)))


def neutral_operand(d: Draw, x: Value) -> Value:
    x = d.numeric(x)
    op, neutral = d.pick(("Add", 0), ("Sub", 0), ("Mul", 1), ("Mul", 0), ("Div", 1), ("Pow", 1), ("Pow", 2))
    if op in ("Div", "Pow"):
        return d.op(op, x, d.filled(x, d.usually(neutral, 2, 3)))
    return d.op(op, *d.either_way(x, d.filled(x, d.usually(neutral, neutral + 1e-3, neutral + 1e-6, -1))))


def constant_chain(d: Draw, x: Value) -> Value:
    x = d.numeric(x)
    for op in d.random.choices(d.pick(("Add", "Sub"), ("Mul", "Div"), ("Add", "Mul"), ("Min", "Max")), k=2):
        constant = d.weights(x, *d.broadcast_shape(x))
        x = d.op(op, *((x, constant) if op == "Div" else d.either_way(x, constant)))
    return x


def inverse_pair(d: Draw, x: Value) -> Value:
    x = d.floating(x)
    first, second = d.pick(
        ("Neg", "Neg"), ("Abs", "Neg"), ("Neg", "Abs"), ("Relu", "Relu"), ("Abs", "Relu"), ("Neg", "Relu"),
        ("Exp", "Log"), ("Abs", "Sqrt"), ("Reciprocal", "Reciprocal"), ("Floor", "Ceil"), ("Sigmoid", "Log"),
    )  # fmt: skip
    return d.op(second, d.op(first, x))


def clips(d: Draw, x: Value) -> Value:
    x = d.floating(x)
    for _ in range(d.pick(1, 2, 2)):
        low, high = d.pick(None, -2.0, -1.0, 0.0, 0.0, 2.0), d.pick(None, -1.0, 1.0, 6.0, 6.0)
        x = d.op("Clip", x, low, high) if d.chance(0.7) else d.op("Relu", x)
    return x


def casts(d: Draw, x: Value) -> Value:
    for to in (*d.random.choices(_CASTS, k=d.pick(0, 1, 1, 2)), d.usually(x.dtype.name, *_CASTS)):
        # What a float becomes in an integer too narrow for it is undefined, so runtimes differ there.
        if x.dtype in dtypes.FLOATS and to in ("int16", "int8", "uint8"):
            x = d.op("Cast", x, to="int32")
        x = d.op("Cast", x, to=to)
    return x


def select(d: Draw, x: Value) -> Value:
    x = d.numeric(x)
    other = d.partner(x)
    condition = d.op(d.pick("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal"), x, other)
    for _ in range(d.pick(0, 0, 1, 2)):
        condition = d.op("Not", condition)
    if d.chance(0.2):
        condition = d.op(d.pick("And", "Or"), condition, d.builder.constant(d.chance(0.5)))
    elif d.chance(0.2):
        condition = d.filled(condition, d.pick(0, 1))
    return d.op("Where", condition, *d.either_way(x, d.usually(other, x)))


def twins(d: Draw, x: Value) -> Value:
    """Two nodes that are the same, or differ in one attribute, constant or the order of their operands."""
    x = d.floating(x)
    if d.chance(0.4):
        op, other = d.pick("Add", "Sub", "Mul"), d.partner(x)
        pair = d.op(op, x, other), d.op(op, *d.either_way(x, other))
    elif d.chance(0.5):
        pair = d.op("Add", x, 0.5), d.op("Add", x, d.pick(0.5, 0.5001, -0.5))
    else:
        pair = d.op("LeakyRelu", x, alpha=0.1), d.op("LeakyRelu", x, alpha=d.pick(0.1, 0.2))
    return d.op(d.pick("Add", "Mul", "Sub"), *pair)


def constant_subgraph(d: Draw, x: Value) -> Value:
    x = d.numeric(x)
    shape = d.broadcast_shape(x)
    folded = d.op(d.pick("Add", "Sub", "Mul", "Div"), d.weights(x, *shape), d.weights(x, *d.pick(shape, ())))
    if d.chance(0.4):
        folded = d.op("Cast", d.op("Cast", folded, to=d.pick("float16", "int32", "float64")), to=x.dtype)
    return d.op(d.pick("Add", "Mul"), x, folded)


def reductions(d: Draw, x: Value) -> Value:
    x = d.numeric(x)
    ops = ("ReduceSum", "ReduceMax", "ReduceMin", *(("ReduceMean",) if x.dtype in dtypes.FLOATS else ()))
    op, axes, keep = d.pick(*ops), d.axes(rank_of(x)), d.chance(0.5)
    y = d.op(op, x, axes, keepdims=keep)
    if not keep and d.chance(0.4):
        return d.op("Unsqueeze", y, d.usually(axes, [0]))
    if rank_of(y) and d.chance(0.3):
        return d.op(d.usually(op, *ops), y, d.axes(rank_of(y)), keepdims=d.chance(0.5))
    return y


def arg_extreme(d: Draw, x: Value) -> Value:
    x = d.floating(x)
    axis = d.axis(rank_of(x))
    before = d.pick("Identity", "Relu", "Neg", "Exp", "Softmax")
    y = d.op(before, x, **({"axis": d.usually(axis, -1)} if before == "Softmax" else {}))
    return d.op(d.pick("ArgMax", "ArgMin"), y, axis=axis, keepdims=d.chance(0.5), select_last_index=d.chance(0.2))


MOTIFS: tuple[Motif, ...] = (
    *(unary, binary, binary, neutral_operand, neutral_operand, constant_chain, inverse_pair, clips, casts, casts),
    *(select, twins, constant_subgraph, reductions, arg_extreme),
)
