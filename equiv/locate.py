"""Names the first node that went wrong."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from npulab.equiv.cache import Sample
from npulab.equiv.judge import Finding
from npulab.equiv.pair import RejectedError
from npulab.equiv.regions import Alignment, Region
from npulab.equiv.terms import Side, Step, Term
from npulab.equiv.verdict import Location
from npulab.interp.fused import walk
from npulab.ir import Array, ExecutionError, Node, Trait, has_trait
from npulab.ir.loop_nest import FUSED, LoopNest


def locate(alignment: Alignment, region: Region, finding: Finding, sample: Sample | None = None) -> Location:
    """Within a region that differs: the first new value that matches nothing old, and serves no other region."""
    before, after, pair = alignment.before, alignment.after, region.pair
    others = [each.pair for each in alignment.regions if each is not region and not each.is_output]
    elsewhere = {step for other in others for step in (*other.old_steps, *other.new_steps)}
    matched = set(alignment.partners.values())

    def first(steps: list[Step], is_matched: set[Term]) -> Step | None:
        unmatched = [step for step in steps if step not in elsewhere and is_matched.isdisjoint(step.results)]
        telling = [step for step in unmatched if not has_trait(step.node, Trait.VIEW | Trait.SHAPE_ONLY)]
        return next(iter(telling or unmatched), steps[-1] if steps else None)

    new = first(pair.new_steps, {term for term, own in alignment.origins.items() if own in alignment.partners})
    old = first(pair.old_steps, matched)
    new_node = new and _node(after, [alignment.origins.get(term, term) for term in new.results])
    old_node = old and _node(before, list(old.results))
    end = after.values[region.end]
    difference = replace(finding.difference, name=end.name)
    node = new_node or old_node or after.graph.producers.get(end.name)
    if node is None:
        return Location(end.name, difference=difference)
    inner = _first_inside(old, new, sample) if old and new and sample else None
    old_name, old_op = (old_node.name, old_node.op) if old_node else (None, "")
    return Location(node.name, node.op, node.output.name, old_name, old_op, inner, difference)


def _node(side: Side, results: list[Term]) -> Node | None:
    names = (side.values[term].name for term in results if term in side.values)
    return side.graph.producers.get(next(names, ""))


def _first_inside(old: Step, new: Step, sample: Sample) -> str | None:
    """Of two versions of a fused kernel, the first inner node whose namesake gave other numbers."""
    if old.node.op != FUSED or new.node.op != FUSED:
        return None

    def inner_values(step: Step) -> dict[str, Array]:
        nest = LoopNest(step.node.attrs["axes"], step.node.attrs["sizes"], step.node.attrs["body"])
        return {node.name: array for node, array in walk(nest, [sample[term] for term in step.reads], False)}

    try:
        theirs, ours = inner_values(old), inner_values(new)
    except (RejectedError, ExecutionError):
        return None
    for name, array in ours.items():
        if name in theirs and not _alike(theirs[name], array):
            return name
    return None


def _alike(a: Array, b: Array) -> bool:
    try:
        return bool(np.allclose(a.astype(np.float64), b.astype(np.float64), rtol=1e-6, atol=0, equal_nan=True))
    except ValueError:
        return False
