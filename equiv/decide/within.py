"""Decides a region with a changed If, Loop or Scan by checking the old body against the new, like any two graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.align.bodies import Body, BodyPair, paired_bodies, twins
from npulab.equiv.align.regions import Region
from npulab.equiv.decide.domains import likely_domains
from npulab.equiv.decide.means import Decisions, Doubtful, Proved, Trying, is_settled
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.feeding import Case, Feeder
from npulab.equiv.inputs.probes import aimed_probes
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task
from npulab.equiv.numeric.terms import Operation, cone
from npulab.equiv.proof.conditions import Guard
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
                if verdict.difference and not is_settled(known := decisions.get(region)):
                    found = yield from _on_the_holder(plan, region, bodies, sample, verdict)
                    if not isinstance(known, Suspect | Doubtful) or _weight(found) > _weight(known):
                        decisions[region] = found
    return decisions


def _weight(decision: Suspect | Doubtful) -> tuple[bool, bool]:
    """What decides the verdict counts before a mere lead, and values to lift before a doubt."""
    return decision.stands, isinstance(decision, Suspect)


def _on_the_holder(
    plan: Plan, region: Region, bodies: BodyPair, sample: Sample, verdict: Verdict
) -> Trying[Suspect | Doubtful]:
    """First the values that the bodies differ on. Where those lead elsewhere, probes that are made to lead there."""
    holder, real = bodies.new.step.node, sample.values(region.pair.leaves)
    found = bodies.outside(verdict.counterexample) if verdict.counterexample is not None else {}
    fitting = {term: array for term, array in found.items() if term in real and array.shape == real[term].shape}
    label = f"values on which {bodies.new} differs"
    cases: Iterable[Case] = [replace(sample.case, feeds={**real, **fitting}, label=label, generic=False, own=False)]
    if is_guarded := holder.op == "If" and not _is_free(bodies.old.step):
        cases = _into_the_branch(plan, region, bodies.old, *cases)
    entries, read = set(), cone(bodies.old.step.reads[1:], region.pair.leaves.__contains__)[1]
    for trial in filter(None, (plan.task.alone(region.pair, case) for case in cases)):
        yield trial
        if trial.outcome.finding:
            return Suspect(region, trial, region.stands_alone)
        if (holder, bodies.new.graph.digest) in trial.outcome.executed:
            entries.add(tuple(trial.case.feeds[term].tobytes() for term in read))
    inner = verdict.location.node if verdict.location else None
    place = Location(holder.name, holder.op, holder.output.name, inner=inner, difference=verdict.difference)
    if is_guarded:
        reason = f"{bodies.new} differs on some values, and few inputs were found that take it"
        return Doubtful(reason, place, stands=len(entries) < tuning.FEWEST_SAMPLES)
    return Doubtful(f"in {bodies.new}, {verdict.reason}", place, holder.op == "If" and verdict.status == "inconclusive")


def _into_the_branch(plan: Plan, region: Region, body: Body, first: Case) -> Iterator[Case]:
    task, pair, domains = plan.task, region.pair, likely_domains(plan, region)
    shapes = {term: array.shape for term, array in first.feeds.items()}
    feeder = Feeder(pair, pair.leaves, task.before.values, task.settings.seed, domains, shapes)
    count = max(int(tuning.FOR_A_SUSPECT / task.work(pair).trial(first.sizes)), tuning.TELLING_PROBES)
    probes = islice(feeder.distinct(aimed_probes(feeder.slots(first.sizes) or ())), count)
    guard, rng = Guard(body, plan.pool, domains, first.sizes), np.random.default_rng(task.settings.seed)
    for case in chain([first], *(islice(feeder.cases(probe, first.sizes), 1) for probe in probes)):
        yield replace(case, feeds=guard.met(case.feeds, rng), generic=False)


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


def _is_free(branching: Operation) -> bool:
    """Whether its condition says nothing about what its branches read."""
    reads = branching.reads[:1], branching.reads[1:]
    condition, captures = (set(cone(terms, lambda term: False)[1]) for terms in reads)
    return condition.isdisjoint(captures)


def _is_all_of(region: Region, old: Operation, new: Operation) -> bool:
    """Whether the two steps are all that changed, start alike, and end the region with the same result."""
    pair = region.pair
    starts = [
        s.operands[: 1 if s.node.op == "If" else len(s.operands) - s.node.attrs["num_captures"]] for s in (old, new)
    ]
    if pair.changed_steps != [old, new] or starts[0] != starts[1]:
        return False
    return (pair.before[0], pair.after[0]) in zip(old.results, new.results)
