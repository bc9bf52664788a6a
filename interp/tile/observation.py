"""What the tile machine saw while a graph ran."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from npulab.interp.backend.feeds import read_feeds
from npulab.interp.step.nodes import require_runnable, run_steps, running
from npulab.interp.tile.machine import Event, Machine
from npulab.interp.tile.storage import Memories, Placement
from npulab.ir import Array, Graph, Node, verify
from npulab.ir.core.layout import to_origin
from npulab.ir.tile_program.ops import KERNEL
from npulab.ir.tile_program.work import work_of
from npulab.support.errors import InputError
from npulab.support.text import html_table, spell_bytes, text_table

# Called after each step with the kernel's name, the step, and a function from a buffer and a core to its bytes.
Watcher = Callable[[str, Event, Callable[[str, int], Array]], None]


@dataclass(frozen=True, repr=False)
class Observation:
    """One run of one tiled kernel."""

    name: str
    buffer_bytes: Mapping[str, int]  # the chip's sizes
    peak_bytes: Mapping[str, int]  # how far up each of a core's buffers its tiles reached
    moved_bytes: Mapping[str, int]  # on each path, by all cores
    steps: tuple[Event, ...]
    placements: tuple[Placement, ...]
    results: tuple[Array, ...] = field(compare=False)
    workspace_bytes: int = 0  # of the global tensors that it made for itself

    def live_bytes(self, buffer: str, core: int = 0) -> Array:
        """For each step, the bytes of the buffer that hold a tile which is still to be used."""
        if buffer not in self.buffer_bytes:
            raise InputError(f"the chip has no buffer {buffer!r}; it has {', '.join(self.buffer_bytes)}")
        changes = np.zeros(len(self.steps) + 1, np.int64)
        stays = [each for each in self.placements if each.buffer == buffer and core in each.cores]
        # A tile that is computed over its operand shares those bytes with it for one step.
        taken_over = {(each.start, each.first_step) for each in stays}
        for each in stays:
            hands_over = each.last_step > each.first_step and (each.start, each.last_step) in taken_over
            changes[each.first_step] += each.end - each.start
            changes[each.last_step + (not hands_over)] -= each.end - each.start
        return changes.cumsum()[:-1]

    def to_dict(self) -> dict[str, Any]:
        tables = {name: dict(getattr(self, name)) for name in ("buffer_bytes", "peak_bytes", "moved_bytes")}
        steps, placements = [step._asdict() for step in self.steps], list(map(asdict, self.placements))
        return {
            "name": self.name,
            **tables,
            "workspace_bytes": self.workspace_bytes,
            "steps": steps,
            "placements": placements,
        }

    def _table(self) -> tuple[tuple[str, ...], list[tuple[str, str, str]], str]:
        peaks = [
            (f"peak in {name}", spell_bytes(peak), f"{peak / self.buffer_bytes[name]:.0%}")
            for name, peak in self.peak_bytes.items()
            if peak
        ]
        moves = [(f"moved {path}", spell_bytes(size), "") for path, size in self.moved_bytes.items()]
        return (self.name, "bytes", "full"), peaks + moves, "lrr"

    def __str__(self) -> str:
        return text_table(*self._table())

    def __repr__(self) -> str:
        return f"<Observation of {self.name!r}: {len(self.steps)} steps>"

    def _repr_html_(self) -> str:
        return html_table(*self._table())


def observe_tiles(
    graph: Graph, inputs: Mapping[str, Any] | None = None, *, watch: Watcher | None = None
) -> dict[str, Observation]:
    """Run a graph, and give what the machine observed in each tiled kernel, by the kernel's name.

    `watch(kernel, step, contents)` is called after each step; `contents(buffer, core)` gives that buffer's bytes.
    """
    verify(graph)
    kernels = [node for node in graph.nodes if node.op == KERNEL]
    if not kernels:
        raise InputError('the graph has no tiled kernel; lower it with optimize(graph, to="tile")')
    require_runnable(graph)
    feeds = read_feeds(graph, {} if inputs is None else inputs)
    values = run_steps(graph, feeds, keep=[value.name for node in kernels for value in node.operands])
    with running():
        return {node.name: _observe(node, values, watch) for node in kernels}


def _observe(kernel: Node, values: Mapping[str, Array], watch: Watcher | None) -> Observation:
    steps: list[Event] = []

    def record(step: Event, memories: Memories) -> None:
        steps.append(step)
        if watch:
            watch(kernel.name, step, memories.contents)

    machine = Machine(kernel.attrs, watch=record)
    results = machine.run([to_origin(values[value.name], value.type) for value in kernel.operands])
    sizes, memories = dict(machine.memories.target.buffers), machine.memories
    peaks = {name: memories.peak_bytes.get(name, 0) for name in sizes}
    moved = {path: size for path, size in machine.moved_bytes.items() if size}
    placements, workspace = tuple(memories.placements), work_of(kernel).workspace_bytes
    return Observation(kernel.name, sizes, peaks, moved, tuple(steps), placements, tuple(results), workspace)
