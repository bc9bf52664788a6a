"""A changed region as two graphs of its own, whose inputs may be anything."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from npulab.equiv import tuning
from npulab.equiv.align.regions import Alignment, Region
from npulab.equiv.inputs.settings import Ranges
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Term, cone
from npulab.equiv.weightless.draws import SUMS
from npulab.ir import Graph, Trait, Value, has_trait
from npulab.ir.analysis.weights import lacking_data
from npulab.ir.build.builder import Names


@dataclass(frozen=True, eq=False)
class Part:
    before: Graph
    after: Graph
    # The user's, for those of its inputs that are the graph's.
    ranges: Ranges

    @cached_property
    def form(self) -> object:
        """Equal only where two parts are the same graphs but for names: in ops, attributes, types, constants with data,
        how each weight is made up, and which reads are of the same weight.
        """
        return self.before.digest, self.after.digest, *(self.ranges.get(value.name) for value in self.before.inputs)

    @cached_property
    def has_weights(self) -> bool:
        return any(next(lacking_data(graph), None) for graph in (self.before, self.after))


def part_of(pair: Pair, alignment: Alignment, ranges: Ranges) -> Part:
    before = alignment.before
    bodies = (body for step in pair.steps for body in step.node.subgraphs.values())
    inner = {value.identity for body in bodies for value in lacking_data(body)}
    leaves, taken = dict[Term, Value](), Names()
    for number, term in enumerate(pair.leaves):
        value = before.values.get(term, term.value)
        identity = value.identity if value.identity in (None, *inner) else f"leaf {number}"
        marks = value.marks if identity else {}
        leaves[term] = Value(taken.fresh(value.name), replace(value.type, elements=None), None, marks, identity)
    inputs = tuple(value for value in leaves.values() if not value.identity)

    def graph_of(root: Term) -> Graph:
        values, names, nodes = dict(leaves), Names(taken.taken), []

        def value_of(term: Term) -> Value:
            if term not in values:
                values[term] = replace(term.value, name=names.fresh(term.value.name))
            return values[term]

        for step in cone([root], leaves.__contains__)[0]:
            operands = tuple(term and value_of(term) for term in step.operands)
            # A step may also give a leaf, which its readers take from outside.
            results = [
                replace(t.value, name=names.fresh(t.value.name)) if t in leaves else value_of(t) for t in step.results
            ]
            nodes.append(replace(step.node, inputs=operands, outputs=tuple(results), after=()))
        return Graph(before.graph.name, inputs, tuple(nodes), (value_of(root),), alignment.after.graph.level)

    given = {
        leaves[term].name: ranges[term.value.name] for term in leaves if not term.step and term.value.name in ranges
    }
    return Part(graph_of(pair.before[0]), graph_of(pair.after[0]), given)


def in_context(region: Region, alignment: Alignment, weights: Collection[Term]) -> Pair:
    """The region with the ops before it, which confine its leaves and tie them together.

    It stops at whatever reads a weight: made-up ones would confine a value where the real ones need not.
    """
    pair, latest = region.pair, set(region.read_for_values)
    inner = {term for step in pair.steps for term in step.results}.difference(pair.leaves)
    for _ in range(tuning.KINSHIP_DEPTH):
        made = {term: term.step for term in latest - inner if term.step}
        made = {term: step for term, step in made.items() if not any(each in weights for each in step.reads)}
        inner |= made.keys()
        latest = {term for step in made.values() if not has_trait(step.node, Trait.SHAPE_ONLY) for term in step.reads}
    ends = [*pair.before, *pair.after]
    return Pair(pair.before, pair.after, set(cone(ends, lambda t: t in alignment.from_data and t not in inner)[1]))


def feeding_weights(region: Region, weights: Collection[Term]) -> set[str]:
    """The identities of the nearest weights on each path into a region. A path goes on past a bias, which alone
    cannot make a sum small.
    """

    def is_behind_a_weight(term: Term) -> bool:
        if not (step := term.step) or term in weights or has_trait(step.node, Trait.SHAPE_ONLY):
            return True
        return step.node.op not in SUMS and any(each in weights for each in step.reads)

    passed, ends = cone(region.read_for_values, is_behind_a_weight)
    steps = (*passed, *filter(None, (term.step for term in ends)))
    read = [term for step in steps for term in step.reads if term in weights]
    return {term.value.identity for term in cone(read, lambda term: not term.step)[1] if term.value.identity}
