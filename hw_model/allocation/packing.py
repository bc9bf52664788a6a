"""Static allocation: offsets for blocks whose sizes and lifetimes are known."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import numpy as np

from npulab.ir import Array
from npulab.support.errors import LimitError

# The effort spent where the first try misses the lower bound by over 1%: a few tenths of a second.
_GOOD_ENOUGH = 1.01
_MOST_ROUNDS = 200
_PLACEMENTS = 40_000


def lower_bound(starts: Sequence[int], ends: Sequence[int], sizes: Sequence[int]) -> int:
    """The most bytes that are live at one time. A block is live from its start up to, but not at, its end."""
    events = sorted([*zip(starts, sizes), *((end, -size) for end, size in zip(ends, sizes))])
    peak = live = 0
    for _, change in events:
        live += change
        peak = max(peak, live)
    return peak


def pack(starts: Sequence[int], ends: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """An offset for each block. The search is the same on every run, and stops at the lower bound."""
    if not len(sizes):
        return []
    if sum(map(int, sizes)) >= 2**63:
        raise LimitError("the tensors add up to more bytes than 64 bits can address")
    start, end, size = (np.array(column, np.int64) for column in (starts, ends, sizes))
    goal = lower_bound(starts, ends, sizes)
    best = _first_fit(np.lexsort((start, -size)), start, end, size)
    rounds = min(_MOST_ROUNDS, _PLACEMENTS // len(size)) if (best + size).max() > _GOOD_ENOUGH * goal else 0
    for offsets in islice(_attempts(start, end, size, goal), rounds):
        if (offsets + size).max() < (best + size).max():
            best = offsets
        if (best + size).max() <= goal:
            break
    return [int(offset) for offset in best]


def _attempts(start: Array, end: Array, size: Array, goal: int) -> Iterator[Array]:
    """Several orders take turns. In each, the blocks that stuck out go earlier the next time."""
    random = np.random.default_rng(0)
    length = (end - start).astype(float)
    crowding = np.array([size[(start <= time) & (end > time)].sum() for time in start], float)
    crowding = np.array([crowding[(start >= first) & (start < last)].max(initial=1) for first, last in zip(start, end)])
    searches = [
        (_lowest_first, length),
        (_lowest_first, length * size),
        (_lowest_first, (crowding / goal) ** 32 * length),
    ]
    for place, priority in cycle([*searches, (_first_fit, size.astype(float))]):
        offsets = place(np.lexsort((start, -priority)), start, end, size)
        yield offsets
        tops = offsets + size
        priority *= 1 + random.random(len(size)) * (tops > (goal + tops.max()) / 2)


def _lowest_first(order: Array, start: Array, end: Array, size: Array) -> Array:
    """Stack from the bottom: always the block that can lie lowest, and among those the first in order."""
    start, end, size = start[order], end[order], size[order]
    floor, offsets = np.zeros_like(size), np.empty_like(size)
    for _ in order:
        block = floor.argmin()
        offsets[order[block]] = floor[block]
        np.maximum(floor, floor[block] + size[block], out=floor, where=(start < end[block]) & (end > start[block]))
        floor[block] = np.iinfo(np.int64).max
    return offsets


def _first_fit(order: Array, start: Array, end: Array, size: Array) -> Array:
    """Each block takes the lowest gap among those placed before it that live with it.

    Those either are live at its start or start during its life. A segment tree over time holds the addresses of both
    kinds, merged, so that a block meets a few ranges and not every neighbour.
    """
    times, moments = np.unique(np.concatenate([start, end]), return_inverse=True)
    leaves = (moments + (1 << len(times).bit_length())).reshape(2, -1)
    live_throughout: dict[int, list[int]] = defaultdict(list)
    starting_within: dict[int, list[int]] = defaultdict(list)
    offsets = np.zeros_like(size)
    for block, first, last, needed in zip(order.tolist(), *leaves[:, order].tolist(), size[order].tolist()):
        if not needed:
            continue
        life, above = list(_covering(first, last)), [first >> level for level in range(first.bit_length())]
        taken = [*map(live_throughout.get, above), *map(starting_within.get, life)]
        offsets[block] = low = _lowest_gap([edges for edges in taken if edges], needed)
        for node in life:
            _occupy(live_throughout[node], low, low + needed)
        for node in above:
            if not _occupy(starting_within[node], low, low + needed):
                break  # so it is taken in all the nodes above too
    return offsets


def _covering(first: int, last: int) -> Iterator[int]:
    """The fewest nodes of a binary tree whose leaves are those from `first` up to `last`."""
    while first < last:
        if first & 1:
            yield first
        if last & 1:
            yield last - 1
        first, last = (first + 1) >> 1, last >> 1


def _occupy(edges: list[int], low: int, high: int) -> bool:
    """Add a range to sorted ranges, held as start, end, start and so on. Says whether any of it was free."""
    left, right = bisect_left(edges, low), bisect_right(edges, high)
    merged = [low] * (1 - left % 2) + [high] * (1 - right % 2)
    is_new = edges[left:right] != merged
    edges[left:right] = merged
    return is_new


def _lowest_gap(taken: Sequence[list[int]], needed: int) -> int:
    low, tried = 0, -1
    while low != tried:
        tried = low
        for edges in taken:
            place = bisect_right(edges, low)
            while place < len(edges) and (place % 2 or edges[place] - low < needed):
                low, place = edges[place | 1], (place | 1) + 1
    return low
