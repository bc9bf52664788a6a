"""Builds fused kernels from chains of elementwise ops, broadcasts, reductions and strided moves."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from npulab.hw_model import Chip, FitError, load_chip, price_node
from npulab.hw_model.allocation.sizes import is_view, known_values
from npulab.hw_model.fused_nodes.loading import loading_steps
from npulab.ir import LEVELS, OPS, Graph, Node, Trait, Value, has_trait, specialize
from npulab.ir.build.inlining import inlined
from npulab.ir.core import dtypes
from npulab.ir.core.layout import has_layout, uses_layouts
from npulab.ir.core.marks import NO_TASK
from npulab.ir.loop_nest.nest import LoopNest
from npulab.passes.base import Context, Pass
from npulab.passes.device.drop_plan import without_plan
from npulab.passes.kernel.formulas import FORMULAS
from npulab.passes.kernel.legality import unsupported_dtypes
from npulab.passes.kernel.lowering import fused_node, narrow_values, share_loops
from npulab.passes.kernel.sketch import NoSharedLoops
from npulab.passes.tile.lowerings import lowering_of
from npulab.support.errors import InputError

# A lone op is the same work either way, so it is lowered unless its loops make it this much slower.
_LONE_OP_SLACK = 1.25


@dataclass(frozen=True)
class FuseKernels(Pass):
    """Lower to the kernel level, with up to `max_nodes` tensor ops a kernel, where the cost model says that it pays."""

    name = "fuse-kernels"

    max_nodes: int = 48
    # Leave a widening Cast that only feeds matmuls to them, since the cube can multiply the narrow factors.
    leaves_loads: bool = True

    def run(self, graph: Graph, context: Context) -> Graph:
        sized, chip = specialize(graph, context.shapes), load_chip(context.chip)

        @cache
        def is_inlined(node: Node) -> bool:
            """One that the tile level has a loop nest for stays one kernel, if that fits the chip."""
            return not lowering_of(node) or _price([node], chip) == math.inf

        for op in dict.fromkeys(node.op for node in sized.nodes if node.decomposition and is_inlined(node)):
            context.note(f"{op} is lowered through its body, and priced as that from here on")
        source = inlined(sized, is_inlined)
        chooser = _Chooser(source, chip, context)
        nodes = [
            node for group in _groups(source, self.max_nodes, self.leaves_loads) for node in chooser.lowered(group)
        ]
        level = max(graph.level, "kernel", key=LEVELS.index)
        if tuple(nodes) == graph.nodes:
            return graph if level == graph.level else replace(graph, level=level)
        return without_plan(replace(source, nodes=tuple(nodes), level=level))


def _fusible(graph: Graph) -> Iterator[Node]:
    """The nodes that have a formula, less those whose results are known at compile time and so cost nothing."""
    known = known_values(graph)
    for node in graph.nodes:
        if node.op in FORMULAS and node.output.name not in known and not node.marks.get(NO_TASK):
            data = [value for index, value in enumerate(node.inputs) if value and index not in OPS[node.op].static]
            keeps_layout = has_trait(node, Trait.ELEMENTWISE) or node.op == "BatchNormalization"
            if (keeps_layout or not uses_layouts(node)) and all(map(_is_addressable, (*data, *node.outputs))):
                yield node


def _is_addressable(value: Value) -> bool:
    tensor = value.type
    has_plain_origin = tensor.origin is None or (has_layout(tensor) and tensor.origin_dtype == tensor.dtype)
    return tensor.is_static and tensor.size > 0 and dtypes.BITS[tensor.dtype] % 8 == 0 and has_plain_origin


@dataclass(eq=False)
class _Group:
    members: list[int]
    is_open: bool = True


def _groups(graph: Graph, max_nodes: int, leaves_loads: bool) -> list[tuple[Node, ...] | Node]:
    """The graph in a running order, as groups that can share a kernel and nodes that stay.

    A group grows only while nothing outside it has read any of its values, and it runs where its last member did.
    So every reader still comes after it, and no cycle can form.
    """
    fusible = set(_fusible(graph)).difference(*loading_steps(graph).values() if leaves_loads else ())
    homes: dict[str, _Group] = {}
    ends: dict[int, _Group] = {}
    grouped: set[int] = set()
    for position, node in enumerate(graph.nodes):
        feeders = list(dict.fromkeys(homes[value.name] for value in node.operands if value.name in homes))
        is_free = node.name not in graph.pinned and not node.marks
        joined: list[_Group] = []
        members = [position]
        if node in fusible and share_loops([node]):
            for feeder in feeders:
                trial = sorted(members + feeder.members)
                may_join = is_free and feeder.is_open and len(trial) <= max_nodes
                if may_join and share_loops([graph.nodes[index] for index in trial]):
                    members = trial
                    joined.append(feeder)
            if joined or not has_trait(node, Trait.VIEW):
                ends[position] = group = _Group(members, is_free)
                homes.update((value.name, group) for index in members for value in graph.nodes[index].outputs)
                grouped.add(position)
        for feeder in feeders:
            feeder.is_open = False
        for feeder in joined:
            del ends[feeder.members[-1]]
    return [
        tuple(graph.nodes[index] for index in ends[position].members) if position in ends else node
        for position, node in enumerate(graph.nodes)
        if position in ends or position not in grouped
    ]


class _Chooser:
    """Decides, group by group, how much of it becomes one kernel."""

    def __init__(self, graph: Graph, chip: Chip, context: Context) -> None:
        self.graph, self.chip, self.context = graph, chip, context
        self.results = {value.name for value in graph.outputs}

    def lowered(self, group: tuple[Node, ...] | Node) -> Sequence[Node]:
        if isinstance(group, Node):
            return [group]
        if len(group) == 1:
            return self._lone(group[0])
        first = self._narrow_part(group)
        if not first and (together := self._kernel(group)) and _price(together, self.chip) <= _price(group, self.chip):
            return together
        first = first if 0 < len(first) < len(group) else group[: len(group) // 2]
        return [*self.lowered(first), *self.lowered(tuple(node for node in group if node not in first))]

    def _narrow_part(self, group: tuple[Node, ...]) -> tuple[Node, ...]:
        """The nodes behind a small result that others need too, such as a mask. They get a kernel of their own."""
        try:
            needed = {name for name in narrow_values(group) if self._escapes(self.graph.values[name], set(group))}
        except NoSharedLoops:
            return ()
        part = []
        for node in reversed(group):
            if any(value.name in needed for value in node.outputs):
                needed.update(value.name for value in node.operands)
                part.append(node)
        return tuple(part[::-1])

    def _lone(self, node: Node) -> Sequence[Node]:
        if has_trait(node, Trait.VIEW):
            return [node]
        if not (kernel := self._kernel([node])):
            self.context.note(f"{node!r} stays whole: the {self.chip.name} has no such kernel for its dtype")
        elif _price(kernel, self.chip) > _LONE_OP_SLACK * _price([node], self.chip):
            self.context.note(f"{node!r} stays whole: as a loop nest it would be slower")
        else:
            return kernel
        return [node]

    def _kernel(self, group: Sequence[Node]) -> list[Node] | None:
        """The group as one kernel. Views that others read stay outside it, where they cost nothing."""
        inside = set(group)
        views: list[Node] = []
        outputs: list[Value] = []
        for node in reversed(group):
            needed = [value for value in node.outputs if self._escapes(value, inside)]
            if needed and has_trait(node, Trait.VIEW):
                inside.remove(node)
                views.insert(0, node)
            else:
                outputs[:0] = needed
        last = max((index for index, node in enumerate(group) if node in inside), default=None)
        if last is None:
            return views
        try:
            kernel = fused_node(group[: last + 1], outputs)
        except NoSharedLoops:
            return None
        return None if any(unsupported_dtypes(LoopNest.of(kernel), self.chip)) else [kernel, *views]

    def _escapes(self, value: Value, inside: set[Node]) -> bool:
        """Whether the kernel must store the value. A result that nothing reads is kept, unless it is a side output."""
        readers = self.graph.consumers[value.name]
        is_unread = not readers and self.graph.producers[value.name].output.name == value.name
        return is_unread or value.name in self.results or any(node not in inside for node in readers)


def _price(nodes: Sequence[Node], chip: Chip) -> float:
    try:
        return sum(cost.latency_us for node in nodes if not is_view(node) for cost in price_node(node, chip))
    except (FitError, InputError):  # the second for a dtype that the chip lacks
        return math.inf
