"""The order of a check: align, decide, lift, confirm."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TypeAlias

from npulab.equiv import tuning
from npulab.equiv.align.matching import Matcher
from npulab.equiv.align.regions import Alignment, Region
from npulab.equiv.decide.means import Decision, Decisions, Means, Trying, is_settled
from npulab.equiv.decide.plan import Plan
from npulab.equiv.decide.probing import by_probing
from npulab.equiv.decide.proving import by_proof
from npulab.equiv.decide.real_values import on_everyday_values, on_planned_values
from npulab.equiv.decide.verdicts import Conclusion, Evidence, evidence_in, of_evidence, ordinary_error, verdict_of
from npulab.equiv.decide.within import by_bodies
from npulab.equiv.inputs.probes import ORDINARY
from npulab.equiv.inputs.task import Task, Trial
from npulab.equiv.numeric.band import CLEAR, PLAIN
from npulab.equiv.numeric.deadline import OutOfTimeError, until
from npulab.equiv.numeric.judge import Finding
from npulab.equiv.verdict import Difference, Verdict
from npulab.equiv.witness.lift import confirm, lift_by_search, lift_directly
from npulab.equiv.witness.suspect import Suspect
from npulab.ir import bind_symbols
from npulab.support.errors import InputError

Progress: TypeAlias = Callable[[str], None]


def _investigate(task: Task, end_to_end: bool) -> Iterator[Trial | Conclusion]:
    """Each trial as it is made, and at last the conclusion."""
    alignment = Alignment(task.before, task.after, task.terms, Matcher(task.before, task.pool.small).match)
    plan = Plan(task, alignment.regions)
    decisions = yield from _decide(plan, {})
    first_suspects = _suspects(decisions)
    # The next ops may undo a difference, so a suspect region grows downstream before it is searched for.
    for _ in range(tuning.WIDENINGS):
        inner = [each.region for each in _suspects(decisions) if each.stands and not each.region.is_output]
        if not inner or task.outputs_differ:
            break
        alignment = alignment.widened(inner)
        decisions = yield from _decide(grown := Plan(task, alignment.regions), _carried_over(grown, plan, decisions))
        plan = grown
    lasting = _lasting(first_suspects, _suspects(decisions))
    for suspect in lasting:
        yield from confirm(task, suspect, lift_by_search(task, suspect, plan.samples("thorough")), suspect.stands)
    if end_to_end:
        yield from _unmerged(task)
    yield Conclusion(alignment, plan, decisions, next((each for each in lasting if each.stands), None))


def _decide(plan: Plan, known: dict[Region, Decision | None]) -> Trying[Decisions]:
    """Each means in turn takes the regions that are still open. A new suspect is at once tried on the whole graphs."""
    decisions: Decisions = {region: decision for region, decision in known.items() if decision}
    for means in MEANS:
        regions = [region for region in plan.regions if region not in known and not is_settled(decisions.get(region))]
        found = (yield from means(plan, regions)) if regions else {}
        for suspect in _suspects(found)[:2]:
            yield from confirm(plan.task, suspect, lift_directly(plan.task, suspect))
        # A mere lead does not take the place of what is known already.
        decisions |= {region: each for region, each in found.items() if region not in decisions or is_settled(each)}
    return {region: decisions[region] for region in plan.regions if region in decisions}


def compare(
    task: Task, end_to_end: bool = False, deadline: float = math.inf, progress: Progress | None = None
) -> Verdict:
    """Runs a check until a plain counterexample, the deadline or its end, and says what it showed."""
    trials: list[Trial] = []
    conclusion = None
    with suppress(OutOfTimeError), until(deadline):
        if (settled := _without_a_trial(task)) is not None:
            return settled
        for found in _investigate(task, end_to_end):
            if isinstance(found, Conclusion):
                conclusion = found
                break
            trials.append(found)
            if progress:
                progress(f"checking: {len(trials):,} trials, now {found.case}")
            if (evidence := evidence_in(task, found)) and evidence.finding.clarity >= PLAIN:
                break
    verdict = None
    with suppress(OutOfTimeError), until(deadline + tuning.GRACE * (task.settings.budget or 0)):
        verdict = verdict_of(task, trials, conclusion)
    if conclusion and verdict:
        conclusion.alignment.hand_on_values()
    return _out_of_time(task, len(trials)) if verdict is None else verdict


def _without_a_trial(task: Task) -> Verdict | None:
    if refused := _refused_shapes(task):
        return of_evidence(task, refused)
    if task.whole.before == task.whole.after:
        return Verdict("equivalent", "both have the very same structure, once constants are evaluated", proved=True)
    if task.pool.refusal:
        return Verdict("inconclusive", f"the first graph ran on no input tried: {task.pool.refusal}")
    return None


# From the cheapest to the dearest.
MEANS: Sequence[Means] = (on_everyday_values, by_proof, on_planned_values, partial(by_bodies, compare), by_probing)


def compare_ends(task: Task, deadline: float) -> Verdict:
    """The one unmerged comparison that ends a pipeline, whose passes have each been checked."""
    with suppress(OutOfTimeError), until(deadline):
        trials = list(_unmerged(task)) if task.whole.before != task.whole.after and not task.pool.refusal else []
        for evidence in (evidence_in(task, trial) for trial in trials):
            if evidence and evidence.finding.clarity >= CLEAR:
                return of_evidence(task, evidence)
        error = ordinary_error(task, trials)
        return Verdict("equivalent", "the last graph agrees with the first, run side by side", error=error)
    return _out_of_time(task, 0)


def _unmerged(task: Task) -> Iterator[Trial]:
    for sample in dict.fromkeys((*task.pool.own, task.pool.main)):
        if trial := task.on(task.whole, sample, screened=task.is_dear(task.whole)):
            yield trial


def _out_of_time(task: Task, count: int) -> Verdict:
    done = f"after {count} trials, which showed no clear difference"
    return Verdict("inconclusive", f"the budget of {task.settings.budget or 0:g} s ran out {done}")


def _suspects(decisions: Decisions) -> list[Suspect]:
    return [each for each in decisions.values() if isinstance(each, Suspect)]


def _lasting(first: Sequence[Suspect], last: Sequence[Suspect]) -> list[Suspect]:
    """The first few suspects that growing did not clear: as they began, which is nearest the cause, and as they are."""
    steps = {step for suspect in last if suspect.stands for step in suspect.region.pair.steps}
    causes = [each for each in first if each.stands and not steps.isdisjoint(each.region.pair.steps)]
    return list(dict.fromkeys([*causes[:2], *sorted(last, key=lambda each: not each.stands)[:2]]))


def _carried_over(grown: Plan, plan: Plan, decisions: Decisions) -> dict[Region, Decision | None]:
    """What is known of the regions that stayed, and of grown ones that still differ on what showed the difference."""
    known = {region: decisions.get(region) for region in grown.regions if region in plan.regions}
    for region, suspect in product(grown.regions, _suspects(decisions)):
        given = {} if suspect.trial.sample or not suspect.stands else suspect.trial.case.feeds
        if region not in known and not given.keys().isdisjoint(region.pair.leaves):
            others = grown.pool.small.values(term for term in region.pair.leaves if term not in given)
            feeds = {term: given[term] if term in given else others[term] for term in region.pair.leaves}
            trial = grown.task.alone(region.pair, replace(suspect.trial.case, feeds=feeds))
            if trial and trial.outcome.finding:
                known[region] = Suspect(region, trial)
    return known


def _refused_shapes(task: Task) -> Evidence | None:
    """A second graph whose inputs are fixed, or tied to each other, refuses shapes that the first takes."""
    pool = task.pool
    old, new = ({value.name: value.shape for value in side.graph.inputs} for side in (task.before, task.after))
    if all(old[name] == shape for name, shape in new.items()) or pool.refusal:
        return None
    for sizes in (pool.main.case.sizes, pool.small.case.sizes, *Plan(task, ()).other_sizes):
        slots = pool.feeder.slots(sizes) or ()
        try:
            bind_symbols(task.after.graph, {name: slot.shape for name, slot in zip(old, slots) if name in new})
        except InputError as error:
            if sample := pool.accepted(pool.feeder.cases(ORDINARY, sizes)):
                refusal = Difference("signature", f"only the second graph refuses these shapes: {error}")
                return Evidence(sample, Finding(-1, refusal, math.inf))
    return None
