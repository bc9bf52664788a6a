"""The plan of global memory: an offset for every value."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from npulab.hw_model.allocation.packing import lower_bound, pack
from npulab.hw_model.allocation.sizes import at_shapes, is_view, known_values
from npulab.hw_model.allocation.subgraphs import bodies
from npulab.hw_model.target.chip import ALIGNMENT
from npulab.hw_model.templates.work import round_up
from npulab.ir import Graph, Node, Shapes, Trait, Value, has_trait
from npulab.ir.core import marks
from npulab.ir.core.dtypes import BITS
from npulab.ir.ops.control import static_operands
from npulab.support.errors import GraphError, InputError
from npulab.support.text import html_table, spell_bytes, text_table


@dataclass(frozen=True)
class Block:
    """Bytes that some values share. It is live from node `first` to node `last`, both included."""

    values: tuple[str, ...]  # none for a node's workspace
    nbytes: int
    first: int
    last: int
    is_weight: bool = False
    offset: int = 0


@dataclass(frozen=True, repr=False)
class MemoryPlan:
    """Activations lie in the first `peak_bytes`. After them lie the weights: what is known at compile time and read at
    run time. What only the compiler reads has no block, and an offset past `total_bytes` for the interpreter's sake.
    """

    offsets: Mapping[str, int]
    peak_bytes: int
    lower_bound: int  # the most activation bytes that are live at one time
    weight_bytes: int
    blocks: tuple[Block, ...]
    assumed: frozenset[str] = frozenset()  # values whose size depends on data, and is a guess
    # For a node that holds graphs: where its workspace starts, and each graph's own plan within that.
    workspaces: Mapping[str, int] = field(default_factory=dict)
    inner: Mapping[str, Mapping[str, MemoryPlan]] = field(default_factory=dict)

    @property
    def total_bytes(self) -> int:
        return self.peak_bytes + self.weight_bytes

    def to_dict(self) -> dict[str, Any]:
        totals = {name: getattr(self, name) for name in ("peak_bytes", "lower_bound", "weight_bytes")}
        return totals | {"offsets": dict(self.offsets), "blocks": [asdict(block) for block in self.blocks]}

    def _row(self) -> list[str]:
        return [spell_bytes(size) for size in (self.peak_bytes, self.lower_bound, self.weight_bytes)]

    def __str__(self) -> str:
        return text_table(_HEADER, [self._row()], "rrr")

    def __repr__(self) -> str:
        return "<MemoryPlan: activations {} (lower bound {}), weights {}>".format(*self._row())

    def _repr_html_(self) -> str:
        return html_table(_HEADER, [self._row()], "rrr")


_HEADER = ("activations", "lower bound", "weights")


def plan_memory(graph: Graph, shapes: Shapes | None = None, *, in_place: bool = True) -> MemoryPlan:
    """Place every value, with nodes run in the graph's order. Offsets that the graph already has play no part."""
    if not isinstance(graph, Graph):
        raise InputError(f"plan_memory takes a Graph, as npulab.load gives, not {type(graph).__name__}")
    return plan_static(*at_shapes(graph, shapes), in_place=in_place)


