"""Seeks the reference's value that one value of the candidate stands for, given the matches before it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.graphs.flattening import Flattened
from npulab.equiv.layers.graphs.lookup import Found, Lookup, Place
from npulab.equiv.layers.graphs.reference import Match, Reference
from npulab.equiv.layers.masks import mask_carriers
from npulab.equiv.layers.recompute import Plan, Recomputation
from npulab.ir import Array, Node, Value
from npulab.ir.analysis.products import is_product
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError, LimitError

_ROUNDERS = ("Cast", "QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear")


class Seeker:
    """Wherever it takes `matches`, they give the reference's name for each value that is matched so far."""

    def __init__(
        self, reference: Reference, candidate: Flattened, feeds: Mapping[str, Array], ports: Mapping[str, str]
    ) -> None:
        self.reference, self.lookup, self.graph, self.ports = reference, Lookup(reference), candidate.graph, ports
        self.fixed, self.masks = candidate.fixed, mask_carriers(self.graph, feeds, dtypes.FLOAT16)
        self.plan = Plan(self.graph, self.graph.producers.keys() - self.fixed)
        self.shapes = {name: array.shape for name, array in feeds.items()}
        # The values that may match a counterpart alone. Integers cast to floats still lack their scale.
        self.strict = {name for name in self.plan.turns if self._is_cast_of_codes(name)}
        self._by_op: dict[str, list[Node]] = defaultdict(list)
        for node in reference.graph.nodes:
            self._by_op[node.op].append(node)

    def seek(self, name: str, array: Array | None, matches: Mapping[str, str]) -> Found | None:
        if array is None:
            return None
        if name in self.ports:
            return self.lookup.weigh(Match(self.ports[name]), array, name in self.masks)
        if not array.size:
            return None
        taken = set(matches.values())
        places = self._places(name, matches)
        original = self.original(name, matches)
        counterparts = self._counterparts(name, array, matches, taken, places) or ({original} if original else set())
        # Nothing could undo a false match of a value that no node reads.
        is_strict = name in self.strict or not (counterparts or self.graph.consumers[name])
        return self.lookup.best(array, name in self.masks, places[name], counterparts, taken, is_strict)

    def layer(self, name: str, matches: Mapping[str, str]) -> list[Node]:
        return self.plan.layer(name, lambda each, _: each in matches or each in self.fixed)

    def _is_cast_of_codes(self, name: str) -> bool:
        node = self.graph.producers[name]
        return node.op == "Cast" and node.operands[0].dtype not in dtypes.REALS

    def original(self, name: str, matches: Mapping[str, str]) -> str | None:
        """The reference's value, where this one is a matched one after nothing but Casts and quantizers."""
        value = self.graph.values[name]
        while value.dtype in dtypes.REALS or value.name != name:
            node = self.graph.producers.get(value.name)
            if node is None or node.op not in _ROUNDERS or value is not node.output:
                break
            value = node.operands[0]
            if value.name in matches and value.dtype in dtypes.REALS:
                return matches[value.name]
        return None

    def _places(self, name: str, matches: Mapping[str, str]) -> dict[str, Place]:
        """Of the value, and of the unmatched ones behind it."""
        places: dict[str, Place] = {}
        for node in self.layer(name, matches):
            operands = [value.name for value in node.operands]
            behind = [places[each] for each in operands if each in places and each not in matches]
            direct = frozenset(matches[each] for each in operands if each in matches)
            depth = max([0, *(place.depth for place in behind), *(self.lookup.depths[each] for each in direct)])
            place = Place(direct.union(*(place.sources for place in behind)), depth + is_product(node))
            places.update((value.name, place) for value in node.outputs)
        return places

    def _counterparts(
        self, name: str, array: Array, matches: Mapping[str, str], taken: set[str], places: Mapping[str, Place]
    ) -> set[str]:
        """What the reference makes by the same op from the same operands.

        A product so wrong that it matches nothing is made up for by the first op after it that both graphs have.
        """
        node, lookup = self.graph.producers[name], self.lookup
        port = [value.name for value in node.outputs].index(name)
        read = [value.name for value in node.operands if value.name not in self.fixed]
        lost = [each for each in read if each not in matches]
        if not read or any(
            places[each].depth <= max((lookup.depths[source] for source in places[each].sources), default=math.inf)
            for each in lost
            if each in places
        ):
            return set()

        def corresponds(own: Value, other: Value) -> bool:
            if own.name in self.fixed:
                return other.name not in self.reference and (not lost or _may_be_equal(own, other))
            if own.name in matches or own.name not in places or other.name not in self.reference:
                return matches.get(own.name) == other.name
            place = places[own.name]
            return (
                other.name not in taken
                and _are_of_a_kind(own, other)
                and (self.reference.shapes[other.name], lookup.depths[other.name])
                == (self.shapes.get(own.name), place.depth)
                and lookup.follows(other.name, place.sources)
            )

        def is_counterpart(other: Node) -> bool:
            if port >= len(other.outputs) or self.reference.shapes.get(other.outputs[port].name) != array.shape:
                return False
            orders = [other.operands, other.operands[::-1]][: 1 + (len(node.operands) == 2)]
            # A bias that was folded in is one more constant.
            extra = (*node.operands[len(other.operands) :], *other.operands[len(node.operands) :])
            return (
                _are_of_a_kind(node.outputs[port], other.outputs[port])
                and all(
                    value.name in (self.fixed if value in node.operands else self.reference.flattened.fixed)
                    for value in extra
                )
                and any(all(map(corresponds, node.operands, order)) for order in orders)
            )

        return {other.outputs[port].name for other in self._by_op[node.op] if is_counterpart(other)}


def attempt(run: Recomputation, name: str) -> Array | None:
    with suppress(ExecutionError, LimitError):
        return run.compute(name)
    return None


def _are_of_a_kind(a: Value, b: Value) -> bool:
    return a.dtype == b.dtype or (a.dtype in dtypes.REALS and b.dtype in dtypes.REALS)


def _may_be_equal(a: Value, b: Value) -> bool:
    """Two constants, as far as the narrower dtype tells."""
    if a.data is None or b.data is None:
        return True
    first, second = (each.flat[: tuning.SKETCH].astype(np.float64) for each in (a.data, b.data))
    return a.data.size == b.data.size and bool(np.allclose(first, second, 2**-7, 2**-14))
