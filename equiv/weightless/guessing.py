"""Guesses, without running anything, which old value a new one stands for. Each region that this closes is judged."""

from __future__ import annotations

from collections import defaultdict

from npulab.equiv.numeric.terms import Operation, Side, Term, cone
from npulab.ir import Trait, has_trait


class Guesses:
    """Two values may match if they have the same type and lie behind the same weight.

    They do where they share a name, where they alone are made by some op with that weight, or where the same op makes
    matching values of them.
    """

    def __init__(self, before: Side, after: Side) -> None:
        self.before, self.after = before, after
        # The terms that are made of weights and no input.
        self.weights = {term for side in (before, after) for term in side.values if term.value.identity}
        self._latest = {term: term.order for term in self.weights}
        old, new = (self._traced(side) for side in (before, after))
        self._partners: dict[Term, Term] = {}
        named = [(before.terms[name], term) for name, term in after.terms.items() if name in before.terms]
        sole = [(old[key][0], steps[0]) for key, steps in new.items() if len(steps) == len(old[key]) == 1]
        readers = [pair for first, second in sole for pair in zip(first.results, second.results)]
        for pair in named:
            if self._may_match(*pair):
                self._partners.setdefault(pair[1], pair[0])
        for pair in (*named, *readers, *zip(before.outputs, after.outputs)):
            self._follow(*pair)

    def match(self, new: Term, name: str) -> Term | None:
        return self._partners.get(self.after.terms[name])

    def _traced(self, side: Side) -> dict[tuple[int, str], list[Operation]]:
        """Notes the latest weight behind each term. Gives the steps in which data meet each weight, by their op."""
        readers: dict[tuple[int, str], list[Operation]] = defaultdict(list)
        for step in cone(side.outputs, lambda term: False)[0]:
            own = [term for term in step.reads if term in self.weights]
            behind = () if has_trait(step.node, Trait.SHAPE_ONLY) else own or step.reads
            latest = max((self._latest.get(term, -1) for term in behind), default=-1)
            self._latest.update(dict.fromkeys(step.results, latest))
            if own and all(term in self.weights or term.data is not None for term in step.reads):
                self.weights.update(step.results)
            elif own:
                readers[latest, step.node.op].append(step)
        return readers

    def _may_match(self, old: Term, new: Term) -> bool:
        a, b = self.before.values[old].type, self.after.values[new].type
        is_alike = a.agrees_with(b) and a.origin_shape == b.origin_shape if a.origin or b.origin else a.agrees_with(b)
        return is_alike and self._latest.get(old, -1) == self._latest.get(new, -1)

    def _follow(self, old: Term, new: Term) -> None:
        """Upstream from a pair, through values that the first graph has no name for."""
        pending = [(old, new)]
        while pending:
            old, new = pending.pop()
            if old is new or not self._may_match(old, new) or self._partners.setdefault(new, old) is not old:
                continue
            if old.step and new.step and old.step.node.op == new.step.node.op:
                unnamed = (pair for pair in zip(old.step.reads, new.step.reads) if pair[1] not in self._partners)
                pending += [(a, b) for a, b in unnamed if self.after.values[b].name not in self.before.terms]
