"""Gives tiles their addresses in the on-chip buffers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from npulab.hw_model import FitError
from npulab.ir import Graph, Value
from npulab.ir.analysis.inference import map_values
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.program import Program, Raw, Target, read_program


@dataclass(eq=False)
class _Stay:
    raw: Raw
    first: int
    last: int
    size: int
    address: int | None

    def meets(self, other: _Stay) -> bool:
        ours, theirs = (range(s.raw.core, s.raw.core + (s.raw.loop.cores if s.raw.loop else 1)) for s in (self, other))
        at_once = self.first <= other.last and other.first <= self.last
        return at_once and ours.start < theirs.stop and theirs.start < ours.stop


def place(body: Graph, chip: Mapping[str, Any]) -> Graph:
    """Put each tile that has no address in the lowest gap that it fits while it lives. A full buffer is a FitError."""
    target, addresses = Target.of(chip), {}
    for memory, stays in _stays(read_program(body), target).items():
        fixed = [stay for stay in stays if stay.address is not None]
        live: list[_Stay] = []
        for stay in sorted((stay for stay in stays if stay.address is None), key=lambda stay: stay.first):
            live = [other for other in live if other.last >= stay.first]
            address = 0
            for start, size in sorted((other.address or 0, other.size) for other in fixed + live if other.meets(stay)):
                if start < address + stay.size:
                    address = max(address, start + size)
            if address + stay.size > target.buffers[memory]:
                raise FitError(f"the tile {stay.raw.name!r}", memory, address + stay.size, target.buffers[memory])
            stay.address = addresses[stay.raw.value] = address
            live.append(stay)

    def placed(value: Value) -> Value:
        return replace(value, marks={**value.marks, tile.ADDRESS: addresses[value]}) if value in addresses else value

    return map_tiles(body, placed) if addresses else body


def unplaced(body: Graph) -> Graph:
    """The body with its addresses forgotten."""

    def bare(value: Value) -> Value:
        return replace(value, marks={key: item for key, item in value.marks.items() if key != tile.ADDRESS})

    return map_tiles(body, bare)


def map_tiles(body: Graph, change: Callable[[Value], Value]) -> Graph:
    """Apply a change to every value, in loops too."""
    graph = map_values(body, change)
    nodes = [
        replace(node, attrs={**node.attrs, "body": map_tiles(node.attrs["body"], change)}) if node.subgraphs else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=tuple(nodes))


def _stays(program: Program, target: Target) -> dict[str, list[_Stay]]:
    by_memory: dict[str, list[_Stay]] = defaultdict(list)
    for raw, life in program.lifetimes().items():
        if raw.memory in target.buffers:
            by_memory[raw.memory].append(
                _Stay(raw, life[0], life[-1], raw.buffers * target.slot_bytes(raw), raw.address)
            )
    return by_memory
