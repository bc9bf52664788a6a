"""The work of a vector kernel, and its tilings."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from npulab.hw_model.templates.work import require_counts, require_flags, width
from npulab.ir import DType
from npulab.ir.core.dtypes import BITS, BOOL, REALS, as_dtype
from npulab.support.errors import InputError


@dataclass(frozen=True)
class Stream:
    """A tensor as a vector kernel sees it."""

    dtype: Any
    # For each axis of the kernel, whether the tensor runs along it. None is all of them.
    spans: tuple[bool, ...] | None = None
    # How many elements lie side by side in global memory, where strides or indices break them up.
    run: int | None = None
    # Elements for each point of the kernel, for an op whose tensors do not line up, such as a pool.
    share: float = 1.0
    # In how many sweeps over a cut row it is read. 0 is once for the row, and None is in all of the kernel's.
    sweeps: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        if self.spans is not None:
            object.__setattr__(self, "spans", tuple(map(bool, self.spans)))

    def along(self, axis: int) -> bool:
        return self.spans is None or self.spans[axis]

    def count(self, shape: tuple[int, ...]) -> float:
        return self.share * math.prod(size for axis, size in enumerate(shape) if self.along(axis))


@dataclass(frozen=True)
class VectorKernel:
    """A loop nest over `shape` that loads `reads` into UB, applies `ops`, and stores `writes`."""

    shape: tuple[int, ...]
    reads: tuple[Stream, ...]
    writes: tuple[Stream, ...]
    # Each op by its tensor-level name, with the tensor that it runs over: its result, or a reduction's operand.
    ops: tuple[tuple[str, Stream], ...] = ()
    temps: tuple[Stream, ...] = ()  # intermediate tensors that need room in UB at one time
    reduced: tuple[int, ...] = ()  # axes
    # How often the reduced axes are swept if a tile cannot hold them whole: 1 for a sum, 2 for a norm, 3 for Softmax.
    sweeps: int = 1
    shares_rows: bool = True  # whether, with one sweep, several cores may each reduce a piece of a row

    def __post_init__(self) -> None:
        for name in ("shape", "reads", "writes", "ops", "temps", "reduced"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        require_counts(self, "shape", "sweeps")
        if not self.shape or not all(0 <= axis < len(self.shape) for axis in self.reduced):
            raise InputError(f"VectorKernel: the shape {self.shape} must have an axis, and hold {self.reduced}")

    @property
    def dtype(self) -> DType:
        return (*self.reads, *self.writes)[0].dtype  # type: ignore[no-any-return]

    @property
    def quantizes(self) -> bool:
        """Whether it turns rows of floats into bytes, with a scale that it finds for each."""
        narrow = (
            stream.count(self.shape) for stream in self.writes if BITS[stream.dtype] <= 8 and stream.dtype != BOOL
        )
        return bool(self.reduced) and self.dtype in REALS and math.prod(self.shape) in narrow

    @property
    def flops(self) -> int:
        return round(sum(stream.count(self.shape) for _, stream in self.ops))

    @property
    def read_bytes(self) -> tuple[float, ...]:
        return tuple(stream.count(self.shape) * width(stream.dtype) for stream in self.reads)

    @property
    def written_bytes(self) -> float:
        return sum(stream.count(self.shape) * width(stream.dtype) for stream in self.writes)


@dataclass(frozen=True)
class VectorTiling:
    """An extent for each axis of the kernel.

    for each tile, in row-major order with the reduced axes innermost; tile i runs on core i % cores:
        gm->ub: the window of every read, broadcast ones too
        the ops
        ub->gm: the window of every write

    Where `tile` cuts a reduced axis, a write that does not span that axis is stored once, after its last tile. With
    several `sweeps`, such a row also stays on one core, and a read is loaded again in each sweep that needs it.
    A tail tile takes a whole slot, and moves its valid elements only.
    """

    tile: tuple[int, ...]
    cores: int | None = None  # as many as there are tiles, up to all
    double_buffer: bool = True  # for reads and writes; intermediates have one copy

    def __post_init__(self) -> None:
        object.__setattr__(self, "tile", tuple(self.tile) if isinstance(self.tile, tuple | list) else (self.tile,))
        require_counts(self, "tile", *(() if self.cores is None else ("cores",)))
        require_flags(self, "double_buffer")

    def __str__(self) -> str:
        return "x".join(map(str, self.tile)) + " db" * self.double_buffer
