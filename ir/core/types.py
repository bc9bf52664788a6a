"""The type of a tensor: how it is stored, and how the user's model sees it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from npulab.ir import dims
from npulab.ir.core import dtypes
from npulab.ir.core.dtypes import DType
from npulab.ir.core.limits import MAX_RANK
from npulab.ir.dims import Shape
from npulab.support.errors import LimitError, ShapeError

PLAIN_FORMATS = ("ND", "NCHW", "NHWC")
BLOCKED_FORMATS = ("NC1HWC0", "FRACTAL_NZ", "FRACTAL_Z")
# Tensors up to this size carry their elements through inference, since they may be shapes.
MAX_CARRIED = 64


@dataclass(frozen=True, slots=True, init=False)
class TensorType:
    """A dtype, a shape (None for an unknown rank) and a format. A blocked format's C0 is its last dimension."""

    dtype: DType
    shape: Shape | None
    format: str
    # The model's own view, once precision or layout has parted from it.
    origin: TensorType | None
    # What inference knows of a small tensor's contents, in row-major order: numbers, SymDims and Nones.
    elements: tuple[Any, ...] | None = field(compare=False)

    def __init__(
        self,
        dtype: Any,
        shape: Iterable[Any] | None,
        format: str = "ND",
        origin: TensorType | None = None,
        elements: Iterable[Any] | None = None,
    ) -> None:
        try:
            sizes = None if shape is None else tuple(map(dims.as_dim, shape))
        except TypeError:
            raise ShapeError(f"a shape holds integers, names and None, not {shape!r}") from None
        if sizes and any(type(size) is int and size < 0 for size in sizes):
            raise ShapeError(f"the shape {dims.spell(sizes)} has a negative size")
        if sizes and len(sizes) > MAX_RANK:
            raise LimitError(f"a tensor has rank {len(sizes)}; the limit is {MAX_RANK}")
        if format not in PLAIN_FORMATS + BLOCKED_FORMATS:
            raise ShapeError(f"unknown format {format!r}; use one of {', '.join(PLAIN_FORMATS + BLOCKED_FORMATS)}")
        set_field = object.__setattr__
        set_field(self, "dtype", dtypes.as_dtype(dtype))
        set_field(self, "shape", sizes)
        set_field(self, "format", format)
        set_field(self, "origin", origin)
        set_field(self, "elements", None if elements is None else tuple(elements))

    @property
    def origin_shape(self) -> Shape | None:
        return (self.origin or self).shape

    @property
    def origin_dtype(self) -> DType:
        return (self.origin or self).dtype

    @property
    def origin_format(self) -> str:
        return (self.origin or self).format

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(type(size) is int for size in self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        if not self.is_static:
            raise ShapeError(f"{self} has no fixed shape")
        return self.shape  # type: ignore[return-value]

    @property
    def size(self) -> int:
        """The number of elements. The shape must be static."""
        count = 1
        for extent in self.static_shape:
            count *= extent
        return count

    @property
    def nbytes(self) -> int:
        """Bytes on the device, where types under 8 bits are packed. The shape must be static."""
        return (self.size * dtypes.BITS[self.dtype] + 7) // 8

    def agrees_with(self, other: TensorType) -> bool:
        """Whether one tensor could have both dtypes and shapes."""
        if self.dtype != other.dtype:
            return False
        if self.shape is None or other.shape is None:
            return True
        pairs = zip(self.shape, other.shape)
        return self.rank == other.rank and all(a == b or type(a) is not int or type(b) is not int for a, b in pairs)

    def refined(self, inferred: TensorType) -> TensorType:
        """This type with what a new inference found. What inference cannot know is kept."""
        if self.origin is not None:
            return self
        shape = inferred.shape if inferred.shape is not None else self.shape
        if self.shape and inferred.shape and self.rank == inferred.rank:
            shape = tuple(old if new is None else new for old, new in zip(self.shape, inferred.shape))
        return replace(inferred, shape=shape, format=self.format)

    def __str__(self) -> str:
        text = self.dtype.name + dims.spell(self.shape) + ("" if self.format == "ND" else f" {self.format}")
        return f"{text} from {self.origin}" if self.origin else text

    __repr__ = __str__
