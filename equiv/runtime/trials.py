"""Gives a runtime the checker's inputs, one after the other, and reads the verdict off those trials."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from npulab.equiv import tuning
from npulab.equiv.align.regions import Region
from npulab.equiv.decide.coverage import coverage_of, gaps
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.sizes import spell_sizes
from npulab.equiv.inputs.task import Task, Trial
from npulab.equiv.layers.dumps.wrong import spell_wrong
from npulab.equiv.numeric.band import PLAIN
from npulab.equiv.numeric.deadline import OutOfTimeError, require_time, until
from npulab.equiv.numeric.judge import Finding, Outcome
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.runtime.judging import Reference, judge_results
from npulab.equiv.runtime.outputs import Runtime, outputs_of
from npulab.equiv.runtime.tiling import across_tiles
from npulab.equiv.verdict import Difference, Verdict
from npulab.interp import running
from npulab.ir import Array
from npulab.support.errors import InputError, LimitError


def compare_runtime(task: Task, runtime: Runtime, deadline: float, progress: Callable[[str], None] | None) -> Verdict:
    """`task` has the graph on both sides. All of it counts as changed."""
    trials: list[Trial] = []
    with suppress(OutOfTimeError), until(deadline):
        with running():
            if task.pool.refusal:
                return Verdict("inconclusive", f"the graph ran on no input tried: {task.pool.refusal}")
            plan = Plan(task, [Region(Pair(task.before.outputs, ()), task.before.outputs[0], is_output=True)])
        for reference in _references(plan):
            outcome = _outcome(reference, runtime, is_first=not trials)
            trials.append(Trial(task.whole, reference.sample.case, outcome, reference.sample))
            if progress:
                progress(f"checking: {len(trials):,} trials, now {reference.sample.case}")
            if finding := outcome.finding:
                reason, kind = spell_wrong(finding.difference), str(reference.sample.case)
                return Verdict("different", reason, reference.feeds, None, finding.difference, kind, outcome.error)
        with running():
            return _without_a_difference(plan, trials)
    done = f"after {len(trials)} trials, which showed no difference"
    return Verdict("inconclusive", f"the budget of {task.settings.budget or 0:g} s ran out {done}")


def _references(plan: Plan) -> Iterator[Reference]:
    """Each is made within `running()` and handed over outside it, since the runtime may use JAX in its own way."""

    pending, seen = _samples(plan), set()
    while True:
        reference = None
        with running(), suppress(RejectedError, LimitError):
            if (sample := next(pending, None)) is None:
                return
            if sample.number not in seen and _is_fair(plan.task, sample):
                reference = Reference(plan.task, sample)
            seen.add(sample.number)
        if reference:
            yield reference


def _samples(plan: Plan) -> Iterator[Sample]:
    yield from plan.samples()
    yield from filter(None, map(plan.pool.make, across_tiles(plan.task)))


def _is_fair(task: Task, sample: Sample) -> bool:
    """Right runtimes differ on NaN, on empty tensors and at extreme magnitudes, so the user must ask for those."""
    case = sample.case
    if sample in task.pool.everyday or case.special:
        return not case.special or task.rules.special_values
    if any(size == 0 and name not in task.pool.limits for name, size in case.sizes.items()):
        return False
    unbounded = (array for term, array in case.feeds.items() if term.is_real and term not in task.pool.domains)
    return all(_is_ordinary(array) for array in unbounded)


def _is_ordinary(array: Array) -> bool:
    largest = float(abs(array).max(initial=0))
    return largest == 0 or tuning.SMALLEST_ORDINARY <= largest <= tuning.LARGEST_ORDINARY


def _outcome(reference: Reference, runtime: Runtime, is_first: bool) -> Outcome:
    require_time()
    try:
        returned = runtime({name: array.copy() for name, array in reference.feeds.items()})
    except Exception as error:  # the user's code may raise anything
        failure = f"{type(error).__name__}: {error}"
        if is_first:
            call = f"it is called with one dict of the inputs {list(reference.feeds)}"
            raise InputError(f"the runtime fails at once, on {reference.sample.case} ({call}): {failure}") from error
        return Outcome([Finding(-1, Difference("error", f"only the runtime fails: {failure}"), PLAIN)], error=math.inf)
    results = outputs_of(reference.graph, returned)
    with running():
        return judge_results(reference, results)


def _without_a_difference(plan: Plan, trials: Sequence[Trial]) -> Verdict:
    task, counted = plan.task, [trial for trial in trials if trial.outcome.compared]
    coverage = replace(coverage_of(plan, {}, counted), regions=0)
    for output, value in enumerate(task.before.graph.outputs):
        if where := _never_compared(output, trials):
            reason = f"{value.name} was NaN, undefined or lost in noise on {where}"
            advice = "where flips spread, as through a deep quantized model, judge a dump or state a max_error"
            return Verdict("inconclusive", reason, notes=(advice,) * plan.regions[0].pair.can_flip, coverage=coverage)
    if gap := next(gaps(plan, {}, counted), None):
        return Verdict("inconclusive", gap.reason, location=gap.location, coverage=coverage)
    sizes = {tuple(trial.case.sizes.items()) for trial in counted}
    reason = f"no difference on {coverage.inputs} inputs" + (f" at {len(sizes)} sizes" if len(sizes) > 1 else "")
    error = max((trial.outcome.error for trial in counted if trial.sample in task.pool.everyday), default=0.0)
    return Verdict("equivalent", f"{reason} (a test, not a proof)", error=error, coverage=coverage)


def _never_compared(output: int, trials: Sequence[Trial]) -> str | None:
    """A size at which the runtime's result was another must not pass for want of values that show who is right."""
    compared = [trial.case.sizes for trial in trials if output in trial.outcome.compared]
    for trial in trials if compared else ():
        if trial.outcome.error > tuning.GROSS and trial.case.sizes not in compared:
            return f"every input tried with {spell_sizes(trial.case.sizes)}"
    return None if compared else "every input tried"
