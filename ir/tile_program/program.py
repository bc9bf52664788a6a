"""Reads a kernel's body as a program: for each value, the raw tensor that it lies in and its window there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, TypeAlias

from npulab.ir import dims
from npulab.ir.core.definition import Trait, has_trait
from npulab.ir.core.dtypes import Array, DType
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.dims import Known
from npulab.ir.ops.rules import require
from npulab.ir.tile_program import ops as tile
from npulab.support.errors import ShapeError

Indices: TypeAlias = tuple[Known, ...]


@dataclass(frozen=True)
class Target:
    """What a kernel records of its chip."""

    name: str
    buffers: Mapping[str, int]  # bytes in each of a core's buffers
    alignment: Mapping[str, int]
    paths: Sequence[str]  # such as "gm->ub"
    cube_cores: int
    vector_cores: int

    @staticmethod
    def of(record: Any) -> Target:
        try:
            target = Target(**record)
            sizes = *target.buffers.values(), *(target.alignment[name] for name in target.buffers)
            if all(type(size) is int and size > 0 for size in (*sizes, target.cube_cores, target.vector_cores)):
                return replace(target, paths=tuple(map(str, target.paths)))
        except (AttributeError, KeyError, TypeError, ValueError):
            pass
        raise ShapeError("its chip must give a name, buffers, alignment, paths, cube_cores and vector_cores")

    def slot_bytes(self, raw: Raw) -> int:
        """What one copy of a tile takes of its buffer."""
        unit = self.alignment[raw.memory]
        return int(-(-max(raw.nbytes, raw.value.marks.get(tile.SLOT, 0)) // unit) * unit)


@dataclass(frozen=True, eq=False)
class Raw:
    """Storage, in row-major order. One that is made in a loop is made anew in each iteration."""

    value: Value
    memory: str
    loop: Loop | None = None
    core: int = 0

    @property
    def name(self) -> str:
        return self.value.name

    @property
    def nbytes(self) -> int:
        return self.value.type.nbytes

    @property
    def address(self) -> Any:
        return self.value.marks.get(tile.ADDRESS)

    @property
    def buffers(self) -> Any:
        return self.value.marks.get(tile.BUFFERS, 1)


@dataclass(frozen=True)
class Window:
    """Element i of it is element `start + sum((offset + i) * strides)` of its raw tensor. Past `valid` is padding."""

    raw: Raw
    dtype: DType
    offset: Indices
    shape: tuple[int, ...]
    valid: Indices
    # The shape in which the offset counts: the raw tensor's, unless a Reshape or a Strided came between.
    frame: tuple[int, ...]
    strides: tuple[int, ...]
    start: Known = 0

    @staticmethod
    def whole(raw: Raw, valid: Indices | None = None) -> Window:
        shape = raw.value.type.static_shape
        return Window(raw, raw.value.dtype, (0,) * len(shape), shape, valid or shape, shape, row_major(shape))

    @property
    def memory(self) -> str:
        return self.raw.memory

    @cached_property
    def first(self) -> Known:
        """Where in the raw tensor its first element is."""
        return sum((offset * stride for offset, stride in zip(self.offset, self.strides)), self.start)

    @property
    def is_contiguous(self) -> bool:
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, row_major(self.shape)))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(eq=False)
class Instruction:
    """One op, with the windows that it reads and writes. A scalar constant is read as an array."""

    node: Node
    loop: Loop | None
    core: int
    sources: list[Window | Array | None] = field(default_factory=list)
    target: Window | None = None
    creates: Raw | None = None
    viewed: Window | None = None  # the operand of an op that only gives another window on it
    # Each window that the op cuts: out of which, at what offset in that, and the cut.
    cuts: list[tuple[Window, Indices, Window]] = field(default_factory=list)

    @cached_property
    def windows(self) -> list[Window]:
        return [each for each in (*self.sources, self.target) if isinstance(each, Window)]

    @cached_property
    def path(self) -> str | None:
        """The path on which it moves bytes."""
        if self.node.op not in (*tile.COPIES, *tile.WRITES):
            return None
        source, target = self.windows[0].memory, self.windows[-1].memory
        return None if self.node.op == "tile.Assemble" and source == target else f"{source}->{target}"

    def reach(self, valid: Array) -> Array:
        """How much of its parent a window that the op cuts spans, for each row of valid shapes."""
        steps = self.node.attrs.get("steps")
        return valid if steps is None else (valid - 1) * steps + 1

    @property
    def moved_itemsize(self) -> int:
        """Where a move converts, the new type is what travels."""
        return int(self.windows[-1].dtype.itemsize)


@dataclass(eq=False)
class Loop:
    node: Node
    loop: Loop | None
    core: int
    steps: list[Instruction | Loop] = field(default_factory=list)

    @property
    def nest(self) -> list[Loop]:
        """The loops round it, outermost first, and then itself."""
        return [*(self.loop.nest if self.loop else ()), self]

    @property
    def cores(self) -> int:
        """How many cores run its body."""
        return max(int(each.node.attrs["cores"]) for each in self.nest)


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Raw, ...]
    steps: list[Instruction | Loop]
    outputs: tuple[Window, ...]
    constants: tuple[Raw, ...]
    # Every value's window, by name.
    windows: Mapping[str, Window]

    def walk(self) -> Iterator[Instruction]:
        return walk(self.steps)

    def lifetimes(self) -> dict[Raw, range]:
        """For each tensor that it makes, the ops, counted in the order of `walk`, during which it needs its room."""
        steps = list(self.walk())
        spans: dict[Loop, tuple[int, int]] = {}
        for time, step in enumerate(steps):
            for loop in step.loop.nest if step.loop else ():
                spans[loop] = spans.get(loop, (time,))[0], time
        lives: dict[Raw, range] = {}
        for time, step in enumerate(steps):
            nest = step.loop.nest if step.loop else []
            if raw := step.creates:
                # The other copy of a double-buffered tile is on its way at any time, so its room is never free.
                first, last = spans[nest[0]] if nest and raw.buffers > 1 else (time, time)
                lives[raw] = range(first, last + 1)
            for raw in (window.raw for window in step.windows if window.raw in lives):
                deeper = nest[len(raw.loop.nest) if raw.loop else 0 :]
                last = spans[deeper[0]][1] if deeper else time
                lives[raw] = range(lives[raw].start, max(lives[raw].stop, last + 1))
        return lives


def walk(steps: Sequence[Instruction | Loop]) -> Iterator[Instruction]:
    for step in steps:
        yield from walk(step.steps) if isinstance(step, Loop) else (step,)


def read_program(body: Graph) -> Program:
    """The program of a body whose nodes are each well typed."""
    inputs = tuple(Raw(value, "gm") for value in body.inputs)
    scope = _Scope({raw.name: Window.whole(raw) for raw in inputs}, set(), None, {}, {})
    steps = scope.read(body)
    outputs = tuple(map(scope.window, body.outputs))
    return Program(inputs, steps, outputs, tuple(scope.constants.values()), scope.everywhere | scope.windows)


@dataclass
class _Scope:
    windows: dict[str, Window]
    writable: set[str]
    loop: Loop | None
    constants: dict[Value, Raw]
    everywhere: dict[str, Window]
    # Versions that have been written over, and by which node.
    spent: dict[str, Node] = field(default_factory=dict)

    def read(self, graph: Graph) -> list[Instruction | Loop]:
        steps: list[Instruction | Loop] = []
        for node in graph.nodes:
            try:
                core = self.loop.core if self.loop else node.marks.get(tile.CORE, 0)
                require(type(core) is int and core >= 0, f"its core must be a number from 0, not {core!r}")
                steps.append(self._loop(node, core) if node.op == tile.LOOP else self._step(node, core))
            except ShapeError as error:
                raise ShapeError(f"{node!r}: {error}") from None
        self.everywhere.update(self.windows)
        return steps

    def window(self, value: Value) -> Window:
        if value.data is not None:
            return Window.whole(self.constants.setdefault(value, Raw(value, "gm")))
        if value.name in self.spent:
            raise ShapeError(f"{value.name!r} is an old version: {self.spent[value.name]!r} has written over it")
        return self.windows[value.name]

    def _source(self, value: Value | None) -> Window | Array | None:
        if value is None:
            return None
        return value.data if value.data is not None and value.data.size == 1 else self.window(value)

    def _renew(self, node: Node, old: Value, new: Value, window: Window) -> None:
        require(
            old.name in self.writable,
            f"it writes to {old.name!r}, which is not a raw tensor that this graph makes or this loop carries",
        )
        self.writable.remove(old.name)
        self.writable.add(new.name)
        self.spent[old.name], self.windows[new.name] = node, window

    def _loop(self, node: Node, core: int) -> Loop:
        body, loop = node.attrs["body"], Loop(node, self.loop, core)
        given = {inner.name: self.window(outer) for inner, outer in zip(body.inputs, node.operands)}
        carried = body.inputs[: len(body.outputs)]
        scope = _Scope(dict(given), {value.name for value in carried}, loop, self.constants, self.everywhere)
        loop.steps = scope.read(body)
        for first, last, old, new in zip(carried, body.outputs, node.operands, node.outputs):
            is_version = scope.window(last).raw is given[first.name].raw and last.name in scope.writable
            require(is_version, f"its body gives {last.name!r}, which is no version of {old.name!r}")
            self._renew(node, old, new, given[first.name])
        return loop

    def _step(self, node: Node, core: int) -> Instruction:
        step, attrs, op = Instruction(node, self.loop, core), node.attrs, node.op
        cuts_window = op == "tile.View" or op in tile.COPIES
        require(cuts_window or attrs.get("valid") != tile.TAIL, "it cuts no window, so it must spell its valid shape")
        if op in tile.UPDATES:
            self._update(step)
        elif op in tile.ALIASES:
            self.windows[node.output.name] = step.target = self._alias(step)
        elif op in tile.COPIES:
            source = _cut(step, self.window(node.operands[0]), attrs["from_offset"], attrs["shape"], attrs["valid"])
            step.sources = [source := _spaced(source, attrs.get("steps"))]
            self._create(step, attrs["memory"], tile.permuted(source.valid, attrs.get("perm")))
        elif op in ("tile.Alloc", "tile.Fill"):
            step.sources = list(map(self._source, node.inputs))
            self._create(step, attrs["memory"], attrs["valid"])
        elif op == "tile.Reduce":
            step.sources = [source := self.window(node.operands[0])]
            reduced = [axis % len(source.shape) for axis in attrs["axes"]]
            self._create(step, "ub", tuple(1 if axis in reduced else size for axis, size in enumerate(source.valid)))
        else:
            require(has_trait(node, Trait.ELEMENTWISE), "a kernel holds tile ops and elementwise ops only")
            step.sources = list(map(self._source, node.inputs))
            tiles = [each for each in step.sources if isinstance(each, Window)]
            self._create(step, "ub", _shared_valid(node.output.type.static_shape, tiles))
        return step

    def _create(self, step: Instruction, memory: str, valid: Indices | None) -> None:
        value = step.node.output
        if tile.RAW in value.marks:
            host = self.windows.get(value.marks[tile.RAW])
            if host is None or host.raw.loop is not self.loop or host.raw.name not in {*self.writable, *self.spent}:
                raise ShapeError(f"its raw tensor {value.marks[tile.RAW]!r} is not made before it in its graph")
            is_alike = (host.memory, host.dtype) == (memory, value.dtype)
            require(is_alike, f"{value.dtype.name} in {memory} cannot lie in {host.dtype.name} in {host.memory}")
            offset = value.marks.get(tile.RAW_OFFSET, ())
            tile.require_indices(offset, tile.RAW_OFFSET)
            step.target = _cut(step, host, offset, value.type.static_shape, valid)
        else:
            step.creates = Raw(value, memory, self.loop, step.core)
            step.target = Window.whole(step.creates, valid)
            self.writable.add(value.name)
        self.windows[value.name] = step.target

    def _alias(self, step: Instruction) -> Window:
        attrs, source = step.node.attrs, self.window(step.node.operands[0])
        shape, step.viewed = attrs["shape"], source
        if step.node.op == "tile.View":
            cut = _cut(step, source, attrs["from_offset"], shape, attrs["valid"])
            return replace(cut, dtype=step.node.output.dtype)
        if step.node.op == "tile.Broadcast":
            return _stretched(source, shape, attrs["valid"])
        require(
            source.is_contiguous,
            f"its window {dims.spell(source.shape)} is not contiguous in {source.raw.name!r}, whose shape is "
            f"{dims.spell(source.frame)}: the pitch would be wrong",
        )
        if step.node.op == "tile.Strided":
            valid, strides, start = shape, attrs["strides"], source.first + attrs["start"]
        else:
            valid, strides, start = attrs["valid"] or _reshaped_valid(source, shape), row_major(shape), source.first
        return Window(source.raw, source.dtype, (0,) * len(shape), shape, valid, shape, strides, start)

    def _update(self, step: Instruction) -> None:
        node = step.node
        step.target = version = self.window(node.operands[0])
        if node.op in tile.WRITES:
            step.sources = [source := self.window(node.operands[1])]
            shape, valid = (tile.permuted(each, node.attrs.get("perm")) for each in (source.shape, source.valid))
            step.target = _spaced(_cut(step, version, node.attrs["to_offset"], shape, valid), node.attrs.get("steps"))
        elif node.op in ("tile.MatMul", "tile.Accumulate"):
            step.sources = [value and self.window(value) for value in node.inputs[1:]]
        else:
            step.sources = [self._source(node.inputs[1])]
            version = replace(version, valid=version.shape) if node.op == "tile.FillPad" else version
        self._renew(node, node.operands[0], node.output, version)


def _cut(step: Instruction, parent: Window, offset: Indices, shape: tuple[int, ...], valid: Any) -> Window:
    require(
        len(offset) == len(shape) == len(parent.shape),
        f"it takes a window {dims.spell(shape)} at {dims.spell(offset)} of a tensor of rank {len(parent.shape)}",
    )
    if valid == tile.TAIL:
        valid = tuple(dims.minimum(size, end - start) for size, end, start in zip(shape, parent.valid, offset))
    absolute = tuple(outer + inner for outer, inner in zip(parent.offset, offset))
    window = replace(parent, offset=absolute, shape=shape, valid=valid or shape)
    step.cuts.append((parent, offset, window))
    return window


def _spaced(window: Window, steps: tuple[int, ...] | None) -> Window:
    """The window from the same first element, with its elements so far apart."""
    if steps is None:
        return window
    spaced = replace(window, strides=tuple(stride * step for stride, step in zip(window.strides, steps)))
    return replace(spaced, start=spaced.start + window.first - spaced.first)


def _stretched(source: Window, shape: tuple[int, ...], valid: Indices | None) -> Window:
    added = len(shape) - len(source.shape)
    spans = [False] * added + [old == new for old, new in zip(source.shape, shape[added:])]
    strides = tuple(stride * spanned for stride, spanned in zip((0,) * added + source.strides, spans))
    extents = [old if spanned else size for old, size, spanned in zip((0,) * added + source.valid, shape, spans)]
    return Window(
        source.raw, source.dtype, (0,) * len(shape), shape, valid or tuple(extents), shape, strides, source.first
    )


def _shared_valid(shape: tuple[int, ...], operands: Sequence[Window]) -> Indices:
    """An elementwise result is valid where all its operands are."""

    def along(axis: int) -> Known:
        spanning = [each for each in operands if len(each.shape) >= -axis and each.shape[axis] == shape[axis] > 1]
        return reduce(dims.minimum, [each.valid[axis] for each in spanning] or [shape[axis]])

    return tuple(map(along, range(-len(shape), 0)))


def _reshaped_valid(source: Window, shape: tuple[int, ...]) -> Indices:
    if source.valid == source.shape:
        return shape
    long_axes = [(size, valid) for size, valid in zip(source.shape, source.valid) if size != 1]
    is_plain = [size for size, _ in long_axes] == [size for size in shape if size != 1]
    require(is_plain, "it reshapes a tile that is only partly valid, so it must give the new valid shape")
    extents = iter(valid for _, valid in long_axes)
    return tuple(1 if size == 1 else next(extents) for size in shape)
