"""Spells a node of the IR for one ONNX opset, or finds that the opset is too old for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import chain, repeat

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from npulab.frontends.onnx.opsets.draft import Draft, known_numbers
from npulab.frontends.onnx.opsets.schemas import NEWEST
from npulab.frontends.onnx.opsets.upgrade import GRID_MODES, MOVED
from npulab.ir import OPS, Dim, SymDim, Value, dims
from npulab.ir.core import dtypes
from npulab.ir.ops.cann import joint_axis
from npulab.ir.ops.rules import conflict

Downgrade = Callable[[Draft], None]

# Attribute values that came later than their attribute, which schemas do not record.
_VALUES_SINCE = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(op, "reduction", how): 18 for op in ("ScatterND", "ScatterElements") for how in ("min", "max")},
}
_NEGATIVE_AXES_SINCE = 11
_EXPAND_SINCE = 8
_DOWNGRADES: dict[str, tuple[int, Downgrade]] = {}


class TooOld(Exception):
    """The opset cannot express the node. The argument says what it lacks."""


def downgrade(node: Draft) -> None:
    """Change the node in place. The helper nodes that it adds have the IR's semantics."""
    for name, item in node.attrs.items():
        if isinstance(item, str) and node.opset < _VALUES_SINCE.get((node.op, name, item), 0):
            raise TooOld(f"{name} {item}")
    if node.op in _DOWNGRADES and node.opset < _DOWNGRADES[node.op][0]:
        _DOWNGRADES[node.op][1](node)
    since, names = MOVED.get(node.op, (0, ()))
    if node.opset < since:
        _move_to_attributes(node, names)
    if node.opset < _NEGATIVE_AXES_SINCE:
        _count_axes_from_the_front(node)


def _move_to_attributes(node: Draft, names: tuple[str, ...]) -> None:
    for index, name in enumerate(names, 1):
        if (value := node.input(index)) is None:
            continue
        numbers = known_numbers(value)
        if numbers is None:
            raise TooOld(f"{name} as an input")
        if name in ("min", "max", "value") and not np.array_equal(np.array(numbers, "f"), numbers, equal_nan=True):
            raise TooOld(f"{name} beyond float32")
        if numbers:
            node.attrs[name] = numbers[0] if name in ("min", "max", "value", "k") else numbers
        node.inputs[index] = None
    if node.attrs.get("axes"):
        node.attrs.pop("noop_with_empty_axes", None)


def _count_axes_from_the_front(node: Draft) -> None:
    for name in ("axis", "axes"):
        axes = np.array(node.attrs.get(name) or 0)
        # Old files have negative axes too, and runtimes take them. So where the rank is open, they stay.
        if axes.min() >= 0 or node.op in ("Gather", "OneHot") or node.x.rank is None:
            continue
        rank = node.x.rank + (axes.size if node.op == "Unsqueeze" else 0)
        node.attrs[name] = (axes + rank * (axes < 0)).tolist()


def _before(opset: int, *ops: str) -> Callable[[Downgrade], Downgrade]:
    def register(function: Downgrade) -> Downgrade:
        _DOWNGRADES.update(dict.fromkeys(ops, (opset, function)))
        return function

    return register


def _always(*ops: str) -> Callable[[Downgrade], Downgrade]:
    return _before(NEWEST + 1, *ops)


def as_int64(node: Draft, value: Value) -> Value:
    if value.dtype == dtypes.INT64:
        return value
    return node.helper("Cast", value, to=dtypes.INT64) if value.data is None else node.constant("int64", value.data)


@_always("BroadcastTo")
def _broadcast_to(node: Draft) -> None:
    """Expand keeps x's size where its target is 1, as BroadcastTo does where it is -1."""
    shape = node.input(1)
    sizes = node.attrs["_shape_values"] if shape is None else known_numbers(shape)
    if shape is None or sizes is not None:
        return node.become("Expand", node.x, node.constant("shape", [abs(size) for size in sizes or ()]))
    listed = shape if shape.rank == 1 else node.helper("Reshape", shape, node.constant("flat", [-1]))
    node.become("Expand", node.x, node.helper("Abs", as_int64(node, listed)))


