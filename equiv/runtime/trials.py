"""Gives a runtime the checker's inputs, one after the other, until one shows a difference."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from npulab.equiv.align.regions import Region
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.task import Task
from npulab.equiv.layers.noise.narrowing import Narrowing, narrowed_products
from npulab.equiv.layers.noise.wrong import spell_wrong
from npulab.equiv.numeric.band import PLAIN
from npulab.equiv.numeric.deadline import OutOfTimeError, require_time, until
from npulab.equiv.numeric.judge import Finding, Outcome
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.runtime.expected import Expected, expected_on
from npulab.equiv.runtime.judging import RuntimeTrial, judge_results
from npulab.equiv.runtime.outputs import Runtime, outputs_of
from npulab.equiv.runtime.samples import samples_for
from npulab.equiv.runtime.verdict import is_lost_in_noise, without_a_difference
from npulab.equiv.verdict import Difference, Verdict
from npulab.interp import running
from npulab.ir import Graph, Node
from npulab.support.errors import InputError, LimitError


def compare_runtime(
    task: Task, graph: Graph, runtime: Runtime, deadline: float, progress: Callable[[str], None] | None
) -> Verdict:
    """`task` has the graph, spelled out, on both sides. All of it counts as changed."""
    trials: list[RuntimeTrial] = []
    narrowed = narrowed_products(graph, task.before.graph)
    with suppress(OutOfTimeError), until(deadline):
        with running():
            if task.pool.refusal:
                return Verdict("inconclusive", f"the graph ran on no input tried: {task.pool.refusal}")
            plan = Plan(task, [Region(Pair(task.before.outputs, ()), task.before.outputs[0], is_output=True)])
        for expected in _runs_of_the_graph(plan):
            trials.append(trial := _trial(task, narrowed, expected, runtime, is_first=not trials))
            if progress:
                progress(f"checking: {len(trials):,} trials, now {trial.case}")
            if finding := trial.outcome.finding:
                reason, error = spell_wrong(finding.difference), trial.outcome.error
                return Verdict("different", reason, expected.feeds, None, finding.difference, str(trial.case), error)
            if task.is_dear(task.whole) and is_lost_in_noise(task, trials):
                break  # larger sizes would cost the most, and drown as well
        with running():
            return without_a_difference(plan, trials)
    done = f"after {len(trials)} trials, which showed no difference"
    return Verdict("inconclusive", f"the budget of {task.settings.budget or 0:g} s ran out {done}")


def _runs_of_the_graph(plan: Plan) -> Iterator[Expected]:
    """Each is made within `running()` and handed over outside it, since the runtime may use JAX in its own way."""
    pending = samples_for(plan)
    while True:
        expected = None
        with running(), suppress(RejectedError, LimitError):
            if (sample := next(pending, None)) is None:
                return
            expected = expected_on(plan.task, sample)
        if expected:
            yield expected


def _trial(
    task: Task, narrowed: Mapping[Node, Narrowing], expected: Expected, runtime: Runtime, is_first: bool
) -> RuntimeTrial:
    require_time()
    try:
        returned = runtime({name: array.copy() for name, array in expected.feeds.items()})
    except Exception as error:  # the user's code may raise anything
        failure = f"{type(error).__name__}: {error}"
        if is_first:
            call = f"it is called with one dict of the inputs {list(expected.feeds)}"
            raise InputError(f"the runtime fails at once, on {expected.sample.case} ({call}): {failure}") from error
        finding = Finding(-1, Difference("error", f"only the runtime fails: {failure}"), PLAIN)
        return RuntimeTrial(task.whole, expected.sample.case, Outcome([finding], error=math.inf), expected.sample)
    results = outputs_of(task.before.graph, returned)
    with running():
        return judge_results(task, narrowed, expected, results)
