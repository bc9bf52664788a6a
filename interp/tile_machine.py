"""Runs a tiled kernel in poisoned buffers of its chip's sizes.

The cores go in lockstep: each op runs on all of them before the next begins, so its arithmetic is one call to XLA.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from npulab.interp.kernel import Tensor
from npulab.interp.step import run_node
from npulab.interp.tile_storage import Memories
from npulab.interp.xla import on_xla
from npulab.ir import OPS, Array, DType, ExecutionError, Node, TensorType, Value, dtypes
from npulab.ir.ops import tile
from npulab.ir.tile_iterations import Iterations
from npulab.ir.tile_program import Loop, Step, Window
from npulab.ir.tile_verifier import verified_program


class Event(NamedTuple):
    """One op, run once on each of some cores."""

    node: str
    op: str
    cores: tuple[int, ...]
    indices: Mapping[str, int]  # of the loops, on the first of those cores
    path: str | None
    moved_bytes: int


class Machine:
    """One run of one kernel. Use it inside `running()`."""

    def __init__(
        self, attrs: Mapping[str, Any], wide: bool = False, watch: Callable[[Event, Memories], None] | None = None
    ) -> None:
        self.program, target = verified_program(attrs["body"], attrs["chip"])
        steps = list(self.program.walk())
        cores = max((step.core + (step.loop.cores if step.loop else 1) for step in steps), default=1)
        types = [step.creates.value.dtype for step in steps if step.creates]
        scale = max((dtypes.widened(each).itemsize // each.itemsize for each in types), default=1) if wide else 1
        self.memories = Memories(target, cores, wide, scale)
        self.moved_bytes: Counter[str] = Counter()
        self._wide, self._watch = wide, watch

    def run(self, operands: Sequence[Array]) -> list[Array]:
        for raw, array in zip(self.program.inputs, operands):
            self.memories.bind(raw, array)
        for raw in self.program.constants:
            self.memories.bind(raw, np.asarray(raw.value.data))
        once = Iterations({}, 1)
        for step in self.program.steps:
            self._run([step], once, [step.core])
        return [self.memories.read(window, once, [0])[0] for window in self.program.outputs]

    def _run(self, steps: Sequence[Step | Loop], at: Iterations, cores: list[int]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step, at, cores)
            elif step.node.op not in tile.ALIASES:
                try:
                    moved = self._execute(step, at, cores)
                except ExecutionError as error:
                    raise ExecutionError(f"{step.node!r}: {str(error).removeprefix(f'{step.node!r}: ')}") from None
                if self._watch:
                    indices = {name: int(each[0]) for name, each in at.indices.items()}
                    event = Event(step.node.name, step.node.op, tuple(cores), indices, step.path, moved)
                    self._watch(event, self.memories)
                self.memories.step += 1

    def _loop(self, loop: Loop, at: Iterations, cores: list[int]) -> None:
        index, counts, width = loop.node.attrs["index"], at(loop.node.attrs["count"]), loop.node.attrs["cores"]
        for first in range(0, int(counts.max()), width):
            if width > 1:
                positions = np.arange(first, min(first + width, counts[0]))
                rows, busy = np.zeros_like(positions), (cores[0] + positions - first).tolist()
            else:
                rows = np.flatnonzero(counts > first)
                positions, busy = np.full(len(rows), first), [cores[row] for row in rows]
            self._run(loop.steps, at.inner(rows, index, positions), busy)

    def _execute(self, step: Step, at: Iterations, cores: list[int]) -> int:
        """Gives the bytes that it moved."""
        node, memories, target = step.node, self.memories, step.windows[-1]
        sources = [self._read(source, at, cores) for source in step.sources]
        if node.attrs.get("in_place"):
            return 0
        if node.op == "tile.FillPad":
            wholes = memories.parts(target, at, cores, padded=True)
            for part, whole, scalar in zip(memories.parts(target, at, cores), wholes, _scalars(sources[0], len(cores))):
                kept = part.copy()
                whole[...] = scalar
                part[...] = kept
            return 0
        results = self._results(step, sources, at, cores)
        if step.creates:
            memories.claim(step.creates, cores)
        parts = memories.parts(target, at, cores)
        for part, result in zip(parts, results):
            part[...] = self._tensor_op(node.attrs["atomic"], part, result) if node.attrs.get("atomic") else result
        moved = sum(part.size for part in parts) * step.moved_itemsize if step.path else 0
        if step.path:
            self.moved_bytes[step.path] += moved
        return moved

    def _read(self, source: Window | Array | None, at: Iterations, cores: list[int]) -> Any:
        if isinstance(source, Window):
            return self.memories.read(source, at, cores)
        return None if source is None else source.astype(self.memories.held(source.dtype))

    def _results(self, step: Step, sources: list[Any], at: Iterations, cores: list[int]) -> Sequence[Array]:
        """For each core, what goes into the valid part of the step's target."""
        node, target = step.node, step.windows[-1]
        if node.op == "tile.Alloc":
            return []
        if node.op in (*tile.COPIES, *tile.WRITES):
            return [part.transpose(perm) for part in sources[0]] if (perm := node.attrs.get("perm")) else sources[0]
        if node.op == "tile.Fill":
            return _scalars(sources[0], len(cores))
        if node.op == "tile.MatMul":
            batch = self._multiply(step, sources, at, cores)
        elif node.op in ("tile.Reduce", "tile.Accumulate"):
            batch = self._reduce(step, sources[0], at, cores)
        else:
            batch = self._map(step, sources, len(cores))
        return [_corner(each, shape) for each, shape in zip(batch, at.table(target.valid).tolist())]

    def _map(self, step: Step, sources: list[Any], count: int) -> Array:
        rank, operands = len(step.windows[-1].shape), []
        for window, source in zip(step.sources, sources):
            if isinstance(window, Window):
                # Lanes that are masked off hold a 1, which no op rejects.
                shape = (count, *(1,) * (rank - len(window.shape)), *window.shape)
                source = _stacked(source, window.shape, 1).reshape(shape)
            operands.append(source)
        (batch,) = run_node(step.node, operands, self._wide)
        return np.broadcast_to(batch, (count, *step.windows[-1].shape))

    def _reduce(self, step: Step, tiles: list[Array], at: Iterations, cores: list[int]) -> Array:
        attrs, source, target = step.node.attrs, step.windows[0], step.windows[-1]
        axes, dtype = [axis % len(source.shape) for axis in attrs["axes"]], self.memories.held(target.dtype)
        groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for row, each in enumerate(tiles):
            groups[tuple(each.shape[a] if a in axes else size for a, size in enumerate(source.shape))].append(row)
        batch = np.empty((len(tiles), *target.shape), dtype)
        for shape, rows in groups.items():
            pieces = _stacked([tiles[row] for row in rows], shape, 1).astype(dtype, copy=False)
            if axes:
                pieces = self._tensor_op(attrs["kind"], pieces, np.array(axes, np.int64) + 1)
            batch[rows] = pieces
        if (continues := at(attrs.get("accumulate", 0)) != 0).any():
            so_far = _stacked(self.memories.parts(target, at, cores), target.shape, 1)
            batch[continues] = self._tensor_op(tile.JOINS[attrs["kind"]], so_far, batch)[continues]
        return batch

    def _multiply(self, step: Step, sources: list[Any], at: Iterations, cores: list[int]) -> Array:
        attrs, target = step.node.attrs, step.windows[-1]
        a, b = (_stacked(tiles, window.shape, 0) for tiles, window in zip(sources, step.windows[:2]))
        start = dtypes.aligned_empty((len(cores), *target.shape), self.memories.held(target.dtype))
        start[...] = 0
        so_far, continues = self.memories.parts(target, at, cores), (at(attrs["accumulate"]) != 0).tolist()
        adds_bias = len(step.windows) > 3 and attrs["beta"] != 0 and not all(continues)
        biases = _stacked(sources[2], step.windows[2].shape, 0) if adds_bias else None
        for row, each in enumerate(start):
            if continues[row]:
                _corner(each, so_far[row].shape)[...] = so_far[row]
            elif biases is not None:
                each[...] = biases[row]
        factors = np.where(continues, 1, attrs["beta"]) if attrs["beta"] != 1 else None
        return on_xla(_multiply_add, attrs["alpha"], start, a, b, factors)[0]

    def _tensor_op(self, op: str, a: Array, b: Array) -> Array:
        """A tensor op in the dtype of its first array."""
        is_reduction = op in tile.REDUCTIONS
        if a.dtype == dtypes.BOOL:  # Any and All
            return self._tensor_op(op, (a != 0).astype(np.uint8), b if is_reduction else b != 0) != 0  # type: ignore[no-any-return]
        return run_node(_tensor_node(op, a.dtype), [a, b if is_reduction else b.astype(a.dtype)])[0]


