"""Names the first node that went wrong."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from npulab.equiv.judge import Finding
from npulab.equiv.pair import Pair
from npulab.equiv.regions import Alignment, Region
from npulab.equiv.terms import Operation, Side, Term
from npulab.equiv.verdict import Location
from npulab.ir import Node, Trait, has_trait


def locate(
    alignment: Alignment, region: Region, pair: Pair, finding: Finding, sound: Collection[Operation] = ()
) -> Location:
    """In a pair that differs, within its region: the first new value that matches nothing and serves nothing else."""
    before, after = alignment.before, alignment.after
    others = [each.pair for each in alignment.regions if each is not region and not each.is_output]
    elsewhere = {step for other in others for step in (*other.old_steps, *other.new_steps)}

    def first(steps: list[Operation], matched: set[Term]) -> Operation | None:
        unmatched = [step for step in steps if step not in elsewhere and matched.isdisjoint(step.results)]
        telling = [step for step in unmatched if not has_trait(step.node, Trait.VIEW | Trait.SHAPE_ONLY)]
        telling = [step for step in telling if step not in sound] or telling
        return next(iter(telling or unmatched), steps[-1] if steps else None)

    new = first(pair.new_steps, {term for term, own in alignment.origins.items() if own in alignment.partners})
    old = first(pair.old_steps, set(alignment.partners.values()))
    new_node = new and _node(after, [alignment.origins.get(term, term) for term in new.results])
    old_node = old and _node(before, list(old.results))
    new_end = alignment.origins.get(pair.after[0]) if pair.new_steps else None
    end = after.values.get(new_end) if new_end else before.values.get(pair.before[0])
    difference = finding.difference
    if difference.kind != "error":
        difference = replace(difference, name=(end or after.values[region.end]).name)
    node = new_node or old_node or after.graph.producers.get(after.values[region.end].name)
    if node is None:
        return Location(after.values[region.end].name, difference=difference)
    old_name, old_op = (old_node.name, old_node.op) if old_node else (None, "")
    return Location(node.name, node.op, node.output.name, old_name, old_op, difference=difference)


def _node(side: Side, results: list[Term]) -> Node | None:
    names = (side.values[term].name for term in results if term in side.values)
    return side.graph.producers.get(next(names, ""))
