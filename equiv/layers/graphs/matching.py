"""Pairs the candidate's values with the reference's, whatever they are called.

The candidate runs in order, and goes on from each matched value with the reference's numbers. So a value is sought with
the error of one layer in it, however deep it lies and whatever went wrong before. A match can be false: where a rewrite
has moved a factor, a value looks just like one with a wrong scale. Then a later node undoes the gap, which a real error
never allows, and the match is taken back.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.graphs.lookup import Found, Lookup, Place
from npulab.equiv.layers.graphs.reference import Handed, Match, Reference
from npulab.equiv.layers.graphs.spelling import Spelled
from npulab.equiv.layers.masks import mask_carriers
from npulab.equiv.layers.recompute import Plan, Recomputation
from npulab.ir import Array, Node, Trait, Value, has_trait
from npulab.ir.analysis.products import is_product
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError, LimitError

_ROUNDERS = ("Cast", "QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear")


def match_values(
    reference: Reference,
    candidate: Spelled,
    feeds: Mapping[str, Array],
    ports: Mapping[str, str],
    progress: Callable[[str], None],
) -> dict[str, Match]:
    """`ports` has the reference's name for each input and output of the candidate. Call it inside `running()`."""
    matcher, turn = _Matcher(reference, candidate, feeds, ports), 0
    while turn < len(matcher.names):
        progress(f"matching value {turn + 1:,} of {len(matcher.names):,}")
        turn = matcher.visit(turn)
    return {name: found.match for name, found in matcher.found.items()}


