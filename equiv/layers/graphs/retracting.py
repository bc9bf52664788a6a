"""Finds the matches to take back.

Where a rewrite has moved a factor, a value looks just like one with a wrong scale. But then a later node undoes the
gap, which a real error never allows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from npulab.equiv.layers import tuning
from npulab.equiv.layers.graphs.lookup import Found
from npulab.equiv.layers.graphs.matched import Matched
from npulab.equiv.layers.graphs.seeking import Seeker, attempt
from npulab.equiv.layers.recompute import Recomputation
from npulab.ir import Trait, has_trait
from npulab.ir.analysis.products import is_product
from npulab.ir.core import dtypes


class Retractor:
    """It changes nothing itself."""

    def __init__(self, seeker: Seeker, matched: Matched) -> None:
        self.seeker, self.graph, self.plan = seeker, seeker.graph, seeker.plan
        self.matched, self.matches, self.suspects = matched, matched.names, matched.suspects

    def false_matches(self, name: str, found: Found | None) -> set[str]:
        """The earlier matches that only make this value worse, with those that merely followed from them."""
        if self.graph.values[name].dtype not in dtypes.REALS or not self.suspects:
            return set()
        gap, match = (found.gap, found.match.name) if found else (math.inf, None)
        # A step can hide a false match, by giving the same with it as without. Exp looks like the Softmax that it
        # becomes; and a norm takes no notice of a mean that a rewrite has moved.
        hidden = [e for e, own in self.suspects.items() if self.matches[e] == match and gap < tuning.UNDONE * own]
        hidden += self._normalized(name)
        # A quantizer or a Cast that gives its operand back undoes nothing.
        is_copy = match is not None and match == self.seeker.original(name, self.matches) and gap < tuning.LARGE_GAP
        may_undo = gap > self.matched.rounding(name) and not is_copy
        recent = self._recent(name) if may_undo or hidden else {}
        for each in hidden:
            if each in recent and (
                false := self._undone(name, [each], recent, 2 * max(gap, self.matched.rounding(name)))
            ):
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
        layer = self.seeker.layer(name, self.matches)
        read = [value.name for node in layer for value in node.operands]
        return [each for each in read if each in self.suspects and set(self.graph.consumers[each]) <= set(layer)]

    def _undone(self, name: str, doubted: Sequence[str], recent: Mapping[str, frozenset[str]], gap: float) -> set[str]:
        """Compute the value without the doubted matches. If that is clearly better, give those that are false."""
        gaps = [self.suspects[each] for each in doubted]
        dropped = {each for each, behind in recent.items() if each in doubted or behind.intersection(doubted)}
        run = Recomputation(self.plan, self.matched.handed.without(dropped), shapes=self.seeker.shapes)
        matches = {each: match for each, match in self.matches.items() if each not in dropped}
        again = self.seeker.seek(name, attempt(run, name), matches)
        if not again or again.gap >= tuning.UNDONE * min(gap, max(gaps), 1):
            return set()
        run.forget()
        followers = sorted(dropped.difference(doubted), key=self.plan.turns.__getitem__)
        others = ((each, self.seeker.seek(each, attempt(run, each), matches)) for each in followers)
        return {*doubted, *(each for each, other in others if not other or other.gap > min(gaps) / 2)}

    def _recent(self, name: str) -> dict[str, frozenset[str]]:
        """The matched values within the horizon behind this one, each with the suspects that are behind it."""
        products, nodes = {name: 0}, []
        for node in reversed(self.graph.nodes[: self.plan.places[self.graph.producers[name]] + 1]):
            # The longest way counts, or a residual stream would bring every layer near.
            if counts := [products[value.name] for value in node.outputs if value.name in products]:
                nodes += [node] * (max(counts) <= tuning.HORIZON)
                for each in {value.name for value in node.operands} - self.seeker.fixed:
                    products[each] = max(max(counts) + is_product(node), products.get(each, 0))
        behind: dict[str, frozenset[str]] = {}
        for node in reversed(nodes):
            operands = [value.name for value in node.operands if value.name in behind]
            names = frozenset(self.suspects.keys() & operands).union(*map(behind.__getitem__, operands))
            behind.update((value.name, names) for value in node.outputs)
        return {each: names for each, names in behind.items() if each in self.matches and each not in self.seeker.ports}
