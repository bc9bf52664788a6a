"""The work of a matmul, and its tilings."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from npulab.hw_model.templates.matmul.epilogue import Epilogue
from npulab.hw_model.templates.work import accumulator_bytes, block_elements, require_counts, require_flags, width
from npulab.ir.core.dtypes import BITS, FLOAT16, INT32, INTEGERS, as_dtype
from npulab.support.errors import InputError


@dataclass(frozen=True)
class Matmul:
    """`batch` products of A[m, k] and B[k, n]. A dtype may be given by name."""

    m: int
    n: int
    k: int
    dtype: Any = FLOAT16  # that the cube multiplies
    batch: int = 1
    out_dtype: Any = None  # the operands' dtype, or int32 for integers
    bias: bool = False  # n elements of out_dtype, added to every row
    transpose_a: bool = False  # A is stored as [k, m]
    transpose_b: bool = False  # B is stored as [n, k]
    shared_a: bool = False  # one A serves the whole batch
    shared_b: bool = False
    blocked_a: bool = False  # already in the cube's own layout, so every copy is aligned
    blocked_b: bool = False
    # The bytes that an element of B takes with its scales, where B is stored quantized and the vector unit widens it.
    packed_b: float | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)

    def __post_init__(self) -> None:
        require_counts(self, "m", "n", "k", "batch")
        dtype = as_dtype(self.dtype)
        natural = INT32 if dtype in INTEGERS and BITS[dtype] < 32 else dtype
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "out_dtype", natural if self.out_dtype is None else as_dtype(self.out_dtype))

    @property
    def k_block(self) -> int:
        return block_elements(self.dtype)

    @property
    def accumulated_bytes(self) -> int:
        return self.batch * self.m * self.n * accumulator_bytes(self.dtype)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def read_bytes(self) -> tuple[float, ...]:
        """The stored size of A, of B, and of what the epilogue reads."""
        a = (1 if self.shared_a else self.batch) * self.m * self.k
        b = (1 if self.shared_b else self.batch) * self.k * self.n
        return a * width(self.dtype), b * (self.packed_b or width(self.dtype)), *self.epilogue.read_bytes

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

    With `keep_a` over 1, a core takes that many tiles of one row of tiles in a run, and their window of A, which spans
    all of k, stays in L1. `keep_b` does so for B and a column of tiles.

    With `split_k` over 1, the steps of k_l1 are dealt in equal runs to that many tiles, and only the first adds the
    bias. Each stores its sums, as wide as L0C holds them, in a workspace. The vector unit then adds those up, 16 rows
    of a tile at a time.

    A tail tile takes a whole slot, and moves its valid elements only.
    """

    m: int
    n: int
    k_l1: int
    k_l0: int
    cores: int | None = None  # as many as there are tiles, up to all
    double_buffer: bool = True  # in L1, L0A and L0B
    double_l0c: bool = False
    split_k: int = 1
    keep_a: int = 1
    keep_b: int = 1

    def __post_init__(self) -> None:
        require_counts(self, "m", "n", "k_l1", "k_l0", *_CHOICES, *(() if self.cores is None else ("cores",)))
        require_flags(self, "double_buffer", "double_l0c")
        if sum(getattr(self, name) > 1 for name in _CHOICES) > 1:
            raise InputError(f"MatmulTiling: only one of {', '.join(_CHOICES)} may be over 1")

    def __str__(self) -> str:
        doubled = " db" * self.double_buffer + " db-c" * self.double_l0c
        chosen = "".join(f" {name}={getattr(self, name)}" for name in _CHOICES if getattr(self, name) > 1)
        return f"{self.m}x{self.n}x{self.k_l0} L1 k={self.k_l1}{doubled}{chosen}"


_CHOICES = ("split_k", "keep_a", "keep_b")