@_always("TensorMove")
def _tensor_move(node: Draft) -> None:
    node.become("Identity", node.x)


@_always("PhonyConcat")
def _phony_concat(node: Draft) -> None:
    node.become("Concat", *node.inputs, axis=joint_axis(node.attrs))


@_always("PhonySplit")
def _phony_split(node: Draft) -> None:
    node.become("Split", node.x, axis=joint_axis(node.attrs), num_outputs=len(node.outputs))
    _split(node)


@_before(13, "Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Draft) -> None:
    """These took all the axes from `axis` on as one."""
    x, axis = node.x, node.attrs["axis"]
    if axis == -1:
        return
    if x.shape is None:
        raise TooOld("an inner axis")
    if any(size != 1 for size in x.shape[axis:][1:]):
        swap = list(range(len(x.shape)))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        node.become("Transpose", node.helper(node.op, node.helper("Transpose", x, perm=swap), axis=-1), perm=swap)


@_before(14, "Reshape")
def _reshape(node: Draft) -> None:
    """Here a 0 always copies the input's size, which is harmless where that is the size meant."""
    x, shape = node.x, node.inputs[1]
    if not node.attrs["allowzero"] or shape is None:
        return
    pairs = zip(shape.elements or [None], chain(x.shape or (), repeat(None)))
    if all(_copying_is_harmless(size, copied) for size, copied in pairs):
        node.attrs["allowzero"] = 0
    elif known_numbers(shape) is None and x.rank is not None and shape.rank == 1:
        node.become("Reshape", _with_zeros_to_copy(node, x.rank, shape), shape)


def _with_zeros_to_copy(node: Draft, rank: int, shape: Value) -> Value:
    """The input behind a new axis for each entry of the shape: of size 0 where that is 0, and else of size 1."""
    sizes = node.helper("Cast", node.helper("Cast", shape, to=dtypes.BOOL), to=dtypes.INT64)
    sizes = node.helper("Concat", sizes, node.constant("ones", [1] * rank), axis=0)
    if node.opset >= _EXPAND_SINCE or not shape.type.is_static:
        return node.helper("Expand", node.x, sizes)
    return node.helper(
        "Tile", node.helper("Unsqueeze", node.x, node.constant("axes", np.arange(shape.type.size))), sizes
    )


def _copying_is_harmless(size: Dim, old: Dim) -> bool:
    if size is None:
        return False
    vanishes_too = isinstance(size, SymDim) and size.is_symbol and dims.substitute(old, {size.text: 0}) == 0
    return size in (-1, old) or dims.at_least(size, 1) or vanishes_too


@_before(29, "Expm1")
def _expm1(node: Draft) -> None:
    """As tanh(x/2) * (exp(x) + 1), which keeps the digits near 0. Runtimes are slow to take the newest opset."""
    x = node.x
    half = node.helper("Tanh", node.helper("Mul", x, node.constant("half", 0.5, x.dtype)))
    node.become("Mul", half, node.helper("Add", node.helper("Exp", x), node.constant("one", 1, x.dtype)))


@_before(29, "Log1p")
def _log1p(node: Draft) -> None:
    """As log(u) * x / (u - 1) with u = 1 + x, where the quotient makes up for the rounding of u."""
    x, one = node.x, node.constant("one", 1, node.x.dtype)
    u = node.helper("Add", x, one)
    rounded = node.helper("Sub", u, one)
    amends = node.helper("Where", node.helper("Equal", rounded, x), one, node.helper("Div", x, rounded))
    node.become("Where", node.helper("Equal", u, one), x, node.helper("Mul", node.helper("Log", u), amends))


@_always("Erfc")
def _erfc(node: Draft) -> None:
    """As t * exp(p(t) - x*x) with t = 2 / (2 + |x|), since 1 - Erf(x) has no digits left past x = 4."""
    declared = node.x.dtype
    dtype = dtypes.FLOAT64 if declared == dtypes.FLOAT64 else dtypes.FLOAT32
    x = node.x if declared == dtype else node.helper("Cast", node.x, to=dtype)
    zero, half, two = (node.constant(role, n, dtype) for role, n in (("zero", 0), ("half", 0.5), ("two", 2)))
    t = node.helper("Div", two, node.helper("Add", two, node.helper("Abs", x)))
    centred = node.helper("Sub", t, half)
    total, *others = (node.constant("coefficient", each, dtype) for each in _erfc_polynomial(3 * dtype.itemsize))
    for coefficient in others:
        total = node.helper("Add", node.helper("Mul", total, centred), coefficient)
    tail = node.helper("Mul", t, node.helper("Exp", node.helper("Sub", total, node.helper("Mul", x, x))))
    node.become("Where", node.helper("Less", x, zero), node.helper("Sub", two, tail), tail)
    if dtype != declared:
        node.become("Cast", node.helper("Where", *node.inputs), to=declared)


@cache
def _erfc_polynomial(degree: int) -> list[float]:
    """The coefficients of p in powers of t - 1/2, the highest first."""
    from scipy.special import erfcx

    fit = Chebyshev.interpolate(lambda u: np.log(erfcx(2 / (u + 0.5) - 2) / (u + 0.5)), degree, (-0.5, 0.5))
    return list(fit.convert(kind=Polynomial).coef[::-1])


@_before(28, "Mod")
def _mod(node: Draft) -> None:
    if node.x.dtype in dtypes.FLOATS and not node.attrs["fmod"]:
        raise TooOld("the divisor's sign for floats")


@_before(15, "Shape")
def _shape(node: Draft) -> None:
    start, end = node.attrs["start"], node.attrs["end"]
    if start or end is not None:
        bounds = node.constant("start", [start]), node.constant("end", [dims.LARGEST_SIZE if end is None else end])
        node.become("Slice", node.helper("Shape", node.x), *bounds)


@_before(10, "Slice")
def _slice(node: Draft) -> None:
    if set(known_numbers(node.input(4)) or ()) == {1}:
        node.put(4, None)


@_always("Split")
def _split(node: Draft) -> None:
    count = node.attrs["num_outputs"]
    if node.input(1) is None and node.opset >= 18:
        return
    node.attrs["num_outputs"] = None
    whole = None if node.x.shape is None else node.x.shape[node.attrs["axis"]]
    if node.input(1) is not None or (whole is not None and whole % count == 0):
        return
    if isinstance(whole, int):
        piece = dims.ceildiv(whole, count)
        node.put(1, node.constant("split", [piece] * (count - 1) + [whole - piece * (count - 1)]))


@_before(11, "Gemm")
def _gemm(node: Draft) -> None:
    if node.input(2) is None:
        node.put(2, node.constant("zero", [0], node.x.dtype))


@_before(11, "ScatterElements")
def _scatter(node: Draft) -> None:
    node.op = "Scatter"


@_always("Resize")
def _resize(node: Draft) -> None:
    if node.opset < 11:
        return _first_resize(node)
    if node.attrs["nearest_mode"] == "by_scale":
        if (scales := node.input(2)) is None:
            raise TooOld("sizes that round by their scale")
        roi, one = node.input(1), node.constant("one", 1, scales.dtype)
        shrinking = node.attrs | {"nearest_mode": "ceil"}
        shrunk = node.helper("Resize", node.x, roi, node.helper("Min", scales, one), **shrinking)
        node.become("Resize", shrunk, roi, node.helper("Max", scales, one), **node.attrs | {"nearest_mode": "floor"})
    for index in (1, 2) if node.opset < 13 else ():
        node.put(index, node.input(index) or node.constant("absent", [], "float32"))


def _first_resize(node: Draft) -> None:
    attrs, scales = dict(node.attrs), node.input(2)
    mode, rounding, factors = attrs.pop("mode"), attrs.pop("nearest_mode"), known_numbers(scales)
    # Upsample rejects a computed scale below 1 when it runs.
    grows, shrinks = (max(factors) > 1, min(factors) < 1) if factors else (True, node.opset == 10)
    fits = {"by_scale": True, "floor": not shrinks, "ceil": not grows}.get(rounding, not (grows or shrinks))
    if (
        scales is None
        or attrs.pop("coordinate_transformation_mode") != "asymmetric"
        or any(item != OPS["Resize"].attributes[name].default for name, item in attrs.items())
        or mode == "cubic"
        or (mode == "nearest" and not fits)
        or (node.opset < 10 and shrinks)
        or (node.opset < 9 and not factors)
    ):
        raise TooOld("this way to resize")
    if node.opset < 9:
        return node.become("Upsample", node.x, mode=mode, scales=factors)
    node.become("Resize" if node.opset == 10 else "Upsample", node.x, scales, mode=mode)


@_before(21, "GroupNormalization")
def _group_norm(node: Draft) -> None:
    """Opset 18's form has a scale for each group, and ONNX has withdrawn it. Each group is an instance instead."""
    if node.opset < 18:
        raise TooOld("groups")
    declared, groups = node.x.dtype, node.attrs["num_groups"]
    dtype = np.promote_types(node.attrs["stash_type"], declared if declared.itemsize >= 4 else dtypes.FLOAT32)
    x, scale, bias = (each if declared == dtype else node.helper("Cast", each, to=dtype) for each in node.inputs)
    neutral = node.constant("ones", [1] * groups, dtype), node.constant("zeros", [0] * groups, dtype)
    y = node.helper("Reshape", x, node.constant("groups", [0, groups, -1]))
    y = node.helper("InstanceNormalization", y, *neutral, epsilon=node.attrs["epsilon"])
    channels = node.helper("Concat", node.helper("Shape", x, end=2), node.constant("rest", [-1]), axis=0)
    y = node.helper("Reshape", y, channels)
    for op, parameter in (("Mul", scale), ("Add", bias)):
        y = node.helper(op, y, node.helper("Unsqueeze", parameter, node.constant("axes", [1])))
    y = y if declared == dtype else node.helper("Cast", y, to=declared)
    node.become("Reshape", y, node.helper("Shape", x), allowzero=1)


@_before(9, "Scan")
def _scan(node: Draft) -> None:
    raise TooOld("a scan without a batch axis")


@_before(20, "GridSample")
def _grid_sample(node: Draft) -> None:
    if node.x.rank != 4:
        raise TooOld("ranks other than 4")
    node.attrs["mode"] = {new: old for old, new in GRID_MODES.items()}.get(node.attrs["mode"], node.attrs["mode"])


@_before(16, "RoiAlign")
def _roi_align(node: Draft) -> None:
    if node.attrs.pop("coordinate_transformation_mode") != "output_half_pixel":
        raise TooOld("half-pixel coordinates")


@_before(20, "DFT")
def _dft(node: Draft) -> None:
    axis = (-2,) if node.input(2) is None else known_numbers(node.input(2))
    if axis is None:
        raise TooOld("the axis as an input")
    node.attrs["axis"] = axis[0]
    node.put(2, None)


@_before(21, "QuantizeLinear", "DequantizeLinear")
def _quantize(node: Draft) -> None:
    scale, zero = node.input(1), node.input(2)
    if node.op == "QuantizeLinear" and zero is not None:
        node.attrs.pop("output_dtype", None)
    if node.opset < 13:
        if scale is None or any(conflict(size, 1) for size in scale.shape or ()):
            raise TooOld("a scale for each channel")
        # A scale of open size may be one for each channel after all, and then its axis counts.
        if scale.type.is_static:
            node.attrs.pop("axis", None)
