"""Holds a tiled kernel to its chip and to its tensors' bounds, in every iteration of its loops."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from npulab.ir import dims
from npulab.ir.analysis.verifier import verify
from npulab.ir.core.dtypes import Array
from npulab.ir.core.graph import Graph
from npulab.ir.core.limits import check_tensor_bytes
from npulab.ir.ops.rules import require
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.iterations import MAX_ITERATIONS, Iterations, Space
from npulab.ir.tile_program.program import Instruction, Loop, Program, Raw, Target, Window, read_program
from npulab.support.errors import LimitError, ShapeError

_CUBE_MEMORIES = ("l1", "l0a", "l0b", "l0c")
_VERIFIED: WeakKeyDictionary[Graph, tuple[Any, Program, Target]] = WeakKeyDictionary()


def verified_program(body: Graph, chip: Any) -> tuple[Program, Target]:
    """The body as a program. A broken rule is a ShapeError that names the op."""
    if body not in _VERIFIED or _VERIFIED[body][0] != chip:
        verify(body)
        program, target = read_program(body), Target.of(chip)
        _verify(program, target)
        _VERIFIED[body] = chip, program, target
    return _VERIFIED[body][1:]


def _verify(program: Program, target: Target) -> None:
    space = Space()
    writes: dict[Raw, list[Instruction]] = defaultdict(list)
    readers: dict[Raw, list[tuple[Instruction, Window]]] = defaultdict(list)
    for step in program.walk():
        try:
            _verify_memories(step, target)
            _verify_cores(step, target)
            _verify_place(step, target)
            _verify_bounds(step, space(step.loop))
            space(step.loop).table([step.node.attrs.get(name, 0) for name in ("accumulate", "diagonal")])
            if step.node.op == "tile.MatMul":
                _verify_extents(step, space(step.loop))
            if step.node.attrs.get("in_place"):
                _verify_in_place(step, space(step.loop))
        except ShapeError as error:
            raise ShapeError(f"{step.node!r}: {error}") from None
        if step.node.op in tile.UPDATES:
            writes[step.windows[-1].raw].append(step)
        for window in step.windows[:-1]:
            readers[window.raw].append((step, window))
    made = {step.creates: step for step in program.walk() if step.creates}
    used = {*readers, *(window.raw for window in program.outputs)}
    for raw, maker in made.items():
        if not any("accumulate" in step.node.attrs for step in writes[raw]):
            pieces = [step for step in writes[raw] if step.node.op in tile.WRITES and not step.node.attrs["atomic"]]
            _verify_assembly(maker, pieces, space, must_fill=maker.node.op == "tile.Alloc" and raw in used)
    for raw, writers in writes.items():
        _verify_races(raw, writers, readers[raw], space)
    for window in program.outputs:
        name = window.raw.name
        require(window.memory == "gm", f"its output {name!r} is in {window.memory}; copy it out to gm")
        is_whole = math.prod(window.shape) == window.raw.value.type.size and window.valid == window.shape
        require(window.raw in made and is_whole, f"its output is not all of a tensor that it makes, but from {name!r}")


def _verify_memories(step: Instruction, target: Target) -> None:
    op, windows = step.node.op, step.windows
    for window in windows:
        require(window.memory == "gm" or window.memory in target.buffers, f"{target.name} has no {window.memory}")
    if op in (*tile.COPIES, *tile.WRITES):
        source, result = windows
        if op in tile.COPIES:
            is_global = op != "tile.Move"
            require((source.memory == "gm") == is_global, f"it cannot read {source.raw.name!r} in {source.memory}")
        elif op == "tile.CopyOut":
            require(result.memory == "gm", f"it writes to gm, but {result.raw.name!r} is in {result.memory}")
        if step.path and step.path not in target.paths:
            raise ShapeError(f"{target.name} has no path from {source.memory} to {result.memory}")
        converts = source.memory == "l0c"
        require(converts or source.dtype == result.dtype, f"this move cannot turn {source.dtype} into {result.dtype}")
        return
    if op == "tile.MatMul":
        wanted = ["l0a", "l0b", "l1", "l0c"] if len(windows) > 3 else ["l0a", "l0b", "l0c"]
    elif op in ("tile.Fill", "tile.FillPad"):
        wanted = ["ub"] * (len(windows) - 1)
    else:
        wanted = [] if op in ("tile.Alloc", *tile.ALIASES) else ["ub"] * len(windows)
    for window, memory in zip(windows, wanted):
        require(window.memory == memory, f"it needs {window.raw.name!r} in {memory}, not in {window.memory}")


def _spread(step: Instruction) -> list[Loop]:
    """The loops round a step that are dealt to several cores."""
    return [loop for loop in (step.loop.nest if step.loop else ()) if loop.node.attrs["cores"] > 1]


def _verify_races(
    raw: Raw, writers: Sequence[Instruction], readers: Sequence[tuple[Instruction, Window]], space: Space
) -> None:
    """Cores wait for one another only where their loop ends, so within it none may read what another writes.

    Nor may two write one element, unless both do so by the same atomic op, whose order is free.
    """

    def accesses(step: Instruction, window: Window, loop: Loop) -> Iterator[tuple[int, int, Array]]:
        at = space(step.loop)
        cores = at.indices[loop.node.attrs["index"]] % loop.node.attrs["cores"]
        for row, (first, valid) in enumerate(zip(at(window.first), at.table(window.valid))):
            yield row, cores[row], first + np.tensordot(window.strides, np.indices(valid), 1).astype(np.int64)

    def require_apart(
        loop: Loop, writes: Sequence[Instruction], others: Sequence[tuple[Instruction, Window]], verb: str
    ) -> None:
        if not others:
            return
        owners = np.full(raw.value.type.size, -1, np.int16)  # -2 is several cores
        for step in writes:
            for _, core, elements in accesses(step, step.windows[-1], loop):
                owners[elements] = np.where(np.isin(owners[elements], (-1, core)), core, -2)
        for step, window in others:
            for row, core, elements in accesses(step, window, loop):
                require(
                    np.isin(owners[elements], (-1, core)).all(),
                    f"{step.node!r}: it {verb} a part of {raw.name!r} that another core writes in the same loop"
                    + space(step.loop).spell(row),
                )

    if raw.loop and raw.loop.cores > 1:
        return
    for loop in dict.fromkeys(loop for step in writers for loop in _spread(step)):
        atomics = {step: step.node.attrs.get("atomic") for step in writers if loop in _spread(step)}
        require_apart(loop, list(atomics), [each for each in readers if loop in _spread(each[0])], "reads")
        for kind in dict.fromkeys(atomics.values()):
            unlike = [(step, step.windows[-1]) for step in atomics if atomics[step] != kind]
            require_apart(loop, [step for step in atomics if atomics[step] == kind], unlike, "updates")


def _verify_cores(step: Instruction, target: Target) -> None:
    spread = _spread(step)
    require(len(spread) < 2, "two loops round it are both spread over cores")
    cores = step.core + (step.loop.cores if step.loop else 1)
    require(cores <= max(target.cube_cores, target.vector_cores), f"{target.name} does not have {cores} cores")
    for raw in (window.raw for window in step.windows if window.memory != "gm"):
        kind, limit = ("cube", target.cube_cores) if raw.memory in _CUBE_MEMORIES else ("vector", target.vector_cores)
        require(cores <= limit, f"it needs {cores} {kind} cores, and {target.name} has {limit}")
        is_own = raw.core == step.core and (not spread or (raw.loop is not None and raw.loop.cores > 1))
        require(is_own, f"{raw.name!r} is in the {raw.memory} of another core")


def _verify_place(step: Instruction, target: Target) -> None:
    raw = step.creates
    if raw is None:
        return
    if raw.memory == "gm":
        return check_tensor_bytes(raw.nbytes * (step.loop.cores if step.loop else 1), repr(raw.name))
    require(type(raw.address) is int and raw.address >= 0, f"{raw.name!r} has no address in {raw.memory}")
    require(type(raw.buffers) is int and raw.buffers >= 1, f"{raw.name!r} cannot have {raw.buffers!r} buffers")
    require(type(raw.value.marks.get(tile.SLOT, 0)) is int, f"the slot of {raw.name!r} is not a number of bytes")
    unit, size = target.alignment[raw.memory], target.buffers[raw.memory]
    require(raw.address % unit == 0, f"{raw.name!r} is at {raw.address}, but {raw.memory} aligns to {unit} bytes")
    end = raw.address + raw.buffers * target.slot_bytes(raw)
    require(end <= size, f"{raw.name!r} ends {end - size:,} bytes past the {size:,} of {raw.memory}")


def _first(faults: Any) -> int | None:
    rows = np.flatnonzero(faults.any(axis=1) if faults.ndim > 1 else faults)
    return int(rows[0]) if rows.size else None


def _verify_bounds(step: Instruction, at: Iterations) -> None:
    for window in step.windows:
        valid = at.table(window.valid)
        if (row := _first((valid < 0) | (valid > window.shape))) is not None:
            raise ShapeError(
                f"the valid shape {valid[row].tolist()} does not fit the tile {list(window.shape)}{at.spell(row)}"
            )
    for parent, offset, window in step.cuts:
        valid = at.table(window.valid)
        for start, shape in ((at.table(offset), parent.shape), (at.table(window.offset), parent.frame)):
            if (
                row := _first(((start < 0) | (start + step.reach(valid) > shape)).any(axis=1) & valid.all(axis=1))
            ) is not None:
                raise ShapeError(
                    f"the window {valid[row].tolist()} at {start[row].tolist()} is out of the bounds "
                    f"{dims.spell(shape)} of {parent.raw.name!r}{at.spell(row)}"
                )
    for window in step.windows:
        valid, first, size = at.table(window.valid), at(window.first), window.raw.value.type.size
        reach = (valid - 1) * at.table(window.strides)
        low, high = first + np.minimum(reach, 0).sum(axis=1), first + np.maximum(reach, 0).sum(axis=1)
        if (row := _first(((low < 0) | (high >= size)) & valid.all(axis=1))) is not None:
            raise ShapeError(
                f"it reaches elements {low[row]} to {high[row]}, out of the bounds of {window.raw.name!r}, "
                f"which has {size}{at.spell(row)}"
            )


def _verify_extents(step: Instruction, at: Iterations) -> None:
    a, b, result = (at.table(window.valid) for window in (*step.windows[:2], step.windows[-1]))
    batch = np.where(np.array(step.windows[1].shape[:-2]) == 1, a[:, :-2] * b[:, :-2], b[:, :-2])
    product = np.hstack([np.minimum(a[:, :-2], batch), a[:, -2:-1], b[:, -1:]])
    if (row := _first((a[:, -1] != b[:, -2]) | (product < result).any(axis=1))) is not None:
        raise ShapeError(
            f"its valid shapes do not fit: {a[row].tolist()} times {b[row].tolist()} does not give "
            f"{result[row].tolist()}{at.spell(row)}"
        )


def _verify_in_place(step: Instruction, at: Iterations) -> None:
    source, result = step.windows
    is_there = (source.raw, source.strides) == (result.raw, result.strides)
    require(
        is_there and (at(source.first) == at(result.first)).all(),
        f"it copies nothing, so {dims.spell(result.offset)} of {result.raw.name!r} goes unwritten: "
        f"its tile lies at {dims.spell(source.offset)} of {source.raw.name!r}",
    )


def _verify_assembly(maker: Instruction, pieces: Sequence[Instruction], space: Space, must_fill: bool) -> None:
    """No element is written twice, and, where the tensor starts empty, no valid one is left out."""
    if not pieces and not must_fill:
        return
    whole, at = maker.windows[-1], space(maker.loop)
    spacing = _spacing(whole, pieces)

    def boxes(step: Instruction) -> tuple[Array, Array]:
        # A tensor made in a loop is a new one each time, so the iteration counts as one more axis.
        window, rows = step.windows[-1], space.rows_in(maker.loop, step.loop)[:, None]
        start, valid = space(step.loop).table(window.offset), space(step.loop).table(window.valid)
        start = _sorted_by_phase(start, whole.frame, spacing)
        return np.hstack([rows, start]), np.hstack([rows + 1, start + valid])

    needed, written = boxes(maker), [boxes(step) for step in pieces]
    corners = np.concatenate([corner for pair in (needed, *written) for corner in pair])
    edges = [np.unique(column) for column in corners.T]
    if not corners.size or min(map(len, edges)) < 2:
        return
    if math.prod(len(each) - 1 for each in edges) > 4 * MAX_ITERATIONS:
        raise LimitError(f"{whole.raw.name!r} is assembled from too many different windows to check")
    counts = _coverage(edges, written)

    def first_point(cells: Array) -> list[int]:
        return [int(each[cell]) for each, cell in zip(edges, np.unravel_index(cells.argmax(), cells.shape))]

    def element(point: list[int]) -> list[int]:
        orders = (np.argsort(np.arange(size) % step, kind="stable") for size, step in zip(whole.frame, spacing or ()))
        return [int(order[place]) for order, place in zip(orders, point)] or point

    if (counts > 1).any():
        point = first_point(counts > 1)
        hits = [
            f"{step.node!r}{space(step.loop).spell(row)}"
            for step, (low, high) in zip(pieces, written)
            for row in np.flatnonzero(((low <= point) & (high > point)).all(axis=1))[:2]
        ]
        raise ShapeError(f"{hits[0]} and {hits[1]} overlap at {element(point[1:])} of {whole.raw.name!r}")
    if must_fill and (holes := (_coverage(edges, [needed]) > 0) & (counts == 0)).any():
        row, *point = first_point(holes)
        writers = ", ".join(repr(step.node) for step in pieces[:3]) + (" and more" if len(pieces) > 3 else "")
        raise ShapeError(
            f"{whole.raw.name!r} has a hole at {element(point)}{at.spell(row)}: "
            + (f"what writes it ({writers}) leaves that out" if pieces else "nothing writes it")
        )


def _spacing(whole: Window, pieces: Sequence[Instruction]) -> tuple[int, ...] | None:
    """The steps with which a tensor is written."""
    kinds = {steps if max(steps := step.node.attrs.get("steps") or (1,)) > 1 else None for step in pieces} or {None}
    is_plain = kinds == {None} or (len(kinds) == 1 and whole.valid == whole.shape)
    require(
        is_plain, f"{whole.raw.name!r} is written with steps, so it must be all valid, and all writes must have them"
    )
    return kinds.pop()


def _sorted_by_phase(start: Array, sizes: tuple[int, ...], steps: tuple[int, ...] | None) -> Array:
    """Where elements come to lie if each axis is sorted by its index modulo the step. A spaced window is then a box."""
    if steps is None:
        return start
    (whole, rest), (position, phase) = np.divmod(sizes, steps), np.divmod(start, steps)
    return phase * whole + np.minimum(phase, rest) + position  # type: ignore[no-any-return]


def _coverage(edges: Sequence[Array], boxes: Sequence[tuple[Array, Array]]) -> Array:
    """How many boxes hold each cell of the grid that the edges make."""
    counts = np.zeros([len(each) - 1 for each in edges], np.int32)
    if not boxes:
        return counts
    low, high = (
        np.stack([np.searchsorted(each, column) for each, column in zip(edges, np.concatenate(side).T)], axis=1)
        for side in zip(*boxes)
    )
    low, high = low[(high > low).all(axis=1)], high[(high > low).all(axis=1)]
    # A difference array, on those axes alone along which some box spans several cells.
    long_axes = np.flatnonzero((high - low > 1).any(axis=0))
    for ends in itertools.product((False, True), repeat=len(long_axes)):
        corner = low.copy()
        far = long_axes[list(ends)]
        corner[:, far] = high[:, far]
        np.add.at(counts, tuple(corner[(corner < counts.shape).all(axis=1)].T), (-1) ** sum(ends))
    for axis in long_axes:
        counts = counts.cumsum(axis, dtype=np.int32)
    return counts
