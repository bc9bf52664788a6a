"""Brings a node of an older opset to the newest semantics, which are the IR's."""

from __future__ import annotations

from collections.abc import Callable

from npulab.frontends.onnx.opsets.draft import Draft, known_numbers
from npulab.frontends.onnx.opsets.schemas import NEWEST
from npulab.ir import Value
from npulab.ir.core import dtypes
from npulab.ir.ops.rules import normal_axis, with_dim
from npulab.support.errors import UnsupportedError

Upgrade = Callable[[Draft], None]

# Ops that the IR spells as another op.
RENAMED = {"Upsample": "Resize", "Scatter": "ScatterElements", "CastLike": "Cast"}

_REDUCTIONS = ("Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
# An op, the opset in which some of its attributes became inputs, and their names from input 1 on.
MOVED: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "ReduceSum": (13, ("axes",)),
    **{f"Reduce{name}": (18, ("axes",)) for name in _REDUCTIONS},
}
GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}

_UPGRADES: dict[str, tuple[int, Upgrade]] = {}


def needs_body(node: Draft) -> bool:
    """Whether the node asks for more than the IR's op of that name does, so that ONNX's function must stand in."""
    return (
        node.op == "Gemm"
        and node.opset >= 29
        and any(value and value.rank not in (None, 2) for value in node.inputs[:2])
    )


def upgrade(node: Draft) -> None:
    since, names = MOVED.get(node.op, (0, ()))
    for index, name in enumerate(names if node.opset < since else (), 1):
        if (item := node.attrs.pop(name, None)) is not None:
            dtype = node.x.dtype if isinstance(item, float) else dtypes.INT64
            node.put(index, node.constant(name, [item] if name == "k" else item, dtype))
    if node.op in _UPGRADES and node.opset < _UPGRADES[node.op][0]:
        _UPGRADES[node.op][1](node)


def _before(opset: int, *ops: str) -> Callable[[Upgrade], Upgrade]:
    def register(function: Upgrade) -> Upgrade:
        _UPGRADES.update(dict.fromkeys(ops, (opset, function)))
        return function

    return register


def _always(*ops: str) -> Callable[[Upgrade], Upgrade]:
    return _before(NEWEST + 1, *ops)


@_before(13, "Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Draft) -> None:
    """These took all the axes from `axis` on as one."""
    x, axis = node.x, node.attrs.setdefault("axis", 1)
    if axis == -1:
        return
    if x.shape is not None:
        axis = normal_axis(axis, len(x.shape))
        long = [index for index in range(axis, len(x.shape)) if x.shape[index] != 1]
        if len(long) <= 1:
            node.attrs["axis"] = long[0] if long else axis
            return
    rows = node.helper(node.op, node.helper("Flatten", x, axis=axis), axis=-1)
    node.become("Reshape", rows, node.helper("Shape", x), allowzero=1)


@_always("Split")
def _split(node: Draft) -> None:
    if (sizes := node.input(1)) and sizes.shape == (0,):
        node.put(1, None)
    if known_numbers(node.input(1)) is None:
        node.attrs.setdefault("num_outputs", len(node.outputs))


@_always("Scatter")
def _scatter(node: Draft) -> None:
    node.op = "ScatterElements"


@_always("CastLike")
def _cast_like(node: Draft) -> None:
    like = node.inputs[1]
    assert like is not None
    node.become("Cast", node.x, to=like.dtype, **node.attrs)


@_before(12, "Dropout")
def _dropout(node: Draft) -> None:
    """Only training reads the ratio, and these opsets have none."""
    node.attrs.pop("ratio", None)


@_always("Upsample", "Resize")
def _resize(node: Draft) -> None:
    if node.op == "Upsample" or node.opset < 11:
        scales = node.input(1) or node.constant("scales", node.attrs.get("scales", ()), "float32")
        return _first_resize(node, scales)
    # Until opset 13 an empty tensor stood for an absent one.
    node.inputs[1:] = [None if value and value.shape == (0,) else value for value in node.inputs[1:]]


def _first_resize(node: Draft, scales: Value) -> None:
    """The first versions round the nearest position down on an axis that grows, and up on one that shrinks."""
    x, mode = node.x, node.attrs.get("mode", "nearest").replace("bilinear", "linear")
    attrs = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    factors = known_numbers(scales)
    if mode != "nearest":
        node.become("Resize", x, None, scales, **attrs)
    elif node.op == "Upsample" or (factors and min(factors) >= 1):
        node.become("Resize", x, None, scales, nearest_mode="floor", **attrs)
    elif factors and max(factors) <= 1:
        node.become("Resize", x, None, scales, nearest_mode="ceil", **attrs)
    else:
        node.become("Resize", x, None, scales, nearest_mode="by_scale", **attrs)


@_before(14, "BatchNormalization")
def _batch_norm(node: Draft) -> None:
    if len(node.outputs) > 1:
        raise UnsupportedError("op BatchNormalization in training mode before opset 14")
    x, *parameters = node.inputs
    # Without `spatial`, each element of an example has statistics of its own.
    if not node.attrs.pop("spatial", 1) and any(each and each.rank != 1 for each in parameters):
        rows = node.helper(
            node.op, node.helper("Flatten", x), *(_flat(node, each) for each in parameters), **node.attrs
        )
        node.become("Reshape", rows, node.helper("Shape", x), allowzero=1)


def _flat(node: Draft, value: Value | None) -> Value:
    if value and value.data is not None:
        return node.constant("flat", value.data.ravel(), value.dtype)
    return node.helper("Reshape", value, node.constant("flat", [-1]))


@_always("Concat")
def _concat(node: Draft) -> None:
    """onnxruntime skips an operand that adds nothing, whatever its other sizes are."""
    shapes = [value.shape for value in node.inputs if value and value.shape]
    if len(shapes) != len(node.inputs) or len(set(map(len, shapes))) != 1:
        return
    axis = normal_axis(node.attrs["axis"], len(shapes[0]))
    if fitting := {with_dim(shape, axis, 0) for shape in shapes if shape[axis] != 0}:
        node.inputs = [value for value, shape in zip(node.inputs, shapes) if with_dim(shape, axis, 0) in fitting]


@_before(21, "GroupNormalization")
def _group_norm(node: Draft) -> None:
    """Scale and bias had an entry for each group, not for each channel."""
    channels = node.helper("Shape", node.x, start=1, end=2)
    repeats = node.helper("Div", channels, node.constant("groups", [node.attrs["num_groups"]]))
    for index in (1, 2):
        column = node.helper("Unsqueeze", node.inputs[index], node.constant("axes", [1]))
        node.put(index, node.helper("Reshape", node.helper("Expand", column, repeats), channels))


@_before(20, "GridSample")
def _grid_sample(node: Draft) -> None:
    mode = node.attrs.get("mode", "bilinear")
    node.attrs["mode"] = GRID_MODES.get(mode, mode)


@_before(16, "RoiAlign")
def _roi_align(node: Draft) -> None:
    node.attrs["coordinate_transformation_mode"] = "output_half_pixel"


@_before(20, "DFT")
def _dft(node: Draft) -> None:
    node.put(2, node.constant("axis", node.attrs.pop("axis", 1)))
