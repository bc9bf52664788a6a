"""Cuts two graphs into small regions that changed, each between values that both graphs have."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from copy import copy
from dataclasses import dataclass
from functools import cached_property

from npulab.equiv import tuning
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Operation, Side, Term, Terms, cone
from npulab.ir import Trait, has_trait


@dataclass(eq=False)
class Region:
    pair: Pair
    # The second graph's own term at the region's end.
    end: Term
    is_output: bool

    @cached_property
    def read_for_values(self) -> list[Term]:
        """The leaves whose elements matter, not only their shapes."""
        used = _elements_read(self.pair.steps, [*self.pair.before, *self.pair.after])
        return [term for term in self.pair.leaves if term in used]

    @cached_property
    def stands_alone(self) -> bool:
        """Where each side has a leaf of its own, the rewrite rests on a link between them that is not in here."""
        pair, leaves = self.pair, set(self.read_for_values)
        old, new = (
            leaves.intersection(cone(roots, pair.leaves.__contains__)[1]) for roots in (pair.before, pair.after)
        )
        return not (old - new and new - old)

    @cached_property
    def deepened(self) -> Region:
        """The region with the producers of its leaves taken in."""
        inner = {term for term in self.read_for_values if term.step}
        earlier = {each for term in inner if term.step for each in term.step.reads if each.value.elements is None}
        leaves = (earlier | set(self.pair.leaves)) - inner
        return Region(Pair(self.pair.before, self.pair.after, leaves), self.end, self.is_output)

    def form(self, side: Side, stand_ins: Iterable[tuple[Term, object]] = ()) -> object:
        """Equal for regions that differ only in where they are, as the same rewrite in each layer does."""
        numbers: dict[Term | None, object] = dict([(None, None), *stand_ins])
        numbers |= {term: (index, side.values[term].type) for index, term in enumerate(self.pair.leaves)}
        steps = []
        for index, step in enumerate(self.pair.steps):
            steps.append((step.function, tuple(numbers.get(term, term) for term in step.operands)))
            numbers |= {term: (index, place) for place, term in enumerate(step.results)}
        return tuple(steps), tuple(numbers.get(term, term) for term in (*self.pair.before, *self.pair.after))


class Alignment:
    """Rebuilds the second graph on the first one's values: once a new value matches an old one, it is that one."""

    def __init__(self, before: Side, after: Side, terms: Terms, match: Callable[[Term, str], Term | None]) -> None:
        self.before, self.after, self.terms = before, after, terms
        self.partners: dict[Term, Term] = {}  # a term of the second graph to the first graph's
        self.origins: dict[Term, Term] = {}  # a rebuilt term to the second graph's own
        self.uncut: set[Term] = set()
        self._steps = cone(after.outputs, lambda term: False)[0]
        # Shapes and what is made from them alone are cheap, and only right together with the tensors' real sizes.
        self.from_data = {*before.inputs, *after.inputs}
        for step in (*cone(before.outputs, lambda term: False)[0], *self._steps):
            if not has_trait(step.node, Trait.SHAPE_ONLY) and not self.from_data.isdisjoint(step.reads):
                self.from_data.update(step.results)
        self._known: dict[object, Region] = {}
        self.regions = self._cut(match)

    def widened(self, regions: Iterable[Region]) -> Alignment:
        """With these regions' ends no longer treated as one value, so that each grows to the next match."""
        wider = copy(self)
        wider.uncut = self.uncut | {region.end for region in regions}
        wider.regions = wider._cut(lambda term, name: None)
        return wider

    def hand_on_values(self) -> None:
        """Let the next check find the second graph's values under those of the first that they matched."""
        for own, old in self.partners.items():
            if own is not old and own not in self.uncut and own not in self.before.values:
                own.stand_in = old.stand_in or old

    def _cut(self, match: Callable[[Term, str], Term | None]) -> list[Region]:
        rebuilt: dict[Term, Term] = {}
        ends: list[tuple[Term, Term, Term]] = []
        outputs = set(self.after.outputs)
        cuts = set(self.before.inputs)
        for step in self._steps:
            operands = tuple(term and rebuilt.get(term, term) for term in step.operands)
            results = step.results if operands == step.operands else self.terms.results(step.node, operands)
            for own, new in zip(step.results, results):
                if own not in self.after.values:
                    continue
                rebuilt[own] = new
                self.origins.setdefault(new, own)
                if new in self.before.values:
                    self.partners[own] = new
                elif own not in self.partners and (partner := match(new, self.after.values[own].name)):
                    self.partners[own] = partner
                old = self.partners.get(own)
                if old and own in self.from_data and old in self.from_data and own not in self.uncut:
                    if old is not new:
                        ends.append((old, new, own))
                    rebuilt[own] = old
                    cuts.add(old)
        finals = [(old, rebuilt.get(own, own), own) for old, own in zip(self.before.outputs, self.after.outputs)]
        reached = {(old, own) for old, _, own in finals}
        return [
            self._region(old, new, own, cuts, own in outputs and (old, own) in reached)
            for old, new, own in (*ends, *finals)
            if old is not new
        ]

    def _region(self, old: Term, new: Term, end: Term, cuts: Collection[Term], is_output: bool) -> Region:
        new_steps, new_leaves = cone([new], cuts.__contains__)
        old_steps, old_leaves = cone([old], lambda term: term in cuts and (term is not old or old in new_leaves))
        leaves = {*old_leaves, *new_leaves}
        old_used, new_used = _elements_read(old_steps, [old]) & leaves, _elements_read(new_steps, [new]) & leaves
        if inner := _links(old_used | new_used, old_used ^ new_used):
            leaves = set(
                cone(
                    [old, new], lambda term: term in cuts and term not in inner and (term is not old or old in leaves)
                )[1]
            )
        key = old, new, end, is_output, frozenset(leaves)
        if key not in self._known:
            self._known[key] = Region(Pair([old], [new], leaves), end, is_output)
        return self._known[key]


def _elements_read(steps: Iterable[Operation], roots: Iterable[Term]) -> set[Term]:
    used = set(roots)
    for step in sorted(steps, key=lambda step: -step.order):
        if not has_trait(step.node, Trait.SHAPE_ONLY) and not used.isdisjoint(step.results):
            used.update(step.reads)
    return used


def _links(leaves: Collection[Term], one_sided: Collection[Term]) -> set[Term]:
    """The terms that tie leaves to each other, such as x to its mean. A region must compute those itself."""
    if len(leaves) < 2:
        return set()
    histories = [ancestors(leaf, through_products=leaf in one_sided) for leaf in leaves]
    inner: set[Term] = set()
    for history in histories:
        common = {term for other in histories if other is not history for term in history & other}
        nearest = common - {earlier for term in common if term.step for earlier in term.step.reads}
        tied = set(nearest)
        for term in sorted(history, key=lambda term: term.order):
            if term not in common and term.step and not tied.isdisjoint(term.step.reads):
                tied.add(term)
        inner |= tied - nearest
    return inner


def ancestors(term: Term, through_products: bool) -> set[Term]:
    stops = Trait.SHAPE_ONLY | (Trait.NONE if through_products else Trait.MATMUL | Trait.CONVOLUTION)
    found, latest = {term}, {term}
    for _ in range(tuning.KINSHIP_DEPTH):
        steps = [each.step for each in latest if each.step and not has_trait(each.step.node, stops)]
        steps = [step for step in steps if through_products or not step.node.subgraphs]
        latest = {earlier for step in steps for earlier in step.reads if earlier.data is None} - found
        found |= latest
    return found
