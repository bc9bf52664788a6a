"""What a kernel has to do, and the tilings that say how. None of it depends on a chip or on a graph."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any, TypeAlias

from npulab.ir import DType
from npulab.ir.core.dtypes import BITS, FLOAT16, INT32, INTEGERS, as_dtype
from npulab.support.errors import InputError

# The cube works on blocks of 16 rows by 32 bytes, and the vector unit on runs of 32 bytes.
CUBE_ROWS = 16
BLOCK_BYTES = 32


def ceil_div(count: Any, step: Any) -> Any:
    return -(-count // step)


def round_up(count: Any, step: Any) -> Any:
    return ceil_div(count, step) * step


def width(dtype: DType) -> float:
    """Bytes an element."""
    return BITS[dtype] / 8


def _require_counts(owner: object, *names: str) -> None:
    for name in names:
        given, is_shape = getattr(owner, name), name in ("shape", "tile")
        try:
            counts = tuple(map(operator.index, given if is_shape else [given]))
        except TypeError:
            counts = (0,)
        if not all(0 < count < 2**62 for count in counts):
            raise InputError(f"{type(owner).__name__}: {name} must be whole and positive, not {given!r}")
        object.__setattr__(owner, name, counts if is_shape else counts[0])


def _require_flags(owner: object, *names: str) -> None:
    for name in names:
        if (given := getattr(owner, name)) not in (False, True):
            raise InputError(f"{type(owner).__name__}: {name} must be True or False, not {given!r}")


@dataclass(frozen=True)
class Matmul:
    """`batch` products of A[m, k] and B[k, n]. A dtype may be given by name."""

    m: int
    n: int
    k: int
    dtype: Any = FLOAT16
    batch: int = 1
    out_dtype: Any = None  # the operands' dtype, or int32 for integers
    bias: bool = False  # n elements of out_dtype, added to every row
    transpose_a: bool = False  # A is stored as [k, m]
    transpose_b: bool = False  # B is stored as [n, k]
    shared_a: bool = False  # one A serves the whole batch
    shared_b: bool = False
    blocked_a: bool = False  # already in the cube's own layout, so every copy is aligned
    blocked_b: bool = False
    # For a convolution: in how many rows of A one stored element appears. Windows unfold on the way out of L1.
    unfold: float = 1.0

    def __post_init__(self) -> None:
        _require_counts(self, "m", "n", "k", "batch")
        dtype = as_dtype(self.dtype)
        natural = INT32 if dtype in INTEGERS and BITS[dtype] < 32 else dtype
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "out_dtype", natural if self.out_dtype is None else as_dtype(self.out_dtype))

    @property
    def k_block(self) -> int:
        """The depth of one cube block, in elements."""
        return BLOCK_BYTES * 2 if BITS[self.dtype] <= 4 else BLOCK_BYTES // int(self.dtype.itemsize)

    @property
    def accumulator_bytes(self) -> int:
        return max(4, BITS[self.dtype] // 8)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def read_bytes(self) -> tuple[float, ...]:
        """The stored size of A and of B."""
        a = (1 if self.shared_a else self.batch) * self.m * self.k / self.unfold
        b = (1 if self.shared_b else self.batch) * self.k * self.n
        return a * width(self.dtype), b * width(self.dtype)

    @property
    def written_bytes(self) -> float:
        return self.batch * self.m * self.n * width(self.out_dtype)


@dataclass(frozen=True)
class MatmulTiling:
    """One output tile of m x n lives in L0C while k is swept: `k_l1` at a time into L1, and `k_l0` into L0.

    for each output tile, in row-major order over (batch, m, n); tile i runs on core i % cores:
        gm->l1: the bias of the tile's columns
        for each step of k_l1:
            gm->l1: the windows of A and B
            for each step of k_l0:
                l1->l0a, l1->l0b, and multiply into L0C
        l0c->gm, or l0c->ub and ub->gm on a chip without that path

    A tail tile takes a whole slot, and moves its valid elements only.
    """

    m: int
    n: int
    k_l1: int
    k_l0: int
    cores: int | None = None  # as many as there are tiles, up to all
    double_buffer: bool = True  # in L1, L0A and L0B
    double_l0c: bool = False

    def __post_init__(self) -> None:
        _require_counts(self, "m", "n", "k_l1", "k_l0", *(() if self.cores is None else ("cores",)))
        _require_flags(self, "double_buffer", "double_l0c")

    def __str__(self) -> str:
        doubled = " db" * self.double_buffer + " db-c" * self.double_l0c
        return f"{self.m}x{self.n}x{self.k_l0} L1 k={self.k_l1}{doubled}"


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
        _require_counts(self, "shape", "sweeps")
        if not self.shape or not all(0 <= axis < len(self.shape) for axis in self.reduced):
            raise InputError(f"VectorKernel: the shape {self.shape} must have an axis, and hold {self.reduced}")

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
        _require_counts(self, "tile", *(() if self.cores is None else ("cores",)))
        _require_flags(self, "double_buffer")

    def __str__(self) -> str:
        return "x".join(map(str, self.tile)) + " db" * self.double_buffer


Work: TypeAlias = Matmul | VectorKernel
Tiling: TypeAlias = MatmulTiling | VectorTiling