def plan_static(
    graph: Graph, assumed: frozenset[str], in_place: bool = True, scratch: Mapping[str, int] | None = None
) -> MemoryPlan:
    """Plan a graph with static shapes. `scratch` gives nodes, by name, bytes of their own while they run."""
    aliases = _Aliases(graph)
    blocks = _blocks(graph, aliases)
    inner = {
        node.name: {body.name: plan_static(body.graph, body.assumed, in_place) for body in held}
        for node in graph.nodes
        if (held := bodies(node))
    }
    if in_place:
        _reuse_in_place(graph, aliases, blocks)
    unique = list({id(block): block for block in blocks.values()}.values())
    sizes = {**(scratch or {}), **{name: max(p.total_bytes for p in plans.values()) for name, plans in inner.items()}}
    steps = {node.name: step for step, node in enumerate(graph.nodes) if node.name in sizes}
    rooms = [Block((), round_up(sizes[name], ALIGNMENT["gm"]), step, step) for name, step in steps.items()]
    live = [*rooms, *(block for block in unique if not block.is_weight)]
    problem = [block.first for block in live], [block.last + 1 for block in live], [block.nbytes for block in live]
    placed = [replace(block, offset=offset) for block, offset in zip(live, pack(*problem))]
    end = peak = max((block.offset + block.nbytes for block in placed), default=0)
    needed = _read_at_run_time(graph)
    weights = [block for block in unique if block.is_weight and not needed.isdisjoint(block.values)]
    folded = [block for block in unique if block.is_weight and needed.isdisjoint(block.values)]
    for block in (*weights, *folded):
        placed.append(replace(block, offset=end))
        end += block.nbytes
    return MemoryPlan(
        offsets={name: block.offset + aliases.place[name] for block in placed for name in block.values},
        peak_bytes=peak,
        lower_bound=lower_bound(*problem),
        weight_bytes=sum(block.nbytes for block in weights),
        blocks=tuple(placed[: len(placed) - len(folded)]),
        assumed=assumed,
        workspaces={name: block.offset for name, block in zip(steps, placed)},
        inner=inner,
    )


def as_recorded(graph: Graph, plan: MemoryPlan) -> MemoryPlan:
    """The plan with the offsets that a pass recorded in the graph, if it gave every activation one."""
    names = [name for block in plan.blocks if not block.is_weight for name in block.values]
    offsets: dict[str, Any] = {name: graph.values[name].marks.get(marks.OFFSET) for name in names}
    if None in offsets.values() or offsets.items() <= plan.offsets.items():
        return plan
    apart = plan_static(graph, plan.assumed, in_place=False)
    live = [
        replace(block, offset=min((offsets[name] for name in block.values), default=block.offset))
        for block in apart.blocks
        if not block.is_weight
    ]
    peak = max(block.offset + block.nbytes for block in live)
    shift = peak - plan.peak_bytes
    weights = [replace(block, offset=block.offset + shift) for block in plan.blocks if block.is_weight]
    offsets |= {name: offset + shift for name, offset in plan.offsets.items() if name not in offsets}
    return replace(plan, offsets=offsets, peak_bytes=peak, blocks=(*live, *weights))


def shared_bytes(node: Node) -> Iterator[tuple[Value, Value, int]]:
    """Each (whole, part, offset) that a view or a no-task node demands. A group's axis plays no part, as in CANN."""
    if node.marks.get(marks.OUTPUT_REUSES_INPUT):
        whole, pieces = node.output, node.operands[:1]
        if node.marks.get(marks.CONTINUOUS_INPUT):
            pieces = node.operands
        elif node.marks.get(marks.CONTINUOUS_OUTPUT):
            whole, pieces = node.operands[0], node.outputs
        offset = 0
        for piece in pieces:
            yield whole, piece, offset
            count = math.prod(piece.type.static_shape[node.marks.get(marks.REUSE_DIM, 0) :])
            offset += (count * BITS[piece.dtype] + 7) // 8
    elif is_view(node):
        yield node.operands[0], node.output, 0
    for cache, result in node.marks.get(marks.IN_PLACE, ()):
        yield node.outputs[result], node.inputs[cache], 0


