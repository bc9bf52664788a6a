"""Runs a tiled kernel in poisoned buffers of its chip's sizes.

Copies go between arrays over the buffers themselves. An op's arithmetic, for all cores at once, is one call to XLA.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from npulab.interp.backend.implementation import Tensor
from npulab.interp.backend.xla import on_xla
from npulab.interp.step.nodes import run_node
from npulab.interp.tile.poison import EXTREMES, Extreme, hides_poison, padding_reader
from npulab.interp.tile.schedule import Beat, Span, schedule, spans_of
from npulab.interp.tile.storage import Memories
from npulab.ir import OPS, Array, DType, Node, TensorType, Value
from npulab.ir.core import dtypes
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.iterations import Iterations
from npulab.ir.tile_program.program import Window
from npulab.ir.tile_program.verifier import verified_program
from npulab.support.errors import ExecutionError


class Event(NamedTuple):
    """One op, as it ran on some cores."""

    node: str
    op: str
    cores: tuple[int, ...]
    indices: Mapping[str, int]  # of the loops, on the first of those cores
    path: str | None
    moved_bytes: int


class Machine:
    """One run of one kernel. Use it inside `running()`."""

    def __init__(
        self,
        attrs: Mapping[str, Any],
        wide: bool = False,
        watch: Callable[[Event, Memories], None] | None = None,
        extreme: Extreme | None = None,
    ) -> None:
        self.program, target = verified_program(attrs["body"], attrs["chip"])
        steps = list(self.program.walk())
        cores = max((step.core + (step.loop.cores if step.loop else 1) for step in steps), default=1)
        types = [step.creates.value.dtype for step in steps if step.creates]
        scale = max((dtypes.widened(each).itemsize // each.itemsize for each in types), default=1) if wide else 1
        self.memories = Memories(target, cores, wide, scale, extreme)
        self.moved_bytes: Counter[str] = Counter()
        # The op that is running or ran last, and the parts of memory that it wrote.
        self.node: Node | None = None
        self.written: list[Array] = []
        self._attrs, self._wide, self._watch = attrs, wide, watch

    def run(self, operands: Sequence[Array]) -> list[Array]:
        results = self._run_once(operands)
        reader = padding_reader(self.program)
        for extreme in EXTREMES if reader else ():
            if any(map(hides_poison, results, Machine(self._attrs, self._wide, extreme=extreme)._run_once(operands))):
                self.node = reader
                raise ExecutionError(f"{reader!r}: it takes unwritten elements as valid, and they change a result")
        return results

    def _run_once(self, operands: Sequence[Array]) -> list[Array]:
        for raw, array in zip(self.program.inputs, operands):
            self.memories.bind(raw, array)
        for raw in self.program.constants:
            self.memories.bind(raw, np.asarray(raw.value.data))
        for beat in schedule(self.program):
            node, path, self.node = beat.step.node, beat.step.path, beat.step.node
            try:
                self.written = self._execute(beat)
            except ExecutionError as error:
                raise ExecutionError(f"{node!r}: {str(error).removeprefix(f'{node!r}: ')}") from None
            moved = sum(part.size for part in self.written) * beat.step.moved_itemsize if path else 0
            if path:
                self.moved_bytes[path] += moved
            if self._watch:
                indices = {name: int(each[0]) for name, each in beat.indices.items()}
                self._watch(Event(node.name, node.op, beat.cores, indices, path, moved), self.memories)
            self.memories.step += 1
        outputs = self.program.outputs
        spans = spans_of(outputs, Iterations({}, 1), (0,))
        return [self.memories.read(window, each)[0][0, ...] for window, each in zip(outputs, spans)]

    def _execute(self, beat: Beat) -> list[Array]:
        step, memories, spans = beat.step, self.memories, iter(beat.spans)
        node, target = step.node, step.windows[-1]
        for window in step.windows[: -1 if step.creates else None]:
            memories.check(beat, window.raw)
        if node.attrs.get("in_place"):
            return []
        sources = [self._read(source, spans) for source in step.sources]
        results, written = self._results(beat, sources), beat.spans[-1]
        if step.creates:
            memories.claim(step.creates, beat.cores)
            # An operand at the very same address may be overwritten in place, which `_check_in_place` judges.
            for raw in (window.raw for window in step.windows[:-1] if window.raw.address != step.creates.address):
                memories.check(beat, raw)
        if node.op == "tile.FillPad":
            written = tuple(span._replace(shape=(span.shape[0], *target.shape)) for span in written)
        parts = memories.parts(target, written)
        self._check_in_place(beat, parts)
        for part, result in zip(parts, results):
            if node.attrs.get("atomic") and target.memory == "gm":
                # Core by core, since several may write the same elements.
                for row in range(len(part)):
                    part[row] = self._tensor_op(node.attrs["atomic"], part[row, ...], result[row, ...])
            else:
                part[...] = result
        return parts

    def _check_in_place(self, beat: Beat, written: Sequence[Array]) -> None:
        """An op writes while it still reads, so it may overwrite only those elements that it is done with."""
        *sources, target = beat.step.windows
        for source, spans in zip(sources, beat.spans):
            is_at_same_address = (source.memory, source.raw.address) == (target.memory, target.raw.address)
            if not (source.raw is target.raw if target.memory == "gm" else is_at_same_address):
                continue
            for read, part, span in zip(self.memories.parts(source, spans), written, spans):
                is_safe = read.ctypes.data == part.ctypes.data and _keeps_ahead(beat.step.node, source, target)
                if not is_safe and np.shares_memory(read, part):
                    raise ExecutionError(
                        f"it writes {target.raw.name!r} over elements of {source.raw.name!r} that it has yet to read"
                        + beat.spell(span.core)
                    )

    def _read(self, source: Window | Array | None, spans: Iterator[tuple[Span, ...]]) -> Any:
        if isinstance(source, Window):
            return self.memories.read(source, next(spans))
        return None if source is None else source.astype(self.memories.held(source.dtype))

    def _results(self, beat: Beat, sources: list[Any]) -> Sequence[Array]:
        """For each span of the step's target, what goes there."""
        node, spans = beat.step.node, beat.spans[-1]
        if node.op == "tile.Alloc":
            return []
        if node.attrs.get("atomic") and beat.step.windows[-1].memory != "gm":  # each core has a tile of its own
            batch = self._tensor_op(node.attrs["atomic"], self._so_far(beat, 1), self._batch(beat, 0, sources[0]))
            return [_part(batch, span) for span in spans]
        if node.op in (*tile.COPIES, *tile.WRITES):
            perm = node.attrs.get("perm")
            return [part.transpose(0, *np.add(perm, 1)) for part in sources[0]] if perm else list(sources[0])
        if node.op in ("tile.Fill", "tile.FillPad"):
            shape = beat.step.windows[-1].shape
            batch = np.broadcast_to(self._batch(beat, 0, sources[0], len(shape)), (len(beat.cores), *shape)).copy()
            if node.op == "tile.FillPad":
                _gather(batch, self.memories.parts(beat.step.windows[-1], spans), spans)
                return [batch[span.rows] for span in spans]
        elif node.op == "tile.FillUpper":
            batch = self._fill_upper(beat, sources[0])
        elif node.op == "tile.MatMul":
            batch = self._multiply(beat, sources)
        elif node.op in ("tile.Reduce", "tile.Accumulate"):
            batch = self._reduce(beat, sources[0])
        else:
            shape = beat.step.windows[-1].shape
            operands = [self._batch(beat, index, source, len(shape)) for index, source in enumerate(sources)]
            batch = np.broadcast_to(run_node(node, operands, self._wide)[0], (len(beat.cores), *shape))
        return [_part(batch, span) for span in spans]

    def _batch(self, beat: Beat, index: int, source: Any, rank: int = 0, filler: int = 1) -> Any:
        """An operand as whole tiles, one for each core. Lanes that are masked off hold a 1, which no op rejects."""
        window = beat.step.sources[index]
        if not isinstance(window, Window):
            return source
        batch = _stacked(source, beat.spans[beat.step.windows.index(window)], window.shape, filler)
        return batch.reshape(len(batch), *(1,) * (rank - len(window.shape)), *window.shape)

    def _so_far(self, beat: Beat, filler: int) -> Array:
        """What the step's target holds, as whole tiles."""
        target, spans = beat.step.windows[-1], beat.spans[-1]
        return _stacked(self.memories.parts(target, spans), spans, target.shape, filler)

    def _fill_upper(self, beat: Beat, scalar: Any) -> Array:
        batch = self._so_far(beat, 1)
        diagonal = Iterations(beat.indices, len(batch))(beat.step.node.attrs["diagonal"])
        past = np.arange(batch.shape[-1]) - np.arange(batch.shape[-2])[:, None]
        is_upper = past > diagonal.reshape(-1, *(1,) * (batch.ndim - 1))
        np.copyto(batch, self._batch(beat, 0, scalar, batch.ndim - 1), where=is_upper)
        return batch

    def _reduce(self, beat: Beat, parts: list[Array]) -> Array:
        attrs, (source, target) = beat.step.node.attrs, beat.step.windows
        axes = [axis % len(source.shape) + 1 for axis in attrs["axes"]]
        tiles = self._batch(beat, 0, parts).astype(self.memories.held(target.dtype), copy=False)
        # Cores whose rows have one length are reduced together.
        groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for span in beat.spans[0]:
            lengths = (span.shape[axis] if axis in axes else size for axis, size in enumerate(tiles.shape))
            groups[tuple(lengths)] += range(len(tiles))[span.rows]
        batch = np.empty((len(tiles), *target.shape), tiles.dtype)
        for shape, rows in groups.items():
            pieces = tiles[tuple(map(slice, shape))][rows]
            batch[rows] = self._tensor_op(attrs["kind"], pieces, np.array(axes, np.int64)) if axes else pieces
        if beat.continues is not None:
            so_far = self._so_far(beat, 1)
            batch[beat.continues] = self._tensor_op(tile.JOINS[attrs["kind"]], so_far, batch)[beat.continues]
        return batch

    def _multiply(self, beat: Beat, sources: list[Any]) -> Array:
        attrs = beat.step.node.attrs
        a, b = (self._batch(beat, index, sources[index], filler=0) for index in range(2))
        start = self._so_far(beat, 0)
        begins = np.ones(len(start), bool) if beat.continues is None else ~beat.continues
        factors = None
        if begins.any():
            has_bias = len(beat.step.windows) > 3 and attrs["beta"] != 0
            start[begins] = self._batch(beat, 2, sources[2], filler=0)[begins] if has_bias else 0
            factors = np.where(begins, attrs["beta"], 1) if has_bias and attrs["beta"] != 1 else None
        return on_xla(_multiply_add, attrs["alpha"], start, a, b, factors)[0]

    def _tensor_op(self, op: str, a: Array, b: Array) -> Array:
        """A tensor op in the dtype of its first array."""
        is_reduction = op in tile.REDUCTIONS
        if a.dtype == dtypes.BOOL:  # Any and All
            return self._tensor_op(op, (a != 0).astype(np.uint8), b if is_reduction else b != 0) != 0  # type: ignore[no-any-return]
        return run_node(_tensor_node(op, a.dtype), [a, b if is_reduction else b.astype(a.dtype)])[0]


def _keeps_ahead(node: Node, source: Window, target: Window) -> bool:
    """Whether an op that reads and writes from one address reads each element before it writes over it."""
    if target.dtype.itemsize > source.dtype.itemsize or node.attrs.get("perm"):
        return False
    if node.op == "tile.Reduce":
        return source.is_contiguous and target.is_contiguous

    def walk(window: Window) -> list[tuple[int, int]]:
        return [(size, stride) for size, stride in zip(window.shape, window.strides) if size > 1]

    return walk(source) == walk(target)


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


def _part(batch: Array, span: Span) -> Array:
    return batch[span.rows][tuple(map(slice, span.shape))]


def _gather(batch: Array, parts: Sequence[Array], spans: Sequence[Span]) -> None:
    for part, span in zip(parts, spans):
        _part(batch, span)[...] = part


def _stacked(parts: Sequence[Array], spans: Sequence[Span], shape: tuple[int, ...], filler: int) -> Array:
    """The cores' valid parts as one batch of whole tiles."""
    batch = dtypes.aligned_empty((spans[-1].rows.stop, *shape), parts[0].dtype)
    for span in spans:
        if span.shape[1:] != shape:
            batch[span.rows] = filler
    _gather(batch, parts, spans)
    return batch
