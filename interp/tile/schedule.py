"""The order in which the tile machine runs a kernel's ops, with every address worked out. No data plays a part.

The cores go in lockstep: each op runs on all that have work before the next begins.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from npulab.ir import Array
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.iterations import Iterations
from npulab.ir.tile_program.program import Instruction, Loop, Program, Window

_REMEMBERED_BEATS = 50_000
_SCHEDULES: WeakKeyDictionary[Program, list[Beat]] = WeakKeyDictionary()


class Span(NamedTuple):
    """A window on neighbouring cores, where it has one valid shape and its starts are evenly spaced."""

    rows: slice  # of the beat's cores
    core: int
    start: int  # in elements, on the first of them
    step: int
    shape: tuple[int, ...]  # how many cores, and then the valid shape


class Beat(NamedTuple):
    """One op, run once on each of some cores."""

    step: Instruction
    cores: tuple[int, ...]
    indices: dict[str, Array]
    # For each of the step's windows, its spans. All windows are cut at the same cores.
    spans: tuple[tuple[Span, ...], ...]
    continues: Array | None  # on which cores it adds to the result so far, if on any

    def spell(self, core: int) -> str:
        return Iterations(self.indices, len(self.cores)).spell(self.cores.index(core))


def schedule(program: Program) -> Iterable[Beat]:
    if program not in _SCHEDULES:
        once = Iterations({}, 1)
        beats = (beat for step in program.steps for beat in _beats([step], once, (step.core,)))
        head = list(islice(beats, _REMEMBERED_BEATS))
        if len(head) == _REMEMBERED_BEATS:
            return chain(head, beats)
        _SCHEDULES[program] = head
    return _SCHEDULES[program]


def spans_of(windows: Sequence[Window], at: Iterations, cores: tuple[int, ...]) -> tuple[tuple[Span, ...], ...]:
    table = at.table([*(window.first for window in windows), *(size for window in windows for size in window.valid)])
    return _spans(table.tobytes(), cores, tuple(len(window.shape) for window in windows))


def _beats(steps: Sequence[Instruction | Loop], at: Iterations, cores: tuple[int, ...]) -> Iterator[Beat]:
    for step in steps:
        if isinstance(step, Loop):
            yield from _iterations(step, at, cores)
        elif step.node.op not in tile.ALIASES:
            continues = at(step.node.attrs["accumulate"]) != 0 if "accumulate" in step.node.attrs else np.False_
            spans = spans_of(step.windows, at, cores)
            yield Beat(step, cores, dict(at.indices), spans, np.asarray(continues) if continues.any() else None)


def _iterations(loop: Loop, at: Iterations, cores: tuple[int, ...]) -> Iterator[Beat]:
    index, counts, width = loop.node.attrs["index"], at(loop.node.attrs["count"]), loop.node.attrs["cores"]
    for first in range(0, int(counts.max()), width):
        if width > 1:
            positions = np.arange(first, min(first + width, counts[0]))
            rows, busy = np.zeros_like(positions), tuple(range(cores[0], cores[0] + len(positions)))
        else:
            rows = np.flatnonzero(counts > first)
            positions, busy = np.full(len(rows), first), tuple(cores[row] for row in rows.tolist())
        yield from _beats(loop.steps, at.inner(rows, index, positions), busy)


@lru_cache(maxsize=4096)
def _spans(table: bytes, cores: tuple[int, ...], ranks: tuple[int, ...]) -> tuple[tuple[Span, ...], ...]:
    """The table has a row for each core: where each window starts, and then each one's valid shape."""
    numbers = np.frombuffer(table, np.int64).reshape(len(cores), -1)
    starts, valid = numbers[:, : len(ranks)].tolist(), numbers[:, len(ranks) :].tolist()
    steps = [*np.diff(numbers[:, : len(ranks)], axis=0).tolist(), [0] * len(ranks)]
    firsts = [0]
    for row in range(1, len(cores)):
        if cores[row] != cores[row - 1] + 1 or valid[row] != valid[row - 1] or steps[row - 1] != steps[firsts[-1]]:
            firsts.append(row)
    ends = np.cumsum(ranks).tolist()
    return tuple(
        tuple(
            Span(slice(a, b), cores[a], starts[a][window], steps[a][window], (b - a, *valid[a][end - rank : end]))
            for a, b in zip(firsts, [*firsts[1:], len(cores)])
        )
        for window, (rank, end) in enumerate(zip(ranks, ends))
    )
