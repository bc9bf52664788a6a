"""Names the first node that went wrong."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from npulab.equiv.align.bodies import paired_bodies, twins
from npulab.equiv.align.matching import Matcher, right_but_for_shape
from npulab.equiv.align.regions import Alignment, Region
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task
from npulab.equiv.numeric.judge import Finding
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.terms import Operation, Side, Term
from npulab.equiv.verdict import Location
from npulab.equiv.witness.narrow import narrowest
from npulab.ir import Node, Trait, has_trait


def first_fault(task: Task, sample: Sample) -> tuple[Pair, Location] | None:
    """The narrowest part that differs on a counterexample when both sides are given the same operands."""
    alignment = Alignment(task.before, task.after, task.terms, Matcher(task.before, sample, by_name=True).match)

    def differs(pair: Pair, trusting: bool = False) -> Finding | None:
        trial = task.on(pair, sample)
        if trial is None:
            return None
        return trial.outcome.finding or next(iter(trial.outcome.unexplained if trusting else ()), None)

    for trusting in (False, True):
        for region in alignment.regions:
            if finding := differs(region.pair, trusting):
                pair, finding = narrowest(alignment, region.pair, sample, differs) or (region.pair, finding)
                sound = right_but_for_shape(pair, sample) | _exact_casts(pair, sample)
                location = locate(alignment, region, pair, finding, sound)
                return pair, _within_bodies(task, pair, sample, location)
    return None


def _exact_casts(pair: Pair, sample: Sample) -> set[Operation]:
    """The casts that change no number here, as when a fused op takes its mask as int32."""
    casts = [step for step in pair.changed_steps if step.node.op == "Cast"]
    try:
        return {step for step in casts if np.array_equal(sample[step.reads[0]], sample[step.results[0]])}
    except RejectedError:
        return set()


def _within_bodies(task: Task, pair: Pair, sample: Sample, location: Location) -> Location:
    """Where a control node is to blame, both bodies are given the first one's inputs, round by round."""
    holders = [(old, new) for old, new in twins(pair) if new.node.name == location.node]
    for bodies in filter(None, (each for old, new in holders for each in paired_bodies(old, new, task.terms))):
        rounds = bodies.rounds(sample)
        inner = task.within(bodies.before, bodies.after, rounds[:1], {})
        for feeds in rounds:
            case = replace(sample.case, feeds={inner.before.terms[name]: array for name, array in feeds.items()})
            trial = inner.on(inner.whole, start := inner.pool.cache.sample(case))
            if trial and trial.outcome.finding and (found := first_fault(inner, start)):
                return replace(location, inner=found[1].inner or found[1].node, difference=found[1].difference)
    return location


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