class _Aliases:
    """Families of values that share bytes, with each value's place in its family."""

    def __init__(self, graph: Graph) -> None:
        self.place = dict.fromkeys(graph.values, 0)
        self.family = {name: [name] for name in graph.values}
        for node in graph.nodes:
            for whole, part, offset in shared_bytes(node):
                self._join(node, whole.name, part.name, offset)
        for name, family in self.family.items():
            if name == family[0] and (low := min(map(self.place.__getitem__, family))):
                self.place.update({member: self.place[member] - low for member in family})

    def _join(self, node: Node, whole: str, part: str, offset: int) -> None:
        shift = self.place[whole] + offset - self.place[part]
        stays, moves = self.family[whole], self.family[part]
        if stays is moves:
            if shift:
                raise GraphError(f"{node!r}: {part!r} cannot lie at two offsets; give the node a copy of it")
            return
        if len(moves) > len(stays):
            stays, moves, shift = moves, stays, -shift
        for name in moves:
            self.place[name] += shift
            self.family[name] = stays
        stays += moves


def _read_at_run_time(graph: Graph) -> set[str]:
    """The outputs, and the tensors of the nodes that run. Shapes and axes are compiled into a kernel."""
    known = known_values(graph)
    needed = {value.name for value in graph.outputs}
    for node in graph.nodes:
        if not node.outputs or any(value.name not in known for value in node.outputs):
            static = () if node.subgraphs else static_operands(node)
            needed.update(value.name for index, value in enumerate(node.inputs) if value and index not in static)
            needed.update(value.name for value in node.outputs)
    return needed


def _blocks(graph: Graph, aliases: _Aliases) -> dict[str, Block]:
    """The block of each value. Results stay until the nodes that wait on their producer have run."""
    end = max(len(graph.nodes) - 1, 0)
    first: dict[str, int] = defaultdict(int)
    last: dict[str, int] = defaultdict(int)
    for step, node in enumerate(graph.nodes):
        awaited = [value for name in node.after for value in graph.node(name).outputs]
        first.update((value.name, step) for value in node.outputs)
        last.update((value.name, step) for value in (*node.operands, *node.outputs, *awaited))
    kept = (*graph.outputs, *(value for name in graph.after for value in graph.node(name).outputs))
    last.update((value.name, end + 1) for value in kept)
    known = known_values(graph)
    blocks: dict[str, Block] = {}
    for name, family in aliases.family.items():
        if name not in blocks:
            size = round_up(max(aliases.place[v] + graph.values[v].type.nbytes for v in family), ALIGNMENT["gm"])
            is_weight = not known.isdisjoint(family)
            span = (0, end + 1) if is_weight else (min(first[v] for v in family), max(last[v] for v in family))
            blocks.update(dict.fromkeys(family, Block(tuple(family), size, *span, is_weight)))
    return blocks


def _reuse_in_place(graph: Graph, aliases: _Aliases, blocks: dict[str, Block]) -> None:
    """An elementwise result takes the block of an operand that lines up with it and is not needed again."""
    # Blocks form chains. Each is known by its first value, which keeps a step's work from growing with the chain.
    heads = {name: block.values[0] for name, block in blocks.items()}
    chains = {head: [blocks[head]] for head in heads.values()}
    inputs = {heads[value.name] for value in graph.inputs}
    for step, node in enumerate(graph.nodes):
        if not has_trait(node, Trait.ELEMENTWISE) or (new := blocks[node.output.name]).first != step:
            continue
        result = node.output
        for operand in node.operands:
            head = heads[operand.name]
            old = chains[head][-1]
            if old.last != step or old.nbytes != new.nbytes or old is new or old.is_weight or new.is_weight:
                continue
            read = [value for value in node.operands if heads[value.name] == head]
            lined_up = all(
                (value.shape, BITS[value.dtype], aliases.place[value.name])
                == (result.shape, BITS[result.dtype], aliases.place[result.name])
                for value in read
            )
            if lined_up and head not in inputs:
                if heads[result.name] in inputs:
                    inputs.add(head)
                chains[head] += chains.pop(heads[result.name])
                heads.update(dict.fromkeys(new.values, head))
                break
    for chain in (chain for chain in chains.values() if len(chain) > 1):
        joined = replace(chain[0], values=tuple(name for block in chain for name in block.values), last=chain[-1].last)
        blocks.update(dict.fromkeys(joined.values, joined))
