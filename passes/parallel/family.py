"""Follows one cut axis through a graph, to all the axes that must be cut with it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from fractions import Fraction
from functools import cache
from typing import TypeAlias

from npulab.ir import Graph, Node, Trait, Value, has_trait
from npulab.ir.sharding import Cut
from npulab.passes.parallel.factors import Factor, Tie, at, result, size_at
from npulab.support.errors import InputError

# The stretches of an axis: each one's share of it, and into how many pieces it is cut. Fused projections have several.
Layout: TypeAlias = tuple[tuple[Fraction, int], ...]


class NeededWholeError(Exception):
    """A node cannot work on a shard of the axis."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Family:
    """The nodes that work on shards of one axis, such as the heads from the projections to the one after attention."""

    def __init__(
        self,
        graph: Graph,
        factors_of: Callable[[Node], Sequence[Factor]],
        taken: Collection[Node],
        weights: Collection[str],
        sliceable: Callable[[Value], bool],
        may_gather: bool,
    ) -> None:
        """A `sliceable` value may be made whole and cut afterwards.

        With `may_gather` a reader may need a value whole, and of what comes from before only `weights` are cut.
        """
        self._graph, self._factors_of, self._taken = graph, factors_of, taken
        self._weights, self._sliceable, self._may_gather = weights, sliceable, may_gather
        self.nodes: dict[Node, Factor] = {}
        self.axes: dict[str, int] = {}  # of the values that exist as shards
        self._leaders: dict[Hashable, Hashable] = {}

    def grow(self, seed: Node, factor: Factor) -> None:
        pending = [(seed, factor)]
        while pending:
            node, factor = pending.pop()
            if node in self._taken or self.nodes.get(node, factor) is not factor:
                raise NeededWholeError(node)
            if node in self.nodes:
                continue
            self.nodes[node] = factor
            for tie in factor.ties:
                for port, axis in tie.items():
                    value = at(node, port)
                    assert value is not None
                    if value.name not in self.axes:
                        pending += self._reach(value, axis)
                    if self.axes.get(value.name, axis) != axis:
                        raise NeededWholeError(node)
                    if value.name in self.axes:
                        self._leaders[self._group(value.name)] = self._group(id(tie))

    def _reach(self, value: Value, axis: int) -> list[tuple[Node, Factor]]:
        """The value's producer and readers, each with the factor that cuts this axis."""
        maker, found = self._graph.producers.get(value.name), []
        if value.is_constant or (self._may_gather and maker not in self.nodes and value.name not in self._weights):
            return []
        if maker:
            if factor := self._factor(maker, result(maker.outputs.index(value)), axis):
                found.append((maker, factor))
            elif self._may_gather or self._sliceable(value):
                return []
            else:
                raise NeededWholeError(maker)
        self.axes[value.name] = axis
        for reader in self._graph.consumers[value.name]:
            for port in (port for port, each in enumerate(reader.inputs) if each and each.name == value.name):
                if factor := self._factor(reader, port, axis):
                    found.append((reader, factor))
                elif not (self._may_gather or reader.op == "Shape"):
                    raise NeededWholeError(reader)
        return found

    def _factor(self, node: Node, port: int, axis: int) -> Factor | None:
        return next((each for each in self._factors_of(node) if any(tie.get(port) == axis for tie in each.ties)), None)

    def _group(self, member: Hashable) -> Hashable:
        """Ties that share a value are cut alike."""
        while (leader := self._leaders.get(member, member)) != member:
            member = leader
        return member

    def _pair_parts(self) -> None:
        """Where weights are joined and their product is split at the same places, each part is cut as its weight."""
        seen: dict[Hashable, Factor] = {}
        for node, factor in self.nodes.items():
            if factor.parts:
                key = self._group(id(factor.tie)), *(_size(node, part) for part in factor.parts)
                for part, twin in zip(factor.parts, seen.setdefault(key, factor).parts):
                    self._leaders[self._group(id(part))] = self._group(id(twin))

    def cuts(self, devices: int) -> dict[Node, dict[int, Cut]]:
        """The cut at each port of each node."""
        self._pair_parts()
        demands: dict[Hashable, list[tuple[Node, Tie]]] = defaultdict(list)
        for node, factor in self.nodes.items():
            if factor.parts or has_trait(node, Trait.ATTENTION):
                demands[self._group(id(factor.tie))].append((node, factor.tie))
            if factor.shared:
                demands[self._group(id(factor.shared))].append((node, factor.shared))
        layouts: dict[Hashable, Layout | None] = {}

        def layout_of(node: Node, tie: Tie) -> Layout:
            if (group := self._group(id(tie))) not in layouts:
                layouts[group] = None
                wanted = {demanded(*each) for each in demands[group]} or {((Fraction(1), devices),)}
                layouts[group] = wanted.pop() if len(wanted) == 1 else None
            if (layout := layouts[group]) is None:  # two nodes disagree, or an axis is a part of itself
                raise NeededWholeError(node)
            return layout

        def demanded(node: Node, tie: Tie) -> Layout:
            factor = self.nodes[node]
            if not factor.parts:
                is_shared = tie is factor.shared
                return ((Fraction(1), _pieces_of_heads(node, factor.heads[is_shared], devices, is_shared)),)
            return tuple(
                (share * Fraction(_size(node, part), _size(node, tie)), pieces)
                for part in factor.parts
                for share, pieces in layout_of(node, part)
            )

        chosen = [(node, tie, layout_of(node, tie)) for node, factor in self.nodes.items() for tie in factor.ties]
        cuts: dict[Node, dict[int, Cut]] = defaultdict(dict)
        for node, tie, layout in chosen:
            # A sum would count a repeated piece twice, and a device finds its rows of a table by one offset.
            is_repeated = any(pieces < devices for _, pieces in layout)
            if self.nodes[node].reduction == "sum" and (is_repeated or (len(layout) > 1 and node.op == "Gather")):
                raise NeededWholeError(node)
            if len(heads := self.nodes[node].heads) == 1:
                if len(layout) > 1:
                    raise NeededWholeError(node)
                _pieces_of_heads(node, heads[0], layout[0][1], may_repeat=False)
            for port, axis in tie.items():
                if (cut := _cut(axis, size := size_at(node, port, axis), layout, devices)) is None:
                    raise InputError(
                        f"cannot shard over {devices} devices: {node!r} needs equal shards of axis {axis} of "
                        f"{at(node, port)!r}, and its size of {size} does not divide"
                    )
                cuts[node][port] = cut
        return cuts


def _size(node: Node, tie: Tie) -> int:
    return size_at(node, *next(iter(tie.items())))


def _pieces_of_heads(node: Node, heads: int, devices: int, may_repeat: bool) -> int:
    if heads % devices == 0:
        return devices
    if may_repeat and devices % heads == 0:
        return heads
    what = (
        "heads of keys and values, which neither divide nor repeat evenly"
        if may_repeat
        else "heads, which do not divide"
    )
    raise InputError(f"cannot shard over {devices} devices: {node!r} has {heads} {what}")


@cache
def _cut(axis: int, size: int, layout: Layout, devices: int) -> Cut | None:
    spans: list[list[tuple[int, int]]] = [[] for _ in range(devices)]
    start = 0
    for share, pieces in layout:
        length, rest = divmod(size * share, pieces)
        if rest:
            return None
        for device, own in enumerate(spans):
            first = start + device * pieces // devices * length
            own.append((first, first + length))
        start += length * pieces
    return Cut(axis, tuple(map(tuple, spans)))
