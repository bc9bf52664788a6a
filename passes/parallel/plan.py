"""Chooses the axes to cut, as Megatron does: the columns of each linear layer whose rows are not cut already."""

from __future__ import annotations

from collections import defaultdict
from functools import cache

from npulab.ir import Graph, Node, Trait, has_trait
from npulab.ir.contrib.experts import EXPERTS
from npulab.ir.sharding import Cut
from npulab.passes.parallel.factors import RESULT, Factor, at, factors, size_at
from npulab.passes.parallel.family import Family, NeededWholeError
from npulab.support.errors import InputError


class Plan:
    """A cut is taken only if it reaches the next layers with no gather on the way. The last layer has none after it,
    so its result is gathered.
    """

    def __init__(self, graph: Graph, devices: int, vocabulary: bool) -> None:
        self.graph, self.devices, self._vocabulary = graph, devices, vocabulary
        self.nodes: dict[Node, Factor] = {}
        self.cuts: dict[Node, dict[int, Cut]] = {}
        # The values that exist as shards alone. Among them are the inputs and outputs of a cache.
        self.never_whole: dict[str, Cut] = {}
        self._left_whole: dict[str, list[tuple[Node, Node]]] = defaultdict(list)
        self._factors = cache(factors)
        self._weights = set(graph.constants)
        self._layers: list[Node] = []
        self._after_a_layer: set[str] = set()
        for node in graph.nodes:
            operands, results = [value.name for value in node.operands], [value.name for value in node.outputs]
            if self._weights.issuperset(operands):
                self._weights.update(results)
            elif node.op == EXPERTS or (has_trait(node, Trait.MATMUL) and operands[1] in self._weights):
                self._layers.append(node)
                self._after_a_layer.update(results)
            elif not (has_trait(node, Trait.SHAPE_ONLY) or self._after_a_layer.isdisjoint(operands)):
                self._after_a_layer.update(results)

    def choose(self) -> None:
        before_a_layer, widths = self._before_a_layer(), set()
        for layer in self._layers:
            if layer in self.nodes:
                continue
            if layer.op == EXPERTS:
                self._cut_experts(layer)
                continue
            columns = next((each for each in self._factors(layer) if 1 in each.tie and 0 not in each.tie), None)
            if columns is None or RESULT not in columns.tie:
                self._left_whole[layer.op].append((layer, layer))
            elif layer.output.name in before_a_layer:
                self._cut(layer, columns)
            elif self._vocabulary:
                try:
                    self._cut(layer, columns, may_gather=True)
                except InputError as error:
                    raise InputError(
                        f"{error}; TensorParallel(vocabulary=False) leaves this last layer whole"
                    ) from None
                widths |= {size_at(layer, 1, columns.tie[1])} if layer in self.nodes else set()
        # Tables of positions are small, and not worth an all-reduce. The vocabulary's has a row for each logit.
        for node in self.graph.nodes:
            if node.op == "Gather" and node not in self.nodes and node.operands[0].name in self._weights:
                for rows in self._factors(node):
                    if rows.reduction and size_at(node, 0, 0) in widths:
                        self._cut(node, rows)

    @property
    def notes(self) -> list[str]:
        notes = []
        for (layer, cause), *others in self._left_whole.values():
            more = f", like {len(others)} more," if others else ""
            why = "it cannot be cut by columns" if cause is layer else f"{cause!r} cannot take a shard of its columns"
            notes.append(f"{layer!r}{more} stays whole on every device, since {why}")
        return notes

    def _before_a_layer(self) -> set[str]:
        layers, found = set(self._layers), set[str]()
        for node in reversed(self.graph.nodes):
            feeds_one = any(value.name in found for value in node.outputs) and not has_trait(node, Trait.SHAPE_ONLY)
            if feeds_one or node in layers:
                found.update(value.name for value in node.operands)
        return found

    def _cut_experts(self, node: Node) -> None:
        """By the first factor that divides."""
        ways = self._factors(node)
        divides = (way for way in ways if not any(size_at(node, *end) % self.devices for end in way.tie.items()))
        if way := next(divides, ways[-1] if ways else None):
            self._cut(node, way)

    def _cut(self, seed: Node, factor: Factor, may_gather: bool = False) -> None:
        family = Family(
            self.graph,
            self._factors,
            self.nodes,
            self._weights,
            lambda v: v.name not in self._after_a_layer,
            may_gather,
        )
        try:
            family.grow(seed, factor)
            cuts = family.cuts(self.devices)
        except NeededWholeError as error:
            self._left_whole[error.node.op].append((seed, error.node))
            return
        self.nodes |= family.nodes
        self.cuts |= cuts
        for node, ports in () if may_gather else cuts.items():
            for port, cut in ports.items():
                if (value := at(node, port)) and value.name in family.axes and len(cut.spans[0]) == 1:
                    self.never_whole[value.name] = cut