@cache
def _tensor_node(op: str, dtype: DType) -> Node:
    x = Value("x", TensorType(dtype, None))
    second = Value("axes", TensorType("int64", None)) if op in tile.REDUCTIONS else x
    return Node(op.lower(), op, (x, second), (Value("y", x.type),), OPS[op].read_attrs({}))


def _multiply_add(alpha: float, start: Tensor, a: Tensor, b: Tensor, factors: Tensor) -> tuple[Tensor]:
    product = jnp.matmul(a.astype(start.dtype), b.astype(start.dtype))
    if factors is not None:
        start = start * factors.astype(start.dtype).reshape(-1, *(1,) * (start.ndim - 1))
    return ((start + (product if alpha == 1 else product * alpha)).astype(product.dtype),)


def _scalars(source: Array | list[Array], count: int) -> list[Array]:
    """A scalar for each core, out of a constant or of their tiles."""
    return [np.resize(each, ()) for each in (source if isinstance(source, list) else [source] * count)]


def _corner(array: Array, shape: Sequence[int]) -> Array:
    return array if array.shape == tuple(shape) else array[tuple(map(slice, shape))]


def _stacked(parts: Sequence[Array], shape: tuple[int, ...], filler: Any) -> Array:
    """The cores' valid parts as one batch of whole tiles."""
    batch = dtypes.aligned_empty((len(parts), *shape), parts[0].dtype)
    for row, part in enumerate(parts):
        if part.shape != shape:
            batch[row] = filler
        _corner(batch[row, ...], part.shape)[...] = part
    return batch
