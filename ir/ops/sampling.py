"""Ops that read an image between its pixels, or fold patches into one."""

from __future__ import annotations

from npulab.ir import dims
from npulab.ir.core.definition import Ints, Trait, define
from npulab.ir.core.dtypes import FLOATS, INDICES, NUMBERS
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.rules import common_dtype, conflict, require, require_choice, require_same, size_list


def _window_counts(
    sides: dims.Shape, window: dims.Shape, strides: Ints | None, pads: Ints | None, dilations: Ints | None
) -> dims.Shape:
    """How many places a window takes on each side."""
    rank = len(sides)
    strides, pads, dilations = strides or (1,) * rank, pads or (0,) * 2 * rank, dilations or (1,) * rank
    require(len(window) == len(strides) == len(dilations) == len(pads) / 2 == rank, f"the window needs {rank} sides")
    require(rank and min(strides + dilations) > 0 <= min(pads), "a stride, dilation or pad is out of range")
    counts = []
    for side, size, stride, before, after, gap in zip(sides, window, strides, pads, pads[rank:], dilations):
        room = None if side is None or size is None else side + before + after - gap * (size - 1) - 1
        counts.append(None if room is None else room // stride + 1)
    return tuple(counts)


@define("GridSample", Trait.DISCONTINUOUS)
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> TensorType:
    require_choice("mode", mode, ("linear", "nearest", "cubic"))
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    common_dtype(grid, among=FLOATS)
    if x.shape is None or grid.shape is None:
        return TensorType(x.dtype, None)
    require(len(x.shape) > 2 and 0 not in x.shape[2:], f"{x.type} is not a batch of images")
    require_same(grid, (x.shape[0], *[None] * len(x.shape[2:]), len(x.shape[2:])))
    return TensorType(x.dtype, x.shape[:2] + grid.shape[1:-1])


@define("RoiAlign", Trait.DISCONTINUOUS)
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> TensorType:
    require_choice("mode", mode, ("avg", "max"))
    require_choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel")
    )
    require(min(output_height, output_width) > 0 <= sampling_ratio, "an output size or sampling_ratio is out of range")
    common_dtype(batch_indices, among=INDICES)
    require_same(x, (None,) * 4)
    require_same(rois, (None, 4))
    count, image = rois.shape[0] if rois.shape else None, x.shape or (None,) * 4
    require(0 not in image[2:], f"{x.type} is not a batch of images")
    require_same(batch_indices, (count,))
    return TensorType(common_dtype(x, rois, among=FLOATS), (count, image[1], output_height, output_width))


@define("DeformConv")
def deformable_conv(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    dtype = common_dtype(x, w, offset, b, mask, among=FLOATS)
    if x.shape is None or w.shape is None:
        return TensorType(dtype, None)
    require(2 < len(x.shape) == len(w.shape) and 0 not in x.shape[2:], f"cannot convolve {x.type} with {w.type}")
    for size, parts in ((w.shape[0], group), (x.shape[1], offset_group)):
        require(
            parts > 0 and not (isinstance(size, int) and size % parts), f"{size} channels do not make {parts} groups"
        )
    require_same(w, (None, None, *(kernel_shape or w.shape[2:])))
    require_same(x, (None, dims.product([w.shape[1], group]), *x.shape[2:]))
    sides = _window_counts(x.shape[2:], w.shape[2:], strides, pads, dilations)
    taps = dims.product([offset_group, *w.shape[2:]])
    require_same(offset, (x.shape[0], dims.product([taps, len(sides)]), *sides))
    require_same(mask, (x.shape[0], taps, *sides))
    require_same(b, w.shape[:1])
    return TensorType(dtype, (x.shape[0], w.shape[0], *sides))


@define("Col2Im", static=["image_shape", "block_shape"])
def fold(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    dtype, sides, block = common_dtype(x, among=NUMBERS), size_list(image_shape), size_list(block_shape)
    if sides is None or block is None:
        return TensorType(dtype, None)
    require(not any(isinstance(size, int) and size < 1 for size in block), "a side of the block is not positive")
    require_same(x, (None, None, dims.product(_window_counts(sides, block, strides, pads, dilations))))
    batch, rows, _ = x.shape or (None,) * 3
    channels = dims.known(lambda a, b: a // b, rows, dims.product(block))
    require(not conflict(dims.product([channels, *block]), rows), f"{rows} rows are not blocks of {dims.spell(block)}")
    return TensorType(dtype, (batch, channels, *sides))
