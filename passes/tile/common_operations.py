"""Common operation elimination on tile ops, after PyPTO's pass of that name."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from npulab.hw_model import FitError
from npulab.ir import Graph, Node, Value, dims
from npulab.ir.core.graph import fingerprint
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.program import Instruction, Loop, Raw, Window, read_program, walk
from npulab.passes.base import Context, Pass
from npulab.passes.tile.placement import place, unplaced
from npulab.support.errors import GraphError

OP_INVALID_OPERAND_COUNT = "OP_INVALID_OPERAND_COUNT"
TENSOR_SHAPE_MISMATCH = "TENSOR_SHAPE_MISMATCH"


class TileOpError(GraphError):
    """A tile op fails a precheck. `code` is CANN's name for the fault, and `node` is the op's name."""

    def __init__(self, code: str, node: str, message: str) -> None:
        super().__init__(code, node, message)
        self.code, self.node, self.message = code, node, message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass(frozen=True)
class CommonOperationEliminate(Pass):
    """Where two tensors of a kernel have equal sets of producers, the readers of the later move to the earlier.

    The one that stays lives longer, so the kernel's tiles are placed again; merges that would not fit are left out.
    """

    name = "common-operation-eliminate"
    exact = True

    def precheck(self, graph: Graph, context: Context) -> None:
        for node in graph.walk():
            if not node.op.startswith("tile.") or node.op in ("tile.ShmemLoad", "tile.CopyOut"):
                continue
            if (from_offset := node.attrs.get("from_offset")) is None:
                continue
            if len(node.operands) != 1:
                message = f"{node!r} has {len(node.operands)} inputs, and must have one"
                raise TileOpError(OP_INVALID_OPERAND_COUNT, node.name, message)
            (source,) = node.operands
            offset = source.marks.get(tile.RAW_OFFSET, (0,) * (source.rank or 0))
            if isinstance(from_offset, tuple) and len(offset) != len(from_offset):
                message = (
                    f"{node!r} has the from_offset {dims.spell(from_offset)}, "
                    f"but the offset of its input {source.name!r} has rank {len(offset)}"
                )
                raise TileOpError(TENSOR_SHAPE_MISMATCH, node.name, message)

    def run(self, graph: Graph, context: Context) -> Graph:
        nodes = tuple(self._merged(node, context) if node.op == tile.KERNEL else node for node in graph.nodes)
        return graph if nodes == graph.nodes else replace(graph, nodes=nodes)

    def _merged(self, kernel: Node, context: Context) -> Node:
        body: Graph = kernel.attrs["body"]
        steps, reach = read_program(body).steps, sum(1 for _ in body.walk())
        while reach and (merged := _eliminated(self, body, steps, reach)) is not body:
            try:
                return replace(kernel, attrs={**kernel.attrs, "body": place(unplaced(merged), kernel.attrs["chip"])})
            except FitError as error:
                context.note(f"{kernel!r} keeps some equal tiles apart: its {error.buffer} has no room to hold them")
                reach //= 2
        return kernel

    def key(self, producers: Sequence[Hashable], tensor: Window) -> Hashable:
        """What two tensors must share to be one: all their producers, and their own type, valid shape and memory."""
        return frozenset(Counter(producers).items()), tensor.dtype, tensor.shape, tensor.valid, tensor.memory

    def is_kept(self, producers: Sequence[Instruction], readers: Sequence[Instruction]) -> bool:
        """Whether a tensor takes part in no merge. Nor does a View ever, which has no storage to save."""
        if not readers or any(step.node.marks.get(tile.DONT_TOUCH) for step in producers):
            return True
        if any(step.path and step.path.startswith("l1->") for step in producers):
            return True
        # Such a tile is later made inside what it is assembled into, and it cannot be in two places.
        return any(step.node.op == "tile.Assemble" and step.path is None for step in readers)


def _eliminated(
    rules: CommonOperationEliminate, graph: Graph, steps: Sequence[Instruction | Loop], reach: int
) -> Graph:
    """The graph less each tensor that equals one made at most `reach` ops before. Loop bodies are done on their own."""
    moved = dict(_Finder(rules, graph, steps).merges(reach))
    bodies = {
        step.node: _eliminated(rules, step.node.attrs["body"], step.steps, reach)
        for step in steps
        if isinstance(step, Loop)
    }
    if not moved and all(body is node.attrs["body"] for node, body in bodies.items()):
        return graph
    nodes, needed = [], {value.name for value in graph.outputs}
    for node in reversed(graph.nodes):
        # A tile that is made inside another tensor writes to that, whether or not it has a reader.
        stays = node.marks.get(tile.DONT_TOUCH) or node.name in graph.pinned or any(map(_is_guest, node.outputs))
        if stays or any(value.name in needed for value in node.outputs):
            inputs = tuple(value and moved.get(value.name, value) for value in node.inputs)
            attrs = {**node.attrs, "body": bodies[node]} if node in bodies else node.attrs
            nodes.append(replace(node, inputs=inputs, attrs=attrs))
            needed.update(value.name for value in inputs if value)
            needed.update(value.marks[tile.RAW] for value in node.outputs if _is_guest(value))
    return replace(graph, nodes=tuple(reversed(nodes)))


def _is_guest(value: Value) -> bool:
    return tile.RAW in value.marks


class _Finder:
    """Walks one graph in order. A tensor is a raw tensor with all that writes it, and is judged once it is complete."""

    def __init__(self, rules: CommonOperationEliminate, graph: Graph, steps: Sequence[Instruction | Loop]) -> None:
        self.rules, self.graph, self.steps = rules, graph, steps
        self.producers: dict[Raw, list[Instruction]] = defaultdict(list)
        self.readers: dict[Raw, list[Instruction]] = defaultdict(list)
        self.units: dict[Hashable, set[bool]] = defaultdict(set)  # for each subgraph: cube ops, vector ops or both
        for step in walk(steps):
            if step.node.op not in tile.ALIASES:
                self.producers[step.windows[-1].raw].append(step)
            for window in step.windows[:-1]:
                self.readers[window.raw].append(step)
            on_chip = [window.memory != "ub" for window in step.windows if window.memory != "gm"]
            self.units[_subgraph(step)].update(on_chip)
        self._same: dict[Raw, Raw] = {}
        self._writes: Counter[Raw] = Counter()

    def merges(self, reach: int) -> Iterator[tuple[str, Value]]:
        """The name of each tensor that can go, with the value that takes its place."""
        seen: dict[Hashable, tuple[int, Raw, Value]] = {}
        keys: dict[Instruction, Hashable] = {}
        for time, step in enumerate(self.steps):
            if isinstance(step, Loop):
                writers = (inner for inner in walk(step.steps) if inner.node.op not in tile.ALIASES)
                self._writes.update(inner.windows[-1].raw for inner in writers)
            if isinstance(step, Loop) or step.node.op in tile.ALIASES:
                continue
            raw, keys[step] = step.windows[-1].raw, self._producer_key(step)
            self._writes[raw] += 1
            producers = self.producers[raw]
            if step is not producers[-1] or not self._may_merge(raw, keys):
                continue
            # Plain writes do not overlap, so their order is free; that of all others counts.
            is_plain = all(each.node.op in tile.WRITES and not each.node.attrs["atomic"] for each in producers[1:])
            ranks = [0 if is_plain else rank for rank in range(len(producers))]
            key = self.rules.key(list(zip(map(keys.get, producers), ranks)), producers[0].windows[-1])
            if key in seen and time - seen[key][0] <= reach and not self._exposes(seen[key][1], raw):
                self._same[raw] = seen[key][1]
                yield step.node.output.name, seen[key][2]
            else:
                seen[key] = time, raw, step.node.output

    def _may_merge(self, raw: Raw, keys: Mapping[Instruction, Hashable]) -> bool:
        graph, producers = self.graph, self.producers[raw]
        if producers[0].creates is not raw or any(step not in keys for step in producers):
            return False  # it comes from outside, or a loop writes it
        versions = [step.node.output for step in producers]
        is_read_early = any(len(graph.consumers[value.name]) > 1 for value in versions[:-1])
        is_pinned = any(step.node.name in graph.pinned for step in producers)
        if is_read_early or is_pinned or any(map(_is_guest, versions)) or self._goes_out(versions[-1]):
            return False
        return not self.rules.is_kept(producers, self.readers[raw])

    def _goes_out(self, value: Value) -> bool:
        names, outputs = [value.name], {each.name for each in self.graph.outputs}
        for name in names:
            names += [node.output.name for node in self.graph.consumers[name] if node.op in tile.ALIASES]
        return not outputs.isdisjoint(names)

    def _exposes(self, kept: Raw, removed: Raw) -> bool:
        """Whether a tensor that is inside a subgraph with both cube and vector ops would get a reader outside it."""
        home = _subgraph(self.producers[kept][0])
        inside, stays_inside = (all(_subgraph(step) == home for step in self.readers[raw]) for raw in (kept, removed))
        return len(self.units[home]) > 1 and inside and not stays_inside

    def _producer_key(self, step: Instruction) -> Hashable:
        node = step.node
        inputs = tuple(
            self._window_key(each) if isinstance(each, Window) else fingerprint(each) for each in step.sources
        )
        signals = tuple(value.name for value in node.operands[1:]) if node.op == "tile.ShmemLoad" else ()
        return node.op, inputs, signals, fingerprint(node.attrs), _subgraph(step), step.core

    def _window_key(self, window: Window) -> Hashable:
        raw = self._same.get(window.raw, window.raw)
        return raw, self._writes[raw], window.dtype, window.shape, window.valid, window.first, window.strides


def _subgraph(step: Instruction) -> Hashable:
    return step.node.marks.get(tile.SUBGRAPH)
