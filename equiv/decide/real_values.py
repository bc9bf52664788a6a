"""Decides regions on the values that graph inputs lead them to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from npulab.equiv import tuning
from npulab.equiv.align.regions import Region
from npulab.equiv.decide.means import Decisions, Trying
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task, Trial
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.witness.suspect import Suspect, stems_from_rounded_leaves

# Graph inputs, and the regions to try on them.
Round: TypeAlias = tuple[Sample, Sequence[Region]]


def on_everyday_values(plan: Plan, regions: Sequence[Region]) -> Trying[Decisions]:
    """The user's samples and ordinary values. Most faults show here, before any solver is asked."""
    return _on(plan.task, regions, ((sample, regions) for sample in plan.pool.everyday), plan.shortcuts.likeness)


def on_planned_values(plan: Plan, regions: Sequence[Region]) -> Trying[Decisions]:
    """It leaves out what probing each region on its own will show as well."""
    return _on(plan.task, regions, _planned_rounds(plan, regions), plan.shortcuts.likeness)


def _planned_rounds(plan: Plan, regions: Sequence[Region]) -> Iterator[Round]:
    shortcuts = plan.shortcuts
    others = [region for region in regions if region not in shortcuts.spared]
    brief = dict.fromkeys(plan.samples("brief") if len(others) < len(regions) else ())
    for sample in plan.samples() if others else brief:
        if sample not in plan.pool.everyday:
            takers = regions if sample in brief else others
            yield sample, [region for region in takers if not shortcuts.is_another_batch(region, sample)]


def on_all_values(plan: Plan, regions: Sequence[Region]) -> Trying[Decisions]:
    """With nothing left out, where probing has not cleared a region."""
    return _on(plan.task, regions, ((sample, regions) for sample in plan.samples()), lambda region, sample: None)


def _on(
    task: Task, regions: Sequence[Region], rounds: Iterable[Round], likeness_of: Callable[[Region, Sample], object]
) -> Trying[Decisions]:
    suspects, is_first = Decisions(), True
    pairs = {region: task.whole if _is_whole(region.pair, task.whole) else region.pair for region in regions}
    # Unmerged runs: for what only the whole graphs can judge, and for errors that later ops amplify.
    for_doubts, for_amplified = tuning.FOR_SAMPLES, tuning.FOR_UNMERGED
    for sample, takers in rounds:
        cost, trials, calm = task.work(task.whole).trial(sample.case.sizes), [], set()
        for region in takers:
            # Where one like it was calm, a region runs only on everyday inputs, and is spared the wide run.
            pair, likeness = pairs[region], likeness_of(region, sample)
            if likeness in calm and sample not in task.pool.everyday:
                continue
            screened = likeness in calm or (sample is not task.pool.small and task.is_dear(pair))
            if (region in suspects and cost > for_doubts) or not (trial := task.on_cropped(pair, sample, screened)):
                continue
            if likeness and trial.outcome.is_calm and (trial.outcome.compared or sample not in task.pool.everyday):
                calm.add(likeness)
            yield trial
            trials.append(trial)
            if trial.outcome.finding and region not in suspects:
                # The first finding is mostly a plain fault, which the whole graphs show soonest.
                if is_first and (whole := task.on(task.whole, sample)):
                    yield whole
                is_first = False
                if _counts(task, region, sample):
                    suspects[region] = Suspect(region, trial)
        if task.whole in pairs.values() or all(trial.outcome.is_identical for trial in trials):
            continue
        if any(map(_raises_doubt, trials)) and cost <= for_doubts:
            for_doubts -= cost
        elif cost <= for_amplified:
            for_amplified -= cost
        elif not (sample in task.pool.everyday and any(map(_rounds_far_worse, trials))):
            continue
        if whole := task.on(task.whole, sample):
            yield whole
    return suspects


def _is_whole(pair: Pair, whole: Pair) -> bool:
    return (pair.before, pair.after, pair.leaves) == (whole.before, whole.after, whole.leaves)


def _counts(task: Task, region: Region, sample: Sample) -> bool:
    if not task.pool.accepted([sample.case]) or stems_from_rounded_leaves(task, region, sample):
        return False
    if not region.is_output or sample.case.generic or not (whole := task.on(task.whole, sample)):
        return True
    # On extreme inputs, the noise that the leaves bring along may be all that there is to an output's difference.
    return bool(whole.outcome.findings or whole.outcome.unexplained)


def _raises_doubt(trial: Trial) -> bool:
    """A region cannot tell whether a huge or a NaN operand is its due."""
    outcome = trial.outcome
    is_special = outcome.special_values_differ and not trial.case.special
    return bool(outcome.findings or outcome.unexplained or outcome.ruin or is_special or not outcome.compared)


def _rounds_far_worse(trial: Trial) -> bool:
    return bool(trial.outcome.ruin) or (trial.outcome.accuracy_loss or 1) >= tuning.FAR_WORSE
