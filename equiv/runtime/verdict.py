"""What the trials of a runtime say, where none showed a difference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from npulab.equiv import tuning
from npulab.equiv.decide.coverage import coverage_of, gaps
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.sizes import spell_sizes
from npulab.equiv.inputs.task import Task
from npulab.equiv.runtime.judging import RuntimeTrial
from npulab.equiv.verdict import Verdict


def without_a_difference(plan: Plan, trials: Sequence[RuntimeTrial]) -> Verdict:
    task, counted = plan.task, [trial for trial in trials if trial.outcome.compared]
    coverage = replace(coverage_of(plan, {}, counted), regions=0)
    for output, value in enumerate(task.before.graph.outputs):
        if cause := _never_specified(output, trials):
            return Verdict("inconclusive", f"{value.name} differs, but {cause}", coverage=coverage)
        if where := _never_compared(output, trials, task.pool.everyday):
            reason = f"{value.name} was NaN, undefined or lost in noise on {where}"
            advice = "where flips spread, as through a deep quantized model, judge a dump or state a max_error"
            return Verdict("inconclusive", reason, notes=(advice,) * plan.regions[0].pair.can_flip, coverage=coverage)
    if gap := next(gaps(plan, {}, counted), None):
        return Verdict("inconclusive", gap.reason, location=gap.location, coverage=coverage)
    sizes = {tuple(trial.case.sizes.items()) for trial in counted}
    reason = f"no difference on {coverage.inputs} inputs" + (f" at {len(sizes)} sizes" if len(sizes) > 1 else "")
    error = max((trial.outcome.error for trial in counted if trial.sample in task.pool.everyday), default=0.0)
    return Verdict("equivalent", f"{reason} (a test, not a proof)", error=error, coverage=coverage)


def is_lost_in_noise(task: Task, trials: Sequence[RuntimeTrial]) -> bool:
    """Whether the last trial, on ordinary values, leaves the verdict inconclusive at best."""
    last = trials[-1]
    is_gross = last.case.is_ordinary and last.outcome.error > tuning.GROSS
    return is_gross and any(_never_compared(output, trials, task.pool.everyday) for output in last.drowned)


def _never_compared(output: int, trials: Sequence[RuntimeTrial], everyday: Sequence[Sample]) -> str | None:
    """A gross difference that noise could explain must not pass on everyday inputs, nor on all inputs of a size."""
    compared = [trial.case.sizes for trial in trials if output in trial.outcome.compared]
    for trial in trials if compared else ():
        if trial.outcome.error <= tuning.GROSS or output in trial.outcome.compared:
            continue
        if trial.case.sizes not in compared:
            return f"every input tried with {spell_sizes(trial.case.sizes)}"
        if trial.sample in everyday and output in trial.drowned:
            return str(trial.case)
    return None if compared else "every input tried"


def _never_specified(output: int, trials: Sequence[RuntimeTrial]) -> str | None:
    """Where differences had to be excused, agreement counts only on varied inputs that need no excuse."""
    specified = (trial for trial in trials if trial.case.generic and not trial.unspecified[output])
    if any(output in trial.outcome.compared for trial in specified):
        return None
    return next((trial.unspecified[output] for trial in trials if output in trial.excused), None)
