"""Static allocation: offsets for blocks whose sizes and lifetimes are known."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npulab.ir import Array


def lower_bound(starts: Sequence[int], ends: Sequence[int], sizes: Sequence[int]) -> int:
    """The most bytes that are live at one time. A block is live from its start up to, but not at, its end."""
    events = sorted([*zip(starts, sizes), *((end, -size) for end, size in zip(ends, sizes))])
    peak = live = 0
    for _, change in events:
        live += change
        peak = max(peak, live)
    return peak


def pack(starts: Sequence[int], ends: Sequence[int], sizes: Sequence[int], rounds: int = 12) -> list[int]:
    """An offset for each block. The search stops at the lower bound, or after `rounds` tries."""
    if not len(sizes):
        return []
    start, end, size = (np.array(column, np.int64) for column in (starts, ends, sizes))
    goal = lower_bound(starts, ends, sizes)
    priority = size.astype(float)
    best, best_peak = size, np.inf
    for _ in range(rounds):
        offsets = _first_fit(np.lexsort((start, -priority)), start, end, size)
        tops = offsets + size
        if tops.max() < best_peak:
            best, best_peak = offsets, tops.max()
        if best_peak <= goal:
            break
        priority[tops > goal] *= 2.1  # what stuck out is placed earlier next time
    return [int(offset) for offset in best]


def _first_fit(order: Array, start: Array, end: Array, size: Array) -> Array:
    start, end, size = start[order], end[order], size[order]
    low = np.zeros_like(size)
    for block in range(1, len(order)):
        beside = np.flatnonzero((start[:block] < end[block]) & (end[:block] > start[block]))
        offset, needed = 0, int(size[block])
        for other, length in sorted(zip(low[beside].tolist(), size[beside].tolist())):
            if other - offset >= needed:
                break
            offset = max(offset, other + length)
        low[block] = offset
    offsets = np.empty_like(low)
    offsets[order] = low
    return offsets