class _Matcher:
    def __init__(
        self, reference: Reference, candidate: Spelled, feeds: Mapping[str, Array], ports: Mapping[str, str]
    ) -> None:
        self.reference, self.lookup, self.graph, self.ports = reference, Lookup(reference), candidate.graph, ports
        self.fixed, self.masks = candidate.fixed, mask_carriers(self.graph, feeds, dtypes.FLOAT16)
        self.plan = Plan(self.graph, self.graph.producers.keys() - self.fixed)
        self.names = list(self.plan.turns)
        self.shapes = {name: array.shape for name, array in feeds.items()}
        self.found: dict[str, Found] = {}
        self.handed = Handed(reference, feeds)
        self._go_back_to(0)
        # The values that stand for nothing, though they look as if they did; and those that may match a twin alone.
        # Integers cast to floats still lack their scale.
        self.barred: set[str] = set()
        self.strict = {name for name in self.names if self._is_cast_of_codes(name)}
        self._by_op: dict[str, list[Node]] = defaultdict(list)
        for node in reference.graph.nodes:
            self._by_op[node.op].append(node)

    def visit(self, turn: int) -> int:
        """Match one value, and give the next turn, which is an earlier one if a match was taken back."""
        name = self.names[turn]
        array = _attempt(self.run, name)
        if array is not None:
            self.shapes[name] = array.shape
        if name in self.barred:
            return turn + 1
        found = self._seek(name, array)
        if false := self._false_matches(name, found):
            turn = min(self.plan.turns[each] for each in false)
            self.barred |= {each for each in false if each in self.strict or self.found[each].is_twin}
            self.strict |= false
            self._go_back_to(turn)
            return turn
        if found and array is not None and array.size == math.prod(self.reference.shapes[found.match.name]):
            self._note(name, found)
            self.handed.hand(name, found.match, array, name in self.masks)
        return turn + 1

    def _note(self, name: str, found: Found) -> None:
        self.found[name], self.matches[name] = found, found.match.name
        self.taken.add(found.match.name)
        if found.gap > self._rounding(name):
            self.suspects[name] = found.gap

    def _go_back_to(self, turn: int) -> None:
        later = set(self.names[turn:])
        earlier, self.found = self.found, {}
        self.matches = {name: self.ports[name] for name in self.handed.feeds if name in self.ports}
        self.taken = set(self.matches.values())
        # The matches whose gaps are more than rounding.
        self.suspects: dict[str, float] = {}
        for name, found in earlier.items():
            if name not in later:
                self._note(name, found)
        self.handed = self.handed.without(later)
        self.run = Recomputation(self.plan, self.handed, shapes=self.shapes)

    def _seek(self, name: str, array: Array | None, ignored: Collection[str] = ()) -> Found | None:
        """`ignored` values count as unmatched."""
        if array is None:
            return None
        if name in self.ports:
            return self.lookup.weigh(Match(self.ports[name]), array, name in self.masks)
        if not array.size:
            return None
        matches, taken = self.matches, self.taken
        if ignored:
            matches = {each: match for each, match in matches.items() if each not in ignored}
            taken = set(matches.values())
        places = self._places(name, matches)
        original = self._original(name, matches)
        twins = self._twins(name, array, matches, taken, places) or ({original} if original else set())
        # Nothing could undo a false match of a value that no node reads.
        is_strict = name in self.strict or not (twins or self.graph.consumers[name])
        return self.lookup.best(array, name in self.masks, places[name], twins, taken, is_strict)

    def _is_cast_of_codes(self, name: str) -> bool:
        node = self.graph.producers[name]
        return node.op == "Cast" and node.operands[0].dtype not in dtypes.REALS

    def _original(self, name: str, matches: Mapping[str, str]) -> str | None:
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
        for node in self.plan.layer(name, lambda each, _: each in matches or each in self.fixed):
            operands = [value.name for value in node.operands]
            behind = [places[each] for each in operands if each in places and each not in matches]
            direct = frozenset(matches[each] for each in operands if each in matches)
            depth = max([0, *(place.depth for place in behind), *(self.lookup.depths[each] for each in direct)])
            place = Place(direct.union(*(place.sources for place in behind)), depth + is_product(node))
            places.update((value.name, place) for value in node.outputs)
        return places

    def _twins(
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

        def is_twin(other: Node) -> bool:
            if port >= len(other.outputs) or self.reference.shapes.get(other.outputs[port].name) != array.shape:
                return False
            orders = [other.operands, other.operands[::-1]][: 1 + (len(node.operands) == 2)]
            # A bias that was folded in is one more constant.
            extra = (*node.operands[len(other.operands) :], *other.operands[len(node.operands) :])
            return (
                _are_of_a_kind(node.outputs[port], other.outputs[port])
                and all(
                    value.name in (self.fixed if value in node.operands else self.reference.spelled.fixed)
                    for value in extra
                )
                and any(all(map(corresponds, node.operands, order)) for order in orders)
            )

        return {other.outputs[port].name for other in self._by_op[node.op] if is_twin(other)}

    def _false_matches(self, name: str, found: Found | None) -> set[str]:
        """The earlier matches that only make this value worse, with those that merely followed from them."""
        if self.graph.values[name].dtype not in dtypes.REALS or not self.suspects:
            return set()
        gap, match = (found.gap, found.match.name) if found else (math.inf, None)
        # A step can hide a false match, by giving the same with it as without. Exp looks like the Softmax that it
        # becomes; and a norm takes no notice of a mean that a rewrite has moved.
        hidden = [e for e, own in self.suspects.items() if self.matches[e] == match and gap < tuning.UNDONE * own]
        hidden += self._normalized(name)
        # A quantizer or a Cast that gives its operand back undoes nothing.
        is_copy = match is not None and match == self._original(name, self.matches) and gap < tuning.LARGE_GAP
        may_undo = gap > self._rounding(name) and not is_copy
        recent = self._recent(name) if may_undo or hidden else {}
        for each in hidden:
            if each in recent and (false := self._undone(name, [each], recent, 2 * max(gap, self._rounding(name)))):
                return false
        least = tuning.SUSPECT_SHARE * min(gap, 1)
        large = [each for each in recent if may_undo and self.suspects.get(each, 0) > least]
        together = self._undone(name, large, recent, gap) if large else set()
        # One run without them all clears a stretch of mere noise, but a real fault among them would hide a false match.
        if len(large) > 1 and (together or min(gap, max(map(self.suspects.__getitem__, large))) > tuning.LARGE_GAP):
            latest = [tuple(large[-count:]) for count in range(1, len(large))][: tuning.MOST_SUSPECTS]
            largest = [(each,) for each in sorted(large, key=self.suspects.__getitem__)[::-1]][: tuning.MOST_SUSPECTS]
            for doubted in dict.fromkeys(latest + largest):
                if false := self._undone(name, doubted, recent, gap):
                    return false
        return together

    def _normalized(self, name: str) -> list[str]:
        """The suspects that lead nowhere but into the norm that gives this value."""
        if not has_trait(self.graph.producers[name], Trait.NORMALIZATION):
            return []
        layer = self.plan.layer(name, lambda each, _: each in self.matches or each in self.fixed)
        read = [value.name for node in layer for value in node.operands]
        return [each for each in read if each in self.suspects and set(self.graph.consumers[each]) <= set(layer)]

    def _undone(self, name: str, doubted: Sequence[str], recent: Mapping[str, frozenset[str]], gap: float) -> set[str]:
        """Compute the value without the doubted matches. If that is clearly better, give those that are false."""
        gaps = [self.suspects[each] for each in doubted]
        dropped = {each for each, behind in recent.items() if each in doubted or behind.intersection(doubted)}
        run = Recomputation(self.plan, self.handed.without(dropped), shapes=self.shapes)
        again = self._seek(name, _attempt(run, name), dropped)
        if not again or again.gap >= tuning.UNDONE * min(gap, max(gaps), 1):
            return set()
        run.forget()
        followers = sorted(dropped.difference(doubted), key=self.plan.turns.__getitem__)
        others = ((each, self._seek(each, _attempt(run, each), dropped)) for each in followers)
        return {*doubted, *(each for each, other in others if not other or other.gap > min(gaps) / 2)}

    def _recent(self, name: str) -> dict[str, frozenset[str]]:
        """The matched values within the horizon behind this one, each with the suspects that are behind it."""
        products, nodes = {name: 0}, []
        for node in reversed(self.graph.nodes[: self.plan.places[self.graph.producers[name]] + 1]):
            # The longest way counts, or a residual stream would bring every layer near.
            if counts := [products[value.name] for value in node.outputs if value.name in products]:
                nodes += [node] * (max(counts) <= tuning.HORIZON)
                for each in {value.name for value in node.operands} - self.fixed:
                    products[each] = max(max(counts) + is_product(node), products.get(each, 0))
        behind: dict[str, frozenset[str]] = {}
        for node in reversed(nodes):
            operands = [value.name for value in node.operands if value.name in behind]
            names = frozenset(self.suspects.keys() & operands).union(*map(behind.__getitem__, operands))
            behind.update((value.name, names) for value in node.outputs)
        return {each: names for each, names in behind.items() if each in self.matches and each not in self.ports}

    def _rounding(self, name: str) -> float:
        dtype = self.graph.values[name].dtype
        return (
            max(tuning.ROUNDINGS * float(dtypes.info(dtype).eps) / 2, tuning.LEAST_GAP) if dtype in dtypes.REALS else 0
        )


def _attempt(run: Recomputation, name: str) -> Array | None:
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
