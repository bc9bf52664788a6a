"""What a profiler's shapes say. It lists tensors as they are stored, and gives no attributes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

from npulab.ir import TensorType
from npulab.ir.core.layout import FRACTAL_ROWS, stored_as
from npulab.ir.core.types import BLOCKED_FORMATS
from npulab.support.errors import UnsupportedError

Ints = tuple[int, ...]
_BLOCK_SIZES = (4, 8, 16, 32, 64)


class UnclearError(UnsupportedError):
    def __init__(self, op: str) -> None:
        super().__init__(f"{op} whose shapes do not show its attributes")


def is_stored(shape: Ints, format: str) -> bool:
    """Whether a shape is that of the storage. A table of one's own may name a format beside the model's shape."""
    if format not in BLOCKED_FORMATS or len(shape) < 4 or shape[-1] not in _BLOCK_SIZES:
        return False
    return len(shape) == 5 if format == "NC1HWC0" else shape[-2] == FRACTAL_ROWS


def padded_shape(shape: Ints, format: str) -> Ints:
    """The model's shape, with the padding of its blocks. FRACTAL_Z hides a filter's window, and reads as [K, N]."""
    if not is_stored(shape, format):
        return shape
    if format == "NC1HWC0":
        return shape[0], shape[1] * shape[4], *shape[2:4]
    if format == "FRACTAL_Z":
        return shape[-4] * shape[-1], shape[-3] * shape[-2]
    return *shape[:-4], shape[-3] * shape[-2], shape[-4] * shape[-1]


def laid_out(listed: TensorType, origin: Ints) -> TensorType:
    """The type of a listed tensor, once the model's shape is known."""
    plain, shape = TensorType(listed.dtype, origin), listed.static_shape
    if listed.format not in BLOCKED_FORMATS:
        return plain
    return stored_as(plain, listed.format, shape[-1] if is_stored(shape, listed.format) else None)


def reduced_axes(shape: Ints, result: Ints) -> list[int]:
    """Where several choices fit the shapes, the last axes are taken."""
    left = [size for size in result if size > 1]
    axes = []
    for axis, size in enumerate(shape):
        if left and size == left[0]:
            left.pop(0)
        else:
            axes.append(axis)
    return axes


def permutation(shape: Ints, result: Ints) -> list[int]:
    """Equal sizes that stand together before and after, as an image's height and width do, keep their order."""
    before, after = ([size for size in each if size > 1] for each in (shape, result))
    apart = any(
        sizes[sizes.index(size) :][: sizes.count(size)] != [size] * sizes.count(size)
        for sizes in (before, after)
        for size in sizes
    )
    if sorted(shape) != sorted(result) or apart or (before == after and len(set(before)) < len(before)):
        raise UnclearError("Transpose")
    axes = {size: iter([axis for axis, each in enumerate(shape) if each == size]) for size in shape}
    return [next(axes[size]) for size in result]


def square_window(op: str, taps: float) -> Ints:
    side = math.isqrt(int(taps))
    if not side or side * side != taps:
        raise UnclearError(op)
    return side, side


def sliding(op: str, image: Sequence[int], window: Sequence[int], result: Sequence[int]) -> dict[str, Any]:
    """The shortest strides, and then the least padding, with which a window gives the result."""
    strides, padding = [], []
    for size, reach, wanted in zip(image, window, result):
        strides.append(next(step for step in count(1) if (size - reach) // step < wanted))
        padding.append(max((wanted - 1) * strides[-1] + reach - size, 0))
        if padding[-1] > 2 * (reach - 1):
            raise UnclearError(op)
    return {"strides": strides, "pads": [pad // 2 for pad in padding] + [pad - pad // 2 for pad in padding]}
