"""Finds the offset at which memory mode keeps each value."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from npulab.ir import Graph, Node, Trait, Value, has_trait
from npulab.ir.core import dtypes, marks
from npulab.ir.ops.cann import CONCATS
from npulab.ir.tile_program.ops import KERNEL
from npulab.support.errors import InputError

_GAP = 512  # poison between the blocks that are placed here


def needs_memory_mode(graph: Graph) -> bool:
    """Whether the graph, or one that it holds, says something about memory that step mode would overlook."""
    held = (body for node in graph.nodes if has_trait(node, Trait.CONTROL) for body in node.subgraphs.values())
    return graph.has_plan or any(map(is_no_task, graph.nodes)) or any(map(needs_memory_mode, held))


def is_no_task(node: Node) -> bool:
    return bool(node.marks.get(marks.NO_TASK))


def data_operands(node: Node) -> tuple[Value, ...]:
    """Of a view or a no-task node, the operands whose bytes it passes on: not a shape, nor a list of sizes."""
    return node.operands if node.op in CONCATS else node.operands[:1]


def find_offsets(graph: Graph, spare: Mapping[str, int] | None) -> dict[str, int]:
    """An offset for each value that lives in the byte array. Constants do not, nor values of unknown size.

    Recorded offsets stand. With `spare` offsets, an alias of a recorded value follows it, the other values take their
    spare offset above all of those, and a no-task group that has none gets a block of its own.
    """
    values = _placeable(graph)
    offsets = {name: _read_offset(value) for name, value in values.items() if marks.OFFSET in value.marks}
    if spare is None:
        _require_complete(graph, values, offsets)
        return offsets
    links: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for node in graph.nodes:
        for base, member, distance in _links(node):
            if base.name in values and member.name in values:
                links[base.name].append((member.name, distance))
                links[member.name].append((base.name, -distance))

    def with_aliases(known: dict[str, int]) -> dict[str, int]:
        pending = list(known)
        for name in pending:
            for other, distance in links[name]:
                if other not in known and other not in offsets:
                    known[other] = known[name] + distance
                    pending.append(other)
        return known

    top = 0

    def stack(block: dict[str, int]) -> None:
        nonlocal top
        shift = top - min(block.values(), default=0)
        offsets.update((name, offset + shift) for name, offset in block.items())
        top = max((offsets[name] + values[name].type.nbytes + _GAP for name in block), default=top)

    recorded = with_aliases(dict(offsets))
    top = max(0, min(recorded.values(), default=0))  # they move only if an alias would fall below the array
    stack(recorded)
    top = max([top, *(start + graph.values[name].type.nbytes for name, start in weight_offsets(graph).items())])
    stack(with_aliases({name: offset for name, offset in spare.items() if name in values and name not in offsets}))
    for node in filter(is_no_task, graph.nodes):
        for value in (*node.outputs, *data_operands(node)):
            if value.name in values and value.name not in offsets:
                stack(with_aliases({value.name: 0}))
    return offsets


def weight_offsets(graph: Graph) -> dict[str, int]:
    """Where the plan puts constants. Memory mode does not copy them there, but lets nothing else have those bytes."""
    placed = (value for value in graph.constants.values() if marks.OFFSET in value.marks and takes_bytes(value))
    return {value.name: _read_offset(value) for value in placed}


def _placeable(graph: Graph) -> dict[str, Value]:
    weights = set(graph.constants)
    for node in graph.nodes:
        if has_trait(node, Trait.VIEW) and node.operands[0].name in weights:
            weights.add(node.output.name)
    values = graph.values.values()
    return {value.name: value for value in values if value.name not in weights and takes_bytes(value)}


def takes_bytes(value: Value) -> bool:
    return value.type.is_static and value.type.size > 0


def _read_offset(value: Value) -> int:
    offset = value.marks[marks.OFFSET]
    if type(offset) is not int or offset < 0:
        raise InputError(f"the offset of {value.name!r} must be a count of bytes, not {offset!r}")
    return offset


def _require_complete(graph: Graph, values: Mapping[str, Value], offsets: Mapping[str, int]) -> None:
    if not graph.has_plan:
        if [node.op for node in graph.nodes] == [KERNEL]:
            return  # its tiles have their addresses, and nothing lies between kernels
        level = "device" if graph.level == "graph" else graph.level
        advice = f'optimize it with to="{level}" (opt --to {level})'
        raise InputError(f"memory mode needs a memory plan, and this graph has none; {advice}")
    known = set(graph.constants)  # before the graph runs, and so as good as a constant
    for node in graph.nodes:
        is_known = has_trait(node, Trait.SHAPE_ONLY) or all(value.name in known for value in node.operands)
        known.update(value.name for value in node.outputs if is_known)
    if missing := [name for name in values if name not in offsets and name not in known]:
        raise InputError(f"the memory plan has no offset for {missing[0]!r}; plan again after changing a graph")


def _links(node: Node) -> Iterator[tuple[Value, Value, int]]:
    """What the node's marks ask of a plan: a value, another, and how far the second starts after the first."""
    if has_trait(node, Trait.VIEW):
        yield node.operands[0], node.output, 0
    elif node.marks.get(marks.OUTPUT_REUSES_INPUT) and node.operands:
        whole, pieces = node.operands[0], node.outputs[:1]
        if node.marks.get(marks.CONTINUOUS_INPUT):
            whole, pieces = node.output, data_operands(node)
        elif node.marks.get(marks.CONTINUOUS_OUTPUT):
            pieces = node.outputs
        distance = 0
        for piece in filter(takes_bytes, pieces):
            yield whole, piece, distance
            count = math.prod(piece.type.static_shape[node.marks.get(marks.REUSE_DIM, 0) :])
            distance += (count * dtypes.BITS[piece.dtype] + 7) // 8
