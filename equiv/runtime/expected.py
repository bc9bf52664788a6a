"""What the graph itself gives on one sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task
from npulab.equiv.numeric.runs import Executed, Traced
from npulab.equiv.numeric.terms import Operation, cone
from npulab.ir import Array
from npulab.ir.analysis.unspecified import why_unspecified


@dataclass(frozen=True)
class Expected:
    """A run in the declared dtypes."""

    sample: Sample
    feeds: Mapping[str, Array]
    outputs: Sequence[Array]
    executed: frozenset[Executed]
    # For each output, why ONNX does not say what it is on these inputs, if so.
    unspecified: Sequence[str | None]


def expected_on(task: Task, sample: Sample) -> Expected:
    traced, reasons = Traced(partial(sample.cache.results, sample.number)), {}

    def run_step(step: Operation, operands: list[Array | None]) -> Sequence[Array]:
        results = traced(step, operands)
        if reason := why_unspecified(step.node, operands):
            reasons[step] = reason
        return results

    outputs = task.whole.run(sample.case.feeds, run_step)[0]
    behind = (cone([term], lambda term: False)[0] if reasons else () for term in task.before.outputs)
    unspecified = [next(filter(None, map(reasons.get, steps)), None) for steps in behind]
    return Expected(sample, task.before.named(sample.case.feeds), outputs, frozenset(traced.executed), unspecified)
