"""Names the node whose rounding moves an output most."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task
from npulab.equiv.numeric.accuracy import distance
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.runs import wide
from npulab.equiv.numeric.terms import Operation, declared
from npulab.equiv.verdict import Location
from npulab.ir import Array, Trait, has_trait


def roughest_node(task: Task, sample: Sample, output: int) -> Location | None:
    """The second graph runs wide but for a group of its new nodes, and the group that does most harm is halved.

    So a Cast is blamed for the digits that it drops, and not the later Sub that brings the loss to light.
    """
    root = task.after.outputs[output]
    second, new = Pair([root], [root]), set(task.whole.new_steps)
    steps = [step for step in second.steps if step in new and _can_round(step)]
    if not steps:
        return None
    exact = second.run(sample.case.feeds, wide)[0][0]

    def ranked(group: list[Operation]) -> tuple[float, int, list[Operation]]:
        try:
            harm = distance(second.run(sample.case.feeds, partial(_rounding_in, set(group)))[0][0], exact)
        except RejectedError:  # a flip pushed an index out of range
            harm = np.inf
        return -harm, group[0].order, group

    groups, seconds = [(0.0, 0, steps)], tuning.FOR_A_SUSPECT
    while len(group := heapq.heappop(groups)[2]) > 1:
        seconds -= tuning.RUNS_A_TRIAL * task.work(second)(sample.case.sizes)
        if seconds < 0:  # from here on the search no longer goes back to another group
            groups.clear()
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            heapq.heappush(groups, ranked(half))
    node = task.after.graph.producers[task.after.values[group[0].results[0]].name]
    return Location(node.name, node.op, node.output.name)


def _can_round(step: Operation) -> bool:
    return any(term.is_real for term in step.results) and not has_trait(step.node, Trait.VIEW | Trait.MOVEMENT)


def _rounding_in(group: Collection[Operation], step: Operation, operands: list[Array | None]) -> Sequence[Array]:
    """A wide run, to which each step of the group adds the error that it makes in its declared dtypes."""
    results = wide(step, operands)
    if step not in group:
        return results
    narrow = [
        array if term is None or array is None else array.astype(term.value.dtype, copy=False)
        for term, array in zip(step.operands, operands)
    ]
    return [
        np.asarray(result + np.nan_to_num(rounded.astype(np.float64) - unrounded, nan=0, posinf=0, neginf=0))
        if term.is_real and result.shape == rounded.shape == unrounded.shape
        else result
        for term, result, rounded, unrounded in zip(step.results, results, declared(step, narrow), wide(step, narrow))
    ]
