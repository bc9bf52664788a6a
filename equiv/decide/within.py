"""Decides a region with a changed If, Loop or Scan by checking the old body against the new, like any two graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from npulab.equiv.align.bodies import BodyPair, paired_bodies, twins
from npulab.equiv.align.regions import Region
from npulab.equiv.decide.domains import likely_domains
from npulab.equiv.decide.means import Decisions, Doubtful, Proved, Trying
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task
from npulab.equiv.numeric.terms import Operation, cone
from npulab.equiv.verdict import Location, Verdict
from npulab.equiv.witness.suspect import Suspect


def by_bodies(compare: Callable[[Task], Verdict], plan: Plan, regions: Sequence[Region]) -> Trying[Decisions]:
    """A body need not be right on inputs that it never gets, so what it differs on is tried on its holder."""
    decisions: Decisions = {}
    checked: dict[tuple[Operation, Operation], list[tuple[BodyPair, Sample, Verdict] | None]] = {}
    for region in regions:
        for old, new in twins(region.pair):
            if (old, new) not in checked:
                pairs = paired_bodies(old, new, plan.task.terms)
                checked[old, new] = [_checked(compare, plan, region, each) if each else None for each in pairs]
            if all(each and each[2].proved for each in checked[old, new]) and _is_all_of(region, old, new):
                decisions[region] = Proved(exact=False)
            for bodies, sample, verdict in filter(None, checked[old, new]):
                if verdict.status == "inconclusive" and verdict.difference and _is_free(old) and verdict.location:
                    place = Location(new.node.name, new.node.op, new.node.output.name, inner=verdict.location.node)
                    decisions[region] = Doubtful(f"in {bodies.new}, {verdict.reason}", place)
                if verdict.counterexample is None or region in decisions:
                    continue
                real, found = sample.values(region.pair.leaves), bodies.outside(verdict.counterexample)
                fitting = {t: array for t, array in found.items() if t in real and array.shape == real[t].shape}
                label = f"{verdict.input_kind} in {bodies.new}"
                case = replace(sample.case, feeds={**real, **fitting}, label=label, generic=False, own=False)
                if trial := plan.task.alone(region.pair, case):
                    yield trial
                    decisions |= {region: Suspect(region, trial, region.stands_alone)} if trial.outcome.finding else {}
    return decisions


def _checked(
    compare: Callable[[Task], Verdict], plan: Plan, region: Region, bodies: BodyPair
) -> tuple[BodyPair, Sample, Verdict] | None:
    """With the first sample that runs the body, since its inputs there have sizes that fit together."""
    sample, rounds = next(((each, found) for each in plan.samples() if (found := bodies.rounds(each))), (None, []))
    if sample is None:
        return None
    verdict = compare(plan.task.within(bodies.before, bodies.after, rounds[:1], {}))
    if verdict.difference:
        domains = likely_domains(plan, region)
        ranges = {name: (domains[t].low, domains[t].high) for t, name in bodies.names.items() if t in domains}
        # These ranges are estimates, so nothing is proved within them.
        verdict = replace(compare(plan.task.within(bodies.before, bodies.after, rounds[:1], ranges)), proved=False)
    return bodies, sample, verdict


def _is_free(step: Operation) -> bool:
    """Whether it is an If whose condition says nothing about what its branches read."""
    condition, captures = (set(cone(terms, lambda term: False)[1]) for terms in (step.reads[:1], step.reads[1:]))
    return step.node.op == "If" and condition.isdisjoint(captures)


def _is_all_of(region: Region, old: Operation, new: Operation) -> bool:
    """Whether the two steps are all that changed, start alike, and end the region with the same result."""
    pair = region.pair
    starts = [
        s.operands[: 1 if s.node.op == "If" else len(s.operands) - s.node.attrs["num_captures"]] for s in (old, new)
    ]
    if pair.changed_steps != [old, new] or starts[0] != starts[1]:
        return False
    return (pair.before[0], pair.after[0]) in zip(old.results, new.results)
