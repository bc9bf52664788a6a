"""The work of fused attention, and its tilings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from npulab.hw_model.templates.work import require_counts, require_flags, width
from npulab.ir.core.dtypes import FLOAT16, as_dtype
from npulab.support.errors import InputError


@dataclass(frozen=True)
class Attention:
    """softmax(Q K^T) V for each of `batch` x `heads`. Each run of `heads // kv_heads` heads shares its K and V."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int  # with those of a cache
    head_size: int
    value_size: int
    dtype: Any = FLOAT16
    # With a causal mask, query i sees the keys up to i + diagonal.
    diagonal: int | None = None
    mask_bytes: float = 0.0  # the stored size of a mask that is an operand
    mask_width: float = 0.0  # and the bytes of one of its elements
    softcap: bool = False

    def __post_init__(self) -> None:
        require_counts(self, "batch", "heads", "kv_heads", "queries", "keys", "head_size", "value_size")
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        if self.heads % self.kv_heads:
            raise InputError(f"Attention: {self.heads} heads are no multiple of {self.kv_heads} key heads")

    @property
    def sharing(self) -> int:
        return self.heads // self.kv_heads

    @property
    def visible_scores(self) -> int:
        """Of one head."""
        if self.diagonal is None:
            return self.queries * self.keys

        def triangle(side: int) -> int:
            return max(side, 0) * (side + 1) // 2

        last, first = self.queries + self.diagonal, self.diagonal
        return triangle(last) - triangle(first) - triangle(last - self.keys) + triangle(first - self.keys)

    @property
    def seen_keys(self) -> int:
        """By any query."""
        return self.keys if self.diagonal is None else max(min(self.keys, self.queries + self.diagonal), 1)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.heads * self.visible_scores * (self.head_size + self.value_size)

    @property
    def read_bytes(self) -> tuple[float, ...]:
        """Of Q, K and V, and of a mask if there is one."""
        size = width(self.dtype)
        rows = self.batch * self.kv_heads * self.seen_keys * size
        q = self.batch * self.heads * self.queries * self.head_size * size
        return q, rows * self.head_size, rows * self.value_size, *([self.mask_bytes] if self.mask_bytes else [])

    @property
    def written_bytes(self) -> float:
        return self.batch * self.heads * self.queries * self.value_size * width(self.dtype)


@dataclass(frozen=True)
class AttentionTiling:
    """A tile is `queries` rows of each of `heads` heads that share their keys. It holds `keys` scores a row.

    for each tile; tile i runs on core i % cores:
        gm->l1: its rows of Q
        for each step of `keys`, up to the last that a causal mask leaves it:
            gm->l1: the rows of K and V
            cube: the scores, from l0c to ub
            vector: mask them; update each row's maximum and sum; the weights, from ub to l1
            cube: the weights times V, from l0c to ub
            vector: rescale the result so far, and add to it
        vector: divide by the sums; ub->gm

    On a chip with no path between the two units, each core hands over through a workspace of its own in global memory.
    With `split_keys` over 1, the steps are dealt in equal runs to that many tiles. Each stores its result so far with
    its maxima and sums, and the vector unit then joins them.
    """

    heads: int
    queries: int
    keys: int
    cores: int | None = None  # as many as there are tiles, up to all
    double_buffer: bool = True  # for K and V in L1
    split_keys: int = 1

    def __post_init__(self) -> None:
        require_counts(self, "heads", "queries", "keys", "split_keys", *(() if self.cores is None else ("cores",)))
        require_flags(self, "double_buffer")

    def __str__(self) -> str:
        split = f" split_keys={self.split_keys}" * (self.split_keys > 1)
        return f"{self.heads}x{self.queries} by {self.keys} keys" + " db" * self.double_buffer + split
