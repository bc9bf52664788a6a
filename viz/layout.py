"""Places boxes in rows so that every edge points down: a small layered layout in Sugiyama's manner."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, starmap
from statistics import fmean

_ROW_GAP = 24
_BOX_GAP = 16
_LANE_GAP = 9
_SWEEPS = 6


@dataclass(eq=False)
class Spot:
    """A box, or a lane: the place where a box's long edges cross a row together. `x` is its middle, `y` its top."""

    box: int  # for a lane, the box that the edges leave
    row: int
    width: float = 0.0
    height: float = 0.0
    x: float = 0.0
    y: float = 0.0
    above: list[Spot] = field(default_factory=list)
    below: list[Spot] = field(default_factory=list)

    @property
    def is_lane(self) -> bool:
        return not self.width


@dataclass(frozen=True)
class Layout:
    boxes: Sequence[Spot]
    lanes: Sequence[Spot]
    width: float
    height: float


def lay_out(sizes: Sequence[tuple[float, float]], edges: Iterable[tuple[int, int]]) -> Layout:
    """Each edge must lead to a later box. Parts that no edge joins lie one below the other."""
    links = sorted(set(edges))
    boxes = [Spot(box, row, *sizes[box]) for box, row in enumerate(_rows(len(sizes), links))]
    lanes: dict[tuple[int, int], Spot] = {}
    for source, target in links:
        upper = boxes[source]
        for row in range(upper.row + 1, boxes[target].row):
            if (source, row) not in lanes:
                lanes[source, row] = _join(upper, Spot(source, row))
            upper = lanes[source, row]
        _join(upper, boxes[target])
    rows: list[list[Spot]] = [[] for _ in range(max((box.row + 1 for box in boxes), default=0))]
    for spot in (*boxes, *lanes.values()):
        rows[spot.row].append(spot)
    _untangle(rows)
    _line_up(rows, boxes)
    _straighten_lanes(rows)
    spots = [*boxes, *lanes.values()]
    left, top = min((spot.x - spot.width / 2 for spot in spots), default=0.0), 0.0
    for line in rows:
        height = max(spot.height for spot in line)
        for spot in line:
            spot.height = spot.height or height
            spot.x, spot.y = spot.x - left, top + (height - spot.height) / 2
        top += height + _ROW_GAP
    width = max((spot.x + spot.width / 2 for spot in spots), default=0.0)
    return Layout(boxes, list(lanes.values()), width, max(top - _ROW_GAP, 0))


def _join(upper: Spot, lower: Spot) -> Spot:
    upper.below.append(lower)
    lower.above.append(upper)
    return lower


def _rows(count: int, links: Sequence[tuple[int, int]]) -> list[int]:
    rows = [0] * count
    sources: dict[int, list[int]] = defaultdict(list)
    targets: dict[int, list[int]] = defaultdict(list)
    for source, target in links:
        rows[target] = max(rows[target], rows[source] + 1)
        sources[target].append(source)
        targets[source].append(target)
    # A box sinks to its readers where that makes no edge longer but a single one, which may share a lane.
    for box in reversed(range(count)):
        if targets[box] and len(sources[box]) <= 1:
            rows[box] = min(rows[target] for target in targets[box]) - 1
    seen: set[int] = set()
    top = 0
    for start in range(count):
        if start not in seen:
            part = [start]
            seen.add(start)
            for box in part:
                found = [other for other in (*sources[box], *targets[box]) if other not in seen]
                seen.update(found)
                part += found
            used = {row: top + at for at, row in enumerate(sorted({rows[box] for box in part}))}
            for box in part:
                rows[box] = used[rows[box]]
            top += len(used)
    return rows


def _untangle(rows: list[list[Spot]]) -> None:
    """Order each row by where its neighbours are, and keep the order in which the fewest edges cross."""

    def number(row: list[Spot]) -> None:
        for at, spot in enumerate(row):
            spot.x = (at + 0.5) / len(row)

    for row in rows:
        number(row)
    tried = []
    for sweep in range(_SWEEPS):
        for row in rows[:: -1 if sweep % 2 else 1]:
            row.sort(key=lambda spot: _pull(spot, spot.below if sweep % 2 else spot.above))
            number(row)
        tried.append((sum(map(_crossings, rows)), [list(row) for row in rows]))
    rows[:] = min(tried, key=lambda attempt: attempt[0])[1]


def _crossings(row: list[Spot]) -> int:
    ends: list[float] = []
    count = 0
    for spot in row:
        for end in sorted(lower.x for lower in spot.below):
            at = bisect_right(ends, end)
            count += len(ends) - at
            ends.insert(at, end)
    return count


def _pull(spot: Spot, neighbours: Sequence[Spot]) -> float:
    return fmean([other.x for other in neighbours]) if neighbours else spot.x


def _line_up(rows: list[list[Spot]], boxes: Sequence[Spot]) -> None:
    """Boxes line up with boxes, so that a chain runs straight. Lanes give way, but keep near their own box."""
    for row in rows:
        _place(row, [0.0] * len(row))
    for sweep in range(2 * _SWEEPS + 1):
        for row in rows[:: -1 if sweep % 2 else 1]:
            wishes = []
            for spot in row:
                near = (spot.below or spot.above) if sweep % 2 else (spot.above or spot.below)
                near = [boxes[spot.box]] if spot.is_lane else [other for other in near if not other.is_lane] or near
                wishes.append(_pull(spot, near))
            _place(row, wishes)


def _straighten_lanes(rows: list[list[Spot]]) -> None:
    """Move each stretch of lanes to one place that is free in all of its rows. An outer one makes room for the next."""
    beside = {spot: (left, right) for row in rows for left, spot, right in zip([None, *row], row, [*row[1:], None])}
    chains: dict[int, list[Spot]] = defaultdict(list)
    for lane in (spot for row in rows for spot in row if spot.is_lane):
        chains[lane.box].append(lane)
    for chain in sorted(chains.values(), key=len, reverse=True) * 3:
        stretches: list[tuple[float, float, list[Spot]]] = []
        for lane in chain:
            left, right = beside[lane]
            low = left.x + _distance(left, lane) if left else -math.inf
            high = right.x - _distance(lane, right) if right else math.inf
            if stretches and max(low, stretches[-1][0]) <= min(high, stretches[-1][1]):
                least, most, lanes = stretches.pop()
                stretches.append((max(low, least), min(high, most), [*lanes, lane]))
            else:
                stretches.append((low, high, [lane]))
        for low, high, lanes in stretches:
            x = min(max(lanes[0].above[0].x, low), high)
            for lane in lanes:
                lane.x = x


def _distance(left: Spot, right: Spot) -> float:
    return (left.width + right.width) / 2 + (_LANE_GAP if left.is_lane and right.is_lane else _BOX_GAP)


def _place(row: list[Spot], wishes: Sequence[float]) -> None:
    """The nearest places to the wishes that keep the order and the gaps."""
    from scipy.optimize import isotonic_regression  # slow to import, and printing a graph needs none of it

    offsets = list(accumulate(starmap(_distance, pairwise(row)), initial=0.0))
    weights = [0.02 if spot.is_lane else 1.0 for spot in row]
    places = isotonic_regression([wish - offset for wish, offset in zip(wishes, offsets)], weights=weights).x
    for spot, offset, place in zip(row, offsets, places.tolist()):
        spot.x = place + offset
