"""The inputs that a runtime is given."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice

from npulab.equiv import tuning
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.pool import Recipe
from npulab.equiv.inputs.probes import aimed_probes
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task
from npulab.equiv.proof.conditions import Entry
from npulab.equiv.runtime.tiling import across_tiles
from npulab.ir import Array


def samples_for(plan: Plan) -> Iterator[Sample]:
    seen, further = set(), chain(_in_branches(plan), across_tiles(plan.task))
    for sample in chain(plan.samples(), filter(None, map(plan.pool.make, further))):
        if sample.number not in seen and _is_fair(plan.task, sample):
            yield sample
        seen.add(sample.number)


def _in_branches(plan: Plan) -> Iterator[Recipe]:
    """A runtime's branch cannot be tried on its own, as a graph's is, so each way into one gets all probes anew."""
    pool, seen = plan.pool, set()
    for entry in plan.bodies.values():
        if not isinstance(entry, Entry) or not (entry.pinned or entry.sizes != plan.base):
            continue
        count = int(tuning.FOR_SAMPLES / max(pool.work(entry.sizes), tuning.A_STEP))
        if count and (sample := pool.with_pinned(entry.pinned, entry.sizes)) and sample.number not in seen:
            seen.add(sample.number)
            # Where the condition reads every input, the floats must vary, though that may leave the branch.
            reads_all = len(entry.pinned) == len(pool.before.inputs)
            held = {term: array for term, array in entry.pinned.items() if not (reads_all and term.is_real)}
            probes = pool.feeder.distinct(aimed_probes(pool.feeder.slots(sample.case.sizes) or ()))
            yield from (Recipe(probe, sample.case.sizes, held) for probe in islice(probes, count))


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
